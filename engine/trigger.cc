#include "engine/trigger.h"

#include <algorithm>

#include "base/strings.h"
#include "generator/simplifications.h"
#include "properties/property.h"
#include "spec/solver.h"

namespace attncheck {
namespace {

// Returns "name=a,b" for the values of `f` with which `shrunk` fails, or "" if every value fails.
std::string format_failing_values(const Field& f, const TestInvocation& shrunk,
                                  const Constraint& space, const FailurePredicate& is_failing) {
  std::vector<std::string> values;
  bool has_pass = false;
  for (int value = static_cast<int>(f.min); value <= f.max; ++value) {
    TestInvocation other = shrunk;
    f.set_value(other.c, value);
    if (!space.is_satisfied_by(other.c)) continue;
    if (other == shrunk || is_failing(other)) {
      values.push_back(f.format_value(value));
    } else {
      has_pass = true;
    }
  }
  return has_pass ? f.name + "=" + join_strings(values, ",") : "";
}

// Whether `f` is set only because the property's domain requires it.
bool is_required_by_domain(const Field& f, const TestInvocation& shrunk) {
  if (f.name == "steps" || f.name == "rollback" || f.name == "reorder" || f.name == "symmetric")
    return true;
  Case default_case = shrunk.c;
  f.set_value(default_case, f.get_default(default_case));
  return f.name == "scores" && !is_in_domain(get_property(shrunk.property), default_case);
}

constexpr int64_t kMaxTileSize = 2048;
// Most faults need a few keys or queries in order to show, which is no threshold.
constexpr double kMinThreshold = 9;

// The smallest power of two whose multiples pass, while sizes with the failing remainder fail.
std::optional<int64_t> find_tile_size(const Field& size, const TestInvocation& failing,
                                      const Constraint& space,
                                      const InvocationRunner& run_invocation) {
  const auto has_status = [&](int64_t value, Status status) {
    TestInvocation probe = failing;
    size.set_value(probe.c, static_cast<double>(value));
    if (!size.is_valid_value(static_cast<double>(value)) || !space.is_satisfied_by(probe.c))
      return false;
    const std::optional<Verdict> verdict = run_invocation(probe);
    return verdict && verdict->status == status;
  };
  const auto value = static_cast<int64_t>(size.get_value(failing.c));
  for (int64_t tile = 2; tile <= std::min(kMaxTileSize, std::max<int64_t>(128, value)); tile *= 2) {
    if (value % tile == 0) continue;
    const int64_t next = (value / tile + 1) * tile;
    if (!has_status(next, Status::kPassed) || !has_status(next + tile, Status::kPassed) ||
        !has_status(next + 2 * tile, Status::kPassed))
      continue;
    // Otherwise the larger sizes may pass only because the error is smaller there.
    for (const int64_t larger : {value + tile, value + 2 * tile, next + tile - 1}) {
      if (has_status(larger, Status::kFailed)) return tile;
    }
    return std::nullopt;
  }
  return std::nullopt;
}

}  // namespace

Trigger find_trigger(const TestInvocation& shrunk, const Constraint& space,
                     const std::optional<PropertySpace>& empty_rows,
                     const FailurePredicate& is_failing) {
  // Many rules can produce an empty row, and the specific rule is rarely relevant.
  const bool needs_empty_rows = empty_rows && empty_rows->space->is_satisfied_by(shrunk.c) &&
                                is_failing({empty_rows->property, shrunk.c});
  const std::vector<const Field*>& empty_row_fields = get_field("empty_rows").dependency_fields;
  Trigger trigger;
  if (needs_empty_rows) trigger.options = Constraint("empty_rows=1");
  for (const Field* non_default_field : list_non_default_fields(shrunk.c)) {
    const Field& f = *non_default_field;
    if (is_required_by_domain(f, shrunk)) continue;
    if (needs_empty_rows && std::ranges::find(empty_row_fields, &f) != empty_row_fields.end())
      continue;
    if (f.role == Role::kSize) {
      trigger.sizes += Constraint(format_string("{}>={}", f.name, f.get_value(shrunk.c)));
    } else {
      const std::string values = f.integral && f.max > 1 && f.max < 16 && !f.compute_default
                                     ? format_failing_values(f, shrunk, space, is_failing)
                                     : "";
      trigger.options += Constraint(values.empty() ? f.non_default_constraint : values);
    }
  }
  return trigger;
}

Constraint find_tile_conditions(const TestInvocation& failing, const Constraint& space,
                                const InvocationRunner& run_invocation) {
  Constraint conditions;
  for (const char* name : {"kv_len", "q_len", "head_dim"}) {
    const Field& size = get_field(name);
    const std::optional<int64_t> tile = find_tile_size(size, failing, space, run_invocation);
    // With pads, the length that the kernel tiles differs from the tensor's length.
    if (tile)
      conditions += Constraint(
          format_string("{}%{}!=0{}", name, *tile, size.name == "head_dim" ? "" : "|padded=1"));
  }
  return conditions;
}

std::string describe_onset(const TestInvocation& shrunk, const Constraint& space,
                           const InvocationRunner& run_invocation) {
  std::vector<std::string> lines;
  for (const char* name : {"batch", "heads", "group", "q_len", "kv_len", "head_dim"}) {
    const Field& size = get_field(name);
    const double value = size.get_value(shrunk.c);
    TestInvocation smaller = shrunk;
    size.set_value(smaller.c, value - 1);
    if (value < kMinThreshold || !space.is_satisfied_by(smaller.c)) continue;
    const std::optional<Verdict> verdict = run_invocation(smaller);
    if (verdict && verdict->status == Status::kPassed)
      lines.push_back(format_string("at {}={}; this case passes with {}", name, value, value - 1));
  }
  const Constraint tile_conditions = find_tile_conditions(shrunk, space, run_invocation);
  for (const Clause& clause : tile_conditions.get_clauses()) {
    const Atom& atom = clause.atoms[0];
    // Tiles of 2 or 4 also fit a fault that depends on the values by chance.
    if (atom.modulus.number < kMinThreshold - 1) continue;
    lines.push_back(format_string("in a tile's tail: this case passes when {} is a multiple of {}",
                                  atom.field->name, atom.modulus.number));
  }
  return join_strings(lines, "\n");
}

}  // namespace attncheck
