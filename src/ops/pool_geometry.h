// A pool, described once: a reducer, and a window for each pooled axis.
#pragma once

#include "ops/call.h"

namespace millpond {

enum class Bounds : uint8_t { Fixed, Adaptive, Fractional };

struct PoolKind {
  Bounds bounds = Bounds::Fixed;
  Reducer reducer = Reducer::Sum;
  bool averages = false;
  int rank = 0;
};

struct PoolAxis {
  Expr inputs;
  Expr outputs;
  /// From an output to the inputs that it covers.
  Window forward;
  /// From an input to the outputs that may cover it. A fractional pool's is a loose bound, which only a scatter uses.
  Window backward;
  /// This axis's factor of the divisor, as an expression of the output's coordinate.
  Expr divisor;
  /// An upper bound on the window's extent that is the same whether or not the sizes are symbolic.
  Expr extent;
  bool padded = false;
  /// With both stride and dilation above 1, `backward` includes outputs whose taps step over the input.
  int64_t stride = 1;

  int axis() const { return forward.axis; }
  bool is_identity() const;
  bool is_global() const;
  /// The offset within the window of its first tap at or after 0.
  Expr first_offset() const;
};

struct Pool {
  PoolKind kind;
  std::vector<PoolAxis> axes;  // Outermost first.
  Exprs input_sizes;
  Exprs output_sizes;
  /// The window is constant in every plan, not just in one that fixed the sizes.
  bool has_literal_window = false;

  std::vector<int> axis_numbers() const;
};

/// Checks the call's arguments against an input of these sizes.
Pool describe_pool(const Call& call, PoolKind kind, const Exprs& input_sizes);
std::vector<int> pooled_axes(const Call& call, int rank, const Exprs& input_sizes);

}  // namespace millpond
