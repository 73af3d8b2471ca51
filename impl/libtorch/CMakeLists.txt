if(NOT TARGET LibTorch::LibTorch)
  return()
endif()

attncheck_bundle_backend(libtorch SOURCES libtorch.cc LIBRARIES LibTorch::LibTorch)
# The adapter only forwards calls, and compiling ATen's headers with optimization is slow.
target_compile_options(attncheck_backend_libtorch PRIVATE -O0)

attncheck_library_test(check_libtorch libtorch fused)
