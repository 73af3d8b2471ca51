# The optional libraries under test. A dependent target is built only if its library is found.
if(ATTNCHECK_LIBRARY_BACKENDS)
  list(APPEND CMAKE_MODULE_PATH ${CMAKE_CURRENT_LIST_DIR})
  find_package(LibTorch)
  find_package(Ggml)
  find_package(dnnl 3.13 CONFIG QUIET)
  find_package(OpenMP COMPONENTS CXX)
endif()

# attncheck_library_test(NAME BACKEND KERNEL [VARIABLE=VALUE...]) adds a short check of BACKEND. It
# must pass, some cases must run KERNEL, and each known failure must still reproduce.
function(attncheck_library_test name backend kernel)
  if(NOT ATTNCHECK_TESTS)
    return()
  endif()
  add_test(NAME ${name} COMMAND attncheck check ${backend} --cases 40 --jobs 1)
  set_tests_properties(${name} PROPERTIES
    ENVIRONMENT "${ARGN}"
    PASS_REGULAR_EXPRESSION "paths[^\n]* ${kernel}.*PASS ${backend}:"
    FAIL_REGULAR_EXPRESSION "no longer fails")
endfunction()
