#pragma once

#include "ops/call.h"

namespace millpond {

struct LoweringOptions {
  /// Compiles in every size, whatever the graph says.
  bool fix_sizes = false;
  /// The target has aligned vector accesses, so alignment and divisibility of the innermost size are worth a guard.
  bool wants_alignment = false;
  /// Ops may assume what indices usually are, if a kernel reports when they are not.
  bool may_bet = false;
};

/// Runs the graph's ops on the call that `shapes` describes.
Lowered lower(const Graph& graph, Shapes& shapes, const LoweringOptions& options);

}  // namespace millpond
