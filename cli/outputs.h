// Writes the report files that the options request.
#pragma once

#include "cli/options.h"
#include "engine/results.h"

namespace attncheck {

// Call this before the run. Throws InputError if an output path is unwritable or used twice.
void validate_output_paths(const Options& options);

void write_outputs(const Report& report, const Options& options);

// Prints to standard error each backend that could not be checked, with the reason.
void print_errors(const Report& report);

// Prints a verdict for each backend, writes the files, and returns the exit status.
int finish_run(const Report& report, const Options& options);

}  // namespace attncheck
