#include "properties/user_calls/saved_names.h"

#include <algorithm>
#include <cmath>
#include <span>

#include "base/strings.h"

namespace attncheck {
namespace {

// The first name of a row is the role.
constexpr const char* kTensorNames[] = {
    "q query queries query_states query_layer xq",
    "k key keys key_states key_layer xk k_cache key_cache",
    "v value values value_states value_layer xv v_cache value_cache",
    "mask attn_mask attention_mask",
    "bias attn_bias attention_bias position_bias",
    "key_padding_mask padding_mask",
    "out o output attn_output",
    "dout do grad_out grad_output grad_o out_grad output_grad d_output dy grad",
    "dlse grad_lse",
    "dq grad_q q_grad grad_query",
    "dk grad_k k_grad grad_key",
    "dv grad_v v_grad grad_value",
    ("kv_end kv_lens k_lens kv_lengths key_lengths lengths seq_lens cache_seqlens context_lens "
     "seqused_k"),
    "q_end q_lens q_lengths query_lengths seqused_q",
    "kv_begin cache_leftpad",
    "q_begin",
    "q_offsets cu_seqlens_q cu_seq_q cu_seqlens qo_indptr query_start_loc",
    "kv_offsets cu_seqlens_k cu_seqlens_kv cu_seq_k cu_seqlens",
    "page_table block_table block_tables",
    "kv_hole",
    "q_document",
    "kv_document",
    "alibi_slopes slopes",
    "sinks s_aux learnable_sink"};
constexpr const char* kScalarNames[] = {"causal is_causal",
                                        "bottom_right",
                                        "scale sm_scale softmax_scale scaling",
                                        "softcap logits_soft_cap",
                                        "window_size window sliding_window",
                                        "window_left window_size_left",
                                        "window_right window_size_right",
                                        "prefix",
                                        "chunk attention_chunk",
                                        "dropout dropout_p",
                                        "layout",
                                        "kv_layout",
                                        "form",
                                        "case"};

// A replay that ignored one of these would judge a different call.
constexpr const char* kUnsupportedNames =
    "k_format v_format q_descale k_descale v_descale latent qv indices block_mask tree_mask rotary "
    "rotary_cos cache_batch_idx k_new";

// Ignores letter case, underscores and a prefix such as "layers.3.".
std::string normalize_name(const std::string& name) {
  std::string normalized = to_lowercase(name.substr(name.find_last_of("./") + 1));
  std::erase(normalized, '_');
  return normalized;
}

std::vector<std::string> list_file_names(const TensorFile& file) {
  std::vector<std::string> names;
  names.reserve(file.tensors.size() + file.metadata.size());
  for (const auto& entry : file.tensors) names.push_back(entry.first);
  for (const auto& entry : file.metadata) names.push_back(entry.first);
  return names;
}

std::string find_name(const std::vector<std::string>& file_names,
                      const std::vector<std::string>& aliases) {
  std::vector<std::string> matches;
  std::ranges::copy_if(file_names, std::back_inserter(matches), [&](const std::string& name) {
    return std::ranges::count(aliases, normalize_name(name), normalize_name) > 0;
  });
  if (matches.size() > 1)
    throw InputError(format_string("{} could each be {}; choose one with --set {}=NAME",
                                   join_strings(matches, " and "), aliases[0], aliases[0]));
  return matches.empty() ? "" : matches[0];
}

}  // namespace

SavedArguments::SavedArguments(TensorFile file, const std::map<std::string, std::string>& overrides)
    : file_(std::move(file)) {
  const std::vector<std::string> file_names = list_file_names(file_);
  std::vector<std::string> known_names;
  const auto assign_role = [&](const char* row, bool is_tensor) {
    const std::vector<std::string> aliases = split_string(row);
    const std::string& role = aliases[0];
    known_names.insert(known_names.end(), aliases.begin(), aliases.end());
    const auto given = std::ranges::find_if(
        overrides, [&](const auto& entry) { return std::ranges::count(aliases, entry.first) > 0; });
    if (given == overrides.end()) {
      if (std::string name = find_name(file_names, aliases); !name.empty())
        names_[role] = std::move(name);
    } else if (!is_tensor) {
      file_.metadata[names_[role] = "--set " + role] = given->second;
    } else if (std::ranges::count(file_names, given->second) > 0) {
      names_[role] = given->second;
    } else if (!given->second.empty()) {
      throw make_unknown_name_error("tensor", given->second, file_names);
    }
  };
  for (const std::string& name : split_string(kUnsupportedNames)) {
    known_names.push_back(name);
    if (!overrides.contains(name) && !find_name(file_names, {name}).empty())
      throw InputError(format_string(
          "a call with {} cannot be replayed from a file; --set {}= ignores it", name, name));
  }
  for (const char* row : kTensorNames) assign_role(row, true);
  for (const char* row : kScalarNames) assign_role(row, false);
  for (const auto& entry : overrides) {
    if (std::ranges::count(known_names, entry.first) == 0)
      throw make_unknown_name_error("argument", entry.first, known_names);
  }
}

const SavedTensor* SavedArguments::find_tensor(const std::string& role) const {
  const auto name = names_.find(role);
  return name != names_.end() && file_.tensors.contains(name->second)
             ? &file_.tensors.at(name->second)
             : nullptr;
}

const SavedTensor& SavedArguments::get_required_tensor(const std::string& role) const {
  if (const SavedTensor* tensor = find_tensor(role)) return *tensor;
  std::string expected;
  for (const char* row : std::span(kTensorNames, 3))
    expected += format_string("\n  for {}: {}", row[0], join_strings(split_string(row), ", "));
  std::vector<std::string> names = list_file_names(file_);
  constexpr size_t kMaxListedNames = 20;
  if (names.size() > kMaxListedNames) {
    names.resize(kMaxListedNames);
    names.emplace_back("...");
  }
  throw InputError(
      format_string("it has no tensor for {}; name one with --set {}=NAME. These names were looked "
                    "for:{}\nThe file has: {}",
                    role, role, expected, names.empty() ? "nothing" : join_strings(names, ", ")));
}

std::string SavedArguments::get_text(const std::string& role) const {
  const auto name = names_.find(role);
  return name != names_.end() && file_.metadata.contains(name->second)
             ? file_.metadata.at(name->second)
             : "";
}

std::vector<double> SavedArguments::get_numbers(const std::string& role) const {
  if (const SavedTensor* tensor = find_tensor(role)) return tensor->list_elements();
  std::vector<double> numbers;
  for (const std::string& word :
       split_string(to_lowercase(strip_quotes(get_text(role))), " \t\r\n,()[]")) {
    if (word == "none" || word == "null") {
      if (role == "window_size") numbers.push_back(-1);
    } else if (word == "true" || word == "yes" || word == "false" || word == "no") {
      numbers.push_back(word == "true" || word == "yes");
    } else if (const std::optional<double> number = parse_number(word)) {
      numbers.push_back(*number);
    } else {
      throw InputError(format_string("{} is '{}'; expected a number or a boolean", get_name(role),
                                     get_text(role)));
    }
  }
  return numbers;
}

std::optional<double> SavedArguments::get_number(const std::string& role) const {
  const std::vector<double> numbers = get_numbers(role);
  if (numbers.empty()) return std::nullopt;
  if (numbers.size() > 1 || !(std::abs(numbers[0]) <= INT32_MAX))
    throw InputError(format_string("{} must be one finite number", get_name(role)));
  return numbers[0];
}

std::vector<std::string> SavedArguments::list_ignored_names() const {
  if (!get_text("case").empty()) return {};
  std::vector<std::string> names = list_file_names(file_);
  std::erase_if(names, [&](const std::string& name) {
    return name.ends_with("_strides") || name == "format" || name == "enable_gqa" ||
           name.starts_with("max_seqlen") ||
           std::ranges::any_of(names_, [&](const auto& entry) { return entry.second == name; });
  });
  return names;
}

}  // namespace attncheck
