// Calls a kernel as another suite would: with attncheck's layouts, but with canaries and checksums
// only where that suite has an equivalent.
#pragma once

#include "ci/bench/protocols.h"
#include "harness/staged_call.h"

namespace attncheck::bench {

struct PeerOutput {
  bool is_valid = false;  // The call returned OK, and passed the protocol's memory checks.
  // Float64. The rows of pad queries, which no suite compares, hold zeros.
  Output results;

  bool operator==(const PeerOutput& other) const {
    return is_valid == other.is_valid && std::ranges::all_of(kTensorTable, [&](const auto& info) {
             return !info.result || results.*info.result == other.results.*info.result;
           });
  }
};

PeerOutput call_kernel_with_protocol(const Protocol& protocol, const attncheck_backend& kernel,
                                     const Problem& problem);

}  // namespace attncheck::bench
