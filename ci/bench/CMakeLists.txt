# Only ci/benchmark builds these.
add_executable(bench_peer peer.cc peer_call.cc plain_attention.cc protocols.cc)
target_link_libraries(bench_peer PRIVATE attncheck_properties)

add_library(bench_stopwatch MODULE stopwatch.cc)
target_link_libraries(bench_stopwatch PRIVATE attncheck_harness)

find_package(benchmark QUIET)
if(TARGET benchmark::benchmark AND TARGET LibTorch::LibTorch)
  add_executable(bench_oracle oracle_speed.cc)
  target_link_libraries(bench_oracle PRIVATE attncheck_oracle benchmark::benchmark LibTorch::LibTorch)
  # It only calls precompiled code, and compiling ATen's headers with optimization is slow.
  target_compile_options(bench_oracle PRIVATE -O0)
endif()
