// Fuzzes one backend with libFuzzer, and maintains its corpus.
#pragma once

#include "engine/test_target.h"

namespace attncheck {

struct FuzzConfig {
  std::string fuzzer_program;
  std::string corpus_directory;
  bool minimizes_corpus = false;
  double timeout = 0;  // in seconds, for a small call; 0 for the default
  // The fuzzer loads this plugin into its own process. If it is empty, workers evaluate the cases.
  std::string plugin;
  std::string kernel_name;
};

// `fuzzed_target` runs the cases. `uninstrumented_target` is the build without sanitizers, and may
// be the same object.
void fuzz_backend(const FuzzConfig& fuzz_config, TestTarget& fuzzed_target,
                  TestTarget& uninstrumented_target, BackendResult& result);

}  // namespace attncheck
