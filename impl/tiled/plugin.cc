// The tiled kernel as a backend: float64 arithmetic if a tensor is float64, otherwise float32.
#include <string>

#include "attncheck/kernel.h"
#include "impl/tiled/serving_kernel.h"

namespace {

void run_attention(const attncheck_call& call, attncheck_reply& reply) {
  for (const attncheck_tensor* tensor : {&call.q, &call.k, &call.v, &call.out}) {
    if (tensor->dtype == ATTNCHECK_F64)
      return attncheck::tiled::ServingKernel<double>().run_attention(call, reply);
  }
  attncheck::tiled::ServingKernel<float>().run_attention(call, reply);
}

const char* get_takes() {
  static const std::string takes =
      std::string(attncheck::tiled::kTrainingArguments) + " " + attncheck::tiled::kServingArguments;
  return takes.c_str();
}

}  // namespace

ATTNCHECK_BACKEND(run_attention, get_takes())
