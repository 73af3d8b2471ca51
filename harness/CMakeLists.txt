attncheck_list_sources(sources *.cc)
add_library(attncheck_harness STATIC ${sources})
target_link_libraries(attncheck_harness
  PUBLIC attncheck_oracle ${CMAKE_DL_LIBS} PRIVATE hwy::hwy nlohmann_json::nlohmann_json)
attncheck_precompile(attncheck_harness <fmt/format.h>)
attncheck_dispatch_at_run_time(checksum.cc)

attncheck_unit_test(harness_test CORE
  SOURCES staged_call_test.cc tensor_table_test.cc LIBRARIES attncheck_harness)
set_source_files_properties(tensor_table_test.cc PROPERTIES COMPILE_DEFINITIONS
  ATTNCHECK_BACKEND_HEADER="${PROJECT_SOURCE_DIR}/spec/include/attncheck/backend.h")
