#include "properties/diagnosis/backward_readout.h"

#include <optional>

#include "oracles/gradient_oracle.h"
#include "properties/gradient/weight_readout.h"
#include "properties/kernel/key_markers.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

constexpr int64_t kMaxQueries = 24;
constexpr int64_t kMaxKeys = 32;
constexpr double kCostBudgetNs = 1e9;

// One training step, whose dv holds the weights of `queries` for one member of each group.
struct RowProbe {
  RowProbe(Problem& problem, int64_t member, Span queries, Backend& backend) {
    std::vector<GroupRow> rows;
    for (int64_t i = queries.begin; i < queries.end; ++i) rows.push_back({member, i});
    set_one_hot_gradient(problem, rows);
    output = backend.run_problem(problem);
    exact = compute_gradient_reference(problem, output.out, output.precision);
  }

  bool is_mismatch(int64_t b, int64_t kv_head, int64_t j, int64_t d) const {
    const double error =
        get_row_data(output.dv, b, kv_head, j)[d] - get_row_data(exact.value.dv, b, kv_head, j)[d];
    const double bound = get_row_data(exact.bound.dv, b, kv_head, j)[d];
    return !std::isinf(bound) && !(std::abs(error) <= bound);
  }

  Output output;
  GradientReference exact;
};

// Returns {sequence, head, query, key}. The last queries are read first, since tails are there.
std::optional<Shape> find_incorrect_weight(Problem& problem, Backend& backend) {
  const Case& c = problem.c;
  double remaining_cost = kCostBudgetNs;
  std::optional<Shape> found;
  for (int64_t end = c.q_len; end > 0; end -= c.v_dim) {
    const Span queries{std::max<int64_t>(0, end - c.v_dim), end};
    for (int64_t member = 0; member < c.group; ++member) {
      remaining_cost -= estimate_cost_ns(c) + 1e6;
      if (found || remaining_cost < 0) return found;
      const RowProbe probe(problem, member, queries, backend);
      for_each_row(probe.output.dv.get_shape(), [&](int64_t b, int64_t kv_head, int64_t j) {
        for (int64_t d = 0; d < queries.size() && !found; ++d) {
          if (probe.is_mismatch(b, kv_head, j, d))
            found = {b, kv_head * c.group + member, queries.begin + d, j};
        }
      });
    }
  }
  return found;
}

void add_forward_weights(Problem problem, Backend& backend, WeightMap& map) {
  problem.dout = {};
  for (int64_t first = 0; first < map.keys; first += problem.c.v_dim) {
    const int64_t count = std::min(problem.c.v_dim, map.keys - first);
    set_one_hot_values(problem, {map.first_key + first, map.first_key + first + count});
    const Array out = backend.run_problem(problem).out;
    for (int64_t i = 0; i < map.queries; ++i) {
      std::copy_n(get_row_data(out, map.sequence, map.head, map.first_query + i), count,
                  &map.expected[i * map.keys + first]);
    }
  }
}

}  // namespace

WeightMap read_backward_weights(Problem problem, Backend& backend) {
  const Case c = problem.c;
  if (!(get_gradient_bits(c) & ATTNCHECK_DV)) return {};
  const std::optional<Shape> mismatch = find_incorrect_weight(problem, backend);
  if (!mismatch) return {};
  const auto [b, h, query, key] = *mismatch;
  const Span queries = make_centered_span(query, c.q_len, kMaxQueries);
  const Span keys = make_centered_span(key, c.kv_len, kMaxKeys);
  const size_t cell_count = queries.size() * keys.size();
  WeightMap map{.sequence = b,
                .head = h,
                .first_query = queries.begin,
                .first_key = keys.begin,
                .queries = queries.size(),
                .keys = keys.size(),
                .expected = std::vector<double>(cell_count),
                .observed = std::vector<double>(cell_count),
                .differs = std::vector<uint8_t>(cell_count),
                .compares_passes = true};
  for (int64_t begin = queries.begin; begin < queries.end; begin += c.v_dim) {
    const Span block{begin, std::min(begin + c.v_dim, queries.end)};
    const RowProbe probe(problem, h % c.group, block, backend);
    for_each_row({1, block.size(), keys.size()}, [&](int64_t, int64_t d, int64_t j) {
      const int64_t cell_index = (begin - queries.begin + d) * keys.size() + j;
      map.observed[cell_index] = get_row_data(probe.output.dv, b, h / c.group, keys.begin + j)[d];
      map.differs[cell_index] = probe.is_mismatch(b, h / c.group, keys.begin + j, d);
    });
  }
  add_forward_weights(problem, backend, map);
  return std::ranges::count(map.differs, 1) > 0 ? map : WeightMap{};
}

}  // namespace attncheck
