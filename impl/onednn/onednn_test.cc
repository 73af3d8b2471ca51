// Tests that the kernel name that the backend reports matches oneDNN's verbose log.
#include <dlfcn.h>
#include <gtest/gtest.h>

#include <cstdlib>
#include <set>
#include <string>
#include <vector>

#include "attncheck/backend.h"

namespace {

// A contiguous tensor filled with 0, or with true if `dtype` is boolean.
struct Tensor {
  Tensor(int64_t heads, int64_t rows, int64_t columns, uint32_t dtype = ATTNCHECK_F32)
      : bytes(heads * rows * columns * sizeof(float), dtype == ATTNCHECK_BOOL),
        view{.data = bytes.data(),
             .dtype = dtype,
             .rank = 4,
             .shape = {1, heads, rows, columns},
             .stride = {heads * rows * columns, rows * columns, columns, 1}} {}

  std::vector<uint8_t> bytes;
  attncheck_tensor view;
};

enum class Option { kNone, kGroups, kCausal, kAdditiveMask, kBoolMask, kSoftcap, kLse };

const attncheck_backend& load_verbose_backend() {
  setenv("ONEDNN_VERBOSE", "profile_exec", /*overwrite=*/1);
  void* symbol = dlsym(dlopen(ONEDNN_PLUGIN, RTLD_NOW), "attncheck_get_backend");
  return *reinterpret_cast<decltype(&attncheck_get_backend)>(symbol)("");
}

std::string get_reported_kernel(int64_t heads, int32_t threads, Option option) {
  static const attncheck_backend& backend = load_verbose_backend();
  const Tensor q(heads, 3, 8);
  const Tensor kv(option == Option::kGroups ? 1 : heads, 5, 8);
  const Tensor out(heads, 3, 8);
  const Tensor mask(heads, 3, 5, option == Option::kBoolMask ? ATTNCHECK_BOOL : ATTNCHECK_F32);
  const Tensor lse(heads, 3, 1);
  attncheck_call call{.size = sizeof call,
                      .threads = threads,
                      .batch = 1,
                      .q = q.view,
                      .k = kv.view,
                      .v = kv.view,
                      .out = out.view,
                      .scale = 1,
                      .causal = option == Option::kCausal};
  if (option == Option::kAdditiveMask || option == Option::kBoolMask) call.mask = mask.view;
  if (option == Option::kSoftcap) call.softcap = 30;
  if (option == Option::kLse) call.lse = lse.view;
  attncheck_reply reply{.size = sizeof reply};
  EXPECT_EQ(backend.run(backend.context, &call, &reply), ATTNCHECK_OK) << reply.message;
  return reply.path;
}

TEST(OneDnn, ReportsTheKernelThatRan) {
  std::set<std::string> executed_kernels;
  for (const Option option : {Option::kNone, Option::kGroups, Option::kCausal, Option::kBoolMask,
                              Option::kAdditiveMask, Option::kSoftcap, Option::kLse}) {
    for (int64_t heads = 2; heads <= 5; ++heads) {
      for (const int32_t threads : {1, 2}) {
        testing::internal::CaptureStdout();
        const std::string kernel = get_reported_kernel(heads, threads, option);
        const std::string log = testing::internal::GetCapturedStdout();
        EXPECT_TRUE(log.find("," + kernel + ",") != std::string::npos) << kernel << "\n" << log;
        executed_kernels.insert(kernel);
      }
    }
  }
  EXPECT_EQ(executed_kernels,
            (std::set<std::string>{"larger_partition_kernel_t", "sdp_decomp_kernel_t"}));
}

}  // namespace
