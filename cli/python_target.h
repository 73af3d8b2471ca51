// Backends written in Python, KIND:FILE.py:NAME. Their worker is the user's own interpreter.
#pragma once

#include <string>
#include <vector>

#include "base/process.h"
#include "cli/options.h"
#include "engine/python_kinds.h"

namespace attncheck {

// Whether `backend` is KIND:..., FILE.py:NAME or MODULE:NAME.
bool is_python_target(const std::string& backend);

// The server starts at its first request.
std::shared_ptr<ForkServer> make_python_fork_server(const Options& options);

// With `is_eager`, the worker disables torch.compile. Throws InputError.
Command make_python_command(const std::string& backend, const Options& options,
                            bool is_eager = false);

// Returns a command that runs main() of the package's `module` with `arguments`. Throws InputError.
Command make_python_module_command(const std::string& module,
                                   const std::vector<std::string>& arguments,
                                   const Options& options);

// For a compiled backend. Throws InputError if `options` has a setting that only Python supports.
void reject_python_options(const Options& options);

// Returns the --python and --device arguments that a replay needs to run the same code.
std::vector<std::string> list_python_replay_options(const Options& options);

}  // namespace attncheck
