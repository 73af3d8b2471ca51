#include "properties/mask_builder/explanation.h"

#include <map>

#include "base/strings.h"
#include "properties/mask_builder/decoded_mask.h"
#include "properties/mask_builder/grid.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

constexpr int64_t kMaxDiagramSize = 10;
constexpr size_t kDiagramWidth = 88;

// The information available to a builder about one query and one key.
struct MaskCell {
  const Case& c;
  bool is_real_key;
  bool is_real_query;
  bool is_in_prefix;
  int32_t key_id;
  int64_t offset;  // key position minus query position

  bool satisfies_causal_rule(int64_t shift = 0) const {
    return !c.causal || is_in_prefix || offset <= shift;
  }
  bool satisfies_window_rule(int64_t extra_width = 0) const {
    return (c.window_left < 0 || -offset <= c.window_left + extra_width) &&
           (c.window_right < 0 || offset <= c.window_right + extra_width);
  }
  bool satisfies_position_rules() const {
    return satisfies_causal_rule() && satisfies_window_rule();
  }
  bool is_real_pair() const { return is_real_key && is_real_query; }
  // Without a position rule, there is no second mask to combine.
  bool satisfies_either_mask() const {
    return is_real_key || (has_position_rule(c) && satisfies_position_rules());
  }
};

struct MaskBugPattern {
  const char* cause;
  bool (*is_visible)(const MaskCell&);
  bool needs_pad_rows = false;  // only pad query rows distinguish it from a later pattern
};

constexpr const char* kSwappedOperatorCause =
    "AND and OR are swapped: a key is hidden only where both masks hide it";
constexpr const char* kMixedPolarityCause =
    "the masks of padding and of position have opposite polarities";

using P = const MaskCell&;
// clang-format off
constexpr MaskBugPattern kMaskBugPatterns[] = {
    {"the padding broadcasts over the wrong axis: it hides pad queries, not pad keys. It must lie along the last axis, as in [B,1,1,L]",
     [](P p) { return p.is_real_query && p.satisfies_position_rules(); }, true},
    {kSwappedOperatorCause, [](P p) { return p.satisfies_either_mask(); }, true},
    {"padding is forgotten: pad keys stay visible", [](P p) { return p.satisfies_position_rules(); }},
    {"query padding is forgotten: pad queries still see keys", [](P p) { return p.is_real_key && p.satisfies_position_rules(); }},
    {"causality is forgotten: later keys stay visible", [](P p) { return p.is_real_pair() && p.satisfies_window_rule(); }},
    {"the window is forgotten", [](P p) { return p.is_real_pair() && p.satisfies_causal_rule(); }},
    {"nothing is hidden: padding and the rule on position are both forgotten", [](P) { return true; }},
    {kSwappedOperatorCause, [](P p) { return p.satisfies_either_mask(); }},
    {"the diagonal is off by one: each query sees the next key", [](P p) { return p.is_real_pair() && p.satisfies_causal_rule(1) && p.satisfies_window_rule(); }},
    {"the diagonal is off by one: no query sees itself", [](P p) { return p.is_real_pair() && p.satisfies_causal_rule(-1) && p.satisfies_window_rule(); }},
    {"the past length is ignored: the diagonal starts at the first key, not after the past",
     [](P p) { return p.is_real_pair() && p.satisfies_causal_rule(p.c.q_len - p.c.kv_len) && p.satisfies_window_rule(); }},
    {"the prefix is forgotten: its tokens do not see each other both ways", [](P p) { return p.is_real_pair() && p.offset <= 0 && p.satisfies_window_rule(); }},
    {"the window is off by one: too narrow, as when its size counts the query itself", [](P p) { return p.is_real_pair() && p.satisfies_causal_rule() && p.satisfies_window_rule(-1); }},
    {"the window is off by one: too wide", [](P p) { return p.is_real_pair() && p.satisfies_causal_rule() && p.satisfies_window_rule(1); }},
    {"the triangle is transposed: queries see later keys, and not earlier ones", [](P p) { return p.is_real_pair() && p.offset >= 0; }},
    {"the pad id is taken to be 0, whatever is passed", [](P p) { return p.key_id != 0 && p.satisfies_position_rules(); }},
    {"the polarity is inverted: the visible keys get the fill", [](P p) { return !(p.is_real_pair() && p.satisfies_position_rules()); }},
    {kMixedPolarityCause, [](P p) { return !p.is_real_key && p.satisfies_position_rules(); }},
    {kMixedPolarityCause, [](P p) { return !p.is_real_key || p.satisfies_position_rules(); }},
    {kMixedPolarityCause, [](P p) { return p.is_real_key && !p.satisfies_position_rules(); }},
    {kMixedPolarityCause, [](P p) { return p.is_real_key || !p.satisfies_position_rules(); }},
};
// clang-format on

bool matches_bug_pattern(const MaskBugPattern& pattern, const DecodedMask& decoded_mask) {
  const BuilderResult& builder_result = decoded_mask.get_builder_result();
  const Case& c = builder_result.c;
  bool is_match = true;
  int64_t real_key_count = 0;
  decoded_mask.for_each_cell([&](int64_t b, int64_t h, int64_t i, int64_t j) {
    const bool is_real_key = builder_result.keys.is_real(b, j);
    real_key_count = (j == 0 ? 0 : real_key_count) + (is_real_key ? 1 : 0);
    if (!builder_result.is_checked_row(b, i) && !pattern.needs_pad_rows) return;
    const MaskCell cell{c,
                        is_real_key,
                        !builder_result.is_pad_query(b, i),
                        is_real_key && real_key_count <= c.prefix,
                        builder_result.keys.get_id(b, j),
                        j - i - (c.kv_len - c.q_len)};
    is_match = is_match && pattern.is_visible(cell) == decoded_mask.is_visible(b, h, i, j);
  });
  return is_match;
}

