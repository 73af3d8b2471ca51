// Incremental decoding with a KV cache, for the properties that compare it with one full pass.
#pragma once

#include "properties/comparison.h"

namespace attncheck {

// The cases that can be decoded: the last q_len tokens of a causal sequence.
inline constexpr const char* kDecodingDomain =
    "causal=1 align=bottom_right q_len>1 past>=0 steps>1 prefix<=past q_pad_left=0 "
    "q_pad_right<q_len weights=0 fold!=padding shared=none alibi=0|spelling=flags "
    "sparse=none,indices";

inline constexpr const char* kNoDecodingSchedule =
    "the case cannot be split into calls within the constraints";

bool can_decode(const Case& c, const CallLimits& limits);

// Runs `c` in `c.steps` calls with a KV cache. Compares their rows with the backend's full pass, or
// with the oracle if the backend does not support both kinds of call.
Verdict compare_decoding(const Case& c, Backend& backend, ComparisonMode mode);

}  // namespace attncheck
