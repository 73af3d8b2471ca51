// A backend's corpus: cases/ holds libFuzzer's inputs and findings/ the failures. Each file is a
// token, so every later release reads it.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "spec/token.h"

namespace attncheck {

struct TokenFile {
  std::filesystem::path path;
  std::vector<TestInvocation> invocations;  // empty if this release cannot parse the file
};

// Returns the token files in `directory`, sorted by path.
std::vector<TokenFile> read_tokens(const std::filesystem::path& directory);

class Corpus {
 public:
  // Creates the directory for `backend` under `root`. Throws InputError.
  Corpus(const std::filesystem::path& root, const std::string& backend);

  const std::filesystem::path directory;
  std::filesystem::path get_cases_directory() const { return directory / "cases"; }
  std::filesystem::path get_findings_directory() const { return directory / "findings"; }

  // Stores a finding under a file name derived from its token, and returns the path.
  std::filesystem::path store_finding(const std::vector<TestInvocation>& invocations) const;

  // A fuzzer that is stopped while it saves a case leaves an empty file.
  void remove_empty_cases() const;

  // Returns an unused path in findings/, where a fuzzer records each case before running it.
  std::filesystem::path make_running_file_path();
  static bool is_running_file(const std::filesystem::path& path);

 private:
  int running_file_count_ = 0;
};

}  // namespace attncheck
