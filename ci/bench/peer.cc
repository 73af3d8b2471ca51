// Runs one reimplemented protocol on one kernel, until a case fails or SECONDS of CPU time elapse.
// Usage: bench_peer PROTOCOL SECONDS SEED PLUGIN NAME [UNFAULTED_PLUGIN]
// It prints "pass" or "fail", the number of cases, and whether any result differed from the
// unfaulted kernel's. A failing case is described on stderr. A crash or a hang ends it with a
// signal.
#include <array>
#include <cstdio>
#include <ctime>
#include <map>

#include "base/strings.h"
#include "ci/bench/peer_call.h"
#include "harness/backend.h"
#include "oracles/gradient_oracle.h"
#include "oracles/oracle.h"
#include "properties/dropout/mask_readout.h"
#include "spec/dtype.h"
#include "spec/noise.h"
#include "spec/recipes.h"
#include "spec/traits.h"

namespace attncheck::bench {
namespace {

constexpr double kMaxCostNs = 2e8;

double get_cpu_seconds() { return static_cast<double>(std::clock()) / CLOCKS_PER_SEC; }

// Generates a protocol's problems, small ones first, with about equal total cost per size class.
class ProblemGenerator {
 public:
  ProblemGenerator(const Protocol& protocol, const Constraint& supported, uint64_t seed)
      : protocol_(protocol), supported_(supported), rng_(compute_hash(seed)) {}

  Problem generate_problem() { return make_random_problem(generate_next_case()); }

  Problem make_random_problem(const Case& c) {
    Problem problem{
        .c = c,
        .mask = make_mask(c),
        .q = make_random_array(c.dtype, {c.batch, c.heads, c.q_len, c.head_dim}),
        .k = make_random_array(c.k_dtype, {c.batch, c.kv_heads(), c.kv_len, c.head_dim}),
        .v = make_random_array(c.v_dtype, {c.batch, c.kv_heads(), c.kv_len, c.v_dim})};
    if (c.backward)
      problem.dout = make_random_array(c.out_dtype, {c.batch, c.heads, c.q_len, c.v_dim});
    if (c.dropout > 0) problem.dropout_seed = rng_.generate_bits();
    for (int64_t h = 0; h < c.heads; ++h) {
      if (c.alibi) problem.slopes.push_back(0.3F * rng_.sample_integer(1, 1000) / 1000);
      if (c.sinks)
        problem.sinks.push_back(
            static_cast<float>(2 * convert_bits_to_normal(rng_.generate_bits())));
    }
    if (protocol_.finalize_problem) protocol_.finalize_problem(problem, rng_);
    return problem;
  }

 private:
  struct SizeClass {
    double min_cost_ns;  // Bounds on estimate_cost_ns().
    double max_cost_ns;
    double total_cost_ns = 0;
  };

  Case generate_next_case() {
    SizeClass& size_class = *std::ranges::min_element(classes_, {}, [](const SizeClass& candidate) {
      return candidate.total_cost_ns + candidate.max_cost_ns;
    });
    for (int attempt = 0; attempt < 1000000; ++attempt) {
      const Case c = protocol_.generate_case(rng_);
      if (estimate_cost_ns(c) < size_class.min_cost_ns ||
          estimate_cost_ns(c) > size_class.max_cost_ns || !supported_.is_satisfied_by(c))
        continue;
      size_class.total_cost_ns += estimate_cost_ns(c);
      return c;
    }
    throw InputError("the kernel supports too few of the protocol's cases");
  }

  // Each row is a random slice of a pregenerated pool, to keep input generation cheap.
  Array make_random_array(Dtype dtype, const Shape& shape) {
    constexpr int64_t kPoolSize = 1 << 16;
    const uint32_t code = get_dtype_info(dtype).code;
    Array& pool = pools_[dtype];
    if (pool.empty()) {
      pool = Array(code, {1, 1, 1, kPoolSize});
      for (int64_t d = 0; d < kPoolSize; ++d)
        pool.get_row(0, 0, 0).set(d, protocol_.sample_element(rng_));
    }
    Array array(code, shape);
    for_each_row(shape, [&](int64_t b, int64_t h, int64_t i) {
      const int64_t first = rng_.sample_integer(0, kPoolSize - shape[3]);
      std::memcpy(array.get_row(b, h, i).data, &pool.get_bytes()[first * element_bytes(code)],
                  shape[3] * element_bytes(code));
    });
    return array;
  }

