// The order of the stages, from a graph and one call of it to kernels.
#pragma once

#include "fusion/fusion.h"
#include "ops/lower.h"
#include "runtime/device.h"
#include "schedule/search.h"

namespace millpond {

/// Its expressions live in the caller's arena.
struct Compilation {
  Shapes shapes;
  Lowered lowered;
  Fusion fusion;
  std::vector<ScheduledKernel> kernels;
  Exprs grouping;
};

Compilation compile(const Graph& graph, const Signature& example, const Device& device, LoweringOptions options);

/// The bytes from the first element of a slot's buffer to the end of its last.
Expr bytes_of(const Kernel& kernel, int slot);

/// What `compile` makes of a call, for people to read. `stages` adds each IR, and `code` the final text.
std::string explain(const Graph& graph, const Signature& example, const Device& device, bool stages, bool code);

}  // namespace millpond
