#include "spec/mask.h"

#include <gtest/gtest.h>

#include "spec/recipes.h"
#include "spec/test_support.h"

namespace attncheck {
namespace {

std::string render_mask(const Mask& mask) {
  std::string rows;
  for (int64_t i = 0; i < mask.q_len; ++i) {
    if (i > 0) rows += ' ';
    for (int64_t j = 0; j < mask.kv_len; ++j) rows += mask.is_visible(0, 0, i, j) ? '1' : '0';
  }
  return rows;
}

std::string render_mask(const char* settings) {
  return render_mask(make_mask(make_case(settings)));
}

TEST(Mask, PositionRules) {
  EXPECT_EQ(render_mask("q_len=2,kv_len=3,causal=1"), "100 110");
  EXPECT_EQ(render_mask("q_len=2,kv_len=3,causal=1,align=bottom_right"), "110 111");
  EXPECT_EQ(render_mask("q_len=3,kv_len=2,causal=1,align=bottom_right"), "00 10 11");
  EXPECT_EQ(render_mask("q_len=3,kv_len=3,window_left=0,window_right=1"), "110 011 001");
  EXPECT_EQ(render_mask("q_len=4,kv_len=4,chunk=2,pad_left=1"), "0000 0110 0110 0001");
}

TEST(Mask, BottomRightCountsFromEachSequencesOwnEnd) {
  EXPECT_EQ(render_mask("q_len=3,kv_len=4,causal=1,align=bottom_right,pad_right=1,q_pad_right=1"),
            "1100 1110 0000");
}

TEST(Mask, PrefixCountsRealKeys) {
  Mask mask = make_mask(make_case("q_len=2,kv_len=5,causal=1,prefix=2,pad_left=1"));
  EXPECT_EQ(render_mask(mask), "01100 01100");
  mask.holes = {0, 0, 1, 0, 0};
  EXPECT_EQ(render_mask(mask), "01010 01010");
}

TEST(Mask, FastPathsMatchIsVisible) {
  Rng rng(1);
  for (int iteration = 0; iteration < 300; ++iteration) {
    const Case c = generate_random_case(rng);
    const Mask mask = make_mask(c);
    bool any_empty = false;
    for_each_row({c.batch, c.heads, c.q_len}, [&](int64_t b, int64_t h, int64_t i) {
      int64_t count = 0;
      for (int64_t j = 0; j < c.kv_len; ++j) count += mask.is_visible(b, h, i, j) ? 1 : 0;
      EXPECT_EQ(mask.count_visible(b, h, i), count);
      any_empty = any_empty || count == 0;
    });
    ASSERT_EQ(has_empty_row(c), any_empty) << make_token({{"mask", c}});
  }
}

}  // namespace
}  // namespace attncheck
