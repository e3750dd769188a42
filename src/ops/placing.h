// Puts values where a pool's indices say, with zeros elsewhere. Indices count through a plane of the last axes.
#pragma once

#include "ops/call.h"

namespace millpond {

const Tensor& int64_indices(const Call& call, const Exprs& sizes);

/// Without a mask, a bad index raises.
Tensor scatter_into_planes(const Call& call, int rank, const Exprs& sizes, const Tensor& indices, const Tensor& source,
                           bool adds, Expr mask);

/// Of duplicates, the last stays.
Tensor unpool(const Call& call, int rank, const Exprs& sizes, const Tensor& indices, const Tensor& source);

}  // namespace millpond
