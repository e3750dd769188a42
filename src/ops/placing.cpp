#include "ops/placing.h"

#include <cmath>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "ops/tensors.h"

namespace millpond {
namespace {

/// Below this many outputs, a second launch costs more than a scatter.
constexpr int64_t kLeastToBetOn = 1 << 16;
constexpr int64_t kLargestCell = 255;

Exprs last(const Exprs& all, int rank) { return {all.end() - rank, all.end()}; }

/// Each output has one source that may name it, so this gathers.
Tensor fill_cells(const Call& call, const Exprs& sizes, const Cells& cells, const Tensor& source) {
  const DType dtype = source.dtype == DType::Bool ? DType::U8 : source.dtype;
  Tensor values{.dtype = dtype, .sizes = source.sizes, .value = cast(compute_type(dtype), source.value)};
  Tensor places{.dtype = DType::I32, .sizes = source.sizes, .value = cells.place};
  Exprs within(cells.sizes.size(), 0);
  for (int i = count(within) - 1; i >= 0; --i) {
    const int d = count(sizes) - count(within) + i;
    const Expr cell = cells.sizes[i];
    within[i] = modulo(axis(d), cell);
    if (is_true(cell) && sizes[d] == source.sizes[d]) continue;
    const Window repeat{.axis = d, .start = floor_div(axis(d), cell), .taps = 1, .max_taps = 1, .period = cell->value};
    for (Tensor* t : {&values, &places}) *t = tensor_of(call, add_window(call, *t, repeat, sizes[d]));
  }
  const Expr is_named = equal(places.value, cast(Type::I32, flatten(within, cells.sizes)));
  const Expr value = select(is_named, values.value, integer(values.value->type, 0));
  return {.dtype = source.dtype, .sizes = sizes, .value = cast(source.value->type, value)};
}

/// Most indices come from a pool whose windows tile the plane. A first kernel checks that, as it narrows them.
std::optional<Cells> bet_on_cells(const Call& call, const Exprs& plane, const Tensor& indices) {
  Cells cells;
  const Exprs sources = last(indices.sizes, count(plane));
  for (int i = 0; i < count(plane); ++i) {
    const int64_t cell = std::lround(static_cast<double>(plane[i]->value) / static_cast<double>(sources[i]->value));
    if (cell == 0 || ceil_divide(plane[i]->value, cell) < sources[i]->value) return std::nullopt;
    cells.sizes.emplace_back(cell);
  }
  if (product(cells.sizes)->value > kLargestCell) return std::nullopt;

  const Expr zero = integer(Type::I64, 0);
  const Expr is_inside =
      both(compare(Op::LessEqual, zero, indices.value), less(indices.value, cast(Type::I64, product(plane))));
  Exprs within = unflatten(min(max(cast(Type::Index, indices.value), 0), product(plane) - 1), plane);
  Exprs tests{is_inside};
  for (int i = 0; i < count(plane); ++i) {
    tests.push_back(index_equal(floor_div(within[i], cells.sizes[i]), axis(indices.rank() - count(plane) + i)));
    within[i] = modulo(within[i], cells.sizes[i]);
  }
  call.loops().outputs.push_back({call.fault_buffer(indices.sizes, {}), integer(Type::I64, 1), negate(all_of(tests))});
  const Pointwise places{cast(Type::I32, flatten(within, cells.sizes)),
                         "the kernel that checks the indices also narrows them"};
  cells.place = call.add_stage(DType::U8, indices.sizes, places).value;
  return cells;
}

}  // namespace

const Tensor& int64_indices(const Call& call, const Exprs& sizes) {
  call.require_sizes("indices", sizes);
  const Tensor& indices = call.tensor("indices");
  if (indices.dtype != DType::I64) call.refuse("Expected int64 indices, but got {}.", name_of(indices.dtype));
  return indices;
}

Tensor scatter_into_planes(const Call& call, int rank, const Exprs& sizes, const Tensor& indices, const Tensor& source,
                           bool adds, Expr mask) {
  const auto flat_sizes = [&](const Exprs& all) {
    Exprs flat(all.begin(), all.end() - rank);
    flat.push_back(product(last(all, rank)));
    return flat;
  };
  const int along = count(sizes) - rank;
  Exprs coordinates = axes(along);
  std::ranges::copy(unflatten(axis(along), last(source.sizes, rank)), std::back_inserter(coordinates));
  const auto flattened = [&](const Tensor& t) { return view_of(staged(call, t), flat_sizes(t.sizes), coordinates); };
  const Tensor zeros{.dtype = source.dtype, .sizes = flat_sizes(sizes), .value = integer(source.value->type, 0)};
  const Tensor flat =
      scatter(call, zeros, along, flattened(indices), flattened(source).value, adds, at(mask, coordinates));
  coordinates = axes(along);
  coordinates.push_back(flatten(last(axes(count(sizes)), rank), last(sizes, rank)));
  return view_of(flat, sizes, coordinates);
}

Tensor unpool(const Call& call, int rank, const Exprs& sizes, const Tensor& indices, const Tensor& source) {
  const Exprs plane = last(sizes, rank);
  const auto known = call.known_cells().find(indices.value);
  const auto is_same = [&](Expr a, Expr b) { return call.shapes().equal(a, b); };
  if (known != call.known_cells().end() && known->second.sources == indices.sizes &&
      std::ranges::equal(known->second.plane, plane, is_same))
    return fill_cells(call, sizes, known->second, source);
  if (indices.index_bound && call.shapes().holds(at_least(product(plane), indices.index_bound)))
    return scatter_into_planes(call, rank, sizes, indices, source, false, boolean(true));
  const bool is_worth_a_bet = call.may_bet() && as_integer(product(sizes)).value_or(0) >= kLeastToBetOn &&
                              as_integer(product(source.sizes)).value_or(0) > 0;
  if (const std::optional<Cells> cells = is_worth_a_bet ? bet_on_cells(call, plane, indices) : std::nullopt)
    return fill_cells(call, sizes, *cells, source);
  return scatter_into_planes(call, rank, sizes, indices, source, false, {});
}

}  // namespace millpond
