// Separates the refusals that a simple limit explains, such as "float32 only", from the others.
#pragma once

#include <cstdint>
#include <map>
#include <string>
#include <vector>

#include "harness/verdict.h"

namespace attncheck {

// If a backend refuses every call with more keys than this, its loop over tiles is untested.
inline constexpr int64_t kShortKeyLength = 128;

struct RefusalSummary {
  std::vector<std::string> limits;  // constraints outside which every call was refused
  int64_t accepted = 0;
  int64_t unexplained = 0;  // refusals inside all of `limits`
  // Calls with over kShortKeyLength keys. Refusals that another limit explains are not counted.
  int64_t long_accepted = 0;
  int64_t long_refused = 0;

  void merge_summary(const RefusalSummary& other);
};

class RefusalTracker {
 public:
  RefusalTracker();

  void record_verdict(const Case& c, const Verdict& verdict);
  RefusalSummary make_summary() const;

 private:
  using LimitIndices = std::vector<size_t>;

  void record_acceptance(const Case& call);
  void record_refusal(const Case& call);

  RefusalSummary counts_;
  LimitIndices candidates_;  // the limits that every accepted call satisfies
  // The number of refusals, by whether the call was long and by the candidates that it violated.
  std::map<std::pair<bool, LimitIndices>, int64_t> refusals_;
};

}  // namespace attncheck
