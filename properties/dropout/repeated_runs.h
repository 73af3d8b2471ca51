// Finds random bits that a kernel uses twice, whatever the offset between the two uses.
#pragma once

#include <span>

#include "properties/dropout/mask_readout.h"

namespace attncheck {

// Throws PropertyAbort if a run of decisions occurs twice in `masks`, those of consecutive calls,
// and is too long for chance. A correct kernel fails with probability below exp(-30), or 1e-13.
void require_no_repeated_run(std::span<const DropoutMask> masks, double dropout);

}  // namespace attncheck
