#include "spec/token.h"

#include <gtest/gtest.h>

#include "base/strings.h"
#include "spec/test_support.h"

namespace attncheck {
namespace {

TEST(Token, RoundTripsAsOneShellSafeWord) {
  Rng rng(1);
  for (int i = 0; i < 200; ++i) {
    const std::vector<TestInvocation> invocations = {{"memory", generate_random_case(rng)},
                                                     {"no-pad", generate_random_case(rng)}};
    const std::string token = make_token(invocations);
    ASSERT_EQ(token.find_first_not_of("abcdefghijklmnopqrstuvwxyz0123456789_-+=.,:/"),
              std::string::npos)
        << token;
    ASSERT_EQ(parse_token(token), invocations) << token;
  }
}

TEST(Token, OmittedFieldsUseComputedDefaults) {
  const Case c = make_case("k_dtype=f16,dtype=bf16,head_dim=4");
  EXPECT_EQ(c.k_dtype, Dtype::kF16);
  EXPECT_EQ(c.v_dtype, Dtype::kBf16);
  EXPECT_EQ(c.v_dim, 4);
  EXPECT_EQ(c.scale, 0.5);
}

TEST(Token, IgnoresQuotesAndWhitespace) {
  EXPECT_EQ(parse_token("\uFEFF '`ac1:no-pad:kv_len=2,\r\n  pad_right=1`' \r\n"),
            parse_token("ac1:no-pad:kv_len=2,pad_right=1"));
}

TEST(Token, ReportsSpecificParseErrors) {
  const std::pair<const char*, const char*> examples[] = {
      {"", "must start"},
      {"ac2:no-pad", "newer"},
      {"ac1:", "no property"},
      {"ac1:p:kv_len", "cut short"},
      {"ac1:p:kv_len=0", "out of range"},
      {"ac1:p:kvlen=2", "did you mean 'kv_len'"},
      {"ac1:p:q_len=2,q_len=3", "twice"},
      {"ac1:p:pad_right=2", "pad_right<=kv_len"},
      {"ac1:p:batch=9999,kv_len=9999999,head_dim=99", "GiB"}};
  for (const auto& [token, expected_message] : examples) {
    try {
      parse_token(token);
      ADD_FAILURE() << token;
    } catch (const InputError& error) {
      EXPECT_NE(std::string(error.what()).find(expected_message), std::string::npos)
          << error.what();
    }
  }
}

}  // namespace
}  // namespace attncheck
