#pragma once

#include "graph/shapes.h"
#include "loop/loop.h"

namespace millpond {

/// Joins axes that are adjacent in memory and that no window runs along, such as N and C, so that tiles and vectors
/// can cross them. Up to `short_axis` interleaved channels join their row too, windows or not; the default is too few
/// to fill any vector. The outer axis of each pair stays, with size 1.
Loops merge_axes(Loops loops, const Shapes& shapes, int64_t short_axis = 7);

}  // namespace millpond
