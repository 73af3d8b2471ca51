// Feature and feature-pair coverage of the evaluated cases.
#pragma once

#include <cstdint>
#include <string>
#include <vector>

#include "spec/constraint.h"

namespace attncheck {

struct Coverage {
  static constexpr char kCovered = '1';
  static constexpr char kMissed = '0';
  static constexpr char kImpossible = '-';

  struct Count {
    int64_t covered = 0;
    int64_t possible = 0;
  };

  std::vector<std::string> features;  // each a constraint, such as "causal=1"
  std::vector<int64_t> cases;         // the case count of each feature
  std::vector<std::string> pairs;     // a symmetric matrix of the constants above

  // Every call must pass the same `list` of features. The first overload uses the general one.
  void add_coverage(const Case& c);
  void add_coverage(const Case& c, const std::vector<Constraint>& list);
  // Throws InputError if `other` has a different feature list.
  void add_coverage(const Coverage& other);
  // Marks the features and pairs that no case in `space` can have.
  void mark_impossible(const Constraint& space);

  Count count_features() const;
  Count count_pairs() const;
  std::vector<std::string> list_missed_features() const;
};

}  // namespace attncheck
