// A contract as a TOML file. docs/contracts.md describes the format.
#pragma once

#include <string>

#include "harness/capabilities.h"

namespace attncheck {

struct ContractFile {
  std::string target;  // or ""; its path is relative to the working directory
  Contract contract;
};

// Both throw InputError.
ContractFile load_contract(const std::string& path);
void save_contract(const std::string& path, const ContractFile& file);

}  // namespace attncheck
