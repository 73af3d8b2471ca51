#include "engine/known/ledger.h"

#include <algorithm>
#include <nlohmann/json.hpp>

#include "base/files.h"
#include "base/hash.h"
#include "base/json_input.h"
#include "base/strings.h"
#include "properties/property.h"

namespace attncheck {
namespace {

using nlohmann::json;

constexpr int kFormatVersion = 1;

std::string trim_whitespace(const std::string& input) {
  const size_t begin = input.find_first_not_of(" \t\r\n");
  return begin == std::string::npos
             ? ""
             : input.substr(begin, input.find_last_not_of(" \t\r\n") + 1 - begin);
}

KnownFailure parse_entry(const json& object) {
  const std::vector<std::string> keys = {"backend", "property", "constraint",
                                         "reason",  "token",    "kind"};
  if (!object.is_object()) throw InputError("it is not an object");
  for (const auto& item : object.items()) {
    if (std::ranges::find(keys, item.key()) == keys.end())
      throw make_unknown_name_error("key", item.key(), keys);
  }
  const auto get_string = [&](const char* key) {
    if (!object.contains(key) || !object[key].is_string())
      throw InputError(format_string("it needs \"{}\", a string", key));
    return trim_whitespace(object[key]);
  };
  KnownFailure entry{get_string("backend"),
                     {},
                     Constraint(get_string("constraint")),
                     get_string("reason"),
                     resolve_token(get_string("token"))};
  if (object.contains("kind")) entry.kinds = parse_failure_classes(get_string("kind"));
  if (entry.reason.empty() || get_string("property").empty())
    throw InputError("its \"reason\" and \"property\" must not be empty");
  if (get_string("property") != "*") {
    for (const std::string& name : split_string(get_string("property"), ", "))
      entry.properties.emplace_back(get_property(name).name);
  }
  entry.constraint.make_negation();  // Throws if the constraint cannot be negated.
  if (!entry.applies_to_property(entry.invocations.back().property))
    throw InputError("its token is of another property");
  if (const Clause* violated = entry.constraint.find_violated_clause(entry.invocations.back().c)) {
    throw InputError(format_string("its token lies outside its constraint: {} does not hold",
                                   violated->to_string()));
  }
  return entry;
}

json parse_json(const std::string& contents) {
  try {
    return parse_shallow_json(contents);
  } catch (const json::exception& error) {
    throw InputError("it is not JSON: " + format_json_error(error));
  }
}

std::string format_entry(const KnownFailure& entry) {
  nlohmann::ordered_json object = {
      {"backend", entry.backend},
      {"property", entry.properties.empty() ? "*" : join_strings(entry.properties, ", ")},
      {"constraint", entry.constraint.to_string()},
      {"reason", entry.reason},
      {"token", make_token(entry.invocations)}};
  if (!entry.kinds.empty()) object["kind"] = format_failure_classes(entry.kinds);
  return "\n    " +
         join_strings(
             split_string(object.dump(2, ' ', false, json::error_handler_t::replace), "\n"),
             "\n    ");
}

}  // namespace

bool KnownFailure::applies_to_property(const std::string& property) const {
  if (properties.empty() || std::ranges::find(properties, property) != properties.end())
    return true;
  // A fault that is known on small cases is the same fault at a production shape.
  const char* counterpart = get_property(property).small_counterpart;
  return counterpart != nullptr && applies_to_property(counterpart);
}

std::vector<KnownFailure> parse_ledger(const std::string& contents) {
  const json ledger = parse_json(contents);
  if (!ledger.is_object() || !ledger.contains("known") || !ledger["known"].is_array()) {
    throw InputError(R"(expected {"format": 1, "known": [...]})");
  }
  if (ledger.contains("format") && ledger["format"] != kFormatVersion) {
    throw InputError(
        format_string("its \"format\" is {:.40}, and this release reads only format {}",
                      ledger["format"].dump(), kFormatVersion));
  }
  std::vector<KnownFailure> entries;
  for (const json& object : ledger["known"]) {
    try {
      entries.push_back(parse_entry(object));
    } catch (const InputError& error) {
      throw InputError(format_string("entry {}: {}", entries.size() + 1, error.what()));
    }
  }
  return entries;
}

std::string append_entries(const std::string& contents, const std::vector<KnownFailure>& entries) {
  if (entries.empty()) return contents;
  std::vector<std::string> formatted_entries(entries.size());
  std::ranges::transform(entries, formatted_entries.begin(), format_entry);
  json expected = parse_json(contents);
  for (const std::string& entry : formatted_entries)
    expected["known"].push_back(json::parse(entry));
  // A ']' may also occur in a comment or a string, so each candidate is verified by parsing.
  for (size_t end = contents.rfind(']'); end != std::string::npos;
       end = contents.rfind(']', end - 1)) {
    const size_t insert_offset = contents.find_last_not_of(" \t\r\n", end - 1) + 1;
    for (const char* separator : {",", "\n    ,", ""}) {
      std::string candidate =
          format_string("{}{}{}\n  {}", contents.substr(0, insert_offset), separator,
                        join_strings(formatted_entries, ","), contents.substr(end));
      if (json::parse(candidate, nullptr, /*allow_exceptions=*/false, /*ignore_comments=*/true) ==
          expected)
        return candidate;
    }
  }
  throw InputError("cannot find the end of the ledger's \"known\" array");
}

std::string compute_ledger_digest(const std::vector<KnownFailure>& ledger) {
  std::string serialized;
  for (const KnownFailure& entry : ledger) serialized += format_entry(entry);
  return format_string("{:016x}", compute_digest(serialized));
}

std::vector<KnownFailure> load_ledger(const std::string& path) {
  const std::string contents = read_file(path, kMaxLedgerBytes);
  try {
    return parse_ledger(contents);
  } catch (const InputError& error) {
    throw InputError(format_string("bad ledger {}: {}", path, error.what()));
  }
}

std::string get_ledger_name(const std::string& backend,
                            const std::vector<std::string>& bundled_names) {
  // A plugin's directory varies between builds, so only its file name is stored.
  const std::string file_name = backend.substr(backend.rfind('/') + 1);
  const std::string plugin = file_name.substr(0, file_name.rfind(':'));
  return std::ranges::count(bundled_names, plugin) > 0 ? backend : file_name;
}

std::vector<KnownFailure> select_backend_entries(const std::vector<KnownFailure>& ledger,
                                                 const std::string& backend,
                                                 const std::vector<std::string>& bundled_names) {
  const std::string ledger_name = get_ledger_name(backend, bundled_names);
  std::vector<KnownFailure> entries;
  std::ranges::copy_if(ledger, std::back_inserter(entries), [&](const KnownFailure& entry) {
    return entry.backend == backend || entry.backend == "*" || entry.backend == ledger_name;
  });
  if (entries.size() > kMaxEntriesPerBackend) {
    throw InputError(format_string("the ledger has {} entries for it, and the limit is {}",
                                   entries.size(), kMaxEntriesPerBackend));
  }
  return entries;
}

std::vector<TestInvocation> resolve_token(const std::string& token) {
  std::vector<TestInvocation> invocations = parse_token(token);
  for (const TestInvocation& invocation : invocations) {
    const std::vector<const Property*> candidates = find_properties_by_name(invocation.property);
    if (std::ranges::none_of(candidates,
                             [&](const Property* p) { return is_in_domain(*p, invocation.c); }))
      require_in_domain(invocation, candidates.front()->target_type);
  }
  return invocations;
}

void require_in_domain(const TestInvocation& invocation, TargetType target_type) {
  const std::string violation =
      find_domain_violation(get_property(invocation.property, target_type), invocation.c);
  if (!violation.empty())
    throw InputError(format_string("bad token: {} needs {}", invocation.property, violation));
}

}  // namespace attncheck
