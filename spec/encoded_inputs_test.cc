#include "spec/encoded_inputs.h"

#include <gtest/gtest.h>

#include <set>

#include "spec/quantization.h"
#include "spec/test_support.h"

namespace attncheck {
namespace {

std::vector<double> load_row(const Array& array, int64_t b, int64_t h, int64_t i) {
  std::vector<double> values(array.get_shape()[3]);
  array.get_row(b, h, i).load(values.data());
  return values;
}

TEST(DecodeInputs, RotatesThePairsOfEachStyle) {
  const std::pair<const char*, std::vector<double>> examples[] = {{"interleaved", {-2, 1, 3, 4, 5}},
                                                                  {"half", {-3, 2, 1, 4, 5}}};
  for (const auto& [style, expected] : examples) {
    const Problem problem =
        make_problem(make_case(std::string("head_dim=5,append=1,rotary_dim=4,rotary=") + style));
    const double values[] = {1, 2, 3, 4, 5}, cosines[] = {0, 1}, sines[] = {1, 0};
    problem.q.get_row(0, 0, 0).store(values);
    problem.k.get_row(0, 0, 0).store(values);
    problem.rotary_cos.get_row(0, 0, 0).store(cosines);
    problem.rotary_sin.get_row(0, 0, 0).store(sines);
    EXPECT_EQ(load_row(decode_inputs(problem).q, 0, 0, 0), expected);
    EXPECT_EQ(load_row(decode_inputs(problem).k, 0, 0, 0), expected);
  }
}

TEST(ClearValues, AllowsExactMarkersThatChangeNoScore) {
  Rng rng(1);
  int latent_count = 0;
  for (int iteration = 0; iteration < 400; ++iteration) {
    Problem problem = make_problem(generate_random_case(rng));
    SCOPED_TRACE(make_token({{"markers", problem.c}}));
    clear_values(problem);
    const Problem before = decode_inputs(problem);
    const Shape last = {problem.c.batch - 1, problem.c.kv_heads() - 1, problem.c.kv_len - 1,
                        problem.c.v_dim - 1};
    InputTensor(problem, Stream::kV).set_value(last[0], last[1], last[2], last[3], -1);
    const Problem after = decode_inputs(problem);
    EXPECT_EQ(after.v.get_row(last[0], last[1], last[2])[last[3]], -1);
    const Row query = after.q.get_row(last[0], problem.c.heads - 1, 0);
    for (int64_t d = 0; d < query.size; ++d) {
      EXPECT_EQ(query[d] * after.k.get_row(last[0], last[1], last[2])[d],
                query[d] * before.k.get_row(last[0], last[1], last[2])[d]);
    }
    latent_count += problem.c.latent != Latent::kNone;
  }
  EXPECT_GT(latent_count, 20);
}

TEST(QuantizedRecipes, AllCodesCoverEveryFiniteCodePoint) {
  const std::pair<const char*, size_t> examples[] = {
      {"e4m3", 254}, {"e5m2", 248}, {"int8,descale=head", 256}, {"q8_0", 255}, {"q4_0", 16}};
  for (const auto& [format, expected_count] : examples) {
    const Problem problem =
        make_problem(make_case(std::string("kv_len=128,head_dim=32,codes=all,k_format=") + format));
    EXPECT_EQ(std::set(problem.v.get_bytes().begin(), problem.v.get_bytes().end()).size(),
              expected_count)
        << format;
  }
}

TEST(SparseRecipes, ListsAreAtMostTopKAndEmptyRowsArePredicted) {
  Rng rng(2);
  int empty_count = 0, sparse_count = 0;
  for (int iteration = 0; iteration < 1000; ++iteration) {
    const Case c = generate_random_case(rng);
    if (c.sparse == Sparse::kNone) continue;
    const Mask mask = make_mask(c);
    bool is_any_row_empty = false;
    for_each_row({c.batch, c.heads, c.q_len}, [&](int64_t b, int64_t h, int64_t i) {
      is_any_row_empty = is_any_row_empty || mask.count_visible(b, h, i) == 0;
      if (c.sparse == Sparse::kIndices)
        EXPECT_LE(std::ranges::count(load_row(mask.dense, b, h, i), 0), c.top_k);
    });
    EXPECT_EQ(has_empty_row(c), is_any_row_empty) << make_token({{"sparse", c}});
    ++sparse_count;
    empty_count += is_any_row_empty;
  }
  EXPECT_GT(empty_count, 10);
  EXPECT_GT(sparse_count - empty_count, 10);
}

}  // namespace
}  // namespace attncheck
