# The build tree has the installation's layout, so the executable uses the same relative paths.
set(ATTNCHECK_BIN_DIR ${PROJECT_BINARY_DIR}/bin)
set(ATTNCHECK_LIB_DIR ${PROJECT_BINARY_DIR}/lib/attncheck)
file(MAKE_DIRECTORY ${ATTNCHECK_LIB_DIR}/backends)
# The library directory of the install component `runtime`, relative to bin/ and lib/attncheck/.
list(APPEND CMAKE_BUILD_RPATH $ORIGIN/../lib/attncheck/runtime $ORIGIN/runtime)

# The executable and its run-time dependencies, without tests or benchmarks.
if(PROJECT_IS_TOP_LEVEL)
  add_custom_target(product)
endif()

function(attncheck_add_to_product target)
  if(PROJECT_IS_TOP_LEVEL)
    add_dependencies(product ${target})
  endif()
endfunction()

# attncheck_bundle_backend(NAME SOURCES file... [LIBRARIES library...]) makes the target
# attncheck_backend_NAME, the bundled backend named NAME.
function(attncheck_bundle_backend name)
  cmake_parse_arguments(PARSE_ARGV 1 arg "" "" "SOURCES;LIBRARIES")
  set(target attncheck_backend_${name})
  add_library(${target} MODULE ${arg_SOURCES})
  target_include_directories(${target} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${target} PRIVATE attncheck::abi ${arg_LIBRARIES})
  set_target_properties(${target} PROPERTIES
    PREFIX "" OUTPUT_NAME ${name} LIBRARY_OUTPUT_DIRECTORY ${ATTNCHECK_LIB_DIR}/backends)
  attncheck_add_to_product(${target})
endfunction()

# attncheck_bundle_instrumented(NAME ...) adds the copy of a bundled backend that `fuzz` runs. The
# other arguments are those of attncheck_instrumented_copy.
function(attncheck_bundle_instrumented name)
  if(ATTNCHECK_CAN_FUZZ)
    attncheck_instrumented_copy(attncheck_backend_${name} ${ARGN})
    attncheck_add_to_product(attncheck_backend_${name}_instrumented)
  endif()
endfunction()

# The dependencies of the tests labelled `core`, which also run under ASan and UBSan.
if(ATTNCHECK_TESTS)
  add_custom_target(core_tests)
endif()

# attncheck_unit_test(NAME [CORE] SOURCES file... [LIBRARIES library...]) makes a GoogleTest program.
function(attncheck_unit_test name)
  if(NOT ATTNCHECK_TESTS)
    return()
  endif()
  cmake_parse_arguments(PARSE_ARGV 1 arg "CORE" "" "SOURCES;LIBRARIES")
  add_executable(${name} ${arg_SOURCES})
  target_include_directories(${name} PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(${name} PRIVATE ${arg_LIBRARIES} GTest::gtest_main rapidcheck)
  # Optimizing a test costs more time than it saves.
  target_compile_options(${name} PRIVATE -O0)
  add_test(NAME ${name} COMMAND ${name} --gtest_brief=1)
  set_tests_properties(${name} PROPERTIES ENVIRONMENT "RC_PARAMS=seed=1")
  if(arg_CORE)
    set_tests_properties(${name} PROPERTIES LABELS core)
    add_dependencies(core_tests ${name})
  endif()
endfunction()

# Precompiles common headers for a target with many files. Parsing them takes two thirds of the
# compile time of most files.
function(attncheck_precompile target)
  if(ATTNCHECK_PRECOMPILE)
    target_precompile_headers(${target} PRIVATE
      <algorithm> <array> <cmath> <functional> <map> <memory> <optional> <set> <span> <string>
      <vector> ${ARGN})
  endif()
endfunction()

# Sets the flags for a `source` that Highway compiles for several instruction sets.
function(attncheck_dispatch_at_run_time source)
  # One target for each vector width is enough. Arm's scalable vectors cannot be kept in arrays.
  set_source_files_properties(${source} PROPERTIES
    COMPILE_DEFINITIONS "HWY_DISABLED_TARGETS=(~(HWY_AVX3|HWY_AVX2|HWY_NEON|HWY_EMU128|HWY_SCALAR))"
    COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-O3>)
endfunction()

# attncheck_list_sources(VARIABLE PATTERN...) sets VARIABLE to the matching files that are not tests.
function(attncheck_list_sources variable)
  file(GLOB sources CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR} ${ARGN})
  list(FILTER sources EXCLUDE REGEX "_test\\.cc$")
  set(${variable} ${sources} PARENT_SCOPE)
endfunction()
