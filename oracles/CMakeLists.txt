add_library(attncheck_oracle STATIC
  error_model.cc gradient_error_model.cc gradient_oracle.cc grouped_sums.cc
  long_rows.cc oracle.cc user_serving_inputs.cc user_tensors.cc)
target_link_libraries(attncheck_oracle PUBLIC attncheck_spec PRIVATE hwy::hwy)
attncheck_dispatch_at_run_time(oracle.cc)
attncheck_dispatch_at_run_time(gradient_oracle.cc)
# GCC vectorizes the loops over V's columns only at this level.
set_source_files_properties(grouped_sums.cc long_rows.cc PROPERTIES
  COMPILE_OPTIONS $<$<CXX_COMPILER_ID:GNU>:-O3>)

include(torch_oracle.cmake)
attncheck_unit_test(oracle_test CORE SOURCES oracle_test.cc LIBRARIES attncheck_oracle hwy::hwy)
