#include "harness/target_type.h"

#include <algorithm>

#include "base/strings.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

constexpr const char* kSharedFields =
    "batch q_len kv_len dtype causal pad_right pad_left q_pad_right q_pad_left seed ";
// Every sequence has at least one unpadded token.
constexpr const char* kNonEmptySequences =
    "pad_right<kv_len pad_left<kv_len pad_left=0|pad_right=0 "
    "q_pad_right<q_len q_pad_left<q_len q_pad_left=0|q_pad_right=0 ";

// A model's cases that cross a larger window have one sequence, to limit their cost.
constexpr int64_t kMaxBatchedSpan = 256;

// If `takes` lacks `word`, cases must satisfy `fallback_constraint`.
struct Capability {
  const char* word;
  const char* fallback_constraint = "";
};

Constraint require_defaults_except(const std::string& used) {
  Constraint fixed;
  for (const Field& f : get_fields()) {
    if (f.is_stored() && !has_word(used, f.name))
      fixed += Constraint(f.non_default_constraint).make_negation();
  }
  return fixed;
}

Constraint make_capability_constraint(const std::string& takes,
                                      std::initializer_list<Capability> capabilities) {
  std::vector<std::string> known;
  Constraint all(kNonEmptySequences);
  for (const Capability& capability : capabilities) {
    known.emplace_back(capability.word);
    if (!has_word(takes, capability.word)) all += Constraint(capability.fallback_constraint);
  }
  for (const std::string& word : split_string(takes, " ,\t\r\n")) {
    if (std::ranges::find(known, word) == known.end())
      throw make_unknown_name_error("argument", word, known);
  }
  return all;
}

// A case describes one mask. With a position rule it is self-attention with kv_len - q_len past
// tokens. Without one, q_len != kv_len means cross-attention.
Constraint make_builder_case_constraint(const std::string& takes) {
  Constraint cases = require_defaults_except(
      format_string("{} align prefix window_left window_right holes", kSharedFields));
  cases += Constraint(
      "q_len<=kv_len|positional=0 q_len!=kv_len|align=top_left "
      "q_len=kv_len|positional=0|align=bottom_right q_len=kv_len|positional=0|pad_right=0 "
      "q_len=kv_len|positional=0|q_pad_right=0 q_len=kv_len|positional=0|q_pad_left=0 "
      "q_len!=kv_len|q_pad_right=0|q_pad_right=pad_right "
      "q_len!=kv_len|q_pad_left=0|q_pad_left=pad_left");
  cases += make_capability_constraint(
      takes, {{"ids"},
              {"lengths"},
              {"key_mask", "q_len=kv_len|positional=0|padded=0"},
              {"source", "q_len=kv_len|q_pad_right=0 q_len=kv_len|q_pad_left=0"},
              {"pad_id"},
              {"past", "q_len=kv_len|positional=0"},
              {"dtype", "dtype=f32"},
              {"window"},
              {"prefix"}});
  if (has_word(takes, "ids") || has_word(takes, "key_mask")) return cases;
  return cases +
         Constraint(has_word(takes, "lengths") ? "pad_left=0 q_pad_left=0 holes=0" : "padded=0");
}

