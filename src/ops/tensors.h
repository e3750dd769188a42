// Building blocks that several ops share.
#pragma once

#include "ops/call.h"

namespace millpond {

/// The tensor of shape `sizes` whose element at the axes is `source` at `coordinates`.
Tensor view_of(const Tensor& source, Exprs sizes, const Exprs& coordinates);
Tensor reshape(const Call& call, const Tensor& source, const Exprs& sizes);
Exprs broadcast_sizes(const Call& call, const Exprs& a, const Exprs& b);
Tensor broadcast_to(const Call& call, const Tensor& source, const Exprs& sizes);

/// The coordinates of element number `flat`, in row-major order.
Exprs unflatten(Expr flat, const Exprs& sizes);
Expr flatten(const Exprs& coordinates, const Exprs& sizes);

Expr power(Expr base, double exponent);
Expr rectified(Expr x);
Expr sign_of(Expr x);

/// Reduces the given axes to size 1. Returns the stage, whose code counts through them in row-major order.
int reduce(const Call& call, const Tensor& source, std::vector<int> reduced, Reducer reducer);
/// A window over `source` along `window.axis`, whose geometry is filled in already. Returns the stage.
int add_window(const Call& call, const Tensor& source, Window window, Expr outputs);
/// The same values, behind a stage of their own if they are computed, so that a schedule can compute them once.
Tensor staged(const Call& call, const Tensor& source);
Tensor tensor_of(const Call& call, int stage);
Expr code_of(const Call& call, int stage);

/// `base` with `source` added or assigned at `index` along one axis. Without a mask, a bad index raises.
Tensor scatter(const Call& call, const Tensor& base, int along, const Tensor& index, Expr source, bool adds,
               Expr mask = {}, std::optional<Reach> reach = {});

}  // namespace millpond
