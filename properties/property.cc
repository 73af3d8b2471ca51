#include "properties/property.h"

#include <algorithm>
#include <array>

#include "base/strings.h"
#include "harness/backend.h"

namespace attncheck {

#define PROPERTY(name) extern const Property name;
#include "properties/property_list.inc"
#undef PROPERTY

namespace {

const std::vector<const Property*>& get_all_properties() {
  static const std::vector<const Property*> all = {
#define PROPERTY(name) &(name),
#include "properties/property_list.inc"  // NOLINT(readability-duplicate-include)
#undef PROPERTY
  };
  return all;
}

}  // namespace

const std::vector<const Property*>& get_properties(TargetType target_type) {
  static const auto by_target_type = [] {
    std::array<std::vector<const Property*>, 3> lists;
    for (const Property* p : get_all_properties())
      lists[static_cast<int>(p->target_type)].push_back(p);
    return lists;
  }();
  return by_target_type[static_cast<int>(target_type)];
}

std::vector<const Property*> find_properties_by_name(std::string_view name) {
  std::vector<const Property*> found;
  std::ranges::copy_if(get_all_properties(), std::back_inserter(found),
                       [&](const Property* p) { return p->name == name; });
  if (!found.empty()) return found;
  std::vector<std::string> names;
  for (const Property* p : get_all_properties()) {
    if (std::ranges::find(names, p->name) == names.end()) names.emplace_back(p->name);
  }
  throw make_unknown_name_error("property", name, names);
}

const Property& get_property(std::string_view name, TargetType target_type) {
  for (const Property* p : get_properties(target_type)) {
    if (p->name == name) return *p;
  }
  return *find_properties_by_name(name).front();
}

Constraint make_domain(const Property& property) {
  return Constraint(property.call_mode) + Constraint(property.domain);
}

std::string find_domain_violation(const Property& property, const Case& c) {
  const bool has_single_query =
      property.single_query_domain && Constraint(property.single_query_domain).is_satisfied_by(c);
  const Constraint domain =
      has_single_query ? Constraint(property.call_mode) : make_domain(property);
  const Clause* violated = domain.find_violated_clause(c);
  return violated ? violated->to_string() : "";
}

Verdict evaluate_property(const Property& property, const Case& c, Backend& backend) {
  if (property.target_type != backend.capabilities.description.target_type) {
    return {.status = Status::kUnsupported,
            .message = format_string("{} is a property of {}s", property.name,
                                     get_target_type_name(property.target_type))};
  }
  if (const Clause* violated = backend.capabilities.supported.find_violated_clause(c)) {
    return {.status = Status::kUnsupported,
            .message = "the backend needs " + violated->to_string()};
  }
  Verdict verdict;
  backend.path.clear();
  backend.call_note.clear();
  backend.last_call = c;
  backend.reported_precision = 0;
  backend.compile_seconds = 0;
  try {
    verdict = property.check_case(c, backend);
  } catch (PropertyAbort& stopped) {
    verdict = std::move(stopped.verdict);
  } catch (const std::bad_alloc&) {
    verdict = {.status = Status::kSkipped, .message = "the suite could not allocate its tensors"};
  }
  if (verdict.is_failed() && !backend.call_note.empty())
    verdict.message += " (" + backend.call_note + ")";
  verdict.stated_precision = backend.reported_precision;
  verdict.compile_seconds = backend.compile_seconds;
  verdict.path = backend.path;
  verdict.last_call = backend.last_call;
  return verdict;
}

}  // namespace attncheck
