if(NOT TARGET LibTorch::LibTorch)
  return()
endif()

# The plugin uses the harness only to load a kernel and to read its capabilities.
attncheck_bundle_backend(models SOURCES faults.cc kernel.cc layers.cc plugin.cc transformer.cc
  LIBRARIES LibTorch::LibTorch attncheck_harness)
add_dependencies(attncheck_backend_models attncheck_backend_naive)
# Run time is dominated by LibTorch, and compiling ATen's headers with optimization is slow.
target_compile_options(attncheck_backend_models PRIVATE -O0)

attncheck_unit_test(models_test SOURCES models_test.cc LIBRARIES attncheck_generator)
if(ATTNCHECK_TESTS)
  target_compile_definitions(models_test PRIVATE
    MODELS_PLUGIN="$<TARGET_FILE:attncheck_backend_models>")
  add_dependencies(models_test attncheck_backend_models)
endif()
