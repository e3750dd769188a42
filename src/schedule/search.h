// Chooses a schedule by the cost model, and turns it into a kernel.
#pragma once

#include "kernel/kernel.h"
#include "schedule/schedule.h"

namespace millpond {

struct ScheduledKernel {
  Kernel kernel;
  std::string description;
  /// The last bits of its sums belong to this schedule.
  bool regroups = false;
  Exprs grouping;
  /// The model's estimate for one group: operations on a CPU.
  double group_cost = 0;
};

/// A `seed` above 0 picks some other valid schedule than the best, so that tests can reach them all. A workspace, if
/// one is needed, gets the slot `free_slot`. If it can, the kernel's `grouping` is the beginning of the one given.
ScheduledKernel schedule_kernel(const Loops& loops, const Machine& machine, Shapes& shapes, int free_slot, int seed,
                                std::optional<std::span<const int64_t>> grouping = {});

}  // namespace millpond
