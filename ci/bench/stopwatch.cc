// A plugin that times another plugin, so that kernel time can be subtracted from a run's total
// time. The backend is libbench_stopwatch.so:PLUGIN. Each call appends a line with its CPU time in
// seconds to $STOPWATCH_FILE.
#include <cstdio>
#include <cstdlib>
#include <ctime>

#include "harness/backend.h"

namespace {

const attncheck_backend* timed_backend;
std::FILE* timing_file;

int32_t run_timed_call(void* context, const attncheck_call* call, attncheck_reply* reply) {
  const std::clock_t start = std::clock();
  const int32_t status = timed_backend->run(context, call, reply);
  std::fprintf(timing_file, "%f\n", static_cast<double>(std::clock() - start) / CLOCKS_PER_SEC);
  std::fflush(timing_file);  // A worker may be killed when its work is done.
  return status;
}

}  // namespace

extern "C" const attncheck_backend* attncheck_get_backend(const char* name) {
  const char* path = std::getenv("STOPWATCH_FILE");
  timing_file = path && *name ? std::fopen(path, "a") : nullptr;
  if (!timing_file) return nullptr;
  timed_backend = &attncheck::load_plugin(name, "");
  static attncheck_backend backend = *timed_backend;
  backend.run = run_timed_call;
  return &backend;
}
