#include "cli/python_target.h"

#include <unistd.h>

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <nlohmann/json.hpp>

#include "base/fork_server.h"
#include "base/strings.h"
#include "cli/targets.h"
#include "properties/property.h"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

// The script extends sys.path, because the kernel's subprocesses would inherit PYTHONPATH.
constexpr const char* kBootstrapScript =
    "import sys\n"
    "if sys.version_info < (3, 10): sys.exit('attncheck needs Python 3.10 or later')\n"
    "sys.path.insert(0, sys.argv.pop(1))\n"
    "if len(sys.argv) == 1: from attncheck.fork_server import serve_forks; serve_forks()\n"
    "from attncheck.worker import main\n"
    "main(sys.argv[1:])";

fs::path get_python_directory() { return get_library_directory() / "python"; }

std::string get_interpreter(const Options& options) {
  if (!options.python.empty()) return options.python;
  // The Python package sets this to the interpreter that it runs in.
  const char* calling_interpreter = std::getenv("ATTNCHECK_PYTHON");
  return calling_interpreter && *calling_interpreter ? calling_interpreter : "python3";
}

bool is_executable_program(const std::string& program) {
  const auto is_executable_file = [](const fs::path& path) {
    std::error_code ignored;
    return fs::is_regular_file(path, ignored) && access(path.c_str(), X_OK) == 0;
  };
  if (program.find('/') != std::string::npos) return is_executable_file(program);
  const char* path = std::getenv("PATH");
  return std::ranges::any_of(split_string(path ? path : "", ":"), [&](const fs::path& directory) {
    return is_executable_file(directory / program);
  });
}

void require_interpreter(const std::string& python) {
  if (!is_executable_program(python))
    throw InputError(format_string("there is no interpreter '{}'; name one with --python", python));
}

std::vector<std::string> list_interpreter_arguments(const Options& options) {
  return {get_interpreter(options), "-u", "-c", kBootstrapScript, get_python_directory()};
}

std::string format_contract_json(const Contract& contract) {
  const nlohmann::json object = {{"takes", contract.takes},
                                 {"supports", contract.supports},
                                 {"declares", contract.declares},
                                 {"interface", contract.interface}};
  return object.dump(-1, ' ', false, nlohmann::json::error_handler_t::replace);
}

bool is_forward_only(const Constraint& where) {
  const std::vector<std::string> clauses = split_string(where.to_string());
  return std::ranges::all_of(split_string(kForwardMode), [&](const std::string& clause) {
    return std::ranges::count(clauses, clause) > 0;
  });
}

}  // namespace

bool is_python_target(const std::string& backend) {
  if (has_python_kind(backend)) return true;
  const size_t colon_index = backend.rfind(':');
  const std::string location = backend.substr(0, colon_index);
  if (location.ends_with(".py")) return true;
  // MODULE:NAME has the same form as a kernel of a bundled plugin, or of a plugin in this
  // directory.
  std::error_code ignored;
  return colon_index != std::string::npos && location.find('/') == std::string::npos &&
         !location.ends_with(".so") && !fs::is_regular_file(location, ignored) &&
         !fs::is_regular_file(backend, ignored) &&
         std::ranges::count(list_bundled_plugins(), location) == 0;
}

void reject_python_options(const Options& options) {
  // --python has no effect on a compiled backend, but attncheck.check() always passes it.
  if (!options.python.empty()) require_interpreter(options.python);
  if (options.device == "cpu") return;
  throw InputError(format_string(
      "--device {} is for Python backends; a compiled one chooses its own device, which "
      "CUDA_VISIBLE_DEVICES can restrict",
      options.device));
}

std::shared_ptr<ForkServer> make_python_fork_server(const Options& options) {
  return std::make_shared<ForkServer>(Command{list_interpreter_arguments(options)});
}

Command make_python_command(const std::string& backend, const Options& options, bool is_eager) {
  require_interpreter(get_interpreter(options));
  const size_t colon_index = backend.find(':');
  const bool has_kind = has_python_kind(backend);
  const std::string location = backend.substr(0, backend.rfind(':'));
  std::error_code ignored;
  if (!has_kind && location.find(':') != std::string::npos && !fs::exists(location, ignored))
    throw make_unknown_name_error("kind", backend.substr(0, colon_index), list_python_kinds());
  const char* mode = is_eager ? "eager" : (options.run.shapes > 0 ? "shapes" : "default");
  Command command{.arguments = list_interpreter_arguments(options),
                  .fork_server = options.python_fork_server};
  command.arguments.insert(command.arguments.end(),
                           {has_kind ? backend.substr(0, colon_index) : "auto",
                            has_kind ? backend.substr(colon_index + 1) : backend, options.device,
                            mode, is_forward_only(options.run.where) ? "forward" : "all"});
  if (options.run.contract)
    command.arguments.push_back(format_contract_json(*options.run.contract));
  return command;
}

Command make_python_module_command(const std::string& module,
                                   const std::vector<std::string>& arguments,
                                   const Options& options) {
  require_interpreter(get_interpreter(options));
  Command command{
      {get_interpreter(options), "-c",
       format_string(
           "import sys; sys.path.insert(0, sys.argv.pop(1)); from attncheck.{} import main; main()",
           module),
       get_python_directory()}};
  command.arguments.insert(command.arguments.end(), arguments.begin(), arguments.end());
  return command;
}

std::vector<std::string> list_python_replay_options(const Options& options) {
  std::vector<std::string> arguments;
  if (!options.python.empty()) arguments = {"--python", options.python};
  if (options.device != "cpu") arguments.insert(arguments.end(), {"--device", options.device});
  return arguments;
}

}  // namespace attncheck
