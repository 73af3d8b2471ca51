// A stub for `cuda` in a build without nvcc, so that reports state why the backend is unavailable.
#include "attncheck/backend.h"

extern "C" const attncheck_backend* attncheck_get_backend(const char* name) {
  static const attncheck_backend backend = {
      .size = sizeof backend,
      .abi_version = ATTNCHECK_ABI_VERSION,
      .unavailable = "attncheck was built without nvcc",
  };
  return *name ? nullptr : &backend;
}
