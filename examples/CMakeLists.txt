# The examples are outside projects. Here they are only tested.
add_test(NAME example_kernel_test
  COMMAND python -m pytest -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/kernel_test.py)
set_property(TEST example_kernel_test PROPERTY ENVIRONMENT ATTNCHECK=$<TARGET_FILE:attncheck>
  CC=${CMAKE_C_COMPILER} CXX=${CMAKE_CXX_COMPILER} CMAKE_PREFIX_PATH=${CMAKE_PREFIX_PATH}
  CMAKE_CXX_COMPILER_LAUNCHER=${CMAKE_CXX_COMPILER_LAUNCHER})
