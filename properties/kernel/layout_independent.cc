#include "properties/comparison.h"
#include "properties/property.h"
#include "spec/tensor_table.h"

namespace attncheck {
namespace {

// Resets each layout field of `c` to its default, if `backend` supports the result.
Case reset_layout_fields(Case c, const Backend& backend) {
  for (Layout Case::* layout : kLayoutFields) {
    Case candidate = c;
    candidate.*layout = Layout::kBhld;
    if (backend.is_supported(candidate)) c = candidate;
  }
  for (const char* name : {"unaligned", "spare", "packed", "page_size", "cache_batch_idx"}) {
    const Field& f = get_field(name);
    Case candidate = c;
    f.set_value(candidate, f.get_default(c));
    if (backend.is_supported(candidate)) c = candidate;
  }
  return c;
}

Verdict check_layout_independent(const Case& c, Backend& backend) {
  const Problem original = backend.build_problem(c);
  Problem default_layout = original;
  default_layout.c = reset_layout_fields(c, backend);
  if (default_layout.c == c || !backend.is_allowed(default_layout.c))
    abort_property(Status::kSkipped, "no layout closer to the default satisfies the constraints");
  const Output default_output = backend.run_problem(default_layout);
  Comparison comparison(backend.get_conventions());
  comparison.compare_outputs(default_layout, default_output, original,
                             backend.run_problem(original), ComparisonMode::kWithinBounds,
                             make_identity_row_map(),
                             "after a call with the same values stored plainly");
  return comparison.get_verdict();
}

}  // namespace

extern const Property kLayoutIndependent = {
    .name = "layout-independent",
    .claim = "strides, alignment, packing and paging do not change the answer",
    .domain =
        "with_strides=1|with_inner_strides=1|unaligned=1|packed=1|page_size>0|cache_batch_idx=1",
    .check_case = check_layout_independent,
    .calls_per_case = 2,
    .derives_other_shapes = true};

}  // namespace attncheck
