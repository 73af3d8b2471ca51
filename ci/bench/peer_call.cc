#include "ci/bench/peer_call.h"

#include <unistd.h>

#include <cmath>
#include <cstring>

#include "attncheck/kernel.h"

namespace attncheck::bench {
namespace {

constexpr unsigned kTimeoutSeconds = 5;

// Replaces every NaN in tensor.storage, including every canary, with 0.5.
void remove_canaries(const attncheck_tensor& tensor) {
  if (!tensor.data || tensor.dtype == ATTNCHECK_BOOL) return;
  visit_element_type(tensor.dtype, [&]<class Bits>(Bits) {
    Bits infinity = 0;
    Bits replacement = 0;
    Row{&infinity, tensor.dtype, 1, 1}.set(0, HUGE_VAL);
    Row{&replacement, tensor.dtype, 1, 1}.set(0, 0.5);
    constexpr Bits kMagnitudeMask = static_cast<Bits>(-1) / 2;
    auto* first = static_cast<Bits*>(tensor.storage);
    const size_t count = tensor.storage_bytes / sizeof(Bits);
    std::transform(first, first + count, first, [=](Bits bits) {
      return (bits & kMagnitudeMask) > infinity ? replacement : bits;
    });
  });
}

Array read_rows(const Problem& problem, const attncheck_call& call, const TensorInfo& info) {
  Array values(ATTNCHECK_F64, get_logical_shape(problem.c, info));
  for_each_row(values.get_shape(), [&](int64_t b, int64_t h, int64_t i) {
    if (info.index_space == IndexSpace::kQueryRows &&
        !problem.mask.sequences[b].queries.contains(i))
      return;
    if (const std::optional<Row> stored = find_stored_row(call, info, b, h, i))
      stored->load(get_row_data(values, b, h, i));
  });
  return values;
}

// A copy of a buffer's contents before the call, for comparison after it.
class Snapshot {
 public:
  explicit Snapshot(const attncheck_tensor& tensor)
      : storage_(static_cast<char*>(tensor.storage)),
        bytes_(storage_, storage_ + tensor.storage_bytes) {}

  // Sets the expected contents of `row` to `values`. `row` must be contiguous and in the buffer.
  void set_expected_row(const Row& row, const Row& values) {
    copy_row(values, {&bytes_[static_cast<char*>(row.data) - storage_], row.dtype, row.size, 1});
  }
  bool matches_buffer() const { return std::memcmp(storage_, bytes_.data(), bytes_.size()) == 0; }

 private:
  char* storage_;
  std::vector<char> bytes_;
};

Snapshot make_appended_snapshot(const attncheck_call& call, const attncheck_tensor& cache,
                                const attncheck_tensor& rows) {
  Snapshot expected(cache);
  for_each_row({call.batch, rows.shape[1], rows.shape[2]}, [&](int64_t b, int64_t h, int64_t i) {
    const Sequence sequence(call, b);
    expected.set_expected_row(sequence.key_row(cache, h, sequence.kv_end - rows.shape[2] + i),
                              row(rows, b, h, i));
  });
  return expected;
}

// Intercepts the staged call before it reaches the kernel, to access the raw buffers.
struct Interposer {
  const Protocol& protocol;
  const attncheck_backend& kernel;
  const Problem& problem;
  PeerOutput output;

  void run_kernel(const attncheck_call& call, attncheck_reply& reply) {
    if (!protocol.has_nan_redzones && call.is_backward) {
      for (const auto& tensor : {call.dout, call.dq, call.dk, call.dv, call.dmask})
        remove_canaries(tensor);
    } else if (!protocol.has_nan_redzones) {
      for (const auto& tensor :
           {call.q, call.k, call.v, call.mask, call.out, call.k_new, call.v_new, call.saved_lse})
        remove_canaries(tensor);
    }
    std::vector<Snapshot> expected;
    if (problem.c.append) {
      expected.push_back(make_appended_snapshot(call, call.k, call.k_new));
      expected.push_back(make_appended_snapshot(call, call.v, call.v_new));
    }
    if (protocol.checks_redzones) expected.emplace_back(call.out);

    alarm(kTimeoutSeconds);
    const int32_t status = kernel.run(kernel.context, &call, &reply);
    alarm(0);

    if (protocol.checks_redzones) {
      for_each_row(std::to_array(call.out.shape), [&](int64_t b, int64_t h, int64_t i) {
        expected.back().set_expected_row(row(call.out, b, h, i), row(call.out, b, h, i));
      });
    }
    output.is_valid =
        status == ATTNCHECK_OK && std::ranges::all_of(expected, &Snapshot::matches_buffer);
    for (const TensorInfo& info : kTensorTable) {
      if (info.result && get_tensor_data(call, info))
        output.results.*info.result = read_rows(problem, call, info);
    }
  }
};

}  // namespace

PeerOutput call_kernel_with_protocol(const Protocol& protocol, const attncheck_backend& kernel,
                                     const Problem& problem) {
  static CallBuffers buffers;
  Interposer interposer{protocol, kernel, problem};
  const attncheck_backend interposed_backend{
      .context = &interposer,
      .run = [](void* context, const attncheck_call* call, attncheck_reply* reply) -> int32_t {
        static_cast<Interposer*>(context)->run_kernel(*call, *reply);
        return ATTNCHECK_OK;
      }};
  const Conventions conventions{.nan_in_cache_leaks = !protocol.has_nan_redzones};
  attncheck_reply reply{.size = sizeof reply};
  StagedCall staged(problem, conventions, buffers, Placement::kBetweenMargins);
  staged.run_kernel(interposed_backend, reply);
  if (problem.c.backward && interposer.output.is_valid) {
    staged.stage_backward_pass();
    staged.run_kernel(interposed_backend, reply);
  }
  return std::move(interposer.output);
}

}  // namespace attncheck::bench
