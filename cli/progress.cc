#include "cli/progress.h"

#include <unistd.h>

#include <cstdio>

#include "base/strings.h"
#include "cli/console.h"
#include "report/text_report.h"

namespace attncheck {

ProgressDisplay::ProgressDisplay(std::string backend, bool shows_findings)
    : backend_(std::move(backend)),
      shows_findings_(shows_findings),
      is_terminal_(isatty(STDERR_FILENO) == 1) {
  show_status("starting");
}

ProgressDisplay::~ProgressDisplay() {
  if (is_terminal_) std::fputs("\r\033[K", stderr);
}

void ProgressDisplay::report_progress(int64_t finished_count, int64_t total_count,
                                      const BackendResult& result) {
  const auto now = std::chrono::steady_clock::now();
  if (now - last_update_time_ < std::chrono::milliseconds(is_terminal_ ? 100 : 30000)) return;
  last_update_time_ = now;
  const std::string status = format_string(
      "{}{} cases, {}", finished_count, total_count > 0 ? format_string(" of {}", total_count) : "",
      format_count(std::ssize(result.group_findings()), "finding"));
  if (!is_terminal_) print_error(format_string("{}: {}", backend_, status));
  show_status(status);
}

void ProgressDisplay::report_finding(const Finding& finding) {
  if (!shows_findings_) return;
  if (is_terminal_) std::fputs("\r\033[K", stderr);
  print_error(format_string("found a failure in {}; the run continues", backend_));
  print_notice(format_finding_with_heading(finding) + "\n");
}

void ProgressDisplay::show_status(const std::string& status) const {
  // The fields are truncated, because the escape sequence cannot erase a wrapped line.
  if (is_terminal_) std::fprintf(stderr, "\r\033[K%.28s: %.48s", backend_.c_str(), status.c_str());
}

}  // namespace attncheck
