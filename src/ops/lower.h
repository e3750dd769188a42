#pragma once

#include "ops/call.h"

namespace millpond {

struct LoweringOptions {
  /// Compiles in every size, whatever the graph says.
  bool fix_sizes = false;
  /// The target has aligned vector accesses, so alignment and divisibility of the innermost size are worth a guard.
  bool wants_alignment = false;
  /// Kernels run behind the host, which must wait for them to learn of a lost bet.
  bool is_asynchronous = false;
  Bets bets = Bets::None;
  /// That of another plan for the same call, whose bits this one is to keep.
  std::optional<std::vector<int64_t>> grouping;
};

/// Runs the graph's ops on the call that `shapes` describes.
Lowered lower(const Graph& graph, Shapes& shapes, const LoweringOptions& options);

}  // namespace millpond
