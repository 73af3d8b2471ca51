// Diagnoses a wrong output from its values alone, without another call of the kernel.
#pragma once

#include <string>

#include "properties/diagnosis/diagnosis.h"
#include "spec/output.h"
#include "spec/problem.h"

namespace attncheck {

// `output` must fail judge_output(). The result's `picture` is a sentence that locates the wrong
// rows, and its `declaration` is complete: it replaces `conventions`.
Diagnosis diagnose_output(const Problem& problem, const Output& output,
                          const Conventions& conventions);

// Returns a sentence that counts the rows, other than pads, that see no key, or "" if there is
// none.
std::string describe_empty_rows(const Problem& problem);

}  // namespace attncheck
