#include "spec/conventions.h"

#include <algorithm>

#include "base/strings.h"

namespace attncheck {
namespace {

struct ConventionKey {
  std::string name;
  std::vector<std::string> values;  // the first is the default
  int (*get)(const Conventions&);
  void (*set)(Conventions&, int);
  bool for_kernels;
};

template <auto Member>
ConventionKey make_key(const char* name, const char* values, bool for_kernels = true) {
  return {name, split_string(values),
          [](const Conventions& c) { return static_cast<int>(c.*Member); },
          [](Conventions& c, int value) {
            c.*Member = static_cast<std::remove_reference_t<decltype(c.*Member)>>(value);
          },
          for_kernels};
}

const std::vector<ConventionKey>& get_keys() {
  using C = Conventions;
  static const std::vector<ConventionKey> all = {
      make_key<&C::any_pad_rows>("pad_rows", "zero any"),
      make_key<&C::empty_rows>("empty_rows", "zero nan any"),
      make_key<&C::nan_in_cache_leaks>("nan_in_cache", "harmless leaks"),
      make_key<&C::empty_lse>("empty_lse", "-inf +inf 0"),
      make_key<&C::lse_base_2>("lse_base", "e 2"),
      make_key<&C::signed_alibi>("alibi", "abs signed"),
      make_key<&C::rotates_each_query>("rotary_queries", "first each"),
      make_key<&C::key_coupling>("key_coupling", "no yes"),
      make_key<&C::unrepeatable>("repeatable", "yes no"),
      make_key<&C::polarity>("polarity", "any visible hidden additive", false),
      make_key<&C::broadcasts_3d>("mask_3d", "unsqueezed broadcast", false),
  };
  return all;
}

// A convention whose value is a comma-separated set.
struct SetKey {
  std::string name;
  std::vector<std::string>
      values;  // the empty set, and then the members in the order of their bits
  uint32_t Conventions::* bits;
};

const std::vector<SetKey>& get_set_keys() {
  static const std::vector<SetKey> all = {
      {"precision",
       split_string(
           "wide rounded_q rounded_scores tf32 narrow_accumulator rounded_dp int8_q int8_qk"),
       &Conventions::precision},
      {"unrepeatable", split_string("none dq dk dv dmask dsinks"),
       &Conventions::unrepeatable_gradients}};
  return all;
}

int find_name_index(const std::vector<std::string>& names, const std::string& name,
                    std::string_view what) {
  const auto found = std::ranges::find(names, name);
  if (found == names.end()) throw make_unknown_name_error(what, name, names);
  return static_cast<int>(found - names.begin());
}

void apply_declaration(Conventions& conventions, const std::string& name,
                       const std::string& value) {
  std::vector<std::string> names;
  for (const ConventionKey& key : get_keys()) names.push_back(key.name);
  for (const SetKey& key : get_set_keys()) names.push_back(key.name);
  names.emplace_back("workers");
  const int index = find_name_index(names, name, "convention");
  const auto set_key = std::ranges::find(get_set_keys(), name, &SetKey::name);
  if (set_key != get_set_keys().end()) {
    const char* member_type = name == "precision" ? "precision class" : "gradient";
    conventions.*set_key->bits = 0;
    for (const std::string& word : split_string(value, ","))
      conventions.*set_key->bits |=
          (1U << find_name_index(set_key->values, word, member_type)) >> 1;
  } else if (name == "workers") {
    const double count = parse_number(value).value_or(0);
    if (count < 1 || count > 1024) throw InputError("workers must be from 1 to 1024");
    conventions.workers = static_cast<int>(count);
  } else {
    get_keys()[index].set(conventions,
                          find_name_index(get_keys()[index].values, value, "value of " + name));
  }
}

}  // namespace

void Conventions::apply_declarations(std::string_view declarations) {
  for (const std::string& word : split_string(to_lowercase(strip_quotes(declarations)))) {
    const std::vector<std::string> sides = split_string(word, "=");
    if (sides.size() != 2)
      throw InputError(format_string("cannot read '{}': expected KEY=VALUE", word));
    apply_declaration(*this, sides[0], sides[1]);
  }
}

std::vector<std::string> Conventions::list_declarations() const {
  std::vector<std::string> words;
  for (const ConventionKey& key : get_keys()) {
    if (key.get(*this) != 0) words.push_back(key.name + "=" + key.values[key.get(*this)]);
  }
  for (const SetKey& key : get_set_keys()) {
    std::vector<std::string> members;
    for (size_t bit = 0; bit + 1 < key.values.size(); ++bit) {
      if (this->*key.bits >> bit & 1) members.push_back(key.values[bit + 1]);
    }
    if (!members.empty()) words.push_back(key.name + "=" + join_strings(members, ","));
  }
  if (workers > 0) words.push_back(format_string("workers={}", workers));
  return words;
}

std::vector<std::string> list_candidate_declarations() {
  std::vector<std::string> words = split_string(
      "unrepeatable=dq unrepeatable=dk,dv unrepeatable=dq,dk,dv "
      "unrepeatable=dq,dk,dv,dmask,dsinks");
  for (const ConventionKey& key : get_keys()) {
    if (!key.for_kernels) continue;
    for (size_t i = 1; i < key.values.size(); ++i) words.push_back(key.name + "=" + key.values[i]);
  }
  for (const char* name :
       {"rounded_dp", "rounded_q", "rounded_scores", "tf32", "narrow_accumulator"})
    words.push_back(std::string("precision=") + name);
  // Unfused framework code in a 16-bit dtype needs several precision classes at once.
  words.emplace_back("precision=rounded_q,rounded_scores");
  words.emplace_back("precision=rounded_q,rounded_scores,narrow_accumulator");
  return words;
}

}  // namespace attncheck
