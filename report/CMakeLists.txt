attncheck_list_sources(sources *.cc)
add_library(attncheck_report STATIC ${sources})
target_link_libraries(attncheck_report
  PUBLIC attncheck_engine PRIVATE nlohmann_json::nlohmann_json pugixml::pugixml)
# This code runs once, and optimizing its templates fully would double the time of a build.
# Not -O0: the linker may select the unoptimized copy of an inline function for every caller.
target_compile_options(attncheck_report PRIVATE -O1)
attncheck_precompile(attncheck_report <fmt/format.h>)

# The page's template and style sheet are compiled in, so that a report needs no file at run time.
foreach(name page.html page.css)
  file(READ ${name} contents)
  file(CONFIGURE OUTPUT ${name}.inc CONTENT "R\"page(@contents@)page\"\n" @ONLY)
  set_property(DIRECTORY APPEND PROPERTY CMAKE_CONFIGURE_DEPENDS ${name})
endforeach()
target_include_directories(attncheck_report PRIVATE ${CMAKE_CURRENT_BINARY_DIR})