// On a tiny case many patterns match by chance, so a pattern must also match a larger case, which
// is padded if the builder supports that.
std::string find_bug_pattern(const DecodedMask& decoded_mask, Backend& backend) {
  Case larger = decoded_mask.get_builder_result().c;
  larger.batch = 8;
  const bool has_past = get_mask_role(larger) == MaskRole::kDecoder && larger.kv_len > larger.q_len;
  larger.kv_len += has_past ? 6 : 4;
  larger.q_len += 4;
  if (has_word(backend.capabilities.description.takes, "window")) {
    for (int64_t* side : {&larger.window_left, &larger.window_right}) *side += *side < 0 ? 0 : 2;
  }
  Case padded = larger;
  if (!has_key_pads(padded)) padded.pad_right = 2;
  for (const Case& neighbor : {padded, larger}) {
    if (!backend.is_supported(neighbor)) continue;
    const DecodedMask neighbor_mask(neighbor, backend);
    for (const MaskBugPattern& pattern : kMaskBugPatterns) {
      if (pattern.needs_pad_rows && !has_key_pads(neighbor)) continue;
      if (matches_bug_pattern(pattern, decoded_mask) && matches_bug_pattern(pattern, neighbor_mask))
        return pattern.cause;
    }
  }
  return "";
}

std::string render_mask_diagram(const DecodedMask& decoded_mask, const Shape& center) {
  const BuilderResult& builder_result = decoded_mask.get_builder_result();
  const auto [b, h, query, key] = center;
  const Span rows = make_centered_span(query, builder_result.c.q_len, kMaxDiagramSize);
  const Span columns = make_centered_span(key, builder_result.c.kv_len, kMaxDiagramSize);
  Grid expected_grid{"spec"};
  Grid actual_grid{"builder"};
  std::string ids;
  for (int64_t j = columns.begin; j < columns.end; ++j) {
    expected_grid.column_labels.push_back(format_string("k{}", j));
    ids += format_string(" {}", builder_result.keys.get_id(b, j));
  }
  for (int64_t i = rows.begin; i < rows.end; ++i) {
    expected_grid.row_labels.push_back(format_string("q{}", i));
    for (int64_t j = columns.begin; j < columns.end; ++j) {
      const bool expected = builder_result.mask.is_visible(b, h, i, j);
      const bool observed = decoded_mask.is_visible(b, h, i, j);
      const bool is_checked = builder_result.is_checked_row(b, i);
      expected_grid.cells.push_back(is_checked ? format_string("{:d}", expected) : "-");
      actual_grid.cells.push_back(
          format_string("{:d}{}", observed, is_checked && expected != observed ? "*" : ""));
    }
  }
  actual_grid.column_labels = expected_grid.column_labels;
  actual_grid.row_labels = expected_grid.row_labels;
  return format_string(
             "sequence {}, key ids{}, pad id {}\n1 is visible, '*' is wrong, '-' is not judged\n",
             b, ids, builder_result.pad_id) +
         render_grids({expected_grid, actual_grid}, kDiagramWidth);
}

}  // namespace

std::string get_failure_cause(const Verdict& verdict) {
  static const std::map<FailureType, std::string> causes = {
      {FailureType::kHeadAxis,
       "the mask broadcasts over the wrong axis: its batch lies along the heads, as when a [B,1,L] "
       "mask meets four axes. Make it [B,1,1,L]"},
      {FailureType::kNoPast, "the past length is ignored: the mask has no columns for the past"},
      {FailureType::kTargetKeys,
       "the cross-attention mask is made from the target, not the source"},
      {FailureType::kOneMask,
       "it returns one mask; --expect says which that is: cross, decoder or encoder"},
      {FailureType::kPolarity, "the polarity differs from the declared one"},
      {FailureType::kWeakFill,
       "the fill is too weak: a hidden key with a high score keeps some weight"},
      {FailureType::kFillSign, "the fill has the wrong sign"},
      {FailureType::kNanFill, "the fill makes NaN, as 0 * -inf does"},
      {FailureType::kSumOverflow,
       "two finite fills are added, and their sum overflows; take their minimum"},
      {FailureType::kOverflow, "the fill overflows in the requested dtype; use its finfo.min"}};
  const bool is_overflow =
      verdict.kind.is_error() && verdict.message.find("overflow") != std::string::npos;
  const auto found = causes.find(is_overflow ? FailureType::kOverflow : verdict.kind.type);
  return found == causes.end() ? "" : found->second;
}

Diagnosis explain_visibility(const Case& c, Backend& backend) {
  Diagnosis diagnosis;
  try {
    const DecodedMask decoded_mask(c, backend);
    Shape first_mismatch{c.batch - 1, 0, 0, 0};
    bool has_mismatch = false;
    decoded_mask.for_each_cell([&](int64_t b, int64_t h, int64_t i, int64_t j) {
      if (has_mismatch || !decoded_mask.get_builder_result().is_checked_row(b, i)) return;
      has_mismatch = decoded_mask.is_visible(b, h, i, j) !=
                     decoded_mask.get_builder_result().mask.is_visible(b, h, i, j);
      if (has_mismatch) first_mismatch = {b, h, i, j};
    });
    diagnosis.picture = render_mask_diagram(decoded_mask, first_mismatch);
    if (has_mismatch) diagnosis.cause = find_bug_pattern(decoded_mask, backend);
  } catch (const PropertyAbort& stopped) {
    diagnosis.cause = get_failure_cause(stopped.verdict);
  }
  return diagnosis;
}

}  // namespace attncheck
