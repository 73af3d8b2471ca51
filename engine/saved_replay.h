// Runs a backend on saved tensors, and shrinks and diagnoses a failure. The calls run in workers,
// so a crash or a hang is a failure like any other.
#pragma once

#include <string>
#include <vector>

#include "engine/test_run.h"
#include "properties/user_calls/saved_call.h"

namespace attncheck {

struct SavedReplayRequest {
  std::string name;  // of the file, for messages
  TensorFile file;
  SavedCallOptions options;
  std::string candidate_path;    // a temporary file, through which workers receive each problem
  std::string record_directory;  // is created for the calls of the shrunk problem, as by --tensors
  double timeout = 0;            // from --timeout
};

struct SavedReplay {
  BackendResult result;  // its finding has the shrunk case, and no replay command
  std::string call;      // describes the file's call as it was interpreted
  std::vector<std::string> notes;
};

// Throws InputError if the backend does not load, or if the file cannot be interpreted.
SavedReplay replay_saved_call(const RunRequest& run, SavedReplayRequest request);

}  // namespace attncheck
