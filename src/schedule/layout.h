// Works out, from the tile, which part of each stage it needs and where in memory that part lies.
#pragma once

#include <map>

#include "kernel/kernel.h"
#include "schedule/schedule.h"

namespace millpond {

/// Element c of a tensor is at `base + dot(c, strides)`, if it is below `limits`.
struct Placement {
  int memory = 0;
  Exprs strides;
  Expr base;
  Exprs limits;
  /// Along this axis, each run of `2 * unzipped_lanes` has its even elements first. Vectors of either kind then need no
  /// shuffle.
  int unzipped_axis = -1;
  int unzipped_lanes = 1;
};

/// The items of a phase in one tile. Items start at multiples of their size, so results do not depend on the tile.
struct Region {
  Exprs begin;
  Exprs end;
  /// At least `end - begin`, and the same for every tile.
  Exprs counts;
};

/// Elements `[first, end)` of a buffer have a copy in scratch, which begins with element `origin`.
struct Mirror {
  int buffer = 0;
  int scratch = 0;
  Expr origin;
  Expr first;
  Expr end;
  /// At least `end - first`, and the same for every tile.
  Expr length;
};

/// The part of a buffer that a tile reads or writes.
struct Stream {
  const Buffer* buffer = nullptr;
  int memory = 0;
  Expr first;
  Exprs extents;
};

/// What a Scatter does in one tile.
struct Updates {
  int stage = 0;
  Placement target;
  /// The targets along its axis that are this tile's.
  Expr first;
  Expr end;
  /// Its items are single elements.
  Region sources;
  Order order;
};

struct Layout {
  std::vector<Memory> memories;
  std::map<int, Placement> buffers;
  std::map<std::pair<int, Part>, Placement> scratch;
  std::vector<Placement> outputs;
  std::map<int, Placement> faults;
  std::vector<Mirror> input_mirrors;
  std::vector<Mirror> output_mirrors;
  /// One for each phase.
  std::vector<Region> regions;
  /// By the phase that they follow.
  std::map<int, Updates> updates;
  std::vector<Stream> streams;
  Exprs tile_counts;
  Exprs tile_coordinates;
  Expr scratch_bytes;
  /// Outputs can be mirrored only if a tile's part of each is one run in memory.
  bool is_valid = true;
};

Layout lay_out(const Schedule& schedule, const Machine& machine, const Shapes& shapes);
/// Placements as if a tile held everything, for costing items before the tile is chosen.
Layout lay_out_untiled(const Schedule& schedule, const Machine& machine, const Shapes& shapes);

/// Where the elements of a Scatter lie in the kernel's output, if that is all that the kernel stores.
std::optional<Exprs> strides_in_output(const Loops& loops, int scatter);

Exprs item_counts(const Schedule& schedule, const Phase& phase);

}  // namespace millpond
