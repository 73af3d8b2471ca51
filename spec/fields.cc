#include "spec/fields.h"

#include <algorithm>
#include <cmath>
#include <map>

#include "base/strings.h"
#include "spec/dtype.h"

namespace attncheck {
namespace {

const std::vector<const Field*>& get_dependent_fields() {
  static const std::vector<const Field*> list = [] {
    std::vector<const Field*> found;
    for (const Field& f : get_fields()) {
      if (f.compute_default) found.push_back(&f);
    }
    return found;
  }();
  return list;
}

bool changes_other_defaults(const Field& f, const std::vector<Field>& fields) {
  if (!f.is_stored() || f.compute_default) return false;
  Case changed;
  f.store_value(changed, f.max);
  return std::ranges::any_of(fields, [&](const Field& other) {
    return other.compute_default && other.compute_default(changed) != other.compute_default({});
  });
}

// Maps the dtype names of array libraries to the names in kDtypeTable.
std::string normalize_value_name(std::string_view word) {
  static const auto kAliases = [] {
    std::map<std::string, std::string_view, std::less<>> aliases;
    for (const DtypeInfo& dtype : kFloatDtypes) {
      for (const std::string& alias : split_string(dtype.aliases)) aliases[alias] = dtype.name;
    }
    return aliases;
  }();
  for (const std::string_view module : {"torch.", "numpy.", "np.", "jnp."}) {
    if (word.starts_with(module)) word.remove_prefix(module.size());
  }
  const auto alias = kAliases.find(word);
  std::string name(alias == kAliases.end() ? word : alias->second);
  std::ranges::replace(name, '-', '_');
  return name;
}

}  // namespace

bool Field::is_valid_value(double value) const {
  return value >= min && value <= max && (!integral || value == std::floor(value));
}

double Field::get_default(const Case& c) const {
  static constexpr Case kDefaults;
  return compute_default ? compute_default(c) : get_value(kDefaults);
}

double Field::generate_value(const Case& c, Rng& rng) const {
  if (sample_value) return std::clamp(sample_value(c, rng), min, max);
  const auto value =
      static_cast<double>(rng.sample_integer(std::llround(min), std::llround(max) - 1));
  return value >= get_default(c) ? value + 1 : value;
}

void Field::set_value(Case& c, double value) const {
  if (!decides_other_defaults) return store_value(c, value);
  const Case before = c;
  store_value(c, value);
  for (const Field* dependent : get_dependent_fields()) {
    if (dependent->is_default(before)) dependent->store_value(c, dependent->compute_default(c));
  }
}

std::string Field::format_value(double value) const {
  if (!value_names.empty() && is_valid_value(value)) return value_names[std::llround(value)];
  return format_string("{}", value);
}

double Field::parse_value(std::string_view word) const {
  const std::string lowercase = to_lowercase(word);
  if (!value_names.empty()) {
    auto found = std::ranges::find(value_names, lowercase);
    if (found == value_names.end())
      found = std::ranges::find(value_names, normalize_value_name(lowercase));
    if (found == value_names.end()) throw make_unknown_name_error(name, word, value_names);
    return static_cast<double>(found - value_names.begin());
  }
  if (min == 0 && max == 1) {
    if (lowercase == "true" || lowercase == "yes" || lowercase == "on") return 1;
    if (lowercase == "false" || lowercase == "no" || lowercase == "off") return 0;
  }
  const std::optional<double> value = parse_number(word);
  if (!value)
    throw InputError(format_string("{} must be a number, not '{}'", name, word.substr(0, 80)));
  return *value + 0.0;  // -0 becomes 0
}

const std::vector<Field>& get_fields() {
  static const std::vector<Field> all = [] {
    std::vector<Field> list = make_stored_fields();
    for (Field& derived : make_derived_fields()) list.push_back(std::move(derived));
    if (list.size() > kMaxFields) throw std::logic_error("raise kMaxFields");
    for (Field& f : list) {
      f.index = &f - list.data();
      if (f.is_stored() && !f.compute_default) {
        const bool is_flag = f.max == 1 && f.value_names.empty();
        f.non_default_constraint =
            f.name + (is_flag ? "=1"
                              : (f.value_names.empty() && f.get_default({}) == f.min ? ">" : "!=") +
                                    f.format_value(f.get_default({})));
      }
      f.decides_other_defaults = changes_other_defaults(f, list);
      for (const std::string& dependency : split_string(f.dependencies)) {
        f.dependency_fields.push_back(
            &list.at(std::ranges::find(list, dependency, &Field::name) - list.begin()));
      }
    }
    return list;
  }();
  return all;
}

const Field* find_field(std::string_view name) {
  const auto found = std::ranges::find(get_fields(), name, &Field::name);
  return found == get_fields().end() ? nullptr : &*found;
}

const Field& get_field(std::string_view name) {
  if (const Field* found = find_field(name)) return *found;
  std::vector<std::string> names;
  for (const Field& f : get_fields()) names.push_back(f.name);
  throw make_unknown_name_error("field", name, names);
}

int64_t sample_length(int64_t low, int64_t high, Rng& rng) {
  const int64_t uniform_length = rng.sample_integer(low, high);
  if (rng.sample_bernoulli(0.25)) return uniform_length;
  const int64_t power = std::bit_floor(static_cast<uint64_t>(std::max<int64_t>(uniform_length, 1)));
  const int64_t tile = std::max<int64_t>(1, power >> rng.sample_choice({0, 0, 0, 1, 2, 3, 4}));
  const int64_t boundary =
      (uniform_length + tile / 2) / tile * tile + rng.sample_choice({-1, 0, 0, 1, 1});
  return boundary < low || boundary > high ? uniform_length : boundary;
}

std::string describe_case(const Case& c) {
  std::vector<std::string> parts = {
      format_string("{} x {}", format_count(c.q_len, "query", "queries"),
                    format_count(c.kv_len, "key")),
      format_string("batch {}", c.batch),
      format_string("{} of size {}", format_count(c.heads, "head"), c.head_dim),
      get_field("dtype").format_value(static_cast<double>(c.dtype))};
  for (const Field& f : get_fields()) {
    if (f.role != Role::kOption || f.name == "dtype" || f.is_default(c)) continue;
    const std::string value = f.format_value(f.get_value(c));
    parts.push_back(format_type_erased(f.description, fmt::make_format_args(value)));
  }
  return join_strings(parts, ", ");
}

}  // namespace attncheck
