// Sanitizes a backend's text for a terminal, a log, XML or a shell.
#pragma once

#include <string>

namespace attncheck {

// Returns `input` as valid UTF-8 with no control characters except line feeds and tabs.
std::string make_printable(const std::string& input);

std::string get_first_line(const std::string& input);

// Quotes `argument` as one word of a POSIX shell command.
std::string quote_shell_argument(const std::string& argument);

}  // namespace attncheck
