#include "properties/user_calls/problem_shrinker.h"

#include <algorithm>
#include <bit>

#include "harness/call_form.h"
#include "spec/fields.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

// An axis is divided into at most this many blocks, so that a long one costs few calls.
constexpr int64_t kMaxInnerBlocks = 8;

// Steps are powers of two, so they preserve a length's remainder modulo smaller tiles.
int64_t get_first_step(int64_t size) {
  return static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(size - 1)));
}

}  // namespace

ProblemShrinker::ProblemShrinker(Problem problem, const Constraint& supported,
                                 std::function<bool(const Problem&)> is_failing)
    : problem_(std::move(problem)), supported_(supported), is_failing_(std::move(is_failing)) {}

bool ProblemShrinker::try_problem(Problem candidate) {
  if (!adapt_form(candidate.c, supported_) || !is_failing_(candidate)) return false;
  problem_ = std::move(candidate);
  return true;
}

bool ProblemShrinker::try_selection(const Selection& selection) {
  static const Field& scale = get_field("scale");
  Problem candidate = select_problem(problem_, selection);
  // The kernel may compute the default scale itself.
  if (scale.is_default(problem_.c)) candidate.c.scale = scale.get_default(candidate.c);
  return try_problem(std::move(candidate));
}

bool ProblemShrinker::try_removal(std::span<const Axis> axes, int64_t offset, int64_t count,
                                  bool is_from_end) {
  Selection selection(problem_.c);
  for (const Axis axis : axes) {
    Indices& indices = selection.*axis;
    const auto first = is_from_end ? indices.end() - offset - count : indices.begin() + offset;
    indices.erase(first, first + count);
  }
  return try_selection(selection);
}

int64_t ProblemShrinker::get_common_size(std::span<const Axis> axes) const {
  const Selection selection(problem_.c);
  int64_t size = INT64_MAX;
  for (const Axis axis : axes) size = std::min(size, std::ssize(selection.*axis));
  return size;
}

bool ProblemShrinker::trim_ends(std::initializer_list<Axis> axes) {
  const int64_t original_size = get_common_size(axes);
  for (int64_t step = get_first_step(original_size); step > 0; step /= 2) {
    while (step < get_common_size(axes) &&
           (try_removal(axes, 0, step, true) || try_removal(axes, 0, step, false))) {
    }
  }
  return get_common_size(axes) < original_size;
}

bool ProblemShrinker::remove_inner_blocks(std::initializer_list<Axis> axes) {
  const int64_t original_size = get_common_size(axes);
  for (int64_t step = get_first_step(original_size);
       step > 0 && get_common_size(axes) <= step * kMaxInnerBlocks; step /= 2) {
    for (int64_t offset = step; offset + step < get_common_size(axes);) {
      if (!try_removal(axes, offset, step, false)) offset += step;
    }
  }
  return get_common_size(axes) < original_size;
}

void ProblemShrinker::try_short_prefixes() {
  const Case c = problem_.c;
  for (int64_t length = 1; length < 2 * std::max(c.q_len, c.kv_len); length *= 2) {
    Selection selection(c);
    selection.sequences = selection.kv_heads = selection.group_members = {0};
    selection.queries.resize(std::min(length, c.q_len));
    selection.keys.resize(std::min(length, c.kv_len));
    if (try_selection(selection)) return;
  }
}

void ProblemShrinker::shrink_batch() {
  if (problem_.c.backward) {
    Problem forward_only = problem_;
    forward_only.c = remove_backward_pass(forward_only.c);
    forward_only.dout = forward_only.dlse = {};
    try_problem(std::move(forward_only));
  }
  for (const Axis axis : {&Selection::sequences, &Selection::kv_heads, &Selection::group_members})
    trim_ends({axis});
}

void ProblemShrinker::trim_lengths() {
  for (bool has_shrunk = true; has_shrunk;) {
    // Removing both keeps the positions of a causal or windowed call.
    trim_ends({&Selection::queries, &Selection::keys});
    has_shrunk = trim_ends({&Selection::queries});
    has_shrunk |= trim_ends({&Selection::keys});
  }
}

void ProblemShrinker::shrink_fully() {
  using S = Selection;
  for (bool has_shrunk = true; has_shrunk;) {
    trim_lengths();
    has_shrunk = false;
    for (const Axis axis : {&S::sequences, &S::kv_heads, &S::group_members})
      has_shrunk |= trim_ends({axis});
    for (const Axis axis : {&S::keys, &S::queries, &S::sequences, &S::kv_heads})
      has_shrunk |= remove_inner_blocks({axis});
    has_shrunk |= remove_inner_blocks({&S::queries, &S::keys});
  }
  // Columns come last, because fewer of them give less evidence of a small error.
  if (trim_ends({&S::columns, &S::v_columns})) trim_lengths();
}

}  // namespace attncheck
