#include "cli/contract_file.h"

#include <CLI/CLI.hpp>
#include <algorithm>
#include <filesystem>
#include <regex>
#include <set>
#include <sstream>

#include "base/files.h"
#include "base/strings.h"
#include "engine/python_kinds.h"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

constexpr size_t kMaxContractBytes = 1 << 16;

// Makes the file path in `target`, which is relative to `source`, relative to `destination`.
std::string rebase_target(const std::string& target, const fs::path& source,
                          const fs::path& destination) {
  const size_t begin = has_python_kind(target) ? target.find(':') + 1 : 0;
  const size_t end = std::min(target.find(':', begin), target.size());
  const fs::path file = target.substr(begin, end - begin);
  std::error_code ignored;
  if (file.is_absolute() || !fs::is_regular_file(source / file, ignored)) return target;
  return target.substr(0, begin) + fs::proximate(source / file, destination).string() +
         target.substr(end);
}

// Removes the typographic quotes and no-break spaces of pasted text.
std::string normalize_text(const std::string& input) {
  return join_strings(split_string(strip_quotes(input)), " ");
}

// The parser joins the values of a key that is set twice in a row, so this puts an item named "--"
// before each line that sets a string or an array.
std::string separate_assignments(const std::string& contents) {
  static const std::regex assignment(R"(^[ \t]{0,80}[\w.]{1,80}[ \t]{0,80}=[ \t]{0,80}["'[])");
  std::string separated;
  std::istringstream input(contents);
  for (std::string line; std::getline(input, line);)
    separated += (std::regex_search(line, assignment) ? "-- = 0\n" : "") + line + "\n";
  return separated;
}

ContractFile parse_contract(std::string contents) {
  if (contents.starts_with("\xef\xbb\xbf")) contents.erase(0, 3);
  std::ranges::replace(contents, '\r', '\n');
  std::istringstream input(separate_assignments(contents));
  ContractFile file;
  std::string format = "1";
  const std::map<std::string, std::string*> values = {{"format", &format},
                                                      {"target", &file.target},
                                                      {"takes", &file.contract.takes},
                                                      {"supports", &file.contract.supports},
                                                      {"declares", &file.contract.declares}};
  std::set<std::string> keys;
  for (const CLI::ConfigItem& item : CLI::ConfigTOML().from_config(input)) {
    // The parser marks the start and the end of a table with these names.
    if (item.name == "++" || item.name == "--") continue;
    const std::string key = to_lowercase(normalize_text(item.fullname()));
    const std::string raw_value = join_strings(item.inputs, " ");
    const std::string value = key == "target" ? raw_value : normalize_text(raw_value);
    if (!keys.insert(key).second) throw InputError(format_string("`{}` is set twice", key));
    if (item.parents.size() == 1 && key.starts_with("interface.")) {
      file.contract.interface[key.substr(key.find('.') + 1)] = value;
    } else if (values.contains(key)) {
      *values.at(key) = value;
    } else {
      throw make_unknown_name_error("key", key,
                                    {"format", "target", "takes", "supports", "declares"});
    }
  }
  if (format != "1")
    throw InputError(format_string("its format is {:.40}, and this release reads only 1", format));
  if (!keys.contains("takes")) throw InputError("it needs `takes`, which may be empty");
  // The constructor validates all three strings.
  const BackendCapabilities validated(file.contract.override_description({}));
  return file;
}

}  // namespace

ContractFile load_contract(const std::string& path) {
  const std::string contents = read_file(path, kMaxContractBytes);
  try {
    ContractFile file = parse_contract(contents);
    file.target = rebase_target(file.target, fs::absolute(path).parent_path(), fs::current_path());
    return file;
  } catch (const std::runtime_error& error) {
    throw InputError(format_string("bad contract {}: {}", path, error.what()));
  }
}

void save_contract(const std::string& path, const ContractFile& file) {
  const Contract& contract = file.contract;
  std::string contents = format_string(
      "format = 1\ntarget = {:?}\ntakes = {:?}\nsupports = {:?}\ndeclares = {:?}\n",
      rebase_target(file.target, fs::current_path(), fs::absolute(path).parent_path()),
      contract.takes, contract.supports, contract.declares);
  if (!contract.interface.empty()) contents += "\n[interface]\n";
  for (const auto& [key, value] : contract.interface)
    contents += format_string("{} = {:?}\n", key, value);
  write_file(path, contents);
}

}  // namespace attncheck
