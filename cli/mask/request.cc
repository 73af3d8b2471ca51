#include "cli/mask/request.h"

#include <algorithm>

#include "base/strings.h"
#include "spec/fields.h"
#include "spec/recipes.h"
#include "spec/token.h"

namespace attncheck {
namespace {

constexpr int64_t kMaxSequenceLength = 1 << 16;

// Per sequence, a flag for each slot that is 1 for a pad. All sequences have the same length.
using PadFlags = std::vector<std::vector<uint8_t>>;

PadFlags parse_pad_flags(const std::vector<std::string>& lists, int64_t pad_id,
                         const std::string& option_name) {
  PadFlags pads;
  for (const std::string& list : lists) {
    // A nested list such as [[1, 2], [3, 0]] contains two sequences.
    for (const std::string& sequence : split_string(list, "];")) {
      std::vector<uint8_t> is_pad;
      for (const int64_t id : parse_integers(sequence, option_name)) is_pad.push_back(id == pad_id);
      if (!is_pad.empty()) pads.push_back(std::move(is_pad));
    }
  }
  if (pads.empty()) throw InputError(option_name + " contains no token id");
  return pads;
}

// `option_prefix` is "--" or "--source-".
PadFlags make_pad_flags(const SequenceOptions& options, int64_t pad_id,
                        const std::string& option_prefix) {
  if (!options.ids.empty() && !options.lengths.empty())
    throw InputError(format_string("give {0}ids or {0}lengths, not both", option_prefix));
  PadFlags pads;
  if (!options.ids.empty()) pads = parse_pad_flags(options.ids, pad_id, option_prefix + "ids");
  for (const int64_t length : parse_integers(options.lengths, option_prefix + "lengths")) {
    if (length < 0 || length > kMaxSequenceLength)
      throw InputError(
          format_string("{}lengths must be from 0 to {}", option_prefix, kMaxSequenceLength));
    pads.emplace_back(length, 0);
  }
  if (pads.empty()) pads.emplace_back(options.length, 0);
  const int64_t max_length = std::ssize(*std::ranges::max_element(
      pads, {}, [](const std::vector<uint8_t>& sequence) { return sequence.size(); }));
  if (options.length > 0 && options.length < max_length)
    throw InputError(
        format_string("{}length is less than the longest sequence, {}", option_prefix, max_length));
  if (std::max(max_length, options.length) == 0)
    throw InputError(format_string("give {0}length, {0}lengths or {0}ids", option_prefix));
  for (std::vector<uint8_t>& sequence : pads)
    sequence.resize(std::max(max_length, options.length), 1);
  return pads;
}

PositionRules make_position_rules(const MaskRequest& request) {
  const std::string& preset = request.preset_or_token;
  if ((preset == "prefix-lm") != (request.prefix >= 0))
    throw InputError("prefix-lm and --prefix require each other");
  if (preset == "window" && request.window.empty()) throw InputError("window needs --window");
  if (preset == "past" && request.past == 0) throw InputError("past needs --past");
  if (preset == "cross" && (request.past > 0 || !request.window.empty()))
    throw InputError("cross-attention has no past and no window");
  PositionRules rules{.bottom_right = true,
                      .causal = preset == "decoder" || preset == "past" || preset == "prefix-lm",
                      .prefix = std::max<int64_t>(0, request.prefix)};
  if (request.window.empty()) return rules;
  const std::vector<int64_t> window_sizes = parse_integers(request.window, "--window");
  if (window_sizes.empty() || window_sizes.size() > 2 || std::ranges::min(window_sizes) < -1)
    throw InputError("--window is N or LEFT,RIGHT, with -1 for no limit");
  rules.window_left = window_sizes.front();
  rules.window_right = window_sizes.back();
  return rules;
}

void hide_pad_queries(const PadFlags& queries, Mask& mask) {
  mask.dense = Array(ATTNCHECK_F32, {std::ssize(mask.sequences), 1, mask.q_len, 1});
  for_each_row(mask.dense.get_shape(), [&](int64_t b, int64_t, int64_t i) {
    if (queries[b % queries.size()][i] != 0) mask.dense.get_row(b, 0, i).set(0, kHidden);
  });
}

MaskInstance make_preset_instance(const MaskRequest& request) {
  const SequenceOptions& source = request.source;
  const bool is_cross = request.preset_or_token == "cross";
  if (!is_cross && (!source.ids.empty() || !source.lengths.empty() || source.length > 0))
    throw InputError("only cross has a source");
  const PadFlags queries = make_pad_flags(request.target, request.pad_id, "--");
  const PadFlags keys = is_cross ? make_pad_flags(source, request.pad_id, "--source-") : queries;
  const size_t batch_size = std::max(queries.size(), keys.size());
  if (queries.size() != keys.size() && std::min(queries.size(), keys.size()) > 1)
    throw InputError(
        format_string("there are {} targets and {} sources", queries.size(), keys.size()));

  Mask mask{.q_len = std::ssize(queries[0]),
            .kv_len = request.past + std::ssize(keys[0]),
            .rules = make_position_rules(request)};
  // Pads are represented as holes, so that slot positions do not depend on the padding.
  for (size_t b = 0; b < batch_size; ++b) {
    mask.sequences.push_back({{0, mask.q_len}, {0, mask.kv_len}});
    mask.holes.insert(mask.holes.end(), request.past, 0);
    mask.holes.insert(mask.holes.end(), keys[b % keys.size()].begin(), keys[b % keys.size()].end());
  }
  if (request.query_pads) hide_pad_queries(queries, mask);
  Case c{.batch = std::ssize(mask.sequences),
         .q_len = mask.q_len,
         .kv_len = mask.kv_len,
         .head_dim = 16,
         .scale = 0.25,
         .seed = request.seed};
  return {format_string("{} mask, {} x {}", request.preset_or_token,
                        format_count(c.q_len, "query", "queries"), format_count(c.kv_len, "key")),
          c, std::move(mask)};
}

MaskInstance make_case_instance(const MaskRequest& request) {
  const SequenceOptions& target = request.target;
  if (!target.ids.empty() || !target.lengths.empty() || target.length > 0 || request.past > 0 ||
      request.prefix >= 0 || !request.window.empty() || request.query_pads)
    throw InputError("a token has its own lengths and rules; these options go with a preset");
  const std::string argument = strip_quotes(request.preset_or_token);
  const bool is_token = argument.find(':') != std::string::npos;
  const Case c =
      parse_token(is_token ? argument : "ac1:mask:" + join_strings(split_string(argument), ","))
          .back()
          .c;
  return {describe_case(c), c, make_mask(c)};
}

}  // namespace

std::vector<int64_t> parse_integers(const std::string& list, const std::string& option) {
  std::vector<int64_t> numbers;
  for (const std::string& item : split_string(strip_quotes(list), " ,[]()\t\r\n")) {
    const double value = parse_number(item).value_or(0.5);
    if (value != std::floor(value) || std::abs(value) > 1e15)
      throw InputError(format_string("{}: '{}' is not a whole number", option, item.substr(0, 80)));
    numbers.push_back(static_cast<int64_t>(value));
  }
  return numbers;
}

MaskInstance make_mask_instance(const MaskRequest& request) {
  if (request.preset_or_token.find_first_of(":=") != std::string::npos)
    return make_case_instance(request);
  const std::vector<std::string> presets =
      split_string("encoder decoder cross window prefix-lm past");
  if (std::ranges::find(presets, request.preset_or_token) == presets.end())
    throw make_unknown_name_error("mask", request.preset_or_token, presets);
  return make_preset_instance(request);
}

}  // namespace attncheck
