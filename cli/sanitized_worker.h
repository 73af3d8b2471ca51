// Running a plugin under ASan and UBSan.
#pragma once

#include <filesystem>
#include <optional>

#include "base/process.h"

namespace attncheck {

// Returns the path of `name` in lib/attncheck. Throws InputError if it is absent, as in a build
// without Clang.
std::filesystem::path find_clang_only_program(const std::string& name);

// Returns the path of the instrumented copy of `worker`'s plugin, or std::nullopt if there is none.
std::optional<std::filesystem::path> find_instrumented_plugin(const Command& worker);

// Returns `worker` changed to use the sanitizer runtimes and, if it exists, the instrumented
// plugin. Throws InputError.
Command make_sanitized_command(Command worker);

}  // namespace attncheck
