#include "harness/call_form.h"

#include "base/strings.h"
#include "harness/target_type.h"
#include "spec/solver.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

constexpr int kRepairAttempts = 12;

bool is_form_field(const Field& field) {
  static const std::string names =
      "out_dtype mask_dtype spelling fold mask_shape mask_rank shared repeats q_layout k_layout "
      "v_layout out_layout "
      "mask_layout dout_layout dout unaligned spare packed page_size cache_batch_idx append lse "
      "weights grads "
      "dmask dsinks threads num_splits tuning variant seed";
  return field.is_stored() && has_word(names, field.name);
}

// Returns the forms that pass the same values as `c` does.
Constraint make_equivalence_constraint(const Case& c) {
  std::string clauses = has_finite_fill(c) ? "" : "spelling<fill";
  if (c.dense == Dense::kNone) return Constraint(clauses);
  // The mask tensor may gain axes, but not lose them.
  const Field& mask_shape = get_field("mask_shape");
  std::vector<std::string> shapes;
  for (int64_t shape = 0; shape <= c.mask_shape; ++shape) {
    if ((shape & ~c.mask_shape) == 0)
      shapes.push_back(mask_shape.format_value(static_cast<double>(shape)));
  }
  clauses += " mask_shape=" + join_strings(shapes, ",");
  // A narrower dtype would round the bias.
  const Field& mask_dtype = get_field("mask_dtype");
  if (c.bias != Bias::kNone)
    clauses += format_string(" mask_dtype={},{}", mask_dtype.format_value(mask_dtype.get_value(c)),
                             c.mask_dtype == Dtype::kF64 ? "f64" : "f32,f64");
  return Constraint(clauses);
}

}  // namespace

std::string format_form_fields(const Case& c) {
  std::vector<std::string> assignments;
  for (const Field& field : get_fields()) {
    // The seed determines the strides and the page table. Listing it keeps the text nonempty.
    if (is_form_field(field) && (field.role == Role::kSeed || !field.is_default(c)))
      assignments.push_back(
          format_string("{}={}", field.name, field.format_value(field.get_value(c))));
  }
  return join_strings(assignments, " ");
}

void apply_form_fields(Case& c, const std::string& form) {
  for (const Field& field : get_fields()) {
    if (is_form_field(field)) field.store_value(c, field.get_default(c));
  }
  for (const std::string& assignment : split_string(form)) {
    const size_t separator = assignment.find('=');
    const Field& field = get_field(assignment.substr(0, separator));
    const double value = field.parse_value(assignment.substr(separator + 1));
    if (!is_form_field(field) || !field.is_valid_value(value))
      throw InputError(format_string("its form has the invalid entry '{}'", assignment));
    field.store_value(c, value);
  }
}

bool adapt_form(Case& c, const Constraint& supported) {
  if (supported.is_satisfied_by(c)) return true;
  const Constraint space = supported + make_equivalence_constraint(c);
  RepairOptions options{.max_moves = 24};
  for (const Field& field : get_fields()) options.pinned.set(field.index, !is_form_field(field));
  Rng rng(0);
  for (int attempt = 0; attempt < kRepairAttempts; ++attempt) {
    Case repaired = c;
    options.prefer_simplest = attempt == 0;
    if (!repair_case(repaired, space, rng, options)) continue;
    c = repaired;
    return true;
  }
  return false;
}

}  // namespace attncheck
