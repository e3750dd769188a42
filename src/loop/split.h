// Rewrites of one reduction into two windows, for parallelism. Values and winners stay the same; sums regroup.
#pragma once

#include "loop/loop.h"

namespace millpond {

/// Reduces each run of `length` taps first. The partial results take the number `stage`, and the reduction moves to
/// `stage + 1`.
Loops split_into_runs(const Loops& loops, int stage, int64_t length);
/// Reduces every `ways`-th tap first, so that neighbouring lanes read neighbouring elements. Numbered likewise.
Loops split_interleaved(const Loops& loops, int stage, int64_t ways);

}  // namespace millpond