  const Protocol& protocol_;
  const Constraint& supported_;
  Rng rng_;
  std::array<SizeClass, 4> classes_{{{0, 5e5}, {5e5, 5e6}, {5e6, 5e7}, {5e7, kMaxCostNs}}};
  std::map<Dtype, Array> pools_;
};

bool is_output_accepted(const Protocol& protocol, const Problem& problem,
                        const PeerOutput& actual) {
  if (!actual.is_valid) return false;
  const Reference expected = compute_reference(problem);
  if (!protocol.is_within_tolerance(problem, actual.results.out, expected.out)) return false;
  if (problem.c.backward) {
    const Output gradients = compute_gradient_reference(problem, expected.out).value;
    if (!protocol.are_gradients_within_tolerance(problem, actual.results, gradients)) return false;
  }
  if (!problem.c.lse) return true;
  for_each_row(expected.lse.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    if (!problem.mask.sequences[b].queries.contains(i)) expected.lse.get_row(b, h, i).set(0, 0);
  });
  return protocol.is_within_tolerance(problem, actual.results.lse, expected.lse);
}

// The original suites get the forward pass's mask from a private output of their kernels. Returns
// the fraction of the visible weights that it drops, if there are any.
std::optional<double> add_dropout_mask(Problem& problem, Backend& backend) {
  if (problem.c.dropout == 0) return std::nullopt;
  try {
    DropoutMask mask = read_dropout_masks(problem, backend)[0];
    const auto count_ones = [](const Array& flags) {
      return static_cast<double>(std::ranges::count(flags.get_bytes(), 1));
    };
    problem.keep = std::move(mask.keep);
    problem.keep_scale = 1 / (1 - problem.c.dropout);
    if (count_ones(mask.visible) == 0) return std::nullopt;
    return 1 - count_ones(problem.keep) / count_ones(mask.visible);
  } catch (const PropertyAbort&) {
    // One of attncheck's own checks failed, which the protocol must not be credited with.
    problem.c.dropout = 0;
    return std::nullopt;
  }
}

// The maximum error over few rows has high variance, and the original suites use more heads than
// these cases. So if the tolerance is a ratio of two such errors, a small case counts as a failure
// only if it also fails with kSuiteHeadCount heads.
Case scale_to_suite_head_count(Case c) {
  constexpr int64_t kSuiteHeadCount = 32;  // over the whole batch
  const auto max_factor = static_cast<int64_t>(kMaxCostNs / estimate_cost_ns(c));
  c.heads *= std::max<int64_t>(1, std::min(max_factor, kSuiteHeadCount / (c.batch * c.heads)));
  return c;
}

void run_protocol(const std::vector<std::string>& arguments) {
  if (arguments.size() != 5 && arguments.size() != 6)
    throw InputError("usage: bench_peer PROTOCOL SECONDS SEED PLUGIN NAME [UNFAULTED_PLUGIN]");
  const Protocol& peer = get_protocol(arguments[0]);
  const attncheck_backend& kernel = load_plugin(arguments[3], arguments[4]);
  const attncheck_backend* correct_kernel =
      arguments.size() == 6 ? &load_plugin(arguments[5], "") : nullptr;
  Backend backend(kernel, "");
  ProblemGenerator generator(peer, backend.capabilities.supported, std::stoull(arguments[2]));

  double deadline = get_cpu_seconds() + std::stod(arguments[1]);
  // Calls that are not part of the protocol extend the deadline by their CPU time.
  const auto run_untimed = [&](const auto& function) {
    const double start = get_cpu_seconds();
    const auto result = function();
    deadline += get_cpu_seconds() - start;
    return result;
  };
  const auto run_problem = [&](Problem& problem) {
    const std::optional<double> fraction =
        run_untimed([&] { return add_dropout_mask(problem, backend); });
    PeerOutput output = call_kernel_with_protocol(peer, kernel, problem);
    const bool is_accepted = is_output_accepted(peer, problem, output) &&
                             (!fraction || !peer.is_drop_fraction_accepted ||
                              peer.is_drop_fraction_accepted(problem.c, *fraction));
    return std::pair(std::move(output), is_accepted);
  };
  int64_t case_count = 0;
  bool passed = true;
  bool differed = false;
  while (passed && get_cpu_seconds() < deadline) {
    Problem problem = generator.generate_problem();
    PeerOutput actual;
    std::tie(actual, passed) = run_problem(problem);
    if (!passed && actual.is_valid && peer.compares_errors &&
        scale_to_suite_head_count(problem.c) != problem.c) {
      Problem scaled_problem = generator.make_random_problem(scale_to_suite_head_count(problem.c));
      passed = run_problem(scaled_problem).second;
    }
    if (++case_count % 8 == 0 && passed && peer.checks_determinism) {
      PeerOutput repeated = call_kernel_with_protocol(peer, kernel, problem);
      repeated.results.dq = actual.results.dq;  // It may be summed by atomics.
      passed = repeated == actual;
    }
    if (!passed) std::fprintf(stderr, "failed: %s\n", describe_case(problem.c).c_str());
    if (!correct_kernel || differed) continue;
    differed = run_untimed(
        [&] { return call_kernel_with_protocol(peer, *correct_kernel, problem) != actual; });
  }
  std::puts(format_string("{} {} {:d}", passed ? "pass" : "fail", case_count, differed).c_str());
}

}  // namespace
}  // namespace attncheck::bench

int main(int argc, char** argv) try {
  attncheck::bench::run_protocol({argv + 1, argv + argc});
  return 0;
} catch (const std::exception& error) {
  std::fprintf(stderr, "bench_peer: %s\n", error.what());
  return 2;
} catch (...) {
  std::fputs("bench_peer: a case could not be staged\n", stderr);
  return 2;
}
