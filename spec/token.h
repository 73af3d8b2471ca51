// Tokens: one shell-safe word that replays a failure, such as ac1:no-pad:kv_len=2,pad_right=1
#pragma once

#include <string>
#include <string_view>
#include <vector>

#include "spec/case.h"

namespace attncheck {

struct TestInvocation {
  std::string property;
  Case c;

  bool operator==(const TestInvocation&) const = default;
};

// Only the last invocation is evaluated. The preceding ones must run first, in the same process.
std::string make_token(const std::vector<TestInvocation>& invocations);

// Ignores quotes, spaces and line breaks. Throws InputError, also for a case that is not well
// formed or is past the memory limit. It does not check the names of properties.
std::vector<TestInvocation> parse_token(std::string_view input);

}  // namespace attncheck
