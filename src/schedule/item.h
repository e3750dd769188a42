// The body of a phase's loop. Stages are evaluated on demand and remembered, so neighbouring elements share whatever
// they have in common.
#pragma once

#include "schedule/layout.h"

namespace millpond {

struct Item {
  /// For each axis, which item this is; 0 where there is only one.
  Exprs variables;
  Block statements;
  /// Some sum of floats is not taken tap by tap, so its last bits belong to this schedule.
  bool regroups = false;
};

/// Nothing if it would take more than about `budget` taps and elements.
std::optional<Item> build_item(const Schedule& schedule, const Phase& phase, const Layout& layout,
                               const Machine& machine, int64_t budget);

/// The variables with which a loop can walk the sources of a Scatter's phase.
Exprs source_variables(const Loops& loops, const Updates& updates);
/// The step of a Scatter that moves one source element.
Item build_update(const Loops& loops, const Updates& updates, const Layout& layout, const Machine& machine,
                  const Exprs& source, Expr is_active);

}  // namespace millpond
