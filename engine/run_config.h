// The configuration of a run: its properties, constraints and case counts.
#pragma once

#include <cmath>
#include <cstdint>
#include <optional>
#include <string>
#include <vector>

#include "harness/capabilities.h"

namespace attncheck {

struct Shard {
  int64_t index = 1;  // from 1 to count
  int64_t count = 1;

  bool contains_index(int64_t invocation_index) const {
    return invocation_index % count == index - 1;
  }
};

struct RunConfig {
  uint64_t seed = 1;
  int64_t cases = 0;                    // for each property; 0 for the default plan
  double time = 0;                      // in seconds; 0 for no limit
  std::vector<std::string> properties;  // empty for the default ones
  Constraint where;
  std::string expect;
  std::vector<std::string> declare;
  int jobs = 0;  // 0 for one per processor
  Shard shard;
  bool fail_fast = false;
  int64_t shapes = 0;  // the size of the shape pool; 0 for none
  std::optional<Contract> contract;
  bool skips_minimization = false;  // a failure is reported as it was generated

  bool is_replay = false;               // the token selects the case, and `expect` is ignored
  bool skips_unavailable = false;       // an unavailable backend is not an error
  bool rejects_unused_options = false;  // false if they may apply to another backend
  bool finds_tile_conditions = false;   // narrows each trigger, for a ledger entry
  bool assumes_conventions = false;     // the run continues under each convention that it finds

  bool has_default_size() const { return cases == 0 && time == 0; }
  double get_time_limit() const { return time > 0 ? time : HUGE_VAL; }
};

}  // namespace attncheck
