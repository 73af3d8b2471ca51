#include "cli/sanitized_worker.h"

#include "base/strings.h"
#include "cli/targets.h"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

bool is_plugin_worker(const Command& worker) {
  return worker.arguments[0] == get_library_directory() / "attncheck-worker";
}

}  // namespace

fs::path find_clang_only_program(const std::string& name) {
  fs::path path = get_library_directory() / name;
  if (!fs::exists(path))
    throw InputError(
        format_string("this build has no {}, which needs Clang and its runtimes", name));
  return path;
}

std::optional<fs::path> find_instrumented_plugin(const Command& worker) {
  if (!is_plugin_worker(worker)) return std::nullopt;
  const fs::path plugin = worker.arguments[1];
  fs::path instrumented_path = plugin.parent_path() / "instrumented" / plugin.filename();
  if (!fs::exists(instrumented_path)) return std::nullopt;
  return instrumented_path;
}

Command make_sanitized_command(Command worker) {
  if (!is_plugin_worker(worker)) throw InputError("--sanitize is only for compiled plugins");
  worker.arguments[1] = find_instrumented_plugin(worker).value_or(worker.arguments[1]);
  worker.arguments[0] = find_clang_only_program("attncheck-sanitized-worker");
  return worker;
}

}  // namespace attncheck
