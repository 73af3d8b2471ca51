#include "spec/token.h"

#include <map>

#include "base/strings.h"
#include "spec/constraint.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

constexpr std::string_view kPrefix = "ac1:";
constexpr size_t kMaxTokenLength = 1 << 20;

std::string format_invocation(const TestInvocation& invocation) {
  std::vector<std::string> settings;
  for (const Field& f : get_fields()) {
    if (f.is_stored() && !f.is_default(invocation.c))
      settings.push_back(f.name + "=" + f.format_value(f.get_value(invocation.c)));
  }
  return settings.empty() ? invocation.property
                          : invocation.property + ":" + join_strings(settings, ",");
}

Case parse_case(std::string_view settings) {
  // Ordered by Field::index, so that each field is set before its dependents.
  std::map<size_t, double> values;
  for (const std::string& setting : split_string(settings, ",")) {
    const size_t equals = setting.find('=');
    if (equals == std::string::npos) {
      throw InputError(
          format_string("'{}' has no value; was the token cut short?", setting.substr(0, 80)));
    }
    const Field& f = get_field(setting.substr(0, equals));
    const double value = f.parse_value(setting.substr(equals + 1));
    if (!f.is_stored())
      throw InputError(format_string("{} follows from other fields and cannot be set", f.name));
    if (!f.is_valid_value(value)) {
      throw InputError(format_string("{} is out of range: {} is {} from {} to {}", setting, f.name,
                                     f.integral ? "a whole number" : "a number", f.min, f.max));
    }
    if (!values.emplace(f.index, value).second)
      throw InputError(format_string("{} is set twice", f.name));
  }
  Case c;
  for (const auto& [index, value] : values) get_fields()[index].set_value(c, value);
  if (const Clause* violated = get_well_formed_constraint().find_violated_clause(c)) {
    throw InputError(
        format_string("the case contradicts itself: it needs {}", violated->to_string()));
  }
  if (estimate_memory_bytes(c) > kMemoryLimit) {
    throw InputError(
        format_string("the case needs about {:.0f} GiB of memory, and the limit is {:.0f} GiB",
                      estimate_memory_bytes(c) / (1 << 30), kMemoryLimit / (1 << 30)));
  }
  return c;
}

std::vector<TestInvocation> parse_invocations(std::string_view input) {
  if (input.size() > kMaxTokenLength) throw InputError("it is longer than 1 MiB");
  const std::string word = join_strings(split_string(to_lowercase(strip_quotes(input))), "");
  if (!word.starts_with(kPrefix)) {
    const bool is_newer =
        word.size() > 3 && word.starts_with("ac") && word[2] > '1' && word[2] <= '9';
    throw InputError(is_newer ? "it comes from a newer release of attncheck"
                              : format_string("it must start with '{}'", kPrefix));
  }
  std::vector<TestInvocation> invocations;
  for (const std::string& part : split_string(word.substr(kPrefix.size()), "/")) {
    const size_t colon = std::min(part.find(':'), part.size());
    if (colon == 0) throw InputError("it names no property");
    invocations.push_back(
        {part.substr(0, colon), parse_case(part.substr(std::min(colon + 1, part.size())))});
  }
  if (invocations.empty()) throw InputError("it names no property");
  return invocations;
}

}  // namespace

std::string make_token(const std::vector<TestInvocation>& invocations) {
  std::string token(kPrefix);
  for (const TestInvocation& invocation : invocations)
    token += (&invocation == invocations.data() ? "" : "/") + format_invocation(invocation);
  return token;
}

std::vector<TestInvocation> parse_token(std::string_view input) {
  try {
    return parse_invocations(input);
  } catch (const InputError& error) {
    throw InputError(format_string("bad token: {}", error.what()));
  }
}

}  // namespace attncheck
