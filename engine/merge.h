// Merges the reports of a run's shards.
#pragma once

#include "engine/results.h"

namespace attncheck {

struct ShardReport {
  std::string path;
  Report report;
};

// Throws InputError if a shard is missing, duplicated, interrupted or from a different run.
Report merge_shards(std::vector<ShardReport> shards);

}  // namespace attncheck
