// Machine-readable reports. docs/ci.md describes the format.
#pragma once

#include <map>
#include <string>
#include <vector>

#include "engine/results.h"

namespace attncheck {

std::string format_json_report(const Report& report);
// Throws InputError.
Report parse_report(const std::string& contents);

// One entry in the output of `list`. A Listing groups the entries by heading.
struct ListingEntry {
  std::string name;
  std::string description;
  bool available = true;
};
using Listing = std::vector<std::pair<std::string, std::vector<ListingEntry>>>;

std::string format_json_listing(const Listing& listing);

}  // namespace attncheck
