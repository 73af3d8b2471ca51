#include "properties/kernel/decoding.h"

#include <algorithm>

#include "base/hash.h"
#include "base/strings.h"
#include "properties/kernel/decoding_schedule.h"
#include "spec/quantization.h"
#include "spec/recipes.h"
#include "spec/select.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

class Decoder {
 public:
  Decoder(const Problem& full, Backend& backend)
      : full_(full), backend_(backend), order_(list_all_sequences(full)) {}

  const std::vector<int64_t>& get_order() const { return order_; }
  void reorder_batch(Rng& rng) {
    std::rotate(order_.begin(), order_.begin() + rng.sample_integer(1, std::ssize(order_) - 1),
                order_.end());
  }

  // Fills the slots after each sequence's end with NaN if the backend receives that length. Uses
  // finite poison otherwise, or if `is_after_rollback`.
  Problem make_call(const DecodingStep& step, bool is_after_rollback) const {
    Problem call = select_step(full_, order_, step);
    const bool uses_nan = !is_after_rollback && !has_materialized_padding(call.c) &&
                          !backend_.get_conventions().nan_in_cache_leaks;
    const bool shares_key_scales = backend_.get_conventions().precision & ATTNCHECK_INT8_QK;
    const Poisoner poisoner(full_.c);
    for_each_row(call.k.get_shape(), [&](int64_t b, int64_t h, int64_t j) {
      if (j < call.mask.sequences[b].keys.end) return;
      for (const Stream stream : {Stream::kK, Stream::kV}) {
        if (uses_nan) {
          InputTensor(call, stream).fill_row_with_nan(b, h, j);
        } else if (!shares_key_scales) {
          poisoner.poison_row(stream, call, b, h, j);
        }
      }
    });
    return call;
  }

  // Runs `step` with different tokens and discards the output, as in speculative decoding.
  void run_draft(const DecodingStep& step) const {
    Problem draft = make_call(step, true);
    Case moderate_case = full_.c;
    moderate_case.poison = Poison::kModerate;
    const Poisoner poisoner(moderate_case);
    for_each_row(draft.k.get_shape(), [&](int64_t b, int64_t h, int64_t j) {
      if (j < get_cached_end(full_.mask.sequences[order_[b]], step.queries.begin)) return;
      poisoner.poison_row(Stream::kK, draft, b, h, j);
      poisoner.poison_row(Stream::kV, draft, b, h, j);
    });
    backend_.run_problem(draft);
  }

 private:
  const Problem& full_;
  Backend& backend_;
  std::vector<int64_t> order_;
};

std::optional<DecodingSchedule> plan_decoding(const Case& c, const CallLimits& limits,
                                              ComparisonMode mode, Rng& rng) {
  std::optional<DecodingSchedule> schedule = plan_mixed_steps(c, limits, rng);
  // A bitwise comparison needs a full pass by the backend itself.
  if (schedule || mode == ComparisonMode::kBitwise) return schedule;
  return plan_equal_steps(c, limits, c.seed % 2 == 0);
}

}  // namespace

bool can_decode(const Case& c, const CallLimits& limits) {
  Rng rng(compute_hash(c.seed, Stream::kProperty));
  return plan_decoding(c, limits, ComparisonMode::kWithinBounds, rng).has_value();
}

Verdict compare_decoding(const Case& c, Backend& backend, ComparisonMode mode) {
  Rng rng(compute_hash(c.seed, Stream::kProperty));
  const std::optional<DecodingSchedule> schedule =
      plan_decoding(c, backend.get_call_limits(), mode, rng);
  if (!schedule) abort_property(Status::kSkipped, kNoDecodingSchedule);
  const Problem full = backend.build_problem(schedule->full);
  const std::optional<Output> full_output =
      schedule->full == c ? std::optional(backend.run_problem(full)) : std::nullopt;
  Comparison comparison(backend.get_conventions());
  Decoder decoder(full, backend);
  for (size_t index = 0; index < schedule->steps.size(); ++index) {
    const DecodingStep& step = schedule->steps[index];
    const bool is_after_rollback = schedule->draft && index == 1;
    if (is_after_rollback) decoder.run_draft(*schedule->draft);
    if (c.reorder && index > 0) decoder.reorder_batch(rng);
    const Problem call = decoder.make_call(step, is_after_rollback);
    const Output output = backend.run_problem(call);
    const auto [begin, end] = step.queries;
    const std::string context =
        format_string("in cached call {} of {} ({}, {} in K)", index + 1, schedule->steps.size(),
                      end - begin == 1 ? format_string("query {}", begin)
                                       : format_string("queries {} to {}", begin, end - 1),
                      format_count(call.c.kv_len, "slot"));
    if (!full_output) {
      // The oracle's output for a step equals the corresponding rows of its causal full pass.
      comparison.compare_with_oracle(call, output, context);
      continue;
    }
    const RowMap map_to_full = [&](int64_t b, int64_t, int64_t i) {
      return RowIndex{decoder.get_order()[b], step.queries.begin + i};
    };
    comparison.compare_outputs(full, *full_output, call, output, mode, map_to_full,
                               "after the full pass, " + context);
  }
  return comparison.get_verdict();
}

}  // namespace attncheck
