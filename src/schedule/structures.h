// The schedules worth trying for a kernel, before their blocks and tiles are chosen.
#pragma once

#include <deque>

#include "schedule/schedule.h"

namespace millpond {

struct Structures {
  /// The kernel, and rewrites of it with its reductions split.
  std::deque<Loops> variants;
  /// Simplest first.
  std::vector<Schedule> schedules;
};

/// With `splits_all`, reductions are split even where that cannot pay.
Structures list_structures(const Loops& loops, const Machine& machine, const Shapes& shapes, bool splits_all);

/// What the windows that a phase computes do along each of its axes.
struct AxisTraits {
  /// Neighbouring elements share taps, or loads.
  bool windowed = false;
  /// Their taps are constants only if an item holds the whole axis.
  bool is_irregular = false;
  bool compares_halves = false;
  int64_t period = 1;
  /// About how many neighbouring windows share a tap.
  int64_t overlap = 1;
};
std::vector<AxisTraits> traits_of(const Schedule& schedule, const Phase& phase);

/// What a phase computes, or stores.
Exprs roots_of(const Schedule& schedule, const Phase& phase);

}  // namespace millpond
