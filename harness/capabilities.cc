#include "harness/capabilities.h"

#include <algorithm>
#include <set>

#include "base/strings.h"

namespace attncheck {
namespace {

constexpr std::string_view kArgumentPrefix = "with_";
// The expansion of "all". It is frozen, so that existing plugins never receive a new argument.
constexpr const char* kAllArguments =
    "groups v_dim scale mixed_dtypes causal top_left bottom_right prefix window chunk kv_lens "
    "kv_left_pads q_lens q_left_pads holes documents bool_mask additive_mask broadcast_mask "
    "mask_dtype softcap alibi sinks strides inner_strides unaligned packed paged append lse "
    "weights threads";

std::vector<std::string> list_argument_names() {
  std::vector<std::string> words;
  for (const Field& f : get_fields()) {
    if (f.role == Role::kArgument) words.push_back(f.name.substr(kArgumentPrefix.size()));
  }
  return words;
}

std::set<std::string> parse_takes(const std::string& takes) {
  const std::vector<std::string> known = list_argument_names();
  std::set<std::string> accepted_arguments;
  for (const std::string& word : split_string(takes, " ,\t\r\n")) {
    const std::string name = word.substr(word.starts_with('-') ? 1 : 0);
    if (word == "all") {
      accepted_arguments.merge(parse_takes(kAllArguments));
    } else if (std::ranges::find(known, name) == known.end()) {
      throw make_unknown_name_error("argument", name, known);
    } else if (name == word) {
      accepted_arguments.insert(name);
    } else {
      accepted_arguments.erase(name);
    }
  }
  for (const char* rule : {"causal", "window", "chunk", "alibi"}) {
    if (accepted_arguments.contains(rule) && !accepted_arguments.contains("top_left") &&
        !accepted_arguments.contains("bottom_right")) {
      throw InputError(format_string("'{}' also needs top_left, bottom_right or both", rule));
    }
  }
  return accepted_arguments;
}

// Fields that keep their defaults unless a backend takes one of the arguments.
struct OptionalFeature {
  const char* arguments;
  const char* fields;
};
constexpr OptionalFeature kOptionalFeatures[] = {
    {"e4m3 e5m2 int8 mxfp8 q8_0 q4_0",
     "k_format v_format q_format descale descale_values codes quantized with_e4m3 with_e5m2 "
     "with_int8 with_mxfp8 with_q8_0 with_q4_0 with_mixed_formats with_fp8_q with_tensor_descale "
     "with_head_descale with_token_descale"},
    {"v_in_k qv", "latent with_v_in_k with_qv"},
    {"indices block_mask tree_mask",
     "sparse top_k index_order large_indices q_block kv_block with_indices with_large_indices "
     "with_block_mask with_tree_mask"},
    {"rotary_interleaved rotary_half",
     "rotary rotary_dim with_rotary_interleaved with_rotary_half"},
    {"cache_batch_idx", "cache_batch_idx with_cache_batch_idx"}};

// Returns a constraint equivalent to `supported`. The many clauses of each feature that the backend
// does not take are replaced by one for each stored field, which makes generation faster.
Constraint simplify_unused_features(const Constraint& supported,
                                    const std::set<std::string>& accepted_arguments) {
  Constraint defaults;
  std::set<const Field*> constant_fields;
  for (const OptionalFeature& feature : kOptionalFeatures) {
    if (std::ranges::any_of(split_string(feature.arguments), [&](const std::string& word) {
          return accepted_arguments.contains(word);
        }))
      continue;
    for (const std::string& name : split_string(feature.fields)) {
      const Field& f = get_field(name);
      constant_fields.insert(&f);
      if (f.is_stored()) defaults += Constraint(format_string("{}={}", name, f.format_value(0)));
    }
  }
  const auto is_always_true = [&](const Atom& atom) {
    return constant_fields.contains(atom.field) && !atom.modulus.field &&
           std::ranges::none_of(atom.operands, &Operand::field) && atom.is_satisfied_by({});
  };
  Constraint simplified;
  for (const Clause& clause : supported.get_clauses()) {
    if (std::ranges::none_of(clause.atoms, is_always_true)) simplified += Constraint(clause);
  }
  return simplified + defaults;
}

TargetType detect_target_type(const attncheck_backend& backend) {
  // A descriptor from an older header may not contain these fields.
  if (backend.size < offsetof(attncheck_backend, model) + sizeof(void*)) return TargetType::kKernel;
  if (backend.model) return TargetType::kModel;
  return backend.mask_builder ? TargetType::kMaskBuilder : TargetType::kKernel;
}

// A backend must not avoid a contract's cases by asking for fewer.
constexpr double kMinContractEffort = 0.1;
constexpr double kLargeModelEffort = 0.1;

Interface read_interface(const attncheck_backend& backend) {
  Interface interface;
  if (backend.size < offsetof(attncheck_backend, interface) + sizeof backend.interface ||
      !backend.interface)
    return interface;
  for (const std::string& line : split_string(backend.interface, "\n")) {
    const size_t separator = line.find('=');
    if (separator != std::string::npos)
      interface[line.substr(0, separator)] = line.substr(separator + 1);
  }
  return interface;
}

template <class Read>
void run_with_error_context(const char* context, Read read) {
  try {
    read();
  } catch (const InputError& error) {
    throw InputError(format_string("in {}: {}", context, error.what()));
  }
}

}  // namespace

BackendDescription read_description(const attncheck_backend& backend) {
  if (backend.abi_version != ATTNCHECK_ABI_VERSION) {
    throw InputError(format_string(
        "it was built for version {} of the backend interface, and this is version {}",
        backend.abi_version, ATTNCHECK_ABI_VERSION));
  }
  if (backend.size < offsetof(attncheck_backend, run) + sizeof backend.run) {
    throw InputError("its descriptor's size is not sizeof(attncheck_backend)");
  }
  const TargetType target_type = detect_target_type(backend);
  const auto copy_string = [](const char* words) { return std::string(words ? words : ""); };
  const bool has_adapter_fields =
      backend.size >= offsetof(attncheck_backend, copies) + sizeof backend.copies;
  return {copy_string(backend.version),
          copy_string(backend.takes),
          copy_string(backend.supports),
          copy_string(backend.declares),
          copy_string(backend.variants),
          copy_string(backend.unavailable),
          copy_string(backend.catalog),
          backend.effort > 0 && backend.effort < 1 ? backend.effort : 1,
          backend.timeout,
          backend.run != nullptr || target_type != TargetType::kKernel,
          target_type,
          copy_string(has_adapter_fields ? backend.unpassed_parameters : nullptr),
          has_adapter_fields ? backend.copies : 0,
          read_interface(backend),
          target_type == TargetType::kModel ? get_local_span(*backend.model) : 0};
}

BackendDescription Contract::override_description(BackendDescription description) const {
  description.takes = takes;
  description.supports = supports;
  description.declares = declares;
  description.effort = std::max(description.effort, kMinContractEffort);
  return description;
}

BackendCapabilities::BackendCapabilities(BackendDescription from, const std::string& declarations)
    : description(std::move(from)),
      variants(split_string(description.variants)),
      supported(get_well_formed_constraint()) {
  distinct = Constraint(format_string("variant<{}", std::max<size_t>(1, variants.size())));
  run_with_error_context("the backend's 'takes'", [&] {
    if (description.target_type != TargetType::kKernel) {
      supported += make_target_constraint(description.target_type, description.takes,
                                          description.local_span);
      // Long sequences take most of a large model's time.
      if (description.target_type == TargetType::kModel && description.effort <= kLargeModelEffort)
        distinct += Constraint("batch=1|kv_len<=64 batch=1|q_len<=64");
      return;
    }
    const std::set<std::string> accepted_arguments = parse_takes(description.takes);
    for (const std::string& word : list_argument_names()) {
      if (accepted_arguments.contains(word)) continue;
      unsupported_arguments.push_back(word);
      // Tuning arguments do not affect the result, so tokens that set them replay on any backend.
      const bool is_tuning = word == "threads" || word == "num_splits" || word == "tuning";
      (is_tuning ? distinct : supported) +=
          Constraint(format_string("{}{}=0", kArgumentPrefix, word));
    }
    supported = simplify_unused_features(supported, accepted_arguments);
    if (description.copies & ATTNCHECK_COPIES_OUTPUT) distinct += Constraint("out_layout=bhld");
  });
  run_with_error_context("the backend's 'supports'",
                         [&] { supported += Constraint(description.supports); });
  run_with_error_context("the backend's 'declares'",
                         [&] { conventions.apply_declarations(description.declares); });
  run_with_error_context("--declare", [&] { conventions.apply_declarations(declarations); });
}

}  // namespace attncheck
