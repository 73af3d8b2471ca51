#include "base/printable.h"

#include <algorithm>
#include <nlohmann/json.hpp>

namespace attncheck {
namespace {

std::string replace_invalid_utf8(const std::string& input) {
  using nlohmann::json;
  return json::parse(json(input).dump(-1, ' ', false, json::error_handler_t::replace));
}

}  // namespace

std::string make_printable(const std::string& input) {
  const bool is_ascii = std::ranges::all_of(input, [](unsigned char byte) { return byte < 0x80; });
  std::string sanitized = is_ascii ? input : replace_invalid_utf8(input);
  std::ranges::replace_if(
      sanitized,
      [](unsigned char character) {
        return (character < ' ' && character != '\n' && character != '\t') || character == 0x7f;
      },
      '?');
  for (const std::string_view xml_noncharacter : {"\uFFFE", "\uFFFF"}) {
    for (size_t offset = 0;
         (offset = sanitized.find(xml_noncharacter, offset)) != std::string::npos;)
      sanitized.replace(offset, xml_noncharacter.size(), 1, '?');
  }
  return sanitized;
}

std::string get_first_line(const std::string& input) { return input.substr(0, input.find('\n')); }

std::string quote_shell_argument(const std::string& argument) {
  constexpr std::string_view kSafeCharacters =
      "abcdefghijklmnopqrstuvwxyzABCDEFGHIJKLMNOPQRSTUVWXYZ0123456789_-+=.,:/@%";
  if (!argument.empty() && argument.find_first_not_of(kSafeCharacters) == std::string::npos)
    return argument;
  std::string quoted = "'";
  for (const char character : argument)
    quoted += character == '\'' ? std::string("'\\''") : std::string(1, character);
  return quoted + "'";
}

}  // namespace attncheck
