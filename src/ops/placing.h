// Puts values where a pool's indices say, with zeros elsewhere. Indices count through a plane of the last axes.
#pragma once

#include "ops/pool_geometry.h"

namespace millpond {

const Tensor& int64_indices(const Call& call, const Exprs& sizes);

/// Tells unpooling where a pool's indices can point.
void note_cells(const Call& call, const Pool& pool, const Tensor& indices, const Tensor& winners);

/// The backward of a max pool, from indices that lie in their windows.
Tensor add_at_own_indices(const Call& call, const Pool& pool, const Tensor& indices, const Tensor& gradient);
/// The same for indices of unknown origin. Those outside the plane are dropped.
Tensor add_at_any_indices(const Call& call, const Pool& pool, const Tensor& indices, const Tensor& gradient);

/// Of duplicates, the last stays.
Tensor unpool(const Call& call, int rank, const Exprs& sizes, const Tensor& indices, const Tensor& source);

}  // namespace millpond
