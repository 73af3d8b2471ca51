attncheck_list_sources(sources *.cc)
add_library(attncheck_fuzz_driver STATIC ${sources})
target_link_libraries(attncheck_fuzz_driver PUBLIC attncheck_engine)
attncheck_precompile(attncheck_fuzz_driver <chrono> <deque> <filesystem> <fmt/format.h>)
