#include "properties/kernel/related_cases.h"

#include "spec/tensor_table.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

// Applies `edit_case` to `c` if `backend` supports the result.
template <class Edit>
void try_edit(Case& c, const Backend& backend, Edit edit_case) {
  Case edited = c;
  edit_case(edited);
  expand_mask_shape(edited);
  if (backend.is_supported(edited)) c = edited;
}

Case change_values(Case c, const Backend&) {
  ++c.seed;
  return c;
}

Case change_scale(Case c, const Backend& backend) {
  try_edit(c, backend, [](Case& e) { e.scale /= 2; });
  return c;
}

Case change_strides(Case c, const Backend& backend) {
  for (Layout Case::* layout : kLayoutFields) {
    try_edit(c, backend, [&](Case& e) {
      e.*layout = e.*layout == Layout::kPadded ? Layout::kBhld : Layout::kPadded;
    });
  }
  return c;
}

Case change_mask(Case c, const Backend& backend) {
  try_edit(c, backend, [](Case& e) { e.causal = !e.causal; });
  try_edit(c, backend,
           [](Case& e) { e.pad_right = e.pad_right > 0 ? e.pad_right - 1 : e.kv_len / 2; });
  try_edit(c, backend, [](Case& e) { e.window_left += e.window_left >= 0 ? 1 : 0; });
  return c;
}

// A longer call leaves more splits and tiles in a workspace than the next call overwrites.
Case double_key_count(Case c, const Backend& backend) {
  try_edit(c, backend, [](Case& e) { e.kv_len *= 2; });
  return c;
}

// Each call differs from the previous one in its values and one parameter. Changing a second
// parameter would evict a single-entry cache and hide that its key omits the first.
constexpr std::pair<Case (*)(Case, const Backend&), const char*> kCaseMutations[] = {
    {change_values, "in a second call of the same shape, with other values"},
    {change_scale, "in a later call of the same shape, with half the scale"},
    {change_mask, "in a later call of the same shape, with another mask"},
    {change_strides, "in a later call of the same shape, with other strides"},
    {double_key_count, "in a later call with twice the keys"}};

}  // namespace

std::vector<RelatedCase> list_related_cases(const Case& c, const Backend& backend) {
  std::vector<RelatedCase> cases;
  Case previous = c;
  for (const auto& [mutate_case, context] : kCaseMutations) {
    Case next = mutate_case(previous, backend);
    if (next == previous) continue;
    next.seed = previous.seed + 1;
    if (!backend.is_allowed(next)) continue;
    previous = next;
    cases.push_back({next, context});
  }
  return cases;
}

}  // namespace attncheck
