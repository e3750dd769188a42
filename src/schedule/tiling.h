// Chooses a schedule's tile and threads, once its items are known.
#pragma once

#include <cmath>

#include "schedule/cost.h"

namespace millpond {

struct Candidate {
  Schedule schedule;
  /// One for each phase.
  std::vector<ItemCost> items;
  double cost = HUGE_VAL;
};

/// The cost is infinite if no tile is valid. `jitter` scales each cost.
Candidate choose_tile(const Candidate& untiled, const Machine& machine, const Shapes& shapes,
                      const std::function<double()>& jitter, bool is_thorough);
/// Quicker: the best tile near the one that the candidate has.
Candidate adjust_tile(const Candidate& tiled, const Machine& machine, const Shapes& shapes,
                      const std::function<double()>& jitter);

}  // namespace millpond
