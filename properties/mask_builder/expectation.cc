#include "properties/mask_builder/expectation.h"

#include <algorithm>
#include <map>

#include "base/strings.h"

namespace attncheck {
namespace {

// Maps each option name to its numeric value, or to "" if it has none.
using ExpectationOptions = std::map<std::string, std::string>;

const std::map<std::string, std::string>& get_presets() {
  static const std::map<std::string, std::string> preset_constraints = {
      {"encoder", "causal=0 q_len=kv_len"}, {"decoder", "causal=1"},
      {"causal", "causal=1 padded=0"},      {"past", "causal=1 q_len<kv_len"},
      {"cross", "causal=0 q_len!=kv_len"},  {"prefix-lm", "causal=1 q_len=kv_len"},
      {"seq2seq", "causal=0|q_len=kv_len"}};
  return preset_constraints;
}

ExpectationOptions parse_expectation(const std::string& line) {
  std::vector<std::string> known_names = split_string("window left-pads holes query-pads");
  for (const auto& [name, clauses] : get_presets()) known_names.push_back(name);
  ExpectationOptions options;
  for (const std::string& word : split_string(to_lowercase(strip_quotes(line)), ", \t\r\n")) {
    const size_t equals_index = std::min(word.find('='), word.size());
    const std::string name = word.substr(0, equals_index);
    if (std::ranges::find(known_names, name) == known_names.end())
      throw make_unknown_name_error("mask", name, known_names);
    const std::string& number = options[name] =
        word.substr(std::min(equals_index + 1, word.size()));
    if (equals_index == word.size()) continue;
    if (name != "window" && name != "prefix-lm") throw InputError(name + " takes no number");
    if (number.empty() || number.size() > 4 ||
        number.find_first_not_of("0123456789") != std::string::npos)
      throw InputError(
          format_string("{} needs a non-negative integer below 10000, not '{}'", name, number));
  }
  return options;
}

std::string find_preset(const ExpectationOptions& options) {
  std::vector<std::string> preset_names;
  for (const auto& [name, number] : options) {
    if (get_presets().contains(name)) preset_names.push_back(name);
  }
  if (preset_names.empty() && options.contains("window")) return "encoder";
  if (preset_names.size() == 1) return preset_names[0];
  throw InputError(
      "name one mask: encoder, decoder, causal, past, cross, window, prefix-lm or seq2seq");
}

// Returns the clauses for a size that is either given in `options` or generated and passed to the
// builder as `argument`.
std::string format_size_constraint(const ExpectationOptions& options, const char* option_name,
                                   const char* field_name, const char* argument,
                                   const std::string& takes) {
  const std::string& number = options.at(option_name);
  // Only a sequence longer than the size can detect an incorrect size.
  if (!number.empty())
    return format_string(" {}={} kv_len>{}", field_name, number, std::stoi(number) + 1);
  if (has_word(takes, argument)) return format_string(" {0}>=0 {0}<=kv_len", field_name);
  throw InputError(
      format_string("the builder takes no {}, so say its size: {}=N", argument, option_name));
}

Constraint make_builder_constraint(const ExpectationOptions& options, const std::string& takes) {
  const std::string preset = find_preset(options);
  if (preset == "past" && !has_word(takes, "past"))
    throw InputError("the builder takes no past length");
  if (preset == "seq2seq" && !has_word(takes, "source"))
    throw InputError("the builder does not take a source and a target");
  std::string clauses = get_presets().at(preset);
  clauses += preset == "prefix-lm"
                 ? format_size_constraint(options, "prefix-lm", "prefix", "prefix", takes)
                 : " prefix=0";
  if (options.contains("window")) {
    if (preset == "cross" || preset == "seq2seq") throw InputError(preset + " has no window");
    clauses += format_size_constraint(options, "window", "window_left", "window", takes);
  } else {
    clauses += " window_left=-1";
  }
  clauses += preset == "encoder" ? " window_right=window_left" : " window_right=-1";
  if (!options.contains("left-pads")) clauses += " pad_left=0 q_pad_left=0";
  if (!options.contains("holes") || options.contains("query-pads")) clauses += " holes=0";
  clauses += options.contains("query-pads")
                 ? " q_len!=kv_len|q_pad_right=pad_right q_len!=kv_len|q_pad_left=pad_left "
                   "q_len=kv_len|positional=0|padded=0"
                 : " q_pad_right=0 q_pad_left=0";
  return Constraint(clauses);
}

// The architecture comes from the model's `takes` if it is declared there, or else `expectation`.
Constraint make_model_constraint(const std::string& expectation, const std::string& takes) {
  for (const char* declared_type : {"source", "decoder", "encoder"}) {
    if (!has_word(takes, declared_type)) continue;
    const std::string architecture =
        declared_type == std::string_view("source") ? "seq2seq" : declared_type;
    if (expectation.empty() || expectation == architecture) return {};
    throw InputError(format_string("the model declares the architecture '{}', not '{}'",
                                   architecture, expectation));
  }
  if (expectation == "encoder" || expectation == "decoder")
    return Constraint(expectation == "decoder" ? "causal=1" : "causal=0");
  throw InputError("say whether the model is an encoder or a decoder");
}

}  // namespace

Constraint make_expected_constraint(const std::string& expectation,
                                    const BackendDescription& description) {
  try {
    if (description.target_type == TargetType::kMaskBuilder) {
      const bool is_implied = expectation.empty() && has_word(description.takes, "source");
      return make_builder_constraint(parse_expectation(is_implied ? "seq2seq" : expectation),
                                     description.takes);
    }
    if (description.target_type == TargetType::kModel)
      return make_model_constraint(expectation, description.takes);
    if (expectation.empty()) return {};
    throw InputError("the option applies to mask builders and models, not to a kernel");
  } catch (const InputError& error) {
    throw InputError(format_string("--expect: {}", error.what()));
  }
}

}  // namespace attncheck
