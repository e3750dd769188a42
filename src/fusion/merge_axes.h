#pragma once

#include "graph/shapes.h"
#include "loop/loop.h"

namespace millpond {

/// Too few channels to fill any vector.
constexpr int64_t kFewChannels = 7;

/// Joins axes that are adjacent in memory and that no window runs along, such as N and C, so that tiles and vectors
/// can cross them. Up to `short_axis` interleaved channels join their row too, windows or not. An axis of `long_axis`
/// or more fills its vectors well enough, and joins only where that adds no division. The outer axis of each pair
/// stays, with size 1.
Loops merge_axes(Loops loops, const Shapes& shapes, int64_t short_axis, int64_t long_axis = kUnbounded);

}  // namespace millpond
