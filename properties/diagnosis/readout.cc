#include "properties/diagnosis/readout.h"

#include <algorithm>
#include <optional>

#include "oracles/oracle.h"
#include "properties/kernel/key_markers.h"
#include "spec/quantization.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

constexpr int64_t kMaxQueries = 24;
constexpr int64_t kMaxKeys = 32;
constexpr double kCostBudgetNs = 2e9;

struct ElementIndex {
  int64_t b, h, i, d;
};

// Makes one backend call with markers in V for the range `keys`.
class WeightProbe {
 public:
  // With at most v_dim keys, each key gets its own column, so the output equals their weights.
  WeightProbe(Problem& problem, Span keys, Backend& backend)
      : problem_(problem), conventions_(backend.get_conventions()) {
    if (keys.size() > problem.c.v_dim) {
      mark_keys(problem, keys);
    } else {
      set_one_hot_values(problem, keys);
    }
    output_ = backend.run_problem(problem);
    exact_ = compute_reference(problem, output_.precision);
  }

  double get_observed(ElementIndex index) const {
    return output_.out.get_row(index.b, index.h, index.i)[index.d];
  }
  double get_expected(ElementIndex index) const {
    return exact_.out.get_row(index.b, index.h, index.i)[index.d];
  }

  bool is_mismatch(ElementIndex index) const {
    if (std::abs(get_observed(index) - get_expected(index)) <=
        exact_.bound.get_row(index.b, index.h, index.i)[index.d])
      return false;
    return exact_.visible.get_row(index.b, index.h, index.i)[0] > 0 ||
           (conventions_.empty_rows == EmptyRows::kZero &&
            is_empty_row_specified(problem_, conventions_, index.b, index.i));
  }

  double get_error(ElementIndex index) const {
    return is_mismatch(index) ? compute_weight_error(get_expected(index), get_observed(index)) : 0;
  }

  // Returns the index of the element of `row` with the largest error.
  ElementIndex find_max_error_in_row(ElementIndex row) const {
    ElementIndex max_error_index = row;
    max_error_index.d = 0;
    for (row.d = 1; row.d < problem_.c.v_dim; ++row.d) {
      if (get_error(row) > kErrorDominanceFactor * get_error(max_error_index))
        max_error_index = row;
    }
    return max_error_index;
  }

  std::optional<ElementIndex> find_first_mismatch() const {
    std::optional<ElementIndex> found;
    for_each_row(output_.out.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
      for (int64_t d = 0; d < problem_.c.v_dim && !found; ++d) {
        if (is_mismatch({b, h, i, d})) found = {b, h, i, d};
      }
    });
    return found;
  }

 private:
  const Problem& problem_;
  const Conventions& conventions_;
  Output output_;
  Reference exact_;
};

// Scans `keys` in blocks of `block_size`, then recurses into the block with the largest error. `d`
// of the result is the key index. One incorrect key slightly changes all other weights of its row,
// so the first mismatching block may not contain it.
std::optional<ElementIndex> find_incorrect_weight(
    Problem& problem, Span keys, int64_t block_size, Backend& backend, int64_t& remaining_calls,
    std::optional<ElementIndex> found = std::nullopt) {
  const int64_t column_count = problem.c.v_dim;
  const int64_t reserved_calls = remaining_calls / 2;
  Span max_error_block;
  double max_error = 0;
  for (int64_t begin = keys.begin;
       begin < keys.end && remaining_calls > (max_error > 0 ? reserved_calls : 0);
       begin += block_size) {
    --remaining_calls;
    const Span block{begin, std::min(begin + block_size, keys.end)};
    const WeightProbe probe(problem, block, backend);
    if (!found) found = probe.find_first_mismatch();
    if (!found) continue;
    const ElementIndex index = probe.find_max_error_in_row(*found);
    if (probe.get_error(index) <= kErrorDominanceFactor * max_error) continue;
    max_error = probe.get_error(index);
    max_error_block = block;
    found->d = std::min(begin + index.d, block.end - 1);
  }
  if (max_error_block.size() <= column_count) return found;
  return find_incorrect_weight(problem, max_error_block, std::max(column_count, block_size / 8),
                               backend, remaining_calls, found);
}

}  // namespace

WeightMap read_weights(Problem problem, Backend& backend) {
  const Case c = problem.c;
  auto remaining_calls =
      static_cast<int64_t>(std::min(1000.0, kCostBudgetNs / estimate_cost_ns(c)));
  const int64_t block_size =
      c.v_dim * (c.kv_len <= kMaxKeys
                     ? 1
                     : compute_markers_per_column(c, backend.get_conventions().precision));
  const std::optional<ElementIndex> mismatch =
      find_incorrect_weight(problem, {0, c.kv_len}, block_size, backend, remaining_calls);
  if (!mismatch) return {};

  const Span queries = make_centered_span(mismatch->i, c.q_len, kMaxQueries);
  const Span keys = make_centered_span(mismatch->d, c.kv_len,
                                       std::clamp<int64_t>(remaining_calls * c.v_dim, 5, kMaxKeys));
  const size_t cell_count = queries.size() * keys.size();
  WeightMap map{mismatch->b,
                mismatch->h,
                queries.begin,
                keys.begin,
                queries.size(),
                keys.size(),
                "",
                std::vector<double>(cell_count),
                std::vector<double>(cell_count),
                std::vector<uint8_t>(cell_count)};
  for (int64_t begin = keys.begin; begin < keys.end; begin += c.v_dim) {
    const Span block{begin, std::min(begin + c.v_dim, keys.end)};
    const WeightProbe probe(problem, block, backend);
    for_each_row({1, queries.size(), block.size()}, [&](int64_t, int64_t i, int64_t d) {
      const ElementIndex index{mismatch->b, mismatch->h, queries.begin + i, d};
      const int64_t cell_index = i * keys.size() + begin - keys.begin + d;
      map.expected[cell_index] = probe.get_expected(index);
      map.observed[cell_index] = probe.get_observed(index);
      map.differs[cell_index] = probe.is_mismatch(index);
    });
  }
  return std::ranges::count(map.differs, 1) > 0 ? map : WeightMap{};
}

}  // namespace attncheck
