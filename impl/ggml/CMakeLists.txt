if(NOT TARGET Ggml::Ggml)
  return()
endif()

attncheck_bundle_backend(ggml SOURCES ggml.cc LIBRARIES Ggml::Ggml)

attncheck_library_test(check_ggml ggml tiled)
attncheck_unit_test(ggml_blocks_test SOURCES blocks_test.cc LIBRARIES attncheck_spec Ggml::Ggml)
