// Compares a model's outputs across calls, because models have no oracle.
#pragma once

#include <string>

#include "properties/model/model_call.h"

namespace attncheck {

// Returns the tolerance between runs of different shapes, relative to the largest element of a
// position's output, or 0 if the dtype is too narrow. docs/masks-and-models.md derives the values.
double get_tolerance(const Case& c, uint32_t output_dtype);

class ModelComparator {
 public:
  explicit ModelComparator(Model& model) : model_(model) {}

  // For runs of the same shape, returns whether any bit differs. If the model declares
  // repeatable=no or key_coupling=yes, returns whether the difference exceeds the tolerance.
  bool has_changed(const Row& before, const Row& after) const;

  // Each method throws Stop if the outputs of a real token differ. `context` ends the message.
  void require_unchanged(const ModelOutputs& before, const ModelOutputs& after, int64_t b,
                         Span positions, const std::string& context);
  void require_close(const Row& expected, const Row& observed, int64_t b, int64_t i,
                     const std::string& context);
  // Compares `batch_outputs` with a run of sequence `b` in a batch of one, without pads.
  void require_same_unbatched(const ModelOutputs& batch_outputs, int64_t b,
                              const std::string& context);

  // Throws Stop with kSkipped if identical calls give different outputs.
  void require_repeatable();

  // The verdict is vacuous if no output was compared.
  Verdict get_verdict() const;

 private:
  [[noreturn]] void fail_if_repeatable(FailureType type, const std::string& message);

  Model& model_;
  int64_t compared_count_ = 0;
  double margin_ = 0;
};

}  // namespace attncheck
