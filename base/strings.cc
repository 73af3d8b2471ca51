#include "base/strings.h"

#include <algorithm>
#include <cctype>
#include <charconv>
#include <cmath>
#include <numeric>

namespace attncheck {
namespace {

size_t compute_edit_distance(std::string_view a, std::string_view b) {
  std::vector<size_t> row(b.size() + 1);
  std::iota(row.begin(), row.end(), 0);
  for (const char character : a) {
    size_t diagonal = row[0]++;
    for (size_t j = 1; j < row.size(); ++j) {
      const size_t substitution_cost = diagonal + (character == b[j - 1] ? 0 : 1);
      diagonal = row[j];
      row[j] = std::min({substitution_cost, row[j] + 1, row[j - 1] + 1});
    }
  }
  return row.back();
}

}  // namespace

std::string format_type_erased(fmt::string_view pattern, fmt::format_args arguments) {
  return fmt::vformat(pattern, arguments);
}

std::vector<std::string> split_string(std::string_view input, std::string_view separators) {
  std::vector<std::string> parts;
  for (size_t begin = 0; begin < input.size();) {
    const size_t end = std::min(input.find_first_of(separators, begin), input.size());
    if (end > begin) parts.emplace_back(input.substr(begin, end - begin));
    begin = end + 1;
  }
  return parts;
}

std::string join_strings(const std::vector<std::string>& parts, std::string_view separator) {
  std::string joined;
  for (const std::string& part : parts) {
    if (&part != parts.data()) joined += separator;
    joined += part;
  }
  return joined;
}

std::string strip_quotes(std::string_view input) {
  static constexpr std::string_view kStrippedSequences[] = {
      "\uFEFF", "\u00A0", "\u2018", "\u2019", "\u201C", "\u201D", "'", "\"", "`"};
  std::string stripped;
  while (!input.empty()) {
    const auto* sequence =
        std::find_if(std::begin(kStrippedSequences), std::end(kStrippedSequences),
                     [&](std::string_view m) { return input.starts_with(m); });
    const bool is_stripped = sequence != std::end(kStrippedSequences);
    stripped += is_stripped ? ' ' : input.front();
    input.remove_prefix(is_stripped ? sequence->size() : 1);
  }
  return stripped;
}

std::string to_lowercase(std::string_view input) {
  std::string lowercase(input);
  for (char& character : lowercase)
    character = static_cast<char>(std::tolower(static_cast<unsigned char>(character)));
  return lowercase;
}

std::string escape_workflow_commands(std::string_view log) {
  std::string escaped;
  // The runner trims white space, Unicode's included, before it looks for "::".
  bool is_line_start = true;
  for (size_t i = 0; i < log.size(); ++i) {
    const std::string_view rest = log.substr(i);
    escaped += log[i];
    if ((is_line_start && rest.starts_with("::")) || rest.starts_with("##[")) escaped += ' ';
    const auto byte = static_cast<unsigned char>(log[i]);
    is_line_start =
        byte == '\n' || byte == '\r' || (is_line_start && (byte <= ' ' || byte >= 0x80));
  }
  return escaped;
}

std::optional<double> parse_number(std::string_view input) {
  const char* begin = input.data();
  const char* end = begin + input.size();
  double value = 0;
  const auto [parsed_end, error] = std::from_chars(begin, end, value);
  if (error != std::errc{} || parsed_end != end || !std::isfinite(value)) return std::nullopt;
  return value;
}

std::string format_count(int64_t count, std::string_view singular, std::string_view plural) {
  if (count == 1) return format_string("1 {}", singular);
  return plural.empty() ? format_string("{} {}s", count, singular)
                        : format_string("{} {}", count, plural);
}

InputError make_unknown_name_error(std::string_view category, std::string_view name,
                                   const std::vector<std::string>& known_names) {
  name = name.substr(0, 80);
  const std::string prefix = format_string("unknown {} '{}'", category, name);
  if (known_names.size() <= 20)
    return InputError{
        format_string("{}; choose from: {}", prefix, join_strings(known_names, ", "))};
  const std::string& nearest = *std::ranges::min_element(
      known_names, {},
      [&](const std::string& other) { return compute_edit_distance(name, other); });
  if (compute_edit_distance(name, nearest) > std::max<size_t>(2, name.size() / 3)) {
    return InputError{prefix + "; see 'attncheck list'"};
  }
  return InputError{format_string("{}; did you mean '{}'?", prefix, nearest)};
}

}  // namespace attncheck
