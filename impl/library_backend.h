// Utilities shared by the adapters for third-party libraries.
#pragma once

#include <cstdio>
#include <cstdlib>

#include "attncheck/backend.h"

namespace attncheck {

// Worker processes share the cores, so idle OpenMP threads must not busy-wait. Call this before the
// first parallel region. Variables that the user has set are not overwritten.
inline void disable_openmp_spin_wait() {
  setenv("OMP_WAIT_POLICY", "passive", /*overwrite=*/0);
  setenv("KMP_BLOCKTIME", "0", /*overwrite=*/0);  // ggml would set it to 200 ms.
}

inline void report_path(attncheck_reply& reply, const char* path) {
  std::snprintf(reply.path, sizeof reply.path, "%s", path);
}

}  // namespace attncheck
