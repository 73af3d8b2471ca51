#include "properties/kernel/decoding.h"
#include "properties/property.h"

namespace attncheck {

extern const Property kPrefillEqualsDecode = {
    .name = "prefill-equals-decode",
    .claim = "decoding over a cache gives the very bits of one full pass",
    .domain = kDecodingDomain,
    .check_case =
        [](const Case& c, Backend& backend) {
          require_repeatable(backend);
          return compare_decoding(c, backend, ComparisonMode::kBitwise);
        },
    .tier = Tier::kOnRequest,
    .calls_per_case = 4,
    .uses_decoding_schedule = true,
    .derives_other_shapes = true};

}  // namespace attncheck
