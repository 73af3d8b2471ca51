#include "base/strings.h"
#include "properties/comparison.h"
#include "properties/property.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

Case change_mask_encoding(Case c, MaskEncoding encoding, const Backend& backend) {
  if (c.sparse != Sparse::kNone && encoding != MaskEncoding::kFlags) {
    // The problem keeps its pattern, which the mask tensor now holds.
    c.sparse = Sparse::kNone;
    c.top_k = c.q_block = c.kv_block = 0;
    c.index_order = IndexOrder::kSorted;
    c.large_indices = false;
    c.dense = Dense::kRandom;
  }
  c.spelling = encoding;
  c.fold = MaterializedRules::kAll;
  // A bias is already rounded to mask_dtype, so that dtype must not change.
  if (c.bias == Bias::kNone) c.mask_dtype = c.dtype;
  expand_mask_shape(c);
  Case full = c;
  full.mask_shape = 0;
  full.mask_rank = 4;
  full.mask_layout = Layout::kBhld;
  return backend.is_supported(full) ? full : c;
}

Verdict check_spelling_independent(const Case& c, Backend& backend) {
  const Problem problem = backend.build_problem(c);
  const Output first_output = backend.run_problem(problem);
  Problem reencoded = problem;
  Comparison comparison(backend.get_conventions());
  bool has_compared = false;
  for (const MaskEncoding encoding :
       {MaskEncoding::kFlags, MaskEncoding::kBool, MaskEncoding::kAdditive,
        c.seed % 2 == 0 ? MaskEncoding::kFill : MaskEncoding::kLowest}) {
    reencoded.c = change_mask_encoding(c, encoding, backend);
    if (reencoded.c == c || !backend.is_allowed(reencoded.c)) continue;
    has_compared = true;
    comparison.compare_outputs(
        problem, first_output, reencoded, backend.run_problem(reencoded),
        ComparisonMode::kWithinBounds, make_identity_row_map(),
        format_string("with the whole mask spelled as {}",
                      get_field("spelling").format_value(static_cast<double>(encoding))));
  }
  if (!has_compared)
    abort_property(Status::kSkipped, "no other spelling lies within the constraints");
  return comparison.get_verdict();
}

}  // namespace

extern const Property kSpellingIndependent = {
    .name = "spelling-independent",
    .claim = "flags, boolean and additive spellings of one mask give the same answer",
    .domain = "positional=1|padded=1|dense!=none|sparse!=none packed=0 page_size=0 append=0",
    .check_case = check_spelling_independent,
    .case_count = 400,
    .calls_per_case = 4,
    .derives_other_shapes = true};

}  // namespace attncheck
