// The outcome of each property for each backend.
#pragma once

#include "engine/results.h"
#include "report/markup.h"

namespace attncheck {

struct PropertyOutcome {
  enum Kind : uint8_t { kPassed, kFailed, kNotChecked };

  Kind kind = kNotChecked;
  std::string summary;                   // the counts, or why it was not checked
  std::vector<const Finding*> findings;  // excluding known failures
  int64_t known_count = 0;               // ledger entries with a token of this property
};

PropertyOutcome get_property_outcome(const BackendResult& backend, const PropertyResult& property);

// Appends a table with a row for each property and a column for each backend.
void add_matrix(Element parent, const Report& report);

// Returns the id of the HTML element that shows the group of `finding`.
std::string make_anchor_id(const Report& report, const BackendResult& backend,
                           const Finding& finding);

}  // namespace attncheck
