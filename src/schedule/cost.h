// The cost model. It counts the operations of the items that would be generated, and times nothing.
#pragma once

#include "schedule/item.h"

namespace millpond {

/// One item on a CPU, or one warp's items on a GPU.
struct ItemCost {
  double operations = 0;
  /// Passes through a GPU's load and store unit.
  double wavefronts = 0;
  double stored_sectors = 0;
  /// Cycles that a GPU's warp waits for loads.
  double waiting = 0;
  int registers = 0;
  int code_size = 0;
};

ItemCost cost_of(const Item& item, const Schedule& schedule, const Phase& phase, const Layout& layout, const Machine& machine, const Shapes& shapes);

/// Of one phase over the whole tensor, before there is a tile. In operations on a CPU, and cycles on a GPU.
double untiled_cost(const ItemCost& item, const Schedule& schedule, const Phase& phase, const Machine& machine, const Shapes& shapes);
double tiled_cost(const std::vector<ItemCost>& items, const Schedule& schedule, const Layout& layout, const Machine& machine, const Shapes& shapes);

/// The shared memory that a GPU's group has for scratch.
int64_t scratch_limit(const Schedule& schedule, const Machine& machine);

}  // namespace millpond
