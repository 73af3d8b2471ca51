add_library(attncheck_tiled STATIC kernel.cc serving_kernel.cc training_kernel.cc)
target_include_directories(attncheck_tiled PUBLIC ${PROJECT_SOURCE_DIR})
target_link_libraries(attncheck_tiled PUBLIC attncheck::abi)
# GCC vectorizes the conditional expressions in the inner loops only with these flags.
target_compile_options(attncheck_tiled PRIVATE
  "$<$<CXX_COMPILER_ID:GNU>:-fno-trapping-math;-fvect-cost-model=dynamic>")

attncheck_bundle_backend(tiled SOURCES plugin.cc LIBRARIES attncheck_tiled)

if(ATTNCHECK_CAN_FUZZ)
  add_library(attncheck_tiled_instrumented STATIC kernel.cc serving_kernel.cc training_kernel.cc)
  target_include_directories(attncheck_tiled_instrumented PRIVATE ${PROJECT_SOURCE_DIR})
  target_link_libraries(attncheck_tiled_instrumented PRIVATE attncheck::abi)
  attncheck_instrument(attncheck_tiled_instrumented)
endif()
attncheck_bundle_instrumented(tiled LIBRARIES attncheck_tiled_instrumented)
