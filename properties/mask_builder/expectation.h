// Parses --expect, which specifies the mask that a builder should return. The option constrains the
// generated cases, so a token encodes it.
#pragma once

#include <string>

#include "harness/capabilities.h"

namespace attncheck {

// `expectation` is a preset and its modifiers, such as "decoder,window=3,left-pads". It may be
// empty for a kernel, a model that declares its architecture, or a builder of source and target
// masks. Throws InputError.
Constraint make_expected_constraint(const std::string& expectation,
                                    const BackendDescription& description);

}  // namespace attncheck
