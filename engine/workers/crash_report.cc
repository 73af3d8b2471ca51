#include "engine/workers/crash_report.h"

#include <algorithm>
#include <csignal>

#include "base/strings.h"

namespace attncheck {
namespace {

constexpr size_t kMaxOutputLines = 24;
// Substrings that mark the cause of a crash, which precedes a stack trace of any length.
constexpr std::string_view kCrashMarkers[] = {
    "Sanitizer:",       "runtime error:",     "Check failed", "Assertion",
    "terminate called", "Fatal Python error", "panicked at"};

}  // namespace

std::string extract_crash_output(const std::string& output) {
  std::vector<std::string> lines = split_string(output, "\n");
  auto first = std::ranges::find_if(lines, [](const std::string& line) {
    return std::ranges::any_of(kCrashMarkers, [&](std::string_view marker) {
      return line.find(marker) != std::string::npos;
    });
  });
  if (first == lines.end())
    first -= static_cast<ptrdiff_t>(std::min(lines.size(), kMaxOutputLines / 2));
  lines.erase(lines.begin(), first);
  // Removes the harness's stack frames, and the memory map that follows the summary.
  bool is_harness_frame = false;
  bool is_past_summary = false;
  std::erase_if(lines, [&](const std::string& line) {
    const bool is_frame = line.starts_with("    #");
    is_harness_frame =
        is_frame && (is_harness_frame || line.find("attncheck::StagedCall::") != std::string::npos);
    is_past_summary = is_past_summary || line.starts_with("SUMMARY: ");
    return is_harness_frame || is_past_summary;
  });
  lines.resize(std::min(lines.size(), kMaxOutputLines));
  for (std::string& line : lines) line = "\n" + line.substr(0, 300);
  return join_strings(lines, "");
}

Verdict make_crash_verdict(const std::optional<ExitStatus>& status, const std::string& output) {
  const bool was_killed = status && status->signal == SIGKILL;
  return {.status = Status::kFailed,
          .kind = FailureType::kCrash,
          .message =
              format_string("the process crashed with {}{}{}",
                            status ? status->to_string() : "its connection closed",
                            was_killed ? ", which the system sends when it is out of memory" : "",
                            extract_crash_output(output)),
          .fatal = true,
          .was_killed = was_killed};
}

}  // namespace attncheck
