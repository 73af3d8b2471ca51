// Properties that check which keys are visible in a builder's mask.
#include "base/strings.h"
#include "properties/mask_builder/decoded_mask.h"
#include "properties/mask_builder/explanation.h"

namespace attncheck {
namespace {

// Compares the cells that satisfy `is_selected` with the expected mask, in the checked rows.
template <class Predicate>
Verdict compare_cells(const Case& c, Backend& backend, Predicate is_selected) {
  const DecodedMask decoded_mask(c, backend);
  const BuilderResult& builder_result = decoded_mask.get_builder_result();
  int64_t compared_count = 0;
  decoded_mask.for_each_cell([&](int64_t b, int64_t h, int64_t i, int64_t j) {
    if (!builder_result.is_checked_row(b, i) || !is_selected(builder_result, b, i, j)) return;
    ++compared_count;
    const bool expected = builder_result.mask.is_visible(b, h, i, j);
    if (decoded_mask.is_visible(b, h, i, j) == expected) return;
    fail_property(FailureType::kWrongCell,
                  format_string("in sequence {}, query {} {} key {}{}", b, i,
                                expected ? "does not see" : "sees", j,
                                builder_result.keys.is_real(b, j) ? "" : ", a pad"));
  });
  if (compared_count == 0) abort_property(Status::kVacuous, "no real query has such a key");
  return {};
}

Verdict check_matches_oracle(const Case& c, Backend& backend) {
  return compare_cells(c, backend,
                       [](const BuilderResult&, int64_t, int64_t, int64_t) { return true; });
}

Verdict check_no_pad(const Case& c, Backend& backend) {
  return compare_cells(c, backend,
                       [](const BuilderResult& builder_result, int64_t b, int64_t, int64_t j) {
                         return !builder_result.keys.is_real(b, j);
                       });
}

Verdict check_no_future(const Case& c, Backend& backend) {
  return compare_cells(
      c, backend, [](const BuilderResult& builder_result, int64_t b, int64_t i, int64_t j) {
        return j > builder_result.mask.get_query_position(b, i) &&
               builder_result.keys.is_real(b, j) && !builder_result.mask.is_visible(b, 0, i, j);
      });
}

constexpr Property make_builder_property(const char* name, const char* claim, const char* domain,
                                         Verdict (*check_case)(const Case&, Backend&)) {
  return {.name = name,
          .claim = claim,
          .domain = domain,
          .check_case = check_case,
          .tier = Tier::kCore,
          .case_count = 200,
          .calls_per_case = 2,
          .size_distribution = SizeDistribution::kAllSizes,
          .target_type = TargetType::kMaskBuilder,
          .explain_failure = explain_visibility};
}

}  // namespace

extern const Property kMaskMatchesOracle =
    make_builder_property("matches-oracle", "the mask shows exactly the keys that the spec shows",
                          "", check_matches_oracle);
extern const Property kMaskNoPad = make_builder_property(
    "no-pad", "no query sees a pad", "pad_right>0|pad_left>0|holes>0", check_no_pad);
extern const Property kMaskNoFuture = make_builder_property(
    "no-future", "no query sees a later key", "causal=1 q_len>1 prefix<kv_len", check_no_future);

}  // namespace attncheck
