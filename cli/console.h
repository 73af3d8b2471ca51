// Writes to standard output and standard error.
#pragma once

#include <string>

namespace attncheck {

// These escape unprintable characters, and lines that GitHub Actions would run as commands.
void print_text(const std::string& output);
void print_error(const std::string& message);
// Like print_error(), with no prefix or added newline.
void print_notice(const std::string& output);
// Whether both streams go to one terminal, pipe or file.
bool has_merged_streams();
// Writes `output` unchanged, for attncheck's own workflow commands.
void print_unescaped(const std::string& output);

}  // namespace attncheck
