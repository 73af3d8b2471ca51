// The parsed and validated command-line options.
#pragma once

#include <cstdint>
#include <map>
#include <optional>
#include <string>
#include <vector>

#include "base/process.h"
#include "cli/mask/request.h"
#include "engine/run_config.h"

namespace attncheck {

struct Options {
  std::string program;  // argv[0]
  int (*command)(const Options&) = nullptr;

  RunConfig run;
  std::vector<std::string> backends;
  std::string token;  // or the file that `replay` reads
  std::map<std::string, std::string> saved_call_overrides;
  std::string reproducer_prefix;
  MaskRequest mask;
  double timeout = 0;
  std::string python;
  std::shared_ptr<ForkServer> python_fork_server;  // shared by all Python backends of the run
  std::string contract_path;
  std::string init_output_path = "attncheck.toml";
  bool stops_at_failing_backend = false;  // --fail-fast; --no-shrink ends only that backend's run
  std::string device = "cpu";
  bool sanitize = false;
  std::string corpus_directory = "attncheck-corpus";
  bool minimize = false;
  std::string known_path;
  std::string json_path;
  std::string junit_path;
  std::string html_path;
  bool print_test = false;
  std::string tensor_directory;
  std::string write_known_path;
  std::vector<std::string> report_paths;  // inputs of `merge`
};

// Returns std::nullopt after printing the help or the version. Throws InputError.
std::optional<Options> parse_options(int argc, char** argv);

// Each returns the exit status.
int run_check(const Options& options);
int run_init(const Options& options);
int run_replay(const Options& options);
int run_mask(const Options& options);
int run_fuzz(const Options& options);
int run_merge(const Options& options);
int run_list(const Options& options);

}  // namespace attncheck
