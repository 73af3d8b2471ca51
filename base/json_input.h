// Parses the JSON files that users supply.
#pragma once

#include <nlohmann/json.hpp>
#include <string>

#include "base/strings.h"

namespace attncheck {

// Copying, comparing and printing a value recurse, so a deeply nested one would overflow the stack.
inline constexpr int kMaxJsonDepth = 32;

// Allows comments. Throws InputError beyond kMaxJsonDepth, and json::exception on a syntax error.
inline nlohmann::json parse_shallow_json(const std::string& contents) {
  const auto limit_depth = [](int depth, nlohmann::json::parse_event_t, nlohmann::json&) {
    if (depth <= kMaxJsonDepth) return true;
    throw InputError(format_string("it is nested more than {} levels deep", kMaxJsonDepth));
  };
  return nlohmann::json::parse(contents, limit_depth, /*allow_exceptions=*/true,
                               /*ignore_comments=*/true);
}

// Returns the message of `error` without its exception ID.
inline std::string format_json_error(const nlohmann::json::exception& error) {
  const std::string message = error.what();
  return message.substr(message.find("] ") + 2, 200);
}

}  // namespace attncheck
