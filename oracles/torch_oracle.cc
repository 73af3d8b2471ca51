#include "oracles/torch_oracle.h"

#include <ATen/ops/arange.h>
#include <ATen/ops/cat.h>
#include <ATen/ops/from_blob.h>
#include <ATen/ops/stack.h>
#include <ATen/ops/tensor.h>

#include <numbers>

#include "attncheck/torch.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

using at::Tensor;

// Every tensor below broadcasts to [batch, heads, q_len, kv_len], unless it is Q, K or V.

Tensor make_tensor_view(const Array& array) {
  return at::from_blob(array.get_row(0, 0, 0).data, array.get_shape(),
                       torch_dtype(array.get_dtype()));
}

Array copy_to_array(const Tensor& t) {
  Array array(ATTNCHECK_F64, {t.size(0), t.size(1), t.size(2), t.size(3)});
  make_tensor_view(array).copy_(t);
  return array;
}

Tensor make_per_sequence_tensor(const Mask& mask, Span SequenceExtent::* side,
                                int64_t Span::* edge) {
  std::vector<int64_t> values;
  values.reserve(mask.sequences.size());
  for (const SequenceExtent& sequence : mask.sequences) values.push_back((sequence.*side).*edge);
  return at::tensor(values).view({-1, 1, 1, 1});
}

Tensor make_per_head_tensor(const std::vector<float>& values) {
  return at::tensor(values).to(at::kDouble).view({1, -1, 1, 1});
}

struct Grid {
  explicit Grid(const Mask& mask)
      : query(at::arange(mask.q_len, at::kLong).view({1, 1, -1, 1})),
        key(at::arange(mask.kv_len, at::kLong).view({1, 1, 1, -1})),
        q_begin(make_per_sequence_tensor(mask, &SequenceExtent::queries, &Span::begin)),
        q_end(make_per_sequence_tensor(mask, &SequenceExtent::queries, &Span::end)),
        kv_begin(make_per_sequence_tensor(mask, &SequenceExtent::keys, &Span::begin)),
        kv_end(make_per_sequence_tensor(mask, &SequenceExtent::keys, &Span::end)),
        position(mask.rules.bottom_right ? query.add(kv_end).sub(q_end) : query),
        key_offset(key.sub(position)) {}

  Tensor query, key;
  Tensor q_begin, q_end, kv_begin, kv_end;
  Tensor position;
  Tensor key_offset;  // key index minus query position
};

Tensor compute_visibility(const Mask& mask, const Grid& grid) {
  const PositionRules& rules = mask.rules;
  Tensor real_key = grid.key.ge(grid.kv_begin).logical_and(grid.key.lt(grid.kv_end));
  if (!mask.holes.empty()) {
    real_key = real_key.logical_and(at::tensor(mask.holes).view({-1, 1, 1, mask.kv_len}).eq(0));
  }
  Tensor visible = real_key;
  const auto apply_rule = [&](const Tensor& rule) { visible = visible.logical_and(rule); };
  apply_rule(grid.query.ge(grid.q_begin).logical_and(grid.query.lt(grid.q_end)));
  if (rules.causal)
    apply_rule(grid.key_offset.le(0).logical_or(real_key.cumsum(-1).le(rules.prefix)));
  if (rules.window_left >= 0) apply_rule(grid.key_offset.ge(-rules.window_left));
  if (rules.window_right >= 0) apply_rule(grid.key_offset.le(rules.window_right));
  if (rules.chunk > 0) {
    const auto get_chunk_index = [&](const Tensor& slot) {
      return slot.sub(grid.kv_begin).div(rules.chunk, "floor");
    };
    apply_rule(get_chunk_index(grid.key).eq(get_chunk_index(grid.position)));
  }
  if (!mask.kv_document.empty()) {
    const Tensor query_document = at::tensor(mask.q_document).view({-1, 1, mask.q_len, 1});
    apply_rule(at::tensor(mask.kv_document).view({-1, 1, 1, mask.kv_len}).eq(query_document));
  }
  return visible;
}

Tensor copy_to_float64(const Array& array) {
  return make_tensor_view(array).to(at::kDouble, /*non_blocking=*/false, /*copy=*/true);
}

Tensor dequantize_array(const Array& codes, const Array& descales) {
  Tensor values = copy_to_float64(codes);
  if (descales.empty()) return values;
  const Tensor factors = copy_to_float64(descales);
  return values.mul(factors.repeat_interleave(values.size(1) / factors.size(1), 1)
                        .repeat_interleave(values.size(3) / factors.size(3), 3));
}

// `table_rows` broadcasts to [batch, 1, length].
Tensor rotate_tensor(const Problem& problem, const Tensor& values, const Tensor& table_rows) {
  const auto select_rows = [&](const Array& table) {
    return copy_to_float64(table).squeeze(0).squeeze(0).index({table_rows});
  };
  const Tensor cosines = select_rows(problem.rotary_cos), sines = select_rows(problem.rotary_sin);
  const int64_t width = problem.c.rotary_dim;
  const int64_t pair_axis = problem.c.rotary == Rotary::kInterleaved ? 4 : 3;
  const Tensor columns = values.slice(3, 0, width);
  const Tensor pairs =
      pair_axis == 4 ? columns.unflatten(3, {-1, 2}) : columns.unflatten(3, {2, -1});
  const Tensor x = pairs.select(pair_axis, 0), y = pairs.select(pair_axis, 1);
  const Tensor rotated =
      at::stack({x.mul(cosines).sub(y.mul(sines)), x.mul(sines).add(y.mul(cosines))}, pair_axis);
  return at::cat({rotated.flatten(3), values.slice(3, width)}, 3);
}

