#include "properties/dropout/mask_readout.h"

#include <algorithm>

#include "properties/kernel/key_markers.h"

namespace attncheck {
namespace {

Array compute_visibility(const Problem& problem) {
  const Case& c = problem.c;
  Array visible(ATTNCHECK_BOOL, {c.batch, c.heads, c.q_len, c.kv_len});
  std::vector<double> row(c.kv_len);
  for_each_row(visible.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    problem.mask.write_bias(b, h, i, {0, c.kv_len}, row.data());
    for (double& bias : row) bias = bias == kHidden ? 0 : 1;
    visible.get_row(b, h, i).store(row.data());
  });
  return visible;
}

class MaskReader {
 public:
  explicit MaskReader(const Array& visible)
      : mask_{Array(ATTNCHECK_BOOL, visible.get_shape()), visible} {}

  // Records the weights of `keys` from `out`.
  void read_output(const Problem& problem, const Array& out, Span keys) {
    for_each_row(out.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
      const auto* visible = static_cast<const uint8_t*>(mask_.visible.get_row(b, h, i).data);
      auto* keep = static_cast<uint8_t*>(mask_.keep.get_row(b, h, i).data);
      const auto denominator = static_cast<double>(
          std::count(visible, visible + problem.c.kv_len, 1) + (problem.c.sinks ? 1 : 0));
      for (int64_t j = keys.begin; j < keys.end; ++j) {
        const double weight = get_row_data(out, b, h, i)[j - keys.begin];
        if (!visible[j] || weight == 0) continue;
        keep[j] = 1;
        mask_.mean_factor += (weight * denominator - mask_.mean_factor) / ++kept_count_;
      }
    });
  }

  const DropoutMask& get_mask() const { return mask_; }

 private:
  DropoutMask mask_;
  double kept_count_ = 0;
};

}  // namespace

Problem make_uniform_problem(Problem problem) {
  problem.q = Array(problem.q.get_dtype(), problem.q.get_shape());
  std::ranges::fill(problem.slopes, 0);
  std::ranges::fill(problem.sinks, 0);
  const Array& dense = problem.mask.dense;
  for_each_row(dense.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    const Row bias = dense.get_row(b, h, i);
    for (int64_t j = 0; j < bias.size; ++j) bias.set(j, bias[j] == kHidden ? kHidden : 0);
  });
  return problem;
}

std::vector<DropoutMask> read_dropout_masks(const Problem& problem, Backend& backend,
                                            int32_t call_count) {
  const Case& c = problem.c;
  Problem probe = make_uniform_problem(problem);
  probe.dout = {};
  const Array visible = compute_visibility(probe);
  std::vector<MaskReader> readers(call_count, MaskReader(visible));
  const auto read_keys = [&](MaskReader& reader, int32_t call, Span keys) {
    probe.dropout_call = call;
    reader.read_output(probe, backend.run_problem(probe).out, keys);
  };
  for (int64_t first = 0; first < c.kv_len; first += c.v_dim) {
    const Span keys{first, std::min(first + c.v_dim, c.kv_len)};
    set_one_hot_values(probe, keys);
    for (int32_t call = 0; call < call_count; ++call) read_keys(readers[call], call, keys);
    if (first > 0) continue;
    MaskReader repeated(visible);
    read_keys(repeated, 0, keys);
    if (repeated.get_mask().keep != readers[0].get_mask().keep)
      abort_property(Status::kSkipped, "the seed does not determine which weights are dropped");
  }
  std::vector<DropoutMask> masks(call_count);
  std::ranges::transform(readers, masks.begin(), &MaskReader::get_mask);
  return masks;
}

}  // namespace attncheck
