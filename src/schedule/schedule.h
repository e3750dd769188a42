// A schedule is data. A kernel's outputs are cut into tiles, and each tile is computed in phases: one for each stage
// that is kept in scratch memory, then one for the outputs. A phase is a loop over items; an item is a block of
// elements that is unrolled, so that it shares loads and partial results in registers. Stages without a phase are
// computed inside the items that read them.
#pragma once

#include "loop/access.h"
#include "schedule/machine.h"

namespace millpond {

constexpr int kOutputs = -1;
/// Source elements of a Scatter that a GPU's thread loads at once.
constexpr int64_t kUpdatesInRound = 6;

struct Phase {
  int stage = kOutputs;
  Order order;
  /// The innermost axis of what it reads and of what it writes, which differ if it transposes.
  Uses row_axes = 0;
  /// The axis that a CPU's vectors run along, or -1.
  int lane_axis = -1;
  int lanes = 1;
  /// Neighbouring lanes are this far apart, so that they see the same pattern of taps.
  int64_t spread = 1;
  /// The axis along which 16-bit elements go two to a word, or -1. On a CPU it is the lanes' axis.
  int pair_axis = -1;
  /// Whether it reads what a phase has written since the last one that waited.
  bool waits = true;
  /// Unrolled copies along each axis.
  std::vector<int64_t> block;

  int64_t elements_along(int axis) const { return block[axis] * (axis == lane_axis ? lanes : 1); }
};

struct Schedule {
  const Loops* loops = nullptr;
  std::vector<Phase> phases;
  /// Buffers whose part of the tile a GPU first copies to scratch, as it lies in memory.
  std::vector<int> mirrored_inputs;
  bool mirrors_outputs = false;
  /// A Scatter that has no phase, since the last one stores its initial values and it then updates the output itself.
  std::optional<int> scatters_in_place;
  /// Items of the last phase along each axis of a tile.
  std::vector<int64_t> tile;
  int threads = 1;

  const Exprs& sizes_of(const Phase& phase) const {
    return phase.stage == kOutputs ? loops->outputs[0].buffer.sizes : loops->stages[phase.stage].sizes;
  }
  const Phase* phase_of(int stage) const {
    const auto found = std::ranges::find(phases, stage, &Phase::stage);
    return found == phases.end() ? nullptr : &*found;
  }
  bool uses_scratch() const { return phases.size() > 1 || !mirrored_inputs.empty() || mirrors_outputs; }
};

}  // namespace millpond
