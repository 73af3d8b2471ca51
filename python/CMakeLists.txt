# The worker library, which Python loads through ctypes. The interpreter may have loaded an older
# libstdc++, so this library links its own statically and exports only its C functions.
add_library(attncheck_worker_library MODULE reference.cc tables.cc)
target_link_libraries(attncheck_worker_library PRIVATE attncheck_serve nlohmann_json::nlohmann_json)
target_link_options(attncheck_worker_library PRIVATE -static-libstdc++ -static-libgcc LINKER:--as-needed
  LINKER:--version-script=${CMAKE_CURRENT_SOURCE_DIR}/exports.map)
set_target_properties(attncheck_worker_library PROPERTIES
  OUTPUT_NAME attncheck_worker LIBRARY_OUTPUT_DIRECTORY ${ATTNCHECK_LIB_DIR} LINKER_LANGUAGE CXX)
add_dependencies(attncheck attncheck_worker_library)

file(GLOB_RECURSE modules CONFIGURE_DEPENDS RELATIVE ${CMAKE_CURRENT_SOURCE_DIR}
  attncheck/*.py attncheck/py.typed)
foreach(module IN LISTS modules)
  set(copy ${ATTNCHECK_LIB_DIR}/python/${module})
  add_custom_command(OUTPUT ${copy} DEPENDS ${module} COMMENT "Copying ${module}"
    COMMAND ${CMAKE_COMMAND} -E copy ${CMAKE_CURRENT_SOURCE_DIR}/${module} ${copy})
  list(APPEND copies ${copy})
endforeach()
add_custom_target(attncheck_python DEPENDS ${copies})
add_dependencies(attncheck attncheck_python)

# The tests use the pinned environment's interpreter, which has PyTorch and pytest.
if(ATTNCHECK_TESTS AND TARGET LibTorch::LibTorch)
  foreach(name abi api arguments arrays assert_close causes compilation contract device fork_server
               inference kinds libraries long_rows mask model monitor parameter_names refusal
               saved_replay serving serving_arguments tables training worker)
    add_test(NAME python_${name}
      COMMAND python -m pytest -q -p no:cacheprovider ${CMAKE_CURRENT_SOURCE_DIR}/${name}_test.py)
    set_tests_properties(python_${name} PROPERTIES ENVIRONMENT ATTNCHECK=$<TARGET_FILE:attncheck>)
  endforeach()
endif()
