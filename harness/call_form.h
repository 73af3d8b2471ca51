// The form in which a problem is passed to a kernel: its layouts, mask encoding, packing and
// paging. The form does not change the result.
#pragma once

#include <string>

#include "spec/case.h"
#include "spec/constraint.h"

namespace attncheck {

// Returns the form of `c`, as in "q_layout=blhd page_size=16". Fields at their default are omitted.
std::string format_form_fields(const Case& c);
// Gives `c` the form that format_form_fields() returned. Throws InputError.
void apply_form_fields(Case& c, const std::string& form);

// Changes the form of `c` as little as needed to satisfy `supported`. Returns false if no such form
// was found, and then leaves `c` unchanged.
bool adapt_form(Case& c, const Constraint& supported);

}  // namespace attncheck
