// The cost model. It counts the operations of the items that would be generated, and times nothing.
#pragma once

#include "schedule/item_cost.h"

namespace millpond {

/// Of one phase over the whole tensor, before there is a tile. In operations on a CPU, and cycles on a GPU.
double untiled_cost(const ItemCost& item, const Schedule& schedule, const Phase& phase, const Machine& machine,
                    const Shapes& shapes);
double tiled_cost(const std::vector<ItemCost>& items, const Schedule& schedule, const Layout& layout,
                  const Machine& machine, const Shapes& shapes);

/// No schedule of these loops can cost less.
double least_cost(const Loops& loops, const Machine& machine, const Shapes& shapes);

/// The shared memory that a GPU's group has for scratch.
int64_t scratch_limit(const Schedule& schedule, const Machine& machine);

}  // namespace millpond
