#include "fuzz/driver/corpus.h"

#include <unistd.h>

#include <algorithm>
#include <cctype>

#include "base/files.h"
#include "base/hash.h"
#include "base/strings.h"
#include "engine/known/ledger.h"

namespace attncheck {
namespace {

namespace fs = std::filesystem;

constexpr std::string_view kRunningPrefix = "running-";

// The name omits the plugin's directory, which differs between builds.
std::string make_directory_name(const std::string& backend) {
  std::string name = backend.substr(backend.rfind('/') + 1);
  const size_t extension_index = (name + ":").find(".so:");
  if (extension_index != std::string::npos) name.erase(extension_index, 3);
  std::ranges::replace_if(
      name,
      [](unsigned char character) { return std::isalnum(character) == 0 && character != '_'; },
      '-');
  return name;
}

std::vector<TestInvocation> read_invocations(const fs::path& path) {
  try {
    return resolve_token(read_file(path, 1 << 20));
  } catch (const InputError&) {
    return {};
  }
}

}  // namespace

std::vector<TokenFile> read_tokens(const fs::path& directory) {
  std::vector<TokenFile> files;
  for (const fs::directory_entry& entry : fs::directory_iterator(directory)) {
    if (entry.is_regular_file()) files.push_back({entry.path(), read_invocations(entry.path())});
  }
  std::ranges::sort(files, {}, &TokenFile::path);
  return files;
}

Corpus::Corpus(const fs::path& root, const std::string& backend)
    : directory(root / make_directory_name(backend)) {
  for (const fs::path& path : {get_cases_directory(), get_findings_directory()}) {
    std::error_code error;
    fs::create_directories(path, error);
    if (error)
      throw InputError(format_string("cannot make {}: {}", path.string(), error.message()));
    require_writable(path / ".probe");
  }
}

fs::path Corpus::store_finding(const std::vector<TestInvocation>& invocations) const {
  const std::string token = make_token(invocations);
  fs::path path =
      get_findings_directory() /
      format_string("{}-{:012x}", invocations.back().property, compute_digest(token) >> 16);
  if (read_invocations(path) != invocations) write_file(path, token + "\n");
  return path;
}

void Corpus::remove_empty_cases() const {
  std::error_code ignored;  // another run may remove the file concurrently
  for (const fs::directory_entry& entry : fs::directory_iterator(get_cases_directory())) {
    if (entry.file_size(ignored) == 0) fs::remove(entry.path(), ignored);
  }
}

fs::path Corpus::make_running_file_path() {
  fs::path path;
  // In containers, different runs may have the same process ID.
  do {
    path = get_findings_directory() /
           format_string("{}{}-{}", kRunningPrefix, getpid(), ++running_file_count_);
  } while (fs::exists(path));
  return path;
}

bool Corpus::is_running_file(const fs::path& path) {
  return path.filename().string().starts_with(kRunningPrefix);
}

}  // namespace attncheck
