// Compares the results of a training step with the oracles, or with those of another step.
#pragma once

#include <string_view>

#include "oracles/gradient_oracle.h"
#include "properties/comparison.h"

namespace attncheck {

// Each comparison throws PropertyAbort on a mismatch. `context` is the prefix of the message.
class GradientComparison {
 public:
  explicit GradientComparison(const Conventions& conventions, ElementLocator locator = {})
      : conventions_(conventions), locator_(std::move(locator)) {}

  // Checks the forward pass and then each gradient. Returns the gradients' reference.
  GradientReference compare_with_oracle(const Problem& problem, const Output& output,
                                        std::string_view context = {});
  // Checks the gradients only.
  void compare_with_reference(const Problem& problem, const Output& output,
                              const GradientReference& exact, std::string_view context = {});

  // Requires that the gradients of `second`, the output for `problem`, have the bits of those of
  // `first`, wherever `exact`, the reference for `first`, has a bound. Those that are declared
  // unrepeatable are compared with `exact` instead, and so are all if `mode` is kWithinBounds.
  void compare_gradients(const Problem& problem, const Output& first, const Output& second,
                         const GradientReference& exact, ComparisonMode mode,
                         std::string_view context);

  // Returns the bits of attncheck_call::gradients that are outside their bounds. It does not throw.
  uint32_t find_incorrect_gradients(const Problem& problem, const Output& output,
                                    const GradientReference& exact) const;

  // Returns a pass, unless nothing was compared or vacuous heads outnumber informative ones.
  Verdict get_verdict() const { return evidence_.get_verdict(margin_); }

 private:
  double compare_tensor(const Problem& problem, const TensorInfo& info, const Output& output,
                        const GradientReference& exact, const Output* earlier_output,
                        std::string_view context) const;

  const Conventions& conventions_;
  ElementLocator locator_;
  EvidenceCounts evidence_;
  double margin_ = 0;
};

}  // namespace attncheck
