# A kernel's own project. docs/cpp.md walks through it.
cmake_minimum_required(VERSION 3.25)
project(my_attention LANGUAGES CXX)
enable_testing()

# Takes an installed attncheck if there is one, and otherwise builds it. In your own project, put
# GIT_REPOSITORY and GIT_TAG in place of SOURCE_DIR.
include(FetchContent)
FetchContent_Declare(attncheck SOURCE_DIR ${CMAKE_CURRENT_SOURCE_DIR}/../.. FIND_PACKAGE_ARGS)
FetchContent_MakeAvailable(attncheck)

attncheck_add_backend(my_attention SOURCES adapter.cc attention.cc)

# The same kernel with a backward pass.
set(training_sources training/adapter.cc training/backward.cc attention.cc)
attncheck_add_backend(my_training SOURCES ${training_sources})

# Optional: the same properties as GoogleTest tests.
find_package(GTest)
if(GTest_FOUND)
  add_executable(attention_test attention_test.cc adapter.cc attention.cc)
  target_link_libraries(attention_test PRIVATE attncheck::gtest GTest::gtest_main)
  add_test(NAME attention_test COMMAND attention_test)

  add_executable(training_test attention_test.cc ${training_sources})
  target_link_libraries(training_test PRIVATE attncheck::gtest GTest::gtest_main)
  add_test(NAME training_test COMMAND training_test)
endif()
