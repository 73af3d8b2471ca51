// Compares outputs with the oracle or with each other, and counts informative and vacuous rows.
#pragma once

#include <functional>
#include <optional>
#include <string>
#include <string_view>

#include "harness/backend.h"
#include "oracles/oracle.h"
#include "properties/max_error_tracker.h"
#include "properties/property.h"

namespace attncheck {

// The index of a row: sequence `b`, query `i`. A RowMap maps a row of one output to the
// corresponding row of another, or to nullopt if there is none.
struct RowIndex {
  int64_t b;
  int64_t i;
};
using RowMap = std::function<std::optional<RowIndex>(int64_t b, int64_t h, int64_t i)>;

// Returns a RowMap that maps each row selected by `filter` to the same index.
RowMap make_identity_row_map(RowFilter filter = {});

enum class ComparisonMode : uint8_t { kBitwise, kWithinBounds };

// Skips a property that needs bitwise comparison if `backend` declares repeatable=no.
void require_repeatable(const Backend& backend);

// How much evidence of correctness a row gives when it matches the oracle.
enum class RowEvidence : uint8_t {
  kInformative,  // some exact value exceeds its bound
  kZero,         // every exact value is 0, as in a pad row; no evidence about other rows
  kVacuous       // zeros would be within the bound too
};
RowEvidence classify_row(const Reference& exact, int64_t b, int64_t h, int64_t i);
// `bound_factor` is 2 when two outputs are compared with each other.
RowEvidence classify_values(const double* exact, const double* bound, int64_t size,
                            double bound_factor = 1);

class EvidenceCounts {
 public:
  void count_evidence(RowEvidence evidence) { ++counts_[static_cast<int>(evidence)]; }
  // Returns a pass, unless nothing was counted or kVacuous outnumbers kInformative.
  Verdict get_verdict(double margin) const;

 private:
  std::array<int64_t, 3> counts_{};
};

// Returns a reference that gives the same verdict on `output` as compute_reference(), but evaluates
// the long-row bound only on the rows where it can change that verdict.
Reference compute_reference_for_output(const Problem& problem, const Output& output,
                                       const RowFilter& filter = {});

// Each comparison throws PropertyAbort on a mismatch and reports the element with the largest ratio
// of error to bound. `context` is the prefix of the message.
class Comparison {
 public:
  explicit Comparison(const Conventions& conventions, ElementLocator locator = {})
      : conventions_(conventions), locator_(std::move(locator)) {}

  // Checks `output.out`, and `output.lse` and `output.weights` if they are not empty.
  void compare_with_oracle(const Problem& problem, const Output& output,
                           std::string_view context = {}, const RowFilter& filter = {});
  void compare_with_reference(const Problem& problem, const Output& output, const Reference& exact,
                              std::string_view context = {}, const RowFilter& filter = {});

  // Compares the rows of `second`, the output for `second_problem`, with those of `first`, the
  // output for `problem`. If the backend declares repeatable=no, `mode` is ignored and bounds are
  // used.
  void compare_outputs(const Problem& problem, const Output& first, const Problem& second_problem,
                       const Output& second, ComparisonMode mode, const RowMap& row_map,
                       std::string_view context);

  // Records a row that the property compared itself.
  void count_row(bool is_informative) {
    evidence_.count_evidence(is_informative ? RowEvidence::kInformative : RowEvidence::kVacuous);
  }

  // Returns a pass, unless no row was compared or vacuous rows outnumber informative ones.
  Verdict get_verdict() const { return evidence_.get_verdict(margin_); }

 private:
  void tighten_bounds_for_pair(const Problem& problem, const Output& first, const Output& second,
                               const RowMap& row_map);

  const Conventions& conventions_;
  ElementLocator locator_;
  std::optional<Reference> exact_;  // for compare_outputs(), whose `problem` must not change
  uint32_t exact_precision_ = 0;
  EvidenceCounts evidence_;
  double margin_ = 0;
};

}  // namespace attncheck
