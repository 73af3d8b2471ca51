#include "spec/tensor_table.h"

#include <gtest/gtest.h>

#include <fstream>
#include <regex>
#include <set>

#include "base/strings.h"
#include "harness/staged_call.h"
#include "spec/fields.h"
#include "spec/recipes.h"
#include "spec/test_support.h"

namespace attncheck {
namespace {

// The ids are hashed into strides, so changing one breaks the replay of existing tokens.
TEST(TensorTable, ReleasedIdsAreStable) {
  int expected_id = 0;
  for (const std::string& name : split_string("q k v mask k_new v_new out lse weights"))
    EXPECT_EQ(get_tensor_info(name).id, expected_id++) << name;
  EXPECT_THROW(get_tensor_info("scale"), std::invalid_argument);
}

TEST(TensorTable, HasOneRowForEachTensorAndPointerOfTheCall) {
  std::ifstream header(ATTNCHECK_BACKEND_HEADER);
  std::string line;
  while (std::getline(header, line) && line != "typedef struct attncheck_call {") continue;
  const std::regex member(R"(^  (attncheck_tensor|[\w ]+\*) (\w+);)");
  std::multiset<std::pair<std::string, bool>> members;
  while (std::getline(header, line) && line != "} attncheck_call;") {
    if (std::smatch match; std::regex_search(line, match, member))
      members.emplace(match[2], match[1] != "attncheck_tensor");
  }
  std::multiset<std::pair<std::string, bool>> rows;
  for (const TensorInfo& info : kTensorTable) rows.emplace(info.name, info.is_array);
  EXPECT_EQ(rows, members);
}

void expect_row_describes_call(const TensorInfo& info, const Case& c, const attncheck_call& call) {
  const std::vector<std::string> words = split_string(info.takes);
  const bool is_taken = words.empty() || std::ranges::any_of(words, [&](const std::string& word) {
                          return get_field("with_" + word).get_value(c) != 0;
                        });
  const bool is_passed = get_tensor_data(call, info) != nullptr;
  EXPECT_TRUE(is_taken || !is_passed);
  if (info.is_array) return;
  const bool is_descale = info.index_space == IndexSpace::kDescales;
  if (!is_descale && (info.gradient_bit == 0 || c.grads == Gradients::kQkv))
    ASSERT_EQ(is_passed, is_taken);
  if (!is_passed || info.index_space == IndexSpace::kScoreGrid) return;
  const attncheck_tensor& tensor = get_tensor(call, info);
  EXPECT_EQ(tensor.dtype, get_tensor_dtype(c, info));
  if (c.packed || c.page_size > 0 || c.cache_batch_idx) return;
  EXPECT_EQ(std::to_array(tensor.shape), get_logical_shape(c, info));
}

TEST(TensorTable, DescribesStagedCalls) {
  Rng rng(1);
  CallBuffers buffers;
  const Conventions conventions;
  std::set<std::string> passed_names;
  for (int iteration = 0; iteration < 1000; ++iteration) {
    const Problem problem = make_problem(generate_random_case(rng));
    SCOPED_TRACE(make_token({{"layout", problem.c}}));
    StagedCall staged(problem, conventions, buffers, Placement::kBetweenMargins);
    if (problem.c.backward) staged.stage_backward_pass();
    for (const TensorInfo& info : kTensorTable) {
      SCOPED_TRACE(info.name);
      expect_row_describes_call(info, problem.c, staged.get_arguments());
      if (get_tensor_data(staged.get_arguments(), info)) passed_names.insert(info.name);
    }
  }
  EXPECT_EQ(passed_names.size(), std::size(kTensorTable));
}

}  // namespace
}  // namespace attncheck
