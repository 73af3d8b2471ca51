// Resolves a backend name from the command line to a worker command.
#pragma once

#include <filesystem>
#include <string>
#include <vector>

#include "cli/options.h"
#include "engine/known/ledger.h"
#include "engine/workers/process_executor.h"

namespace attncheck {

// Returns the path of ../lib/attncheck relative to the executable's directory.
std::filesystem::path get_library_directory();

// Returns the names of all bundled plugins, including catalogs such as `faulty`.
std::vector<std::string> list_bundled_plugins();

// Throws InputError if there is no such backend.
ProcessExecutor make_executor(const std::string& backend, const Options& options);

// Returns a shell command of this program with `arguments`, and the options that select the
// interpreter and the device of `backend`.
std::string format_command_line(std::vector<std::string> arguments, const std::string& backend,
                                const Options& options);

// Starts a worker only to read its description. Throws InputError.
BackendDescription load_description(const std::string& backend, const Options& options);

// Loads the --known file, or the bundled ledger by default. Throws InputError.
std::vector<KnownFailure> load_ledger(const Options& options);

}  // namespace attncheck
