# 0.1/ holds what release 0.1.0 shipped or wrote. Nothing in it may be edited.
add_library(attncheck_call_logger MODULE call_logger.cc)
target_include_directories(attncheck_call_logger SYSTEM PRIVATE 0.1/include)
set_target_properties(attncheck_call_logger PROPERTIES PREFIX "" OUTPUT_NAME call_logger)
add_test(NAME released_formats
  COMMAND python3 -B -m pytest -q -p no:cacheprovider --rootdir . -p cli.conftest released_test.py
  WORKING_DIRECTORY ${CMAKE_CURRENT_SOURCE_DIR})
set_tests_properties(released_formats PROPERTIES
  ENVIRONMENT "ATTNCHECK=$<TARGET_FILE:attncheck>;PYTHONPATH=${PROJECT_SOURCE_DIR}")
