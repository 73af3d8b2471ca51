#include "cli/saved_replay_command.h"

#include <algorithm>
#include <cstdlib>
#include <filesystem>
#include <fstream>
#include <set>

#include "base/files.h"
#include "base/interrupt.h"
#include "base/strings.h"
#include "cli/backend_run.h"
#include "cli/console.h"
#include "cli/outputs.h"
#include "cli/python_target.h"
#include "cli/targets.h"
#include "engine/saved_replay.h"
#include "report/text_report.h"
#include "spec/traits.h"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

// A Python worker that finds this directory writes a script that calls its kernel; see
// python/attncheck/reproducer.py.
constexpr const char* kReproducerVariable = "ATTNCHECK_REPRODUCER_DIRECTORY";
constexpr const char* kDeclarationsVariable = "ATTNCHECK_REPRODUCER_DECLARATIONS";

// For a kernel that Python cannot call.
constexpr const char* kSavedResultScript = R"(from pathlib import Path

from safetensors.torch import load_file

t = load_file(Path(__file__).with_suffix(".safetensors"))  # The metadata has the scalar arguments.
checks = [("out", "expected", "bound")] + [(g, f"expected_{g}", f"{g}_bound") for g in ("dq", "dk", "dv") if g in t]
assert "out" in t, "the kernel did not return from the call on q, k and v"
for name, expected, bound in checks:
    result = t[name]  # What the kernel returned. Replace it with a call on t["q"], t["k"] and t["v"].
    is_wrong = t[bound].isfinite() & ~((result.double() - t[expected]).abs() <= t[bound])
    assert not is_wrong.any(), f"{name} is {result[is_wrong]}, but should be {t[expected][is_wrong]}"
)";

class TemporaryDirectory {
 public:
  TemporaryDirectory() {
    std::string pattern = fs::temp_directory_path() / "attncheck-XXXXXX";
    if (!mkdtemp(pattern.data()))
      throw InputError(format_string("cannot create the temporary directory {}", pattern));
    path = pattern;
  }
  TemporaryDirectory(const TemporaryDirectory&) = delete;
  TemporaryDirectory& operator=(const TemporaryDirectory&) = delete;
  ~TemporaryDirectory() {
    std::error_code ignored;
    fs::remove_all(path, ignored);
  }

  fs::path path;
};

// NumPy and PyTorch write ZIP archives. PyTorch's older format is a pickle.
bool needs_conversion(const std::string& path) {
  std::string start(9, '\0');
  std::ifstream(path, std::ios::binary).read(start.data(), std::ssize(start));
  return start[8] != '{' && (start.starts_with("PK") || start.starts_with('\x80'));
}

void convert_file(const std::string& path, const std::string& converted_path,
                  const Options& options) {
  Process process(make_python_module_command("saved_files", {path, converted_path}, options));
  std::optional<ExitStatus> status;
  while (!(status = process.get_exit_status()))
    wait_until_readable({}, std::chrono::milliseconds(10));
  if (status->is_success()) return;
  const std::vector<std::string> lines = split_string(process.output.get_tail(), "\n");
  throw InputError(lines.empty() ? "its conversion ended with " + status->to_string()
                                 : lines.back());
}

// Copies the shrunk call and its script to `prefix` plus their suffixes. Returns their paths.
std::vector<std::string> copy_reproducer(const fs::path& directory, const std::string& prefix) {
  // A backward pass is the second recorded call, and has the tensors of both.
  std::map<std::string, fs::path> by_suffix;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory)) {
    fs::path& latest = by_suffix[entry.path().extension()];
    latest = std::max(latest, entry.path());
  }
  if (!by_suffix.contains(".safetensors")) return {};
  std::vector<std::string> paths = {prefix + ".py"};
  if (!by_suffix.contains(".py")) write_file(paths[0], kSavedResultScript);
  for (const auto& [suffix, source] : by_suffix) {
    write_file(prefix + suffix, read_file(source, static_cast<size_t>(kMemoryLimit)));
    if (suffix != ".py") paths.push_back(prefix + suffix);
  }
  return paths;
}

