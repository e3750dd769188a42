#pragma once

#include "ops/call.h"

namespace millpond {

/// Runs the graph's ops on the call that `shapes` describes.
Lowered lower(const Graph& graph, Shapes& shapes, const LoweringOptions& options);

}  // namespace millpond
