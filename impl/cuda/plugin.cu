// Compiled by nvcc as the backend `cuda`, and by a C++ compiler against emulator/ as `cuda-host`.
#include "launch.cuh"

extern "C" const attncheck_backend* attncheck_get_backend(const char* name) {
  static const attncheck_backend backend = fused::make_backend<fused::run_attention>();
  return *name ? nullptr : &backend;
}
