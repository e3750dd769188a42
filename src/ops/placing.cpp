#include "ops/placing.h"

#include <cmath>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "ops/pool_chains.h"
#include "ops/tensors.h"

namespace millpond {
namespace {

/// Below this many outputs, a second launch costs more than a scatter.
constexpr int64_t kLeastToBetOn = 1 << 16;
/// A call that would not otherwise wait for its GPU must gain more.
constexpr int64_t kLeastToWaitFor = 1 << 23;
constexpr int64_t kLargestCell = 255;
constexpr int64_t kMostOverlappingCells = 9;
/// Sparser sources are quicker to scatter.
constexpr int64_t kWidestStrideToAdd = 4;

Exprs last(const Exprs& all, int rank) { return {all.end() - rank, all.end()}; }

Exprs flat_sizes(const Exprs& all, int rank) {
  Exprs flat(all.begin(), all.end() - rank);
  flat.push_back(product(last(all, rank)));
  return flat;
}

/// Without a mask, a bad index raises.
Tensor scatter_into_planes(const Call& call, int rank, const Exprs& sizes, const Tensor& indices, const Tensor& source,
                           bool adds, Expr mask, const std::optional<Reach>& reach = {}) {
  const int along = count(sizes) - rank;
  Exprs coordinates = axes(along);
  std::ranges::copy(unflatten(axis(along), last(source.sizes, rank)), std::back_inserter(coordinates));
  const auto flattened = [&](const Tensor& t) {
    return view_of(staged(call, t), flat_sizes(t.sizes, rank), coordinates);
  };
  const Tensor zeros{.dtype = source.dtype, .sizes = flat_sizes(sizes, rank), .value = integer(source.value->type, 0)};
  const Tensor flat =
      scatter(call, zeros, along, flattened(indices), flattened(source).value, adds, at(mask, coordinates), reach);
  coordinates = axes(along);
  coordinates.push_back(flatten(last(axes(count(sizes)), rank), last(sizes, rank)));
  return view_of(flat, sizes, coordinates);
}

Exprs sizes_of(const std::vector<Cell>& cells) {
  Exprs sizes;
  for (const Cell& cell : cells) sizes.emplace_back(cell.size);
  return sizes;
}

/// How many cells may hold one place, along each axis.
Exprs depths_of(const std::vector<Cell>& cells) {
  Exprs depths;
  for (const Cell& cell : cells) depths.emplace_back(ceil_divide(cell.size, cell.stride));
  return depths;
}

bool can_gather(const std::vector<Cell>& cells) {
  return !cells.empty() && product(sizes_of(cells))->value <= kLargestCell &&
         product(depths_of(cells))->value <= kMostOverlappingCells;
}

/// A pool's windows; empty unless they are evenly spaced over the last axes.
std::vector<Cell> cells_of(const Pool& pool) {
  std::vector<Cell> cells;
  for (const PoolAxis& a : pool.axes) {
    const std::optional<int64_t> before = as_integer(axis(a.axis()) * a.stride - a.forward.start);
    const bool is_in_turn = a.axis() == count(pool.input_sizes) - count(pool.axes) + count(cells);
    if (!pool.has_literal_window || !before || !is_in_turn || !is_true(window_has_elements(pool))) return {};
    cells.push_back({a.extent->value, a.stride, *before});
  }
  return cells;
}

/// Unpooling is not told the windows. They most often tile the plane, and else seldom reach two places further.
std::vector<Cell> likely_cells(const Exprs& plane, const Exprs& sources, bool overlap) {
  std::vector<Cell> cells;
  for (int i = 0; i < count(plane); ++i) {
    const int64_t size = plane[i]->value;
    const int64_t stride = std::lround(static_cast<double>(size) / static_cast<double>(sources[i]->value));
    if (stride == 0 || ceil_divide(size, stride) < sources[i]->value) return {};
    const bool widens = overlap && size > 1;
    cells.push_back({stride + (widens ? 2 : 0), stride, widens && size <= sources[i]->value * stride ? 1 : 0});
  }
  return cells;
}

bool is_worth_a_bet(const Exprs& sizes, const Tensor& source, int64_t least) {
  return as_integer(product(sizes)).value_or(0) >= least && as_integer(product(source.sizes)).value_or(0) > 0;
}

/// Whether gathering also makes up for the check of a bet. Vectors along channels ask their cells at little cost.
bool pays_to_gather(const Call& call, const std::vector<Cell>& cells, const Tensor& indices) {
  if (!can_gather(cells)) return false;
  const bool has_channels_last = !indices.given_strides.empty() && call.shapes().hint(indices.given_strides.back()) > 1;
  return call.options().gathers_quickly || product(depths_of(cells))->value <= (has_channels_last ? 4 : 1);
}

/// A first kernel checks that each index stays in its cell, as it narrows them. Returns their places.
Expr bet_on_cells(const Call& call, const std::vector<Cell>& cells, const Exprs& plane, const Tensor& indices) {
  const Expr zero = integer(Type::I64, 0);
  const Expr is_inside =
      both(compare(Op::LessEqual, zero, indices.value), less(indices.value, cast(Type::I64, product(plane))));
  Exprs within = unflatten(min(max(cast(Type::Index, indices.value), 0), product(plane) - 1), plane);
  Exprs tests{is_inside};
  for (int i = 0; i < count(plane); ++i) {
    const Expr offset = within[i] + cells[i].before - axis(indices.rank() - count(plane) + i) * cells[i].stride;
    tests.insert(tests.end(), {non_negative(offset), below(offset, cells[i].size)});
    within[i] = min(max(offset, 0), cells[i].size - 1);
  }
  call.loops().outputs.push_back({call.fault_buffer(indices.sizes, {}), integer(Type::I64, 1), negate(all_of(tests))});
  const Pointwise places{cast(Type::I32, flatten(within, sizes_of(cells))),
                         "the kernel that checks the indices also narrows them"};
  return call.add_stage(DType::U8, indices.sizes, places).value;
}

/// Each element of the plane, from its one cell. As windows, these fuse with the pool that made the source.
Tensor repeated(const Call& call, Tensor source, const std::vector<Cell>& cells, const Exprs& sizes) {
  for (int i = count(cells) - 1; i >= 0; --i) {
    const int d = count(sizes) - count(cells) + i;
    const Expr start = floor_div(axis(d) + cells[i].before, cells[i].stride);
    if (start == axis(d) && sizes[d] == source.sizes[d]) continue;
    const Window repeat{.axis = d, .start = start, .taps = 1, .max_taps = 1, .period = cells[i].stride};
    source = tensor_of(call, add_window(call, source, repeat, sizes[d]));
  }
  return source;
}

Tensor stored(const Call& call, const Tensor& source, DType dtype) {
  const bool is_stored = source.value->op == Op::Read && [&](const Stage& stage) {
    const auto* pointwise = stage.as<Pointwise>();
    return stage.as<Buffer>() != nullptr || (pointwise != nullptr && !pointwise->stored_because.empty());
  }(call.loops().stages[stage_of(source.value)]);
  return is_stored ? source
                   : call.add_stage(dtype, source.sizes, Pointwise{source.value, "several overlapping cells read it"});
}

/// Each output asks the few sources that may name it, in their order, so it gets the bits that a scatter would give.
Tensor fill_cells(const Call& call, const Exprs& sizes, const std::vector<Cell>& cells, Expr place,
                  const Tensor& source, bool adds) {
  const DType dtype = source.dtype == DType::Bool ? DType::U8 : source.dtype;
  const Exprs depths = depths_of(cells);
  const bool overlap = !is_true(product(depths));
  const auto prepared = [&](const Tensor& t) {
    return overlap ? stored(call, t, t.dtype) : repeated(call, t, cells, sizes);
  };
  const Tensor values =
      prepared({.dtype = dtype, .sizes = source.sizes, .value = cast(compute_type(dtype), source.value)});
  const Tensor places = prepared({.dtype = DType::I32, .sizes = source.sizes, .value = round_to(DType::U8, place)});
  Expr result = integer(values.value->type, 0);
  for (int64_t turn = 0; turn < product(depths)->value; ++turn) {
    const Exprs steps = unflatten(turn, depths);
    Exprs coordinates = axes(count(sizes));
    Exprs within;
    Exprs tests;
    for (int i = 0; i < count(cells); ++i) {
      const int d = count(sizes) - count(cells) + i;
      const Expr cell = floor_div(axis(d) + cells[i].before, cells[i].stride) - (depths[i] - 1) + steps[i];
      within.push_back(axis(d) + cells[i].before - cell * cells[i].stride);
      tests.push_back(below(within[i], cells[i].size));
      if (!overlap) continue;
      tests.insert(tests.end(), {non_negative(cell), below(cell, source.sizes[d])});
      coordinates[d] = cell;
    }
    tests.push_back(equal(at(places.value, coordinates), cast(Type::I32, flatten(within, sizes_of(cells)))));
    const Expr value = at(values.value, coordinates);
    result = select(all_of(tests), adds ? add(result, value) : value, result);
  }
  return {.dtype = source.dtype, .sizes = sizes, .value = cast(source.value->type, result)};
}

}  // namespace

const Tensor& int64_indices(const Call& call, const Exprs& sizes) {
  call.require_sizes("indices", sizes);
  const Tensor& indices = call.tensor("indices");
  if (indices.dtype != DType::I64) call.refuse("Expected int64 indices, but got {}.", name_of(indices.dtype));
  return indices;
}

void note_cells(const Call& call, const Pool& pool, const Tensor& indices, const Tensor& winners) {
  const std::vector<Cell> cells = cells_of(pool);
  if (!can_gather(cells)) return;
  const Exprs coordinates = winner_coordinates(pool, winners);
  Exprs within;
  for (const PoolAxis& a : pool.axes) within.push_back(coordinates[a.axis()] - a.forward.start);
  call.known_cells()[indices.value] = {indices.sizes, last(pool.input_sizes, count(cells)), cells,
                                       cast(Type::I32, flatten(within, sizes_of(cells)))};
}

Tensor add_at_own_indices(const Call& call, const Pool& pool, const Tensor& indices, const Tensor& gradient) {
  const int rank = pool.kind.rank;
  const Window& rows = pool.axes[0].backward;
  std::optional<Reach> reach;
  if (rows.start) {
    const Expr row = floor_div(position(), product(last(pool.input_sizes, rank - 1)));
    const Expr source_row = product(last(gradient.sizes, rank - 1));
    reach = {substitute(rows.start, axis(rows.axis), row) * source_row, rows.max_taps * source_row};
  }
  return scatter_into_planes(call, rank, pool.input_sizes, indices, gradient, true, boolean(true), reach);
}

Tensor add_at_any_indices(const Call& call, const Pool& pool, const Tensor& indices, const Tensor& gradient) {
  const Exprs& sizes = pool.input_sizes;
  const std::vector<Cell> cells = cells_of(pool);
  if (call.may_bet(Bets::SeparateCells) && pays_to_gather(call, cells, indices) &&
      std::ranges::max(cells, {}, &Cell::stride).stride <= kWidestStrideToAdd &&
      is_worth_a_bet(sizes, gradient, call.options().is_for_gpu ? kLeastToWaitFor : kLeastToBetOn)) {
    const Expr place = bet_on_cells(call, cells, last(sizes, count(cells)), indices);
    return fill_cells(call, sizes, cells, place, gradient, true);
  }
  return scatter_into_planes(call, pool.kind.rank, sizes, indices, gradient, true, window_has_elements(pool));
}

Tensor unpool(const Call& call, int rank, const Exprs& sizes, const Tensor& indices, const Tensor& source) {
  const Exprs plane = last(sizes, rank);
  const auto known = call.known_cells().find(indices.value);
  const auto is_same = [&](Expr a, Expr b) { return call.shapes().equal(a, b); };
  if (known != call.known_cells().end() && known->second.sources == indices.sizes &&
      std::ranges::equal(known->second.plane, plane, is_same))
    return fill_cells(call, sizes, known->second.axes, known->second.place, source, false);
  if (indices.index_bound && call.shapes().holds(at_least(product(plane), indices.index_bound)))
    return scatter_into_planes(call, rank, sizes, indices, source, false, boolean(true));
  if (call.may_bet(Bets::OverlappingCells) && is_worth_a_bet(sizes, source, kLeastToBetOn)) {
    const std::vector<Cell> cells = likely_cells(plane, last(source.sizes, rank), !call.may_bet(Bets::SeparateCells));
    if (pays_to_gather(call, cells, indices))
      return fill_cells(call, sizes, cells, bet_on_cells(call, cells, plane, indices), source, false);
  }
  return scatter_into_planes(call, rank, sizes, indices, source, false, {});
}

}  // namespace millpond
