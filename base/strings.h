// String formatting, and parsing of user input.
#pragma once

#include <fmt/format.h>

#include <charconv>
#include <optional>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace attncheck {

// Invalid user input. The command prints the message and exits with status 2.
struct InputError : std::runtime_error {
  using std::runtime_error::runtime_error;
};

// Out of line, so that fmt is compiled once.
std::string format_type_erased(fmt::string_view pattern, fmt::format_args arguments);

template <class... Arguments>
std::string format_string(fmt::format_string<Arguments...> pattern, Arguments&&... arguments) {
  return format_type_erased(pattern, fmt::make_format_args(arguments...));
}

// Returns the non-empty substrings of `input` between any of `separators`.
std::vector<std::string> split_string(std::string_view input,
                                      std::string_view separators = " \t\r\n");
std::string join_strings(const std::vector<std::string>& parts, std::string_view separator);

// Replaces byte-order marks, no-break spaces and ASCII or typographic quotes with spaces.
std::string strip_quotes(std::string_view input);

std::string to_lowercase(std::string_view input);

// Inserts a space into each "::" or "##[" that GitHub Actions would run as a workflow command.
std::string escape_workflow_commands(std::string_view log);

std::optional<double> parse_number(std::string_view input);

template <class Integer>
std::optional<Integer> parse_integer(const std::string& input) {
  Integer value = 0;
  const auto [end, error] = std::from_chars(input.data(), input.data() + input.size(), value);
  if (error != std::errc{} || end != input.data() + input.size()) return std::nullopt;
  return value;
}

// "1 key", "2 keys"
std::string format_count(int64_t count, std::string_view singular, std::string_view plural = {});

// An error such as: unknown field 'kvlen'; did you mean 'kv_len'?
InputError make_unknown_name_error(std::string_view category, std::string_view name,
                                   const std::vector<std::string>& known_names);

}  // namespace attncheck
