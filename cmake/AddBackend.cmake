# Functions for external kernel projects, installed with the package. See docs/cpp.md.
cmake_policy(VERSION 3.25)
include(CheckSourceCompiles)

# Sets ATTNCHECK_CAN_FUZZ if the compiler is Clang and has libFuzzer and the sanitizers.
function(attncheck_check_fuzzing)
  get_property(languages GLOBAL PROPERTY ENABLED_LANGUAGES)
  set(language C)
  if(CXX IN_LIST languages)
    set(language CXX)
  endif()
  set(CMAKE_REQUIRED_QUIET ON)
  set(CMAKE_REQUIRED_LINK_OPTIONS -fsanitize=fuzzer,address,undefined)
  check_source_compiles(${language} [[
    #ifdef __cplusplus
    extern "C"
    #endif
    int LLVMFuzzerTestOneInput(const char* data, unsigned long size) { return size && !data; }
    ]] ATTNCHECK_CAN_FUZZ)
endfunction()

# attncheck_instrument(TARGET) compiles a target with coverage and sanitizers. -O1 preserves a
# kernel's branches and comparisons, and compiles quickly.
function(attncheck_instrument target)
  # The vptr and function checks would require the sanitizer runtime of the same Clang version.
  set(flags -O1 -UNDEBUG -gline-tables-only -fno-omit-frame-pointer -fno-sanitize-recover=all
      -fsanitize=fuzzer-no-link,address,undefined -fno-sanitize=vptr,function)
  target_compile_options(${target} PRIVATE "$<$<COMPILE_LANGUAGE:C,CXX>:${flags}>")
  target_link_options(${target} PRIVATE -fsanitize=address,undefined)
  set_target_properties(${target} PROPERTIES EXPORT_COMPILE_COMMANDS OFF)
endfunction()

# attncheck_instrumented_copy(TARGET [SOURCES file...] [LIBRARIES library...]) defines
# TARGET_instrumented, an instrumented build of the plugin in its instrumented/ subdirectory.
# Symbols defined in SOURCES and LIBRARIES override those in the libraries that the plugin links.
function(attncheck_instrumented_copy target)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  attncheck_check_fuzzing()
  if(NOT ATTNCHECK_CAN_FUZZ)
    return()
  endif()
  set(copy ${target}_instrumented)
  # CMake lists a precompiled header among the sources; it is incompatible with the copy's flags.
  set(sources "$<FILTER:$<TARGET_PROPERTY:${target},SOURCES>,EXCLUDE,/cmake_pch>")
  add_library(${copy} MODULE ${sources} ${arg_SOURCES})
  get_target_property(libraries ${target} LINK_LIBRARIES)
  target_link_libraries(${copy} PRIVATE ${arg_LIBRARIES} ${libraries})
  foreach(setting INCLUDE_DIRECTORIES COMPILE_DEFINITIONS COMPILE_FEATURES COMPILE_OPTIONS
                  LINK_OPTIONS)
    set_property(TARGET ${copy} PROPERTY ${setting} $<TARGET_PROPERTY:${target},${setting}>)
  endforeach()
  attncheck_instrument(${copy})
  set_target_properties(${copy} PROPERTIES
    PREFIX "" OUTPUT_NAME $<TARGET_FILE_BASE_NAME:${target}>
    LIBRARY_OUTPUT_DIRECTORY $<TARGET_FILE_DIR:${target}>/instrumented)
endfunction()

# attncheck_add_backend(NAME SOURCES file... [LIBRARIES library...] [INSTRUMENT file...]
#                       [CHECK_ARGS argument...])
# makes the plugin NAME.so, its instrumented copy, and the CTest test attncheck.NAME.
function(attncheck_add_backend name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES;INSTRUMENT;CHECK_ARGS")
  if(NOT arg_SOURCES OR arg_UNPARSED_ARGUMENTS)
    message(FATAL_ERROR "expected attncheck_add_backend(${name} SOURCES file... "
      "[LIBRARIES library...] [INSTRUMENT file...] [CHECK_ARGS argument...])")
  endif()
  add_library(${name} MODULE ${arg_SOURCES})
  target_link_libraries(${name} PRIVATE attncheck::abi ${arg_LIBRARIES})
  set_target_properties(${name} PROPERTIES PREFIX "")
  if(CMAKE_CXX_COMPILE_FEATURES)
    target_compile_features(${name} PRIVATE cxx_std_17)
  endif()
  attncheck_instrumented_copy(${name} SOURCES ${arg_INSTRUMENT})
  if(TARGET ${name}_instrumented)
    # Building the plugin's target also rebuilds the copy, so that fuzzing never uses a stale one.
    add_dependencies(${name} ${name}_instrumented)
  else()
    message(STATUS "attncheck: ${name} gets no instrumented copy for fuzzing; that needs Clang")
  endif()
  add_test(NAME attncheck.${name}
    COMMAND attncheck::attncheck check $<TARGET_FILE:${name}> ${arg_CHECK_ARGS})
endfunction()
