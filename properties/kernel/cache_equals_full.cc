#include "properties/kernel/decoding.h"
#include "properties/property.h"

namespace attncheck {

extern const Property kCacheEqualsFull = {
    .name = "cache-equals-full",
    .claim = "prefill, chunks and single steps over a cache give the rows of one full pass",
    .domain = kDecodingDomain,
    .check_case =
        [](const Case& c, Backend& backend) {
          return compare_decoding(c, backend, ComparisonMode::kWithinBounds);
        },
    .tier = Tier::kCore,
    .case_count = 700,
    .calls_per_case = 4,
    // The case describes the last decoding step, which needs no causal flag.
    .single_query_domain =
        "q_len=1 steps>1 real_keys>1 align=bottom_right|positional=0 prefix=0 q_pad_left=0 "
        "q_pad_right=0 weights=0 fold!=padding shared=none alibi=0|spelling=flags",
    .can_run = can_decode,
    .uses_decoding_schedule = true,
    .derives_other_shapes = true};

}  // namespace attncheck
