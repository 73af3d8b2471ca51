#include "cli/targets.h"

#include <algorithm>

#include "base/printable.h"
#include "base/strings.h"
#include "cli/python_target.h"
#include "cli/sanitized_worker.h"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

fs::path get_bundled_plugin_path(const std::string& name) {
  return get_library_directory() / "backends" / (name + ".so");
}

Command make_plugin_command(const fs::path& plugin, const std::string& name) {
  return {{get_library_directory() / "attncheck-worker", fs::absolute(plugin), name}};
}

Command resolve_plugin_command(const std::string& backend) {
  const size_t colon_index = backend.rfind(':');
  const std::string plugin = backend.substr(0, colon_index);
  const std::string name = colon_index == std::string::npos ? "" : backend.substr(colon_index + 1);
  if (std::ranges::count(list_bundled_plugins(), plugin) > 0)
    return make_plugin_command(get_bundled_plugin_path(plugin), name);
  std::error_code ignored;
  if (fs::is_regular_file(backend, ignored)) return make_plugin_command(backend, "");
  if (fs::is_regular_file(plugin, ignored)) return make_plugin_command(plugin, name);
  if (plugin.find_first_of("/.") != std::string::npos) throw InputError("there is no such file");
  throw make_unknown_name_error("backend", plugin, list_bundled_plugins());
}

std::string format_shell_command(std::vector<std::string> arguments) {
  std::ranges::transform(arguments, arguments.begin(), quote_shell_argument);
  return join_strings(arguments, " ");
}

std::string format_replay_command(const std::string& backend, const std::string& token,
                                  const Options& options) {
  std::vector<std::string> arguments = {options.program, "replay", backend, token};
  for (const std::string& declaration : options.run.declare)
    arguments.insert(arguments.end(), {"--declare", declaration});
  if (is_python_target(backend))
    std::ranges::copy(list_python_replay_options(options), std::back_inserter(arguments));
  if (!options.contract_path.empty())
    arguments.insert(arguments.end(), {"--contract", options.contract_path});
  if (options.sanitize) arguments.emplace_back("--sanitize");
  if (options.run.shapes > 0)
    arguments.insert(arguments.end(), {"--shapes", format_string("{}", options.run.shapes)});
  if (options.timeout > 0)
    arguments.insert(arguments.end(), {"--timeout", format_string("{}", options.timeout)});
  return format_shell_command(arguments);
}

}  // namespace

fs::path get_library_directory() {
  return fs::read_symlink("/proc/self/exe").parent_path().parent_path() / "lib" / "attncheck";
}

std::vector<std::string> list_bundled_plugins() {
  std::vector<std::string> names;
  for (const fs::directory_entry& entry :
       fs::directory_iterator(get_library_directory() / "backends")) {
    if (entry.path().extension() == ".so") names.push_back(entry.path().stem());
  }
  // naive and tiled sort first, because they are the fastest.
  std::ranges::sort(names, {}, [](const std::string& name) {
    return std::pair(name != "naive" && name != "tiled", name);
  });
  return names;
}

ProcessExecutor make_executor(const std::string& backend, const Options& options) {
  const bool is_python = is_python_target(backend);
  if (!is_python) reject_python_options(options);
  const Command worker =
      is_python ? make_python_command(backend, options) : resolve_plugin_command(backend);
  return {options.sanitize ? make_sanitized_command(worker) : worker, options.timeout,
          [backend, options](const std::string& token) {
            return format_replay_command(backend, token, options);
          },
          is_python ? std::optional(make_python_command(backend, options, /*is_eager=*/true))
                    : std::nullopt};
}

BackendDescription load_description(const std::string& backend, const Options& options) {
  return make_executor(backend, options).start_worker()->wait_for_description();
}

std::vector<KnownFailure> load_ledger(const Options& options) {
  return load_ledger(options.known_path.empty() ? (get_library_directory() / "known.json").string()
                                                : options.known_path);
}

std::string format_command_line(std::vector<std::string> arguments, const std::string& backend,
                                const Options& options) {
  arguments.insert(arguments.begin(), options.program);
  if (is_python_target(backend))
    std::ranges::copy(list_python_replay_options(options), std::back_inserter(arguments));
  return format_shell_command(arguments);
}

}  // namespace attncheck
