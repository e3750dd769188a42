// How stages read one another: in which direction coordinates move, and which axes are close in memory.
#pragma once

#include "graph/shapes.h"
#include "loop/loop.h"

namespace millpond {

/// Whether a coordinate never falls as the axes and the tap grow, and depends on no data.
bool is_monotone(Expr coordinate);

/// The axes of `stage` that an expression in its body depends on. The tap counts as the window's axis.
Uses axes_used(const Stage& stage, Expr e);

/// Axes from outermost to innermost.
using Order = std::vector<int>;
Order memory_order(const Buffer& buffer, const Shapes& shapes);
/// For each stage, the order of the largest tensor that it reads.
std::vector<Order> memory_orders(const Loops& loops, const Shapes& shapes);

/// Which stages the expressions read, however indirectly. The search does not go past a stage for which `stops` holds.
std::vector<bool> stages_under(const Loops& loops, const Exprs& roots, const std::function<bool(int)>& stops = {});

}  // namespace millpond
