// A checksum that detects modification of a buffer without storing a copy.
#pragma once

#include <cstddef>
#include <cstdint>

namespace attncheck {

inline constexpr size_t kChecksumLanes = 8;

// `count` must be a multiple of kChecksumLanes. The result depends on each word and its index.
uint64_t compute_checksum(const uint64_t* words, size_t count);

}  // namespace attncheck
