# The worker side of the protocol.
add_library(attncheck_channel STATIC workers/channel.cc)
target_link_libraries(attncheck_channel
  PUBLIC attncheck_properties PRIVATE nlohmann_json::nlohmann_json)
# Full optimization of the JSON library's templates would double the build time.
target_compile_options(attncheck_channel PRIVATE -O1)

add_library(attncheck_serve OBJECT workers/serve.cc)
target_link_libraries(attncheck_serve PUBLIC attncheck_channel)

add_executable(attncheck_worker workers/main.cc)
target_link_libraries(attncheck_worker PRIVATE attncheck_serve attncheck_generator)
set_target_properties(attncheck_worker PROPERTIES
  OUTPUT_NAME attncheck-worker RUNTIME_OUTPUT_DIRECTORY ${ATTNCHECK_LIB_DIR})

attncheck_list_sources(sources *.cc known/*.cc workers/*.cc)
list(REMOVE_ITEM sources workers/channel.cc workers/main.cc workers/serve.cc)
add_library(attncheck_engine STATIC ${sources})
target_compile_definitions(attncheck_engine PRIVATE ATTNCHECK_VERSION="${PROJECT_VERSION}")
target_link_libraries(attncheck_engine
  PUBLIC attncheck_generator attncheck_channel PRIVATE nlohmann_json::nlohmann_json)
attncheck_precompile(attncheck_engine <chrono> <deque> <fmt/format.h>)

file(GLOB tests CONFIGURE_DEPENDS *_test.cc)
attncheck_unit_test(engine_test CORE SOURCES ${tests} LIBRARIES attncheck_engine)
