// Tests the emulator, and attncheck/cuda.h on top of it.
#include <gtest/gtest.h>

#include <cmath>
#include <cstdlib>
#include <iostream>
#include <numeric>
#include <vector>

#include "attncheck/cuda.h"

extern __shared__ float shared_memory[];

namespace {

using attncheck::cuda::Call;

template <class... Arguments>
void launch_kernel(void (*kernel)(Arguments...), unsigned block_count, unsigned thread_count,
                   size_t shared_bytes, Arguments... arguments) {
  const cudaLaunchConfig_t config{dim3(block_count), dim3(thread_count), shared_bytes};
  cudaLaunchKernelEx(&config, kernel, arguments...);
}

// q and k are interleaved in one buffer, starting at element offset 1.
class Device : public testing::Test {
 protected:
  Device() {
    std::iota(inputs.begin(), inputs.end(), 0.0F);
    call.batch = 1;
    call.q = make_view(inputs, 1);
    call.k = call.v = make_view(inputs, 2);
    call.out = make_view(outputs, 0);
  }

  static attncheck_tensor make_view(std::vector<float>& buffer, int offset) {
    return {&buffer[offset],
            ATTNCHECK_F32,
            4,
            {1, 1, 64, 2},
            {0, 0, 4, 2},
            buffer.data(),
            buffer.size() * sizeof(float)};
  }

  template <class Launch>
  int32_t run_on_device(Launch launch) {
    return attncheck::cuda::run(launch, call, reply);
  }

  // A kernel fault leaves the device unusable, so call this only in a death test.
  void exit_with_kernel_status(void (*kernel)()) {
    const int32_t status = run_on_device([&](Call&) { launch_kernel(kernel, 1, 64, 0); });
    std::cerr << reply.message;
    std::_Exit(status);
  }

