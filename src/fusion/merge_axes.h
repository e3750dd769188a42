#pragma once

#include "graph/shapes.h"
#include "loop/loop.h"

namespace millpond {

/// Joins axes that are adjacent in memory and that no window runs along, such as N and C, so that tiles and vectors
/// can cross them. A few interleaved channels join their row too. The outer axis of each pair stays, with size 1.
Loops merge_axes(Loops loops, const Shapes& shapes);

}  // namespace millpond
