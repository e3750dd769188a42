// A pool as a chain of one-axis windows, and its derivative as the same chain reversed.
#pragma once

#include "ops/pool_geometry.h"

namespace millpond {

Tensor sum_pool(const Call& call, const Pool& pool, const Tensor& x);
Tensor sum_pool_backward(const Call& call, const Pool& pool, const Tensor& gradient);

/// A max or min pool's values, and for each a small code that locates the winner within its window.
struct Picked {
  Tensor values;
  Tensor winners;
};

Picked pick_pool(const Call& call, const Pool& pool, const Tensor& x);
/// The coordinates in the input of each output's winner.
Exprs winner_coordinates(const Pool& pool, const Tensor& winners);
/// The elements of another tensor of the input's shape, at each output's winner.
Tensor at_winners(const Pool& pool, const Tensor& x, const Tensor& winners);
/// Whether an output's window holds any element of the input.
Expr window_has_elements(const Pool& pool);
Tensor pick_pool_backward(const Call& call, const Pool& pool, const Tensor& gradient, const Tensor& winners);

}  // namespace millpond
