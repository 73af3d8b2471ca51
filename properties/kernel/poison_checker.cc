#include "properties/kernel/poison_checker.h"

#include "base/strings.h"
#include "spec/quantization.h"

namespace attncheck {

PoisonChecker::PoisonChecker(Problem problem, Backend& backend)
    : backend_(backend),
      problem_(std::move(problem)),
      poisoned_problem_(problem_),
      baseline_output_(backend.run_problem(problem_)),
      comparison_(backend.get_conventions()) {}

void PoisonChecker::check_poisoned_rows(Stream stream, const RowFilter& is_poisoned_row,
                                        const RowFilter& is_checked_row,
                                        std::string_view row_description, FillMode fill_mode) {
  const bool affects_scores = stream != Stream::kV || problem_.c.latent != Latent::kNone;
  // In this class, a hidden key or another query may set the scale of the int8 codes.
  if (affects_scores && fill_mode == FillMode::kFinite &&
      (baseline_output_.precision & ATTNCHECK_INT8_QK))
    return;
  const InputTensor input(poisoned_problem_, stream);
  const Poisoner poisoner(problem_.c);
  bool has_poisoned_row = false;
  for_each_row(input.codes.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    if (!is_poisoned_row(b, h, i)) return;
    has_poisoned_row = true;
    if (fill_mode == FillMode::kNan) return input.fill_row_with_nan(b, h, i);
    poisoner.poison_row(stream, poisoned_problem_, b, h, i);
  });
  if (!has_poisoned_row) return;
  const bool is_coupled = affects_scores && backend_.get_conventions().key_coupling;
  const char* tensor_name = stream == Stream::kQ ? "Q" : (stream == Stream::kK ? "K" : "V");
  comparison_.compare_outputs(problem_, baseline_output_, poisoned_problem_,
                              backend_.run_problem(poisoned_problem_),
                              is_coupled ? ComparisonMode::kWithinBounds : ComparisonMode::kBitwise,
                              make_identity_row_map(is_checked_row),
                              format_string("with {} in the {} of {}",
                                            fill_mode == FillMode::kNan ? "NaN" : "other numbers",
                                            tensor_name, row_description));
  for (Array Problem::* member :
       {stream == Stream::kQ ? &Problem::q : (stream == Stream::kK ? &Problem::k : &Problem::v),
        &Problem::qv, &Problem::k_descale, &Problem::v_descale})
    poisoned_problem_.*member = problem_.*member;
}

}  // namespace attncheck
