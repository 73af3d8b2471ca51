attncheck_check_fuzzing()
if(NOT ATTNCHECK_CAN_FUZZ)
  return()
endif()

add_library(attncheck_mutator STATIC comparisons.cc features.cc mutator.cc)
target_link_libraries(attncheck_mutator PUBLIC attncheck_generator)

# These two programs link the sanitizer runtimes for plugins. Their own code is not instrumented.
add_executable(attncheck-sanitized-worker ${PROJECT_SOURCE_DIR}/engine/workers/main.cc)
target_link_libraries(attncheck-sanitized-worker PRIVATE attncheck_serve attncheck_generator)

add_executable(attncheck-fuzzer target.cc)
target_link_libraries(attncheck-fuzzer PRIVATE attncheck_mutator attncheck_channel)
target_link_options(attncheck-fuzzer PRIVATE -fsanitize=fuzzer)
foreach(hook cmp4 cmp8 const_cmp4 const_cmp8 switch)
  string(REPLACE const_ "" ours ${hook})
  target_link_options(attncheck-fuzzer PRIVATE
    LINKER:--defsym=__sanitizer_cov_trace_${hook}=attncheck_trace_${ours})
endforeach()

foreach(program attncheck-sanitized-worker attncheck-fuzzer)
  target_sources(${program} PRIVATE sanitizer_options.cc)
  target_link_options(${program} PRIVATE -fsanitize=address,undefined)
  set_target_properties(${program} PROPERTIES
    ENABLE_EXPORTS ON RUNTIME_OUTPUT_DIRECTORY ${ATTNCHECK_LIB_DIR})
  add_dependencies(attncheck ${program})
endforeach()

if(NOT ATTNCHECK_TESTS)
  return()
endif()

attncheck_unit_test(mutator_test CORE SOURCES mutator_test.cc LIBRARIES attncheck_mutator)

# Here the parsers are the code under test. Their copies in the libraries are not linked.
set(parsers engine/known/ledger.cc spec/constraint.cc spec/conventions.cc spec/fields.cc base/strings.cc
    spec/token.cc)
list(TRANSFORM parsers PREPEND ${PROJECT_SOURCE_DIR}/)
add_library(attncheck_parsers OBJECT ${parsers})
target_link_libraries(attncheck_parsers PUBLIC attncheck_engine PRIVATE nlohmann_json::nlohmann_json)
attncheck_instrument(attncheck_parsers)
target_compile_options(attncheck_parsers PRIVATE -O0)
# Instrumenting the spelling suggestions for unknown names would take 90% of the run time.
set_source_files_properties(${PROJECT_SOURCE_DIR}/base/strings.cc
  PROPERTIES COMPILE_OPTIONS "-O1;-fno-sanitize=fuzzer-no-link,undefined")
add_executable(parsers_fuzzer parsers.cc)
target_link_libraries(parsers_fuzzer PRIVATE attncheck_parsers)
target_link_options(parsers_fuzzer PRIVATE -fsanitize=fuzzer,address,undefined)
file(MAKE_DIRECTORY ${CMAKE_CURRENT_BINARY_DIR}/parsers-corpus)
add_test(NAME parsers_fuzzer COMMAND parsers_fuzzer -seed=1 -runs=10000 -max_len=512 -verbosity=0
  parsers-corpus ${CMAKE_CURRENT_SOURCE_DIR}/seeds)

add_test(NAME fuzz_test
  COMMAND python -m pytest -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/fuzz_test.py)
set_tests_properties(fuzz_test PROPERTIES
  ENVIRONMENT "ATTNCHECK=$<TARGET_FILE:attncheck>;ATTNCHECK_NEEDLES=$<TARGET_FILE:needles>")
