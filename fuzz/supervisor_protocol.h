// How the fuzz target uses the protocol of engine/workers/channel.h under `attncheck fuzz`.
//
// The channel initially contains a SearchPlan. The target appends a job for each case and, if it
// has a plugin, the outcome. It yields when the channel is full or a case fails. Without a plugin
// it yields for each case, and the supervisor writes the outcome. The supervisor then clears the
// channel.
#pragma once

#include "engine/workers/channel.h"

namespace attncheck::fuzz {

// Set in the environment of a supervised target.
inline constexpr const char* kSupervisedVariable = "ATTNCHECK_SUPERVISED";
// Descriptor of the file that stores the running token, which persists if both processes crash.
inline constexpr int kRunningTokenFd = kChannelFd + 1;

}  // namespace attncheck::fuzz
