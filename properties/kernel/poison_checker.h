// Shared by the properties that poison masked data and check that the output is unchanged.
#pragma once

#include <string_view>

#include "properties/comparison.h"
#include "spec/recipes.h"

namespace attncheck {

// Runs a problem once unmodified, then once per poisoned input. Shapes, strides and thread counts
// are fixed, so the checked rows must be bitwise identical.
class PoisonChecker {
 public:
  PoisonChecker(Problem problem, Backend& backend);
  PoisonChecker(const Case& c, Backend& backend)
      : PoisonChecker(backend.build_problem(c), backend) {}

  const Problem& get_problem() const { return problem_; }

  enum class FillMode : uint8_t { kFinite, kNan };

  // Poisons the rows of Q, K or V (`stream`) that `is_poisoned_row` selects, if any, and compares
  // the output rows that `is_checked_row` selects. `row_description` is for messages: "pad keys".
  void check_poisoned_rows(Stream stream, const RowFilter& is_poisoned_row,
                           const RowFilter& is_checked_row, std::string_view row_description,
                           FillMode fill_mode = FillMode::kFinite);

  // Compares the output of the unmodified problem with the oracle.
  void compare_with_oracle(std::string_view context) {
    comparison_.compare_with_oracle(problem_, baseline_output_, context);
  }

  Verdict get_verdict() const { return comparison_.get_verdict(); }

 private:
  Backend& backend_;
  Problem problem_;
  Problem poisoned_problem_;
  Output baseline_output_;
  Comparison comparison_;
};

}  // namespace attncheck
