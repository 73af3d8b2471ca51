attncheck_list_sources(sources *.cc mask/*.cc)
add_executable(attncheck ${sources})
target_link_libraries(attncheck PRIVATE attncheck_fuzz_driver attncheck_report CLI11::CLI11
  nlohmann_json::nlohmann_json)
# Optimizing CLI11's templates fully would slow the build, and this code runs once.
target_compile_options(attncheck PRIVATE -O1)
attncheck_precompile(attncheck <chrono> <filesystem> <fmt/format.h>)
set_target_properties(attncheck PROPERTIES RUNTIME_OUTPUT_DIRECTORY ${ATTNCHECK_BIN_DIR})
add_dependencies(attncheck attncheck_worker)
attncheck_add_to_product(attncheck)

configure_file(${PROJECT_SOURCE_DIR}/ci/known.json ${ATTNCHECK_LIB_DIR}/known.json COPYONLY)

if(ATTNCHECK_TESTS)
  foreach(name bad_input check contract formats ledger mask_command merge process
               production_shapes property_matrix verdict)
    add_test(NAME cli/${name}
      COMMAND python3 -B -m pytest -q -p no:cacheprovider --rootdir . ${name}_test.py
      WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
    set_tests_properties(cli/${name} PROPERTIES ENVIRONMENT ATTNCHECK=$<TARGET_FILE:attncheck>)
  endforeach()
endif()
