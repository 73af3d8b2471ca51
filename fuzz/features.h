// Fuzzer feedback that needs no instrumentation: the case's field values and its error margin.
#pragma once

#include <cstdint>
#include <span>

#include "harness/verdict.h"
#include "spec/token.h"

namespace attncheck::fuzz {

// Sets a counter for each feature. libFuzzer keeps an input that sets one for the first time.
void mark_features(const TestInvocation& invocation, const Verdict& verdict,
                   std::span<uint8_t> counters);

}  // namespace attncheck::fuzz