// In an encoder-decoder, the queries are the target and the keys are the source, and a non-causal
// case checks the encoder's output. Other cases have one sequence: the keys. `poison` puts ordinary
// ids in the pads, and `window_left` marks a case whose sequences are longer than `local_span`.
Constraint make_model_case_constraint(const std::string& takes, int64_t local_span) {
  const bool has_source = has_word(takes, "source");
  const bool decodes = has_source || has_word(takes, "decoder");
  Constraint cases = require_defaults_except(
      format_string("{} weights steps reorder poison variant window_left", kSharedFields));
  cases += Constraint(
      "causal=1|q_len=kv_len causal=1|q_pad_right=0 causal=1|q_pad_left=0 causal=1|steps=1 "
      "steps<=q_len reorder=0|steps>1 reorder=0|batch>1 variant=0|steps>1 "
      "poison=moderate|padded=1");
  cases +=
      Constraint(local_span == 0 ? "window_left<0"
                                 : format_string("window_left=-1,{} window_left<0|real_keys>{}",
                                                 local_span, local_span + 1));
  if (local_span > kMaxBatchedSpan) cases += Constraint("window_left<0|batch=1");
  if (!has_word(takes, "pad_mask")) cases += Constraint("poison=moderate");
  cases +=
      make_capability_constraint(takes, {{"encoder"},
                                         {"decoder"},
                                         {"source", "q_len=kv_len q_pad_right=0 q_pad_left=0"},
                                         {"encoded", decodes ? "causal=1" : ""},
                                         {"pad_mask", has_word(takes, "pad_id") ? "" : "padded=0"},
                                         {"pad_id"},
                                         {"left_pads", "pad_left=0 q_pad_left=0"},
                                         {"cache", "steps=1"},
                                         {"chunks"},
                                         {"reorder", "reorder=0"},
                                         {"weights", "weights=0"},
                                         {"eager"},
                                         {"attention_calls"}});
  return has_word(takes, "encoder") ? cases + Constraint("causal=0") : cases;
}

std::string format_lengths(const Case& c, TargetType target_type) {
  if (c.q_len == c.kv_len) return format_count(c.kv_len, "token");
  if (target_type == TargetType::kMaskBuilder && has_position_rule(c))
    return format_string("{} after a past of {}", format_count(c.q_len, "token"),
                         c.kv_len - c.q_len);
  return format_string("{} over {}", format_count(c.q_len, "target token"),
                       format_count(c.kv_len, "source token"));
}

}  // namespace

const char* get_target_type_name(TargetType target_type) {
  constexpr const char* kNames[] = {"kernel", "mask builder", "model"};
  return kNames[static_cast<int>(target_type)];
}

Constraint make_target_constraint(TargetType target_type, const std::string& takes,
                                  int64_t local_span) {
  return target_type == TargetType::kModel ? make_model_case_constraint(takes, local_span)
                                           : make_builder_case_constraint(takes);
}

std::span<const attncheck_layer> get_model_layers(const attncheck_model& model) {
  if (model.size < offsetof(attncheck_model, layer_count) + sizeof model.layer_count ||
      !model.layers)
    return {};
  return {model.layers, static_cast<size_t>(std::max(model.layer_count, 0))};
}

int64_t get_local_span(const attncheck_model& model) {
  int64_t span = 0;
  for (const attncheck_layer& layer : get_model_layers(model))
    span = std::max({span, layer.min_window, layer.max_window, layer.chunk, int64_t{1}});
  return span;
}

std::string describe_case(const Case& c, TargetType target_type) {
  std::string description = describe_case(c);
  if (target_type == TargetType::kKernel) return description;
  const auto replace_text = [&](std::string_view from, std::string_view to) {
    for (size_t position = 0; (position = description.find(from)) != std::string::npos;)
      description.replace(position, from.size(), to);
  };
  if (target_type == TargetType::kModel) {
    replace_text("query pads", "target pads");
    replace_text("large poison", "ordinary ids in the pads");
    replace_text("kernel variant", "cache variant");
    replace_text(format_string("a window of {} to the left", c.window_left),
                 "longer than the window or chunk");
    replace_text("key pads", c.q_len != c.kv_len || has_query_pads(c) ? "source pads" : "pads");
  }
  // The text after the sizes is the same for every target type.
  const size_t dtype = description.find(", ", description.find(" of size "));
  return format_string("{}, batch {}{}", format_lengths(c, target_type), c.batch,
                       description.substr(dtype));
}

bool has_word(const std::string& words, std::string_view word) {
  const std::vector<std::string> all = split_string(words, " ,\t\r\n");
  return std::ranges::find(all, word) != all.end();
}

}  // namespace attncheck
