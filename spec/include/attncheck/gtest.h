// Every property as a GoogleTest test. Link attncheck::gtest and your own GoogleTest.
//
//   ATTNCHECK_PROPERTY_TESTS(Flash, attncheck::make_backend<attend>("causal top_left"));
//
// registers Flash.matches_oracle, Flash.no_pad and so on. As for RapidCheck's tests,
// RC_PARAMS sets the seed and the case count. A third argument is a constraint, as for --where.
#pragma once

#include <gtest/gtest.h>

#include <algorithm>
#include <string>

#include "attncheck/gtest_runner.h"

namespace attncheck::detail {

using Describe = attncheck_backend (*)();

class PropertyTest : public testing::Test {
 public:
  PropertyTest(Describe describe, const char* property, const char* where)
      : describe_(describe), property_(property), where_(where) {}

  void TestBody() override {
    const testing::TestInfo& test = *testing::UnitTest::GetInstance()->current_test_info();
    const attncheck_backend backend = describe_();
    const attncheck_test_result result = attncheck_run_test(&backend, property_, where_);
    if (result.failed) GTEST_FAIL_AT(test.file(), test.line()) << result.message;
    if (result.passed_cases == 0) GTEST_SKIP() << result.message;
    RecordProperty("cases", std::to_string(result.passed_cases));
    RecordProperty("scope", result.message);
  }

 private:
  Describe describe_;
  const char* property_;
  const char* where_;
};

inline bool register_property_tests(const char* file, int line, const char* suite,
                                    Describe describe, const char* where) {
  int on_request = 0;
  for (size_t i = 0; const char* property = attncheck_property_at(i, &on_request); ++i) {
    std::string name = (on_request ? "DISABLED_" : "") + std::string(property);
    // In --gtest_filter, a hyphen starts the negative patterns.
    std::replace(name.begin(), name.end(), '-', '_');
    testing::RegisterTest(suite, name.c_str(), nullptr, nullptr, file, line,
                          [=] { return new PropertyTest(describe, property, where); });
  }
  return true;
}

inline testing::AssertionResult passes(const attncheck_backend& backend, const char* token,
                                       const char* declarations = "") {
  const attncheck_test_result result = attncheck_run_token(&backend, token, declarations);
  if (result.failed) return testing::AssertionFailure() << result.message;
  return testing::AssertionSuccess();
}

}  // namespace attncheck::detail

// ATTNCHECK_EXPECT_PASSES(backend, token [, declarations]) replays one case inside any test.
#define ATTNCHECK_EXPECT_PASSES(...) EXPECT_TRUE(attncheck::detail::passes(__VA_ARGS__))

// ATTNCHECK_PROPERTY_TESTS(Suite, backend [, where]). `backend` is evaluated when a test runs.
#define ATTNCHECK_PROPERTY_TESTS(suite, ...) ATTNCHECK_PROPERTY_TESTS_(suite, __VA_ARGS__, "", )
#define ATTNCHECK_PROPERTY_TESTS_(suite, backend, where, ...)       \
  [[maybe_unused]] static const bool attncheck_registered_##suite = \
      attncheck::detail::register_property_tests(                   \
          __FILE__, __LINE__, #suite, []() -> attncheck_backend { return backend; }, where)
