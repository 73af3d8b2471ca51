#include "cli/console.h"

#include <sys/stat.h>
#include <unistd.h>

#include <cstdio>

#include "base/printable.h"
#include "base/strings.h"

namespace attncheck {

void print_text(const std::string& output) {
  print_unescaped(escape_workflow_commands(make_printable(output)));
}

void print_unescaped(const std::string& output) {
  std::fputs(output.c_str(), stdout);
  std::fflush(stdout);
}

void print_error(const std::string& message) { print_notice("attncheck: " + message + "\n"); }

void print_notice(const std::string& output) {
  std::fputs(escape_workflow_commands(make_printable(output)).c_str(), stderr);
}

bool has_merged_streams() {
  struct stat output{};
  struct stat error{};
  return fstat(STDOUT_FILENO, &output) == 0 && fstat(STDERR_FILENO, &error) == 0 &&
         output.st_dev == error.st_dev && output.st_ino == error.st_ino;
}

}  // namespace attncheck
