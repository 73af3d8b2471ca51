if(NOT TARGET LibTorch::LibTorch)
  return()
endif()

add_library(attncheck_oracle_torch STATIC EXCLUDE_FROM_ALL torch_oracle.cc)
target_link_libraries(attncheck_oracle_torch PUBLIC attncheck_spec PRIVATE LibTorch::LibTorch)
# The computation runs inside LibTorch, and its headers compile slowly with optimization.
target_compile_options(attncheck_oracle_torch PRIVATE -O0)

attncheck_unit_test(torch_codec_test SOURCES torch_codec_test.cc
  LIBRARIES attncheck::abi LibTorch::LibTorch)
