// Benchmarks the oracles, including their error bounds, against LibTorch's two float64 kernels. All
// inputs are bfloat16. A "backward" benchmark times the gradient oracle, which recomputes the
// softmax, against LibTorch's two passes.
#include <ATen/Parallel.h>
#include <ATen/ops/_scaled_dot_product_attention_math.h>
#include <ATen/ops/_scaled_dot_product_flash_attention_for_cpu.h>
#include <ATen/ops/from_blob.h>
#include <benchmark/benchmark.h>

#include <optional>

#include "oracles/gradient_oracle.h"
#include "oracles/oracle.h"
#include "spec/recipes.h"
#include "spec/token.h"

namespace attncheck {
namespace {

constexpr std::pair<const char*, const char*> kShapes[] = {
    {"tiny", "batch=2,heads=2,q_len=8,kv_len=8,head_dim=16"},
    {"medium", "batch=2,heads=4,q_len=128,kv_len=128,head_dim=64"},
    {"decode", "batch=2,heads=4,q_len=1,kv_len=4096,head_dim=128"},
    {"long causal", "q_len=2048,kv_len=2048,head_dim=64,causal=1"},
    {"long dense", "q_len=2048,kv_len=2048,head_dim=64"},
    {"windowed", "q_len=2048,kv_len=2048,head_dim=64,causal=1,window_left=255"},
};

enum class Path : uint8_t { kMath, kFused };

at::Tensor make_torch_view(const Array& array, at::ScalarType type) {
  return at::from_blob(array.get_row(0, 0, 0).data, array.get_shape(), at::TensorOptions(type));
}

void benchmark_oracle(benchmark::State& state, const Case& c) {
  const Problem problem = make_problem(c);
  // A check evaluates the long-row bound only for the few rows whose verdict needs it.
  while (state.KeepRunning()) benchmark::DoNotOptimize(compute_worst_case_reference(problem));
}

void benchmark_gradient_oracle(benchmark::State& state, const Case& c) {
  const Problem problem = make_problem(c);
  const Array out = compute_reference(problem).out;
  while (state.KeepRunning()) benchmark::DoNotOptimize(compute_gradient_reference(problem, out));
}

void benchmark_torch(benchmark::State& state, const Case& c, Path path) {
  const Problem problem = make_problem(c);
  // LibTorch supports a window only as a mask. Building the mask is not timed.
  Array window;
  std::optional<at::Tensor> mask;
  if (c.window_left >= 0) {
    window = Array(ATTNCHECK_F64, {1, 1, c.q_len, c.kv_len});
    for (int64_t i = 0; i < c.q_len; ++i)
      problem.mask.write_bias(0, 0, i, {0, c.kv_len},
                              static_cast<double*>(window.get_row(0, 0, i).data));
    mask = make_torch_view(window, at::kDouble);
  }
  const at::Tensor inputs[] = {make_torch_view(problem.q, at::kBFloat16),
                               make_torch_view(problem.k, at::kBFloat16),
                               make_torch_view(problem.v, at::kBFloat16)};
  const bool causal = c.causal && !mask;
  at::Tensor q, k, v, out;
  while (state.KeepRunning()) {
    q = inputs[0].to(at::kDouble).set_requires_grad(c.backward);
    k = inputs[1].to(at::kDouble).set_requires_grad(c.backward);
    v = inputs[2].to(at::kDouble).set_requires_grad(c.backward);
    out = std::get<0>(
        path == Path::kMath
            ? at::_scaled_dot_product_attention_math(q, k, v, mask, 0, causal)
            : at::_scaled_dot_product_flash_attention_for_cpu(q, k, v, 0, causal, mask));
    if (c.backward) out.backward(make_torch_view(problem.dout, at::kBFloat16).to(at::kDouble));
  }
  const Reference expected = compute_reference(problem);
  const auto is_close = [](const at::Tensor& actual, const Array& oracle_result) {
    return actual.allclose(make_torch_view(oracle_result, at::kDouble));
  };
  if (!is_close(out, expected.out))
    state.SkipWithError("LibTorch's output differs from the oracle's");
  if (!c.backward) return;
  const Output gradients = compute_gradient_reference(problem, expected.out).value;
  if (!is_close(q.grad(), gradients.dq) || !is_close(k.grad(), gradients.dk) ||
      !is_close(v.grad(), gradients.dv))
    state.SkipWithError("LibTorch's gradients differ from the oracle's");
}

}  // namespace
}  // namespace attncheck

// NOLINTNEXTLINE(bugprone-exception-escape): a failure should end the benchmark.
int main(int argc, char** argv) {
  using namespace attncheck;
  benchmark::Initialize(&argc, argv);
  at::set_num_threads(1);
  for (const auto& [shape, settings] : kShapes) {
    Case c = parse_token(std::string("ac1:matches-oracle:dtype=bf16,") + settings)[0].c;
    for (const bool backward : {false, true}) {
      c.backward = backward;
      const std::string name =
          std::string(backward ? "backward/" : "forward/") + shape + "/" + settings;
      benchmark::RegisterBenchmark(name + "/oracle",
                                   backward ? benchmark_gradient_oracle : benchmark_oracle, c);
      benchmark::RegisterBenchmark(name + "/math", benchmark_torch, c, Path::kMath);
      benchmark::RegisterBenchmark(name + "/fused", benchmark_torch, c, Path::kFused);
    }
  }
  benchmark::RunSpecifiedBenchmarks();
  return 0;
}
