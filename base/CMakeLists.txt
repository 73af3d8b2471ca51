add_library(attncheck_base STATIC
  cancellation.cc files.cc fork_server.cc
  interrupt.cc output_capture.cc printable.cc process.cc process_tree.cc
  strings.cc)
target_include_directories(attncheck_base PUBLIC $<BUILD_INTERFACE:${PROJECT_SOURCE_DIR}>)
target_link_libraries(attncheck_base
  PUBLIC fmt::fmt-header-only Threads::Threads PRIVATE nlohmann_json::nlohmann_json)
attncheck_precompile(attncheck_base <fmt/format.h>)
