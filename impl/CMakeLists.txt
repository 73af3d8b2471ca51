attncheck_bundle_backend(naive SOURCES naive/naive.cc)
add_subdirectory(ggml)
add_subdirectory(libtorch)
add_subdirectory(onednn)
