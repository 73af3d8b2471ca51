// The kinds of Python backend, as in "sdpa:FILE.py:NAME". Each is a module of attncheck.kinds.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

namespace attncheck {

inline std::vector<std::string> list_python_kinds() {
  return {"flash", "mask", "model", "py", "sdpa"};
}

inline bool has_python_kind(const std::string& backend) {
  return std::ranges::any_of(list_python_kinds(), [&](const std::string& kind) {
    return backend.starts_with(kind + ":");
  });
}

}  // namespace attncheck
