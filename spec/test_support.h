// Cases for tests.
#pragma once

#include <ostream>
#include <string>

#include "spec/constraint.h"
#include "spec/solver.h"
#include "spec/token.h"

namespace attncheck {

// GoogleTest shows a case as its token.
inline void PrintTo(const Case& c, std::ostream* out) { *out << make_token({{"case", c}}); }

// Parses `settings`, the field list of a token, such as "q_len=2,causal=1".
inline Case make_case(const std::string& settings) {
  return parse_token("ac1:any:" + settings)[0].c;
}

// A small well-formed case with random options.
inline Case generate_random_case(Rng& rng) {
  Case c{.batch = rng.sample_integer(1, 3),
         .heads = rng.sample_integer(1, 4),
         .q_len = rng.sample_integer(1, 9),
         .kv_len = rng.sample_integer(1, 12)};
  for (const Field& f : get_fields()) {
    if (f.is_stored() && f.role != Role::kSize && rng.sample_bernoulli(0.25))
      set_field_and_repair(c, f, f.generate_value(c, rng), get_well_formed_constraint(), rng);
  }
  return c;
}

}  // namespace attncheck
