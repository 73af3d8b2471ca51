// PyTorch's scaled_dot_product_attention on the CPU. The output always comes from that public
// function and the gradients from autograd, so a few lines of Python reproduce any failure.
#include <ATen/Context.h>
#include <ATen/Parallel.h>
#include <ATen/core/grad_mode.h>
#include <ATen/ops/_fused_sdp_choice.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/scaled_dot_product_attention.h>
#include <torch/version.h>

#include <array>
#include <optional>

#include "attncheck/kernel.h"
#include "attncheck/torch.h"
#include "impl/library_backend.h"

namespace {

using attncheck::as_torch;

constexpr int32_t kFusedVariant = 1;
constexpr double kNoDropout = 0;

constexpr const char* kTakes =
    "threads strides inner_strides unaligned groups v_dim scale causal top_left bool_mask "
    "additive_mask mask_dtype broadcast_mask lse weights backward grad_subsets dout_strides dmask "
    "dropout";

constexpr const char* kSupports =
    // The documented limits of the public function.
    "with_causal=0|spelling=flags mask_dtype=f32|mask_dtype=dtype "
    // The dispatcher sends these to the math kernel, which is variant 0.
    "variant=0|v_dim=head_dim variant=0|mask_rank!=3 variant=0|q_layout!=transposed,stepped "
    "variant=0|k_layout!=transposed,stepped variant=0|v_layout!=transposed,stepped "
    "variant=0|dmask=0 variant=0|dropout=0 "
    // Each kernel has one extra output. When called directly, neither accepts a boolean mask.
    "variant=0|weights=0 variant=1|lse=0 spelling!=bool|weights=0 spelling!=bool|lse=0";

// The leaves and the root of one forward pass's autograd graph.
struct Step {
  at::Tensor q, k, v;
  std::optional<at::Tensor> mask;
  at::Tensor out;
};

Step& get_saved_step(const attncheck_call& call) {
  static std::array<Step, ATTNCHECK_STEP_SLOTS> steps;
  return steps.at(call.step_slot);
}

void run_forward_pass(const attncheck_call& call) {
  const auto make_leaf = [&](const attncheck_tensor& tensor, uint32_t gradient_bit) {
    return as_torch(tensor).set_requires_grad((call.gradients & gradient_bit) != 0);
  };
  const at::Tensor q = make_leaf(call.q, ATTNCHECK_DQ);
  const at::Tensor k = make_leaf(call.k, ATTNCHECK_DK);
  const at::Tensor v = make_leaf(call.v, ATTNCHECK_DV);
  const auto mask =
      call.mask.data ? std::optional(make_leaf(call.mask, ATTNCHECK_DMASK)) : std::nullopt;
  const bool causal = call.causal != 0;
  const bool grouped = q.size(1) != k.size(1);

  if (call.variant == kFusedVariant &&
      at::_fused_sdp_choice(q, k, v, mask, call.dropout, causal, call.scale, grouped) !=
          static_cast<int64_t>(at::SDPBackend::flash_attention)) {
    throw attncheck::Unsupported("PyTorch does not send this call to its fused kernel");
  }
  if (call.dropout > 0 && call.dropout_call == 0) at::manual_seed(call.dropout_seed);
  const at::Tensor result =
      at::scaled_dot_product_attention(q, k, v, mask, call.dropout, causal, call.scale, grouped);
  if (call.gradients != 0) get_saved_step(call) = {q, k, v, mask, result};

  const at::NoGradGuard no_grad;
  as_torch(call.out).copy_(result);
  if (call.lse.data) {
    const auto [out, lse] = at::_scaled_dot_product_flash_attention_for_cpu(
        q, k, v, kNoDropout, causal, mask, call.scale);
    as_torch(call.lse).copy_(lse.unsqueeze(-1));
  }
  if (call.weights.data) {
    const auto [out, weights] = at::_scaled_dot_product_attention_math(
        q, k, v, mask, kNoDropout, causal, /*dropout_mask=*/{}, call.scale, grouped);
    as_torch(call.weights).copy_(weights);
  }
}

void run_backward_pass(const attncheck_call& call) {
  const Step step = std::move(get_saved_step(call));
  step.out.backward(as_torch(call.dout));
  if (call.dq.data) as_torch(call.dq).copy_(step.q.grad());
  if (call.dk.data) as_torch(call.dk).copy_(step.k.grad());
  if (call.dv.data) as_torch(call.dv).copy_(step.v.grad());
  if (call.dmask.data && step.mask) as_torch(call.dmask).copy_(step.mask->grad());
}

void run_attention(const attncheck_call& call, attncheck_reply& reply) {
  const bool fused = call.variant == kFusedVariant;
  attncheck::report_path(reply, fused ? "fused" : "math");
  try {
    at::globalContext().setSDPUseFlash(fused);
    if (at::get_num_threads() != call.threads) at::set_num_threads(call.threads);
    (call.is_backward ? run_backward_pass : run_forward_pass)(call);
  } catch (const c10::Error& error) {
    // what() would symbolize a backtrace, which takes seconds.
    throw std::runtime_error(error.what_without_backtrace());
  }
}

attncheck_backend make_libtorch_backend() {
  attncheck::disable_openmp_spin_wait();
  attncheck_backend backend =
      attncheck::make_backend<run_attention>(kTakes, kSupports, "empty_lse=0");
  backend.version = "LibTorch " TORCH_VERSION;
  backend.variants = "math fused";
  backend.copies = ATTNCHECK_COPIES_OUTPUT;
  backend.effort = 0.65;  // The math kernel materializes the full score matrix.
  return backend;
}

}  // namespace

extern "C" const attncheck_backend* attncheck_get_backend(const char* name) {
  static const attncheck_backend backend = make_libtorch_backend();
  return *name ? nullptr : &backend;
}
