// Runs the threads of one block.
#pragma once

#include <cstddef>
#include <functional>

namespace emulator {

constexpr unsigned kWarpSize = 32;
// The smallest per-block limit of any GPU with compute capability 8.0 or later.
constexpr size_t kMaxSharedBytes = size_t{99} * 1024;

// Runs `thread` blockDim.x times. Returns the fault message, or null if the block finished.
const char* run_block(const std::function<void()>& thread, size_t shared_bytes);

}  // namespace emulator
