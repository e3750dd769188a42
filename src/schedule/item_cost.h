// Counts what one item on a CPU does, or one warp's items on a GPU.
#pragma once

#include <array>

#include "schedule/item.h"

namespace millpond {

enum Work : uint8_t {
  kArithmetic,
  kLogic,  // Comparisons, selections and bit operations, of which a GPU does half as many in a cycle.
  kSlow,   // Division and the like, in simple instructions.
  kShuffles,
  kScalar,  // What a CPU does once for all lanes.
  kBufferLoads,
  kScratchLoads,
  kBufferStores,
  kScratchStores,
  kMasked,   // Accesses that some lanes skip.
  kGuarded,  // Accesses that all lanes may skip.
  kNarrow,   // Elements converted to or from fewer than 32 bits.
  kMisaligned,
  kGathered,          // Lanes that move one at a time.
  kCrowded,           // Cache lines past those that one set of a CPU's first cache holds with ease.
  kJumps,             // Places apart in memory that a CPU reduces to one result.
  kBufferWavefronts,  // Passes through a GPU's load and store unit.
  kScratchWavefronts,
  kLoadedSectors,
  kStoredSectors,
  kWaits,  // Times that a GPU's thread must wait for a load from a buffer before it can go on.
  kKindsOfWork,
};

using Amounts = std::array<double, kKindsOfWork>;

struct ItemCost {
  Amounts work{};
  int registers = 0;
  int code_size = 0;
};

ItemCost cost_of(const Item& item, const Schedule& schedule, const Phase& phase, const Layout& layout,
                 const Machine& machine, const Shapes& shapes);

}  // namespace millpond
