# find_package(attncheck) defines attncheck::abi (the headers), attncheck::attncheck (the command),
# attncheck::gtest (for attncheck/gtest.h) and attncheck_add_backend().
get_filename_component(attncheck_PREFIX "${CMAKE_CURRENT_LIST_DIR}/../../.." ABSOLUTE)

if(NOT TARGET attncheck::abi)
  add_library(attncheck::abi INTERFACE IMPORTED)
  target_include_directories(attncheck::abi INTERFACE "${attncheck_PREFIX}/include")

  add_executable(attncheck::attncheck IMPORTED)
  set_target_properties(attncheck::attncheck PROPERTIES
    IMPORTED_LOCATION "${attncheck_PREFIX}/bin/attncheck")

  add_library(attncheck::gtest SHARED IMPORTED)
  set_target_properties(attncheck::gtest PROPERTIES
    IMPORTED_LOCATION "${attncheck_PREFIX}/lib/attncheck/libattncheck-gtest.so"
    INTERFACE_COMPILE_FEATURES cxx_std_17 INTERFACE_LINK_LIBRARIES attncheck::abi)
  if(EXISTS "${attncheck_PREFIX}/lib/attncheck/librapidcheck.a")
    target_link_libraries(attncheck::gtest INTERFACE
      "${attncheck_PREFIX}/lib/attncheck/librapidcheck.a")
  endif()
endif()

include("${CMAKE_CURRENT_LIST_DIR}/AddBackend.cmake")
