// A libFuzzer target for attncheck's parsers. Each input must either throw InputError or be
// accepted, and an accepted input must round-trip through serialization.
#include <cstdio>
#include <cstdlib>

#include "base/strings.h"
#include "engine/known/ledger.h"
#include "spec/conventions.h"

namespace attncheck {
namespace {

void require_invariant(bool condition, const char* invariant) {
  if (condition) return;
  std::fprintf(stderr, "invariant violated: %s\n", invariant);
  std::abort();
}

template <class Parse>
auto try_parse(Parse parse_input) -> std::optional<decltype(parse_input())> {
  try {
    return parse_input();
  } catch (const InputError&) {
    return std::nullopt;
  }
}

void check_token_parser(const std::string& input) {
  const auto invocations = try_parse([&] { return resolve_token(input); });
  if (invocations)
    require_invariant(parse_token(make_token(*invocations)) == *invocations, "a token round-trips");
}

void check_constraint_parser(const std::string& input) {
  const auto constraint = try_parse([&] { return Constraint(input); });
  if (!constraint) return;
  const Constraint reparsed(constraint->to_string());
  require_invariant(reparsed.to_string() == constraint->to_string(), "a constraint round-trips");
  const auto negation = try_parse([&] { return constraint->make_negation(); });
  for (const Case& c : {Case{}, Case{.batch = 2, .q_len = 3, .kv_len = 128, .causal = true}}) {
    require_invariant(reparsed.is_satisfied_by(c) == constraint->is_satisfied_by(c),
                      "a reparsed constraint is equivalent");
    require_invariant(!negation || negation->is_satisfied_by(c) != constraint->is_satisfied_by(c),
                      "a negation is the complement");
  }
}

void check_ledger_parser(const std::string& input) {
  const auto entries = try_parse([&] { return parse_ledger(input); });
  if (!entries) return;
  for (const KnownFailure& entry : *entries)
    require_invariant(entry.covers_invocation(entry.invocations.back()),
                      "an entry covers its own token");
}

}  // namespace

extern "C" int LLVMFuzzerTestOneInput(const char* data, size_t size) {
  const std::string input(data, size);
  check_token_parser(input);
  check_constraint_parser(input);
  check_ledger_parser(input);
  try_parse([&] {
    Conventions().apply_declarations(input);
    return true;
  });
  return 0;
}

}  // namespace attncheck
