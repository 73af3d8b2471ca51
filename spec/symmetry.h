// The symmetry of a case with symmetric=1: each head is a copy of a head of a small base problem.
//
// A copy negates some columns of both Q and K, which changes no score, and some columns of V, which
// negates those columns of the output and of its gradient. The base problem's reference therefore
// determines every element, while a kernel that reads another head's data is grossly incorrect.
#pragma once

#include <cstdint>
#include <vector>

#include "spec/problem.h"
#include "spec/tensor_table.h"

namespace attncheck {

struct HeadIndex {
  int64_t b;
  int64_t h;

  bool operator==(const HeadIndex&) const = default;
};

// Returns the case of the base problem, which has symmetric=0 and the lengths of `c`.
Case make_base_case(const Case& c);

// Each `head` indexes the first two axes of the tensor `info`.
class HeadSymmetry {
 public:
  explicit HeadSymmetry(const Case& c) : c_(c), base_(make_base_case(c)) {}

  const Case& get_case() const { return c_; }
  const Case& get_base_case() const { return base_; }
  // Returns the head of the base problem of which `head` is a copy.
  HeadIndex find_base_head(const TensorInfo& info, HeadIndex head) const;
  // Returns the first copy of `base_head` in row-major order. None of its columns is negated.
  HeadIndex find_first_copy(const TensorInfo& info, HeadIndex base_head) const;
  // Returns 1 or -1 for each column of `head`.
  std::vector<double> list_column_signs(const TensorInfo& info, HeadIndex head) const;

  // These take the mask or the problem of the base case, and return that of the full case.
  Mask expand_mask(const Mask& base_mask) const;
  Problem expand_problem(const Problem& base) const;

 private:
  int64_t choose_base_index(int64_t index, int64_t base_count, uint64_t salt) const;
  Array expand_tensor(const TensorInfo& info, const Array& base_values) const;

  Case c_;
  Case base_;
};

}  // namespace attncheck