std::string choose_prefix(const Options& options) {
  std::string prefix = options.reproducer_prefix.empty()
                           ? fs::path(options.token).stem().string() + "-small"
                           : options.reproducer_prefix;
  if (prefix.ends_with(".safetensors")) prefix.resize(prefix.rfind('.'));
  const std::string& target = options.backends[0];
  for (const char* suffix : {".safetensors", ".py", ".pt", ".npz"}) {
    const bool is_target = std::ranges::any_of(
        split_string(target, ":"),
        [&](const std::string& part) { return is_same_file(prefix + suffix, part); });
    if (is_target || is_same_file(prefix + suffix, options.token))
      throw InputError(format_string("--output {} would overwrite {}{}", prefix, prefix, suffix));
  }
  require_writable(prefix + ".safetensors");
  return prefix;
}

std::string format_saved_replay(const SavedReplay& replay, const Options& options,
                                const std::vector<std::string>& written_paths) {
  const BackendResult& result = replay.result;
  if (replay.call.empty()) return "";
  std::string text = format_string("== {} on {}\n", result.name, options.token) +
                     format_labelled("call", replay.call);
  for (const std::string& note : replay.notes) text += format_labelled("note", note);
  if (!result.declared.empty()) text += format_labelled("declared", format_declarations(result));
  if (!result.findings.empty()) {
    return text + "\nFAILED: the inputs are finite, and the kernel fails on them\n" +
           format_finding(result.findings[0]) +
           format_labelled("wrote", join_strings(written_paths, ", "));
  }
  if (!result.error.empty()) return text;
  const PropertyResult& counts = result.properties[0];
  return text + format_string("\nPASSED: {} within {:.2g} of the bound\n",
                              counts.name == "matches-oracle" ? "forward only; each output is"
                                                              : "each output and gradient is",
                              counts.margin);
}

std::string format_replay_command(const std::string& path, const Options& options) {
  std::vector<std::string> arguments = {"replay", options.backends[0], path};
  for (const std::string& declaration : options.run.declare)
    arguments.insert(arguments.end(), {"--declare", declaration});
  if (options.timeout > 0)
    arguments.insert(arguments.end(), {"--timeout", format_string("{}", options.timeout)});
  if (!options.contract_path.empty())
    arguments.insert(arguments.end(), {"--contract", options.contract_path});
  return format_command_line(arguments, options.backends[0], options);
}

}  // namespace

bool is_saved_call_argument(const std::string& argument) {
  static const std::set<std::string> suffixes = {".safetensors", ".npz", ".pt", ".pth"};
  std::error_code ignored;
  return suffixes.contains(to_lowercase(fs::path(argument).extension().string())) ||
         fs::exists(argument, ignored);
}

int run_saved_replay(const Options& options) {
  if (options.print_test || !options.tensor_directory.empty())
    throw InputError(
        "--print-test and --tensors are for a token; the replay of a file writes its own "
        "reproducer");
  validate_output_paths(options);
  const std::string prefix = choose_prefix(options);
  const TemporaryDirectory directory;
  SavedReplayRequest request{.options = {options.saved_call_overrides},
                             .candidate_path = directory.path / "candidate.safetensors",
                             .record_directory = directory.path / "recorded",
                             .timeout = options.timeout};
  try {
    std::string path = options.token;
    if (needs_conversion(path))
      convert_file(options.token, path = directory.path / "converted.safetensors", options);
    request.file = read_tensor_file(path);
  } catch (const InputError& error) {
    throw InputError(format_string("{}: {}", options.token, error.what()));
  }
  request.name = options.token;
  setenv(kDeclarationsVariable, join_strings(options.run.declare, " ").c_str(), 1);
  setenv(kReproducerVariable, request.record_directory.c_str(), 1);

  SavedReplay replay;
  BackendResult result =
      run_on_backend(options.backends[0], options, {}, [&](const RunRequest& run, const Executor&) {
        replay = replay_saved_call(run, std::move(request));
        return replay.result;
      });
  std::vector<std::string> written_paths;
  if (!result.findings.empty()) {
    written_paths = copy_reproducer(directory.path / "recorded", prefix);
    result.findings[0].replay = format_replay_command(
        written_paths.empty() ? options.token : prefix + ".safetensors", options);
  }
  replay.result = result;
  print_text(format_saved_replay(replay, options, written_paths));
  const Report report{.backends = {result}, .replayed = true};
  print_errors(report);
  write_outputs(report, options);
  return report.get_exit_status();
}

}  // namespace attncheck