  std::vector<float> inputs = std::vector<float>(260);
  std::vector<float> outputs = std::vector<float>(260, -1);
  attncheck_call call{};
  attncheck_reply reply{};
};

float* get_floats(const attncheck_tensor& tensor) { return static_cast<float*>(tensor.data); }

TEST_F(Device, DownloadsOnlyTheBuffersThatChanged) {
  const auto count_downloaded_bytes = [&](auto launch) {
    const size_t before = emulator::get_downloaded_bytes();
    EXPECT_EQ(run_on_device(launch), ATTNCHECK_OK);
    return emulator::get_downloaded_bytes() - before;
  };
  const size_t checksum_bytes = count_downloaded_bytes([](Call&) {});
  EXPECT_LT(checksum_bytes, 64);
  EXPECT_EQ(count_downloaded_bytes([](Call& c) { get_floats(c.device.out)[0] = 5; }),
            checksum_bytes + call.out.storage_bytes);
  EXPECT_EQ(outputs[0], 5);
  // A checksum that ignored positions would miss this.
  count_downloaded_bytes(
      [](Call& c) { std::swap(get_floats(c.device.q)[1], get_floats(c.device.q)[3]); });
  EXPECT_EQ(inputs[2], 4);
}

TEST_F(Device, PreservesAliasingGapsAndAlignment) {
  const auto check_device_call = [&](Call& c) {
    EXPECT_NE(c.device.q.data, call.q.data);
    EXPECT_EQ(get_floats(c.device.k), get_floats(c.device.q) + 1);
    EXPECT_EQ(get_floats(c.device.q)[-1], 0);
    EXPECT_EQ(get_floats(c.device.q)[258], 259);
    EXPECT_EQ(reinterpret_cast<uintptr_t>(c.device.q.data) % 256,
              reinterpret_cast<uintptr_t>(call.q.data) % 256);
    EXPECT_EQ(c.device.mask.data, nullptr);
    EXPECT_EQ(c.device.kv_end, nullptr);
  };
  EXPECT_EQ(run_on_device(check_device_call), ATTNCHECK_OK);
}

TEST_F(Device, CopiesOutOfBoundsWritesAndModifiedInputsToHost) {
  const auto write_stray_values = [](Call& c) {
    get_floats(c.device.out)[259] = get_floats(c.device.q)[0] = 7;
  };
  EXPECT_EQ(run_on_device(write_stray_values), ATTNCHECK_OK);
  EXPECT_EQ(outputs[258], -1);
  EXPECT_EQ(outputs[259], 7);
  EXPECT_EQ(inputs[1], 7);
}

TEST_F(Device, CopiesEntireArrays) {
  const std::vector<int32_t> table = {5, 6, 7};
  std::vector<uint8_t> holes(table.size() * 64);
  holes.back() = 1;
  call.page_table = table.data();
  call.pages_per_sequence = 3;
  call.kv_hole = holes.data();
  const auto check_device_call = [&](Call& c) {
    EXPECT_NE(c.device.page_table, table.data());
    EXPECT_EQ(c.device.page_table[2], 7);
    EXPECT_EQ(c.device.kv_hole[holes.size() - 1], 1);
  };
  EXPECT_EQ(run_on_device(check_device_call), ATTNCHECK_OK);
}

TEST_F(Device, ScratchIsInitializedToNanWhenReused) {
  std::vector<float*> addresses;
  const auto use_scratch = [&](Call& c) {
    auto* scratch = addresses.emplace_back(c.scratch<float>(3));
    EXPECT_TRUE(std::isnan(scratch[2]));
    scratch[2] = 1;
  };
  EXPECT_EQ(run_on_device(use_scratch), ATTNCHECK_OK);
  EXPECT_EQ(run_on_device(use_scratch), ATTNCHECK_OK);
  if (!attncheck::cuda::detail::wants_exact_buffers()) {
    EXPECT_EQ(addresses[0], addresses[1]);
  }
}

TEST_F(Device, RejectedLaunchDoesNotAffectLaterCalls) {
  EXPECT_EQ(run_on_device([](Call&) { launch_kernel(+[] {}, 1, 32, size_t{49} * 1024); }),
            ATTNCHECK_ERROR);
  EXPECT_STREQ(reply.message, "launching the kernel: invalid argument");
  EXPECT_EQ(run_on_device([](Call&) { throw attncheck::Unsupported("no"); }),
            ATTNCHECK_UNSUPPORTED);
  EXPECT_EQ(run_on_device([](Call&) { launch_kernel(+[] {}, 1, 32, 0); }), ATTNCHECK_OK);
}

TEST_F(Device, TrapIsFatal) {
  const auto kernel = [] {
    if (threadIdx.x == 40) __trap();
  };
  EXPECT_EXIT(exit_with_kernel_status(kernel), testing::ExitedWithCode(ATTNCHECK_FATAL),
              "running the kernel: a thread executed a trap");
}

TEST_F(Device, SavedBufferLastsUntilTheBackwardPassOfItsStep) {
  const auto run_pass = [&](int32_t step_slot, bool is_backward, size_t count) {
    call.step_slot = step_slot;
    call.is_backward = is_backward;
    float value = 0;
    const auto launch = [&](Call& device_call) {
      device_call.scratch<float>(count);
      auto* saved = device_call.get_saved_buffer<float>(count);
      value = is_backward ? *saved : std::exchange(*saved, 10.0F + step_slot);
    };
    return attncheck::cuda::run(launch, call, reply) == ATTNCHECK_OK ? value : -1;
  };
  EXPECT_TRUE(std::isnan(run_pass(0, false, 4)));
  EXPECT_TRUE(std::isnan(run_pass(1, false, 400)));
  EXPECT_EQ(run_pass(0, true, 4), 10);
  EXPECT_EQ(run_pass(1, true, 400), 11);
  EXPECT_EQ(run_pass(1, true, 401), -1);
  EXPECT_NE(std::string(reply.message).find("no request of this size"), std::string::npos);
}

TEST_F(Device, DivergentShuffleIsFatal) {
  const auto kernel = [] {
    if (threadIdx.x != 40) __shfl_xor_sync(0xffffffff, 0, 1);
  };
  EXPECT_EXIT(exit_with_kernel_status(kernel), testing::ExitedWithCode(ATTNCHECK_FATAL),
              "only some lanes");
}

TEST(Emulator, ShufflesAndVotesStayWithinAWarp) {
  const auto kernel = [](float* sums, int* votes) {
    float sum = threadIdx.x;
    for (int distance = 1; distance < 32; distance *= 2) {
      sum += __shfl_xor_sync(0xffffffff, sum, distance);
    }
    sums[threadIdx.x] = sum;
    votes[threadIdx.x] = __any_sync(0xffffffff, threadIdx.x == 63);
    votes[threadIdx.x] += 2 * __syncthreads_or(threadIdx.x == 63);
    votes[threadIdx.x] += 4 * __syncthreads_or(0);
  };
  std::vector<float> sums(64);
  std::vector<int> votes(64);
  launch_kernel(+kernel, 1, 64, 0, sums.data(), votes.data());
  for (int t = 0; t < 64; ++t) {
    EXPECT_EQ(sums[t], t < 32 ? 496 : 1520);
    EXPECT_EQ(votes[t], t < 32 ? 2 : 3);
  }
}

TEST(Emulator, MissingBarrierIsDetectedInBothWarpOrders) {
  const auto swap_warps = [](float* read_values, bool use_barrier) {
    shared_memory[threadIdx.x] = 1;
    if (use_barrier) __syncthreads();
    read_values[blockIdx.x * 64 + threadIdx.x] = shared_memory[threadIdx.x ^ 32];
  };
  std::vector<float> read_values(128);
  launch_kernel(+swap_warps, 2, 64, 256, read_values.data(), true);
  EXPECT_EQ(read_values, std::vector<float>(128, 1));
  launch_kernel(+swap_warps, 2, 64, 256, read_values.data(), false);
  EXPECT_TRUE(std::isnan(read_values[0]));
  EXPECT_TRUE(std::isnan(read_values[127]));
}

}  // namespace
