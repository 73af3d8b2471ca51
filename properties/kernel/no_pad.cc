#include "properties/kernel/poison_checker.h"
#include "properties/property.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

Verdict check_no_pad(const Case& c, Backend& backend) {
  PoisonChecker checker(c, backend);
  const Mask& mask = checker.get_problem().mask;
  const auto is_pad_key = [&](int64_t b, int64_t, int64_t j) { return mask.is_pad_key(b, j); };
  const auto is_pad_query = [&](int64_t b, int64_t, int64_t i) {
    return !mask.sequences[b].queries.contains(i);
  };
  checker.check_poisoned_rows(Stream::kV, is_pad_key, {}, "pad keys");
  checker.check_poisoned_rows(Stream::kK, is_pad_key, {}, "pad keys");
  checker.check_poisoned_rows(Stream::kQ, is_pad_query, {}, "pad queries");
  // NaN is permitted only in slots beyond a key length that is passed to the backend.
  if (!has_materialized_padding(c) && !backend.get_conventions().nan_in_cache_leaks) {
    const auto is_past_end = [&](int64_t b, int64_t, int64_t j) {
      return j >= mask.sequences[b].keys.end;
    };
    for (const Stream stream : {Stream::kV, Stream::kK}) {
      checker.check_poisoned_rows(stream, is_past_end, {}, "slots past the key length",
                                  PoisonChecker::FillMode::kNan);
    }
  }
  return checker.get_verdict();
}

}  // namespace

extern const Property kNoPad = {
    .name = "no-pad",
    .claim = "what pads hold changes no bit of the output",
    .domain =
        "padded=1 packed=0 shared=none page_size=0|pad_left>0|q_pad_right>0|pad_right<page_size",
    .check_case = check_no_pad,
    .tier = Tier::kCore,
    .case_count = 700,
    .calls_per_case = 4};

}  // namespace attncheck
