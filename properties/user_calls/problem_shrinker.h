// Shrinks a failing problem whose values are given, by dropping parts of its tensors.
#pragma once

#include <functional>
#include <span>

#include "properties/user_calls/selection.h"
#include "spec/constraint.h"

namespace attncheck {

class ProblemShrinker {
 public:
  // `is_failing` is called only with problems that satisfy `supported`.
  ProblemShrinker(Problem problem, const Constraint& supported,
                  std::function<bool(const Problem&)> is_failing);

  // Tries the first slots of one head, shortest first. It needs only one failing call, which
  // matters if each costs a timeout or a new process.
  void try_short_prefixes();
  // Drops the backward pass, sequences and heads.
  void shrink_batch();
  // Drops queries, keys and columns too.
  void shrink_fully();

  const Problem& get_problem() const { return problem_; }

 private:
  using Axis = Indices Selection::*;

  bool try_problem(Problem candidate);
  bool try_selection(const Selection& selection);
  // Removes the same range from each of `axes`. It is counted from their ends if `is_from_end`.
  bool try_removal(std::span<const Axis> axes, int64_t offset, int64_t count, bool is_from_end);
  int64_t get_common_size(std::span<const Axis> axes) const;
  // Each returns whether the problem has become smaller.
  bool trim_ends(std::initializer_list<Axis> axes);
  bool remove_inner_blocks(std::initializer_list<Axis> axes);
  void trim_lengths();

  Problem problem_;
  const Constraint& supported_;
  std::function<bool(const Problem&)> is_failing_;
};

}  // namespace attncheck
