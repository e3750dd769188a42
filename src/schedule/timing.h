// How long counted work takes. The constants were fitted to timings of many schedules of many pools; none depends on a
// shape.
#pragma once

#include "schedule/item_cost.h"

namespace millpond {

struct PhaseWork {
  ItemCost item;
  double items = 0;
  /// Source elements of a Scatter.
  double updates = 0;
  /// Otherwise its items follow those of the phase before, with no barrier.
  bool waits = true;
};

/// Amounts of memory are in bytes.
struct TileWork {
  std::vector<PhaseWork> phases;
  double tiles = 0;
  int threads = 1;
  double scratch = 0;
  /// What the whole kernel moves, each byte counted once.
  double least = 0;
  double read = 0;
  double written = 0;
  /// The separate pieces of memory that those two are in.
  double runs = 0;
  double copied_in = 0;
  double copied_out = 0;
};

/// In simple vector instructions.
double cpu_phase_cost(const PhaseWork& phase, const Machine& machine);
double cpu_cost(const TileWork& tile, const Machine& machine);

double gpu_cycles(const TileWork& tile, const Machine& machine);

/// What moving these bytes alone costs, in the machine's unit.
double copy_cost(double bytes, const Machine& machine);

}  // namespace millpond
