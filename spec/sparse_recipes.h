// Generates the patterns of sparse attention: top-k lists, blocks and trees of draft tokens.
#pragma once

#include "spec/case.h"
#include "spec/mask.h"

namespace attncheck {

// Returns whether `node` is `descendant` or one of its ancestors, in the tree of `tree_hash`.
bool is_tree_ancestor(uint64_t tree_hash, int64_t node, int64_t descendant);

// In these two, `mask` has the lengths and position rules of `c`, and no dense part.

// Returns the value of Mask::dense.
Array make_sparse_pattern(const Case& c, const Mask& mask);
// Does not build the pattern.
bool has_empty_sparse_row(const Case& c, const Mask& mask);

}  // namespace attncheck
