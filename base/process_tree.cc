#include "base/process_tree.h"

#include <algorithm>
#include <filesystem>
#include <fstream>
#include <iterator>

#include "base/strings.h"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

// A process may exit while it is being read.
std::vector<fs::path> list_thread_directories(pid_t pid) {
  std::vector<fs::path> directories;
  std::error_code error;
  for (fs::directory_iterator entry(format_string("/proc/{}/task", pid), error), end; entry != end;
       entry.increment(error))
    directories.push_back(entry->path());
  return directories;
}

bool is_thread_active(const fs::path& thread_directory) {
  std::string line;
  std::getline(std::ifstream(thread_directory / "stat"), line);
  // The state follows the command name, which is parenthesized and may contain parentheses.
  const size_t name_end = line.rfind(") ");
  return name_end != std::string::npos && line.find_first_of("RDTt", name_end) == name_end + 2;
}

}  // namespace

std::vector<pid_t> list_children(pid_t pid) {
  std::vector<pid_t> children;
  for (const fs::path& directory : list_thread_directories(pid)) {
    std::ifstream file(directory / "children");
    children.insert(children.end(), std::istream_iterator<pid_t>(file), {});
  }
  return children;
}

bool has_active_thread(pid_t pid) {
  return std::ranges::any_of(list_thread_directories(pid), is_thread_active) ||
         std::ranges::any_of(list_children(pid), has_active_thread);
}

}  // namespace attncheck
