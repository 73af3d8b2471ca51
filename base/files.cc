#include "base/files.h"

#include <unistd.h>

#include <cerrno>
#include <cstdio>
#include <cstring>
#include <filesystem>
#include <memory>

#include "base/strings.h"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

struct FileCloser {
  void operator()(FILE* file) const { std::fclose(file); }
};
using File = std::unique_ptr<FILE, FileCloser>;

InputError make_file_error(const char* operation, const std::string& path) {
  return InputError{format_string("cannot {} {}: {}", operation, path, std::strerror(errno))};
}

bool write_contents(const File& file, const std::string& contents) {
  return file && std::fwrite(contents.data(), 1, contents.size(), file.get()) == contents.size() &&
         std::fflush(file.get()) == 0;
}

}  // namespace

std::string read_file(const std::string& path, size_t max_bytes) {
  const File file(std::fopen(path.c_str(), "rb"));
  if (!file) throw make_file_error("read", path);
  std::string contents;
  char buffer[1 << 16];
  while (const size_t byte_count = std::fread(buffer, 1, sizeof buffer, file.get())) {
    contents.append(buffer, byte_count);
    if (contents.size() > max_bytes)
      throw InputError(format_string("{} is larger than {} MiB", path, max_bytes >> 20));
  }
  if (std::ferror(file.get()) != 0) throw make_file_error("read", path);
  return contents;
}

bool has_contents(const std::string& path) { return fs::exists(path) && !fs::is_empty(path); }

void require_writable(const std::string& path) {
  const bool existed = access(path.c_str(), F_OK) == 0;
  if (!File(std::fopen(path.c_str(), "ab"))) throw make_file_error("write", path);
  if (!existed) std::remove(path.c_str());
}

void write_file(const std::string& path, const std::string& contents) {
  std::error_code ignored_error;
  const fs::file_status old_status = fs::symlink_status(path, ignored_error);
  const std::string temporary_path = format_string("{}.{}.tmp", path, getpid());
  // A symlink, a device or a file in a read-only directory cannot be replaced by rename().
  const bool can_replace = !fs::exists(old_status) || fs::is_regular_file(old_status);
  const File file(can_replace ? std::fopen(temporary_path.c_str(), "wb") : nullptr);
  if (!file) {
    if (!write_contents(File(std::fopen(path.c_str(), "wb")), contents))
      throw make_file_error("write", path);
    return;
  }
  if (fs::exists(old_status))
    fs::permissions(temporary_path, old_status.permissions(), ignored_error);
  if (write_contents(file, contents) && std::rename(temporary_path.c_str(), path.c_str()) == 0)
    return;
  const int saved_errno = errno;
  std::remove(temporary_path.c_str());
  errno = saved_errno;
  throw make_file_error("write", path);
}

void append_file(const std::string& path, const std::string& contents) {
  if (!write_contents(File(std::fopen(path.c_str(), "ab")), contents))
    throw make_file_error("write", path);
}

void make_directory(const std::string& path) {
  std::error_code error;
  fs::create_directories(path, error);
  errno = error.value();
  if (error || access(path.c_str(), W_OK) != 0) throw make_file_error("write", path);
}

bool is_same_file(const std::string& a, const std::string& b) {
  std::error_code ignored_error;
  const auto resolve_path = [&](const std::string& path) {
    return fs::weakly_canonical(fs::absolute(path, ignored_error), ignored_error);
  };
  return !a.empty() && !b.empty() && !fs::is_other(a, ignored_error) &&
         resolve_path(a) == resolve_path(b);
}

}  // namespace attncheck
