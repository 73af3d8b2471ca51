// Whole-file I/O. Failures throw an InputError that names the path and the cause.
#pragma once

#include <string>

namespace attncheck {

std::string read_file(const std::string& path, size_t max_bytes);

// Whether the file exists and is not empty.
bool has_contents(const std::string& path);

// Checks that write_file() would succeed on `path`, without modifying the file.
void require_writable(const std::string& path);
// Replaces `path` atomically, even if the process is killed or the disk is full.
void write_file(const std::string& path, const std::string& contents);
void append_file(const std::string& path, const std::string& contents);

// Creates `path` and its parents if they do not exist, and checks that it is writable.
void make_directory(const std::string& path);
// Whether `a` and `b` resolve to the same regular file, which need not exist.
bool is_same_file(const std::string& a, const std::string& b);

}  // namespace attncheck
