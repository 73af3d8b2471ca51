// Base classes for kernels whose fault is in the backward pass or in dropout.
#pragma once

#include "impl/faulty/fault.h"
#include "impl/variants/training_steps.h"

namespace attncheck::catalog {

// Registers K as a fault of the backward pass.
template <class K>
struct BackwardFault : RegisteredKernel<K> {
  BackwardFault(const char* name, const char* description, const KernelOptions& options = {})
      : RegisteredKernel<K>(kBackwardKind, name, description, options) {}
};

// A kernel whose backward pass corrupts its arguments and then computes correctly.
template <void (*CorruptArguments)(attncheck_call&)>
struct BackwardArgumentFault : TrainingKernel {
  void differentiate_batch() override {
    CorruptArguments(call);
    TrainingKernel::differentiate_batch();
  }
  Row get_query_row(const attncheck_tensor& tensor, int64_t i) override {
    const Row result = TrainingKernel::get_query_row(tensor, i);
    const bool is_input = call.is_backward && (&tensor == &call.dout || &tensor == &call.out);
    return is_input ? zero_if_out_of_bounds(tensor, result) : result;
  }
};

// A kernel whose backward pass gives a query the keys that get_faulty_keys() returns.
struct BackwardVisibilityFault : TrainingKernel {
  virtual Span get_faulty_keys(int64_t i, Span visible) = 0;

  Span get_visible_keys(int64_t i) override {
    const Span visible = TrainingKernel::get_visible_keys(i);
    if (!call.is_backward || visible.empty()) return visible;
    return intersect_spans(get_faulty_keys(i, visible), extent.keys);
  }
};

}  // namespace attncheck::catalog
