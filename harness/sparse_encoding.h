// Encodes a problem's sparse pattern as index lists, a mask of blocks or a mask among draft tokens.
#pragma once

#include "spec/problem.h"

namespace attncheck {

// Returns the values of `indices`, `block_mask` or `tree_mask`, as problem.c.sparse selects.
// `shape` is that tensor's logical shape.
Array encode_sparse_pattern(const Problem& problem, const Shape& shape);

}  // namespace attncheck
