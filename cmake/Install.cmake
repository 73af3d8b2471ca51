# The build tree has the installation's layout, so installing copies the built files. Components:
# `command`, `development` (headers and CMake package), and `runtime` (only if requested).
include(CMakePackageConfigHelpers)

install(PROGRAMS $<TARGET_FILE:attncheck> DESTINATION bin COMPONENT command)
install(DIRECTORY ${ATTNCHECK_LIB_DIR} DESTINATION lib USE_SOURCE_PERMISSIONS COMPONENT command
  PATTERN __pycache__ EXCLUDE)

write_basic_package_version_file(attncheckConfigVersion.cmake COMPATIBILITY SameMajorVersion)
install(DIRECTORY spec/include/attncheck DESTINATION include COMPONENT development)
install(FILES cmake/attncheckConfig.cmake cmake/AddBackend.cmake
  ${PROJECT_BINARY_DIR}/attncheckConfigVersion.cmake
  DESTINATION lib/cmake/attncheck COMPONENT development)

# The shared libraries that the command needs, apart from glibc, for a machine that lacks them.
install(CODE [[
  file(GET_RUNTIME_DEPENDENCIES EXECUTABLES "$<TARGET_FILE:attncheck>"
    RESOLVED_DEPENDENCIES_VAR libraries
    PRE_EXCLUDE_REGEXES "^ld-linux" "^lib(c|m|dl|rt|pthread)\\.so")
  file(INSTALL ${libraries} DESTINATION "${CMAKE_INSTALL_PREFIX}/lib/attncheck/runtime"
    FOLLOW_SYMLINK_CHAIN)
  ]] COMPONENT runtime EXCLUDE_FROM_ALL)