void apply_rotary(const Problem& problem, Tensor& q, Tensor& k) {
  const Case& c = problem.c;
  const Grid grid(problem.mask);
  const Tensor first_new_slot = grid.kv_end.sub(c.q_len);
  const bool has_own_rows = problem.rotates_each_query || c.causal || has_window(c);
  q = rotate_tensor(problem, q,
                    first_new_slot.add(grid.query.mul(has_own_rows ? 1 : 0)).squeeze(3));
  k = rotate_tensor(problem, k, grid.key.squeeze(2));
  // The earlier keys were rounded when they were stored.
  k = k.where(grid.key.mT().ge(first_new_slot),
              k.to(torch_dtype(problem.k.get_dtype())).to(at::kDouble));
}

// The tensors that can have a gradient.
struct Inputs {
  explicit Inputs(const Problem& problem)
      : q(dequantize_array(problem.q, problem.q_descale)),
        k(dequantize_array(problem.k, problem.k_descale)),
        v(dequantize_array(
            problem.v, problem.c.latent == Latent::kVInK ? problem.k_descale : problem.v_descale)) {
    if (problem.c.rotary != Rotary::kNone) apply_rotary(problem, q, k);
    if (problem.c.latent == Latent::kVInK) k = at::cat({v, k.slice(3, problem.c.v_dim)}, 3);
    if (!problem.sinks.empty()) sinks = make_per_head_tensor(problem.sinks);
    if (problem.c.dmask) mask_offset = q.new_zeros(get_mask_tensor_shape(problem.c));
  }

  Tensor q, k, v, sinks;
  Tensor mask_offset;  // zeros in the shape of the backend's mask tensor, added to the scores
};

Tensor compute_logits(const Problem& problem, const Inputs& inputs) {
  const Case& c = problem.c;
  const Grid grid(problem.mask);
  Tensor scores = inputs.q.matmul(inputs.k.repeat_interleave(c.group, 1).mT());
  if (c.latent == Latent::kQv) {
    const Tensor qv = dequantize_array(problem.qv, problem.q_descale);
    scores = scores.add(qv.matmul(inputs.v.repeat_interleave(c.group, 1).mT()));
  }
  scores = scores.mul(c.scale);
  if (c.softcap > 0) scores = scores.div(c.softcap).tanh().mul(c.softcap);
  if (!problem.mask.dense.empty()) scores = scores.add(make_tensor_view(problem.mask.dense));
  if (inputs.mask_offset.defined()) scores = scores.add(inputs.mask_offset);
  if (!problem.slopes.empty()) {
    const Tensor distance = problem.signed_alibi ? grid.key_offset : grid.key_offset.abs().neg();
    scores = scores.add(make_per_head_tensor(problem.slopes).mul(distance));
  }
  // Filling the entries that are already -inf discards the NaN gradients of an empty row.
  const Tensor is_visible = compute_visibility(problem.mask, grid);
  return scores.masked_fill(is_visible.logical_not().logical_or(scores.isneginf()), -HUGE_VAL);
}

struct ForwardPass {
  ForwardPass(const Problem& problem, const Inputs& inputs)
      : scores(compute_logits(problem, inputs)), lse(scores.logsumexp(-1, /*keepdim=*/true)) {
    if (inputs.sinks.defined()) lse = lse.logaddexp(inputs.sinks);
    weights = scores.sub(lse).exp().masked_fill(scores.isneginf(), 0);
    const Tensor kept = problem.keep.empty()
                            ? weights
                            : weights.mul(make_tensor_view(problem.keep)).mul(problem.keep_scale);
    out = kept.matmul(inputs.v.repeat_interleave(problem.c.group, 1));
  }

  Tensor scores, lse, weights, out;
};

}  // namespace

TorchReference compute_torch_reference(const Problem& problem) {
  const ForwardPass pass(problem, Inputs(problem));
  return {copy_to_array(pass.out), copy_to_array(pass.lse), copy_to_array(pass.weights)};
}

Output compute_torch_gradients(const Problem& problem) {
  const Inputs inputs(problem);
  for (const Tensor& input : {inputs.q, inputs.k, inputs.v, inputs.sinks, inputs.mask_offset}) {
    if (input.defined()) input.requires_grad_();
  }
  const ForwardPass pass(problem, inputs);
  Tensor loss = pass.out.mul(make_tensor_view(problem.dout)).sum();
  if (!problem.dlse.empty()) {
    const Tensor is_empty_row = pass.scores.isneginf().all(-1, /*keepdim=*/true);
    const Tensor lse = pass.lse.masked_fill(is_empty_row, 0);
    const double log_of_base = problem.lse_base_2 ? std::numbers::ln2 : 1;
    loss = loss.add(lse.div(log_of_base).mul(make_tensor_view(problem.dlse)).sum());
  }
  loss.backward();
  return {.dq = copy_to_array(inputs.q.grad()),
          .dk = copy_to_array(inputs.k.grad()),
          .dv = copy_to_array(inputs.v.grad()),
          .dmask = problem.c.dmask ? copy_to_array(inputs.mask_offset.grad()) : Array(),
          .dsinks = problem.c.dsinks ? copy_to_array(inputs.sinks.grad()) : Array()};
}

}  // namespace attncheck
