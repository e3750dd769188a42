// Ops that only move data. Each is arithmetic on coordinates.
#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "ops/registry.h"
#include "ops/tensors.h"

namespace millpond {
namespace {

Exprs part(const Exprs& list, int begin, int end) { return {list.begin() + begin, list.begin() + end}; }

void check_rank(const Call& call, int rank) {
  if (rank > kMaxRank) call.refuse("Expected a result of at most {} axes, but got {}.", kMaxRank, rank);
}

Results view(const Call& call) {
  const Tensor& x = call.tensor("self");
  Exprs sizes = call.integers(call.has("shape") ? "shape" : "size");
  if (const auto unknown = std::ranges::find(sizes, Expr(-1)); unknown != sizes.end()) {
    *unknown = 1;
    *unknown = floor_div(product(x.sizes), product(sizes));
  }
  return {reshape(call, x, sizes)};
}

Tensor permuted(const Tensor& x, const std::vector<int>& order) {
  Exprs sizes(order.size());
  Exprs coordinates(order.size());
  for (int d = 0; d < count(order); ++d) {
    sizes[d] = x.sizes[order[d]];
    coordinates[order[d]] = axis(d);
  }
  return view_of(x, sizes, coordinates);
}

Results permute(const Call& call) {
  const Tensor& x = call.tensor("self");
  std::vector<int> order;
  for (const Expr d : call.integers("dims")) order.push_back(call.wrap_axis(d, x.rank()));
  const auto once = [&](int d) { return std::ranges::count(order, d) == 1; };
  if (count(order) != x.rank() || !std::ranges::all_of(order, once)) {
    call.refuse("Expected each of {} axes once, but got {}.", x.rank(), order);
  }
  return {permuted(x, order)};
}

Results transpose(const Call& call) {
  const Tensor& x = call.tensor("self");
  if (x.rank() == 0) return {x};
  std::vector<int> order(x.rank());
  for (int d = 0; d < x.rank(); ++d) order[d] = d;
  std::swap(order[call.axis_argument("dim0", x.rank())], order[call.axis_argument("dim1", x.rank())]);
  return {permuted(x, order)};
}

/// `x` without one axis, at the given coordinate along it.
Tensor take_one(const Tensor& x, int dropped, Expr coordinate) {
  Exprs sizes = x.sizes;
  sizes.erase(sizes.begin() + dropped);
  Exprs coordinates = axes(count(sizes));
  coordinates.insert(coordinates.begin() + dropped, coordinate);
  return view_of(x, sizes, coordinates);
}

Results squeeze(const Call& call) {
  Tensor x = call.tensor("self");
  std::vector<bool> named(x.rank(), !call.has("dim"));
  for (const Expr d : x.rank() == 0 ? Exprs{} : call.integers("dim")) named[call.wrap_axis(d, x.rank())] = true;
  for (int d = count(named) - 1; d >= 0; --d) {
    if (named[d] && call.shapes().equal(x.sizes[d], 1)) x = take_one(x, d, 0);
  }
  return {x};
}

Tensor unsqueezed(const Call& call, const Tensor& x) {
  check_rank(call, x.rank() + 1);
  const int added = call.axis_argument("dim", x.rank() + 1);
  Exprs sizes = x.sizes;
  sizes.insert(sizes.begin() + added, 1);
  Exprs coordinates = axes(count(sizes));
  coordinates.erase(coordinates.begin() + added);
  return view_of(x, sizes, coordinates);
}

Results expand(const Call& call) {
  const Tensor& x = call.tensor("self");
  Exprs sizes = call.integers("size");
  for (int back = 1; back <= std::min(x.rank(), count(sizes)); ++back) {
    if (sizes.end()[-back] == Expr(-1)) sizes.end()[-back] = x.sizes.end()[-back];
  }
  return {broadcast_to(call, x, sizes)};
}

Expr wrap_index(const Call& call, Expr index, Expr size) {
  return call.shapes().holds(below(index, 0)) ? index + size : index;
}

Expr selected_index(const Call& call, Expr size) {
  const Expr index = wrap_index(call, call.integer("index"), size);
  if (!call.shapes().holds(both(non_negative(index), below(index, size)))) {
    call.refuse("Expected an index below {}, but got {}.", call.shapes().hint(size),
                call.shapes().hint(call.integer("index")));
  }
  return index;
}

Results select_index(const Call& call) {
  const Tensor& x = call.tensor("self");
  const int d = call.axis_argument("dim", x.rank());
  return {take_one(x, d, selected_index(call, x.sizes[d]))};
}

struct Slice {
  int axis;
  Expr start;
  int64_t step;
  Exprs sizes;
};

Slice slice_of(const Call& call, Exprs sizes) {
  const int d = call.axis_argument("dim", count(sizes));
  const auto bound = [&](std::string_view name, Expr otherwise) {
    if (!call.has(name)) return otherwise;
    const Expr index = wrap_index(call, call.integer(name), sizes[d]);
    if (call.shapes().holds(below(index, 0))) return Expr(0);
    return call.shapes().holds(at_least(sizes[d], index)) ? index : sizes[d];
  };
  const int64_t step = call.has("step") ? call.shapes().fix(call.integer("step")) : 1;
  if (step <= 0) call.refuse("Expected a positive step, but got {}.", step);
  const Expr start = bound("start", 0);
  const Expr length = bound("end", sizes[d]) - start;
  sizes[d] = call.shapes().holds(at_least(length, 1)) ? ceil_div(length, step) : 0;
  return {d, start, step, sizes};
}

Results slice(const Call& call) {
  const Tensor& x = call.tensor("self");
  const auto [d, start, step, sizes] = slice_of(call, x.sizes);
  Exprs coordinates = axes(x.rank());
  coordinates[d] = start + axis(d) * step;
  return {view_of(x, sizes, coordinates)};
}

Results slice_backward(const Call& call) {
  Exprs sizes = call.sizes("input_sizes");
  const auto [d, start, step, taken] = slice_of(call, sizes);
  call.require_sizes("grad_output", taken);
  const Tensor& gradient = call.tensor("grad_output");
  for (int e = 0; e < count(sizes); ++e) sizes[e] = e == d ? sizes[e] : gradient.sizes[e];
  const Expr offset = axis(d) - start;
  Exprs coordinates = axes(count(sizes));
  coordinates[d] = floor_div(offset, step);
  const Expr is_taken =
      all_of({non_negative(offset), below(coordinates[d], taken[d]), index_equal(modulo(offset, step), 0)});
  const Expr value = select(is_taken, at(gradient.value, coordinates), integer(gradient.value->type, 0));
  return {Tensor{.dtype = gradient.dtype, .sizes = sizes, .value = value}};
}

Results select_backward(const Call& call) {
  const Exprs sizes = call.sizes("input_sizes");
  const int d = call.axis_argument("dim", count(sizes));
  const Tensor spread = broadcast_to(call, unsqueezed(call, call.tensor("grad_output")), sizes);
  const Expr is_taken = index_equal(axis(d), selected_index(call, sizes[d]));
  return {Tensor{
      .dtype = spread.dtype, .sizes = sizes, .value = select(is_taken, spread.value, integer(spread.value->type, 0))}};
}

Results repeat(const Call& call) {
  const Tensor& x = call.tensor("self");
  Exprs sizes = call.sizes("repeats");
  const int added = count(sizes) - x.rank();
  if (added < 0) call.refuse("Expected repeats for each of {} axes, but got {}.", x.rank(), call.hints(sizes));
  Exprs coordinates(x.rank());
  for (int d = 0; d < x.rank(); ++d) {
    coordinates[d] = is_true(sizes[added + d]) ? axis(added + d) : modulo(axis(added + d), max(x.sizes[d], 1));
    sizes[added + d] = sizes[added + d] * x.sizes[d];
  }
  return {view_of(x, sizes, coordinates)};
}

Results pad(const Call& call) {
  const Tensor& x = call.tensor("self");
  const Exprs amounts = call.integers("pad");
  if (amounts.size() % 2 != 0 || count(amounts) > 2 * x.rank()) {
    call.refuse("Expected two amounts for each of at most {} axes, but got {}.", x.rank(), call.hints(amounts));
  }
  Exprs sizes = x.sizes;
  Exprs coordinates = axes(x.rank());
  Exprs inside;
  for (int i = 0; i < count(amounts); i += 2) {
    const int d = x.rank() - 1 - (i / 2);
    coordinates[d] = axis(d) - amounts[i];
    sizes[d] = sizes[d] + amounts[i] + amounts[i + 1];
    if (call.shapes().holds(below(sizes[d], 0)))
      call.refuse("Expected sizes of at least 0, but got {}.", call.hints(sizes));
    inside.push_back(non_negative(coordinates[d]));
    if (amounts[i + 1]->range.hi > 0) inside.push_back(below(coordinates[d], x.sizes[d]));
  }
  Tensor padded = view_of(x, sizes, coordinates);
  const Type type = compute_type(x.dtype);
  const Expr fill = call.has("value") ? call.scalar("value", type) : integer(type, 0);
  padded.index_bound = {};
  padded.value = select(all_of(inside), padded.value, round_to(x.dtype, fill));
  return {padded};
}

Results concatenate(const Call& call, std::vector<Tensor> pieces) {
  Tensor joined{.dtype = pieces[0].dtype, .sizes = pieces[0].sizes};
  const int d = joined.pieces_axis = call.axis_argument("dim", joined.rank());
  joined.sizes[d] = 0;
  for (Tensor& piece : pieces) {
    bool fits = piece.rank() == joined.rank() && piece.dtype == joined.dtype;
    for (int other = 0; fits && other < joined.rank(); ++other) {
      if (other == d) continue;
      fits = call.shapes().equal(piece.sizes[other], joined.sizes[other]);
      piece.sizes[other] = joined.sizes[other];
    }
    if (!fits) {
      call.refuse("Expected {} tensors shaped like {} off axis {}, but got {} {}.", name_of(joined.dtype),
                  call.hints(pieces[0].sizes), d, name_of(piece.dtype), call.hints(piece.sizes));
    }
    Exprs coordinates = axes(joined.rank());
    coordinates[d] = axis(d) - joined.sizes[d];
    const Expr value = at(piece.value, coordinates);
    joined.value = joined.value ? select(non_negative(coordinates[d]), value, joined.value) : value;
    joined.sizes[d] = joined.sizes[d] + piece.sizes[d];
  }
  joined.pieces = std::move(pieces);
  return {joined};
}

Results stack(const Call& call) {
  std::vector<Tensor> pieces = call.tensors("tensors");
  for (Tensor& piece : pieces) piece = unsqueezed(call, piece);
  return concatenate(call, std::move(pieces));
}

Results copy(const Call& call) {
  const Tensor& target = call.tensor("self");
  Tensor copied = broadcast_to(call, call.tensor("src"), target.sizes);
  if (copied.dtype != target.dtype) copied.value = round_to(target.dtype, round_to(copied.dtype, copied.value));
  copied.dtype = target.dtype;
  copied.index_bound = {};
  return {copied};
}

}  // namespace

Exprs unflatten(Expr flat, const Exprs& sizes) {
  Exprs coordinates(sizes.size());
  for (int d = count(sizes) - 1; d >= 0; --d) {
    coordinates[d] = d == 0 ? flat : modulo(flat, sizes[d]);
    flat = floor_div(flat, sizes[d]);
  }
  return coordinates;
}

Expr flatten(const Exprs& coordinates, const Exprs& sizes) {
  Expr flat = 0;
  for (int d = 0; d < count(sizes); ++d) flat = flat * sizes[d] + (is_true(sizes[d]) ? 0 : coordinates[d]);
  return flat;
}

Tensor view_of(const Tensor& source, Exprs sizes, const Exprs& coordinates) {
  return {.dtype = source.dtype,
          .sizes = std::move(sizes),
          .value = at(source.value, coordinates),
          .index_bound = source.index_bound};
}

Tensor reshape(const Call& call, const Tensor& source, const Exprs& sizes) {
  check_rank(call, count(sizes));
  Shapes& shapes = call.shapes();
  if (!shapes.equal(product(sizes), product(source.sizes))) {
    call.refuse("Expected a shape with as many elements as {}, but got {}.", call.hints(source.sizes),
                call.hints(sizes));
  }
  Exprs coordinates(source.rank(), 0);
  Exprs result = sizes;
  if (shapes.hint(product(sizes)) == 0) return view_of(source, result, coordinates);
  // Axes are matched in the shortest runs of equal size, so that those a reshape leaves alone stay simple.
  for (int from = 0, to = 0; from < source.rank() && to < count(sizes);) {
    if (is_true(source.sizes[from]) || is_true(sizes[to])) {
      ++(is_true(sizes[to]) ? to : from);
      continue;
    }
    int from_end = from + 1;
    int to_end = to + 1;
    const auto old_run = [&] { return part(source.sizes, from, from_end); };
    const auto new_run = [&] { return part(sizes, to, to_end); };
    while (!shapes.happen_to_be_equal(product(old_run()), product(new_run()))) {
      ++(shapes.hint(product(old_run())) < shapes.hint(product(new_run())) ? from_end : to_end);
    }
    if (to_end == to + 1 && !is_constant(sizes[to])) result[to] = product(old_run());
    const Expr flat =
        flatten(part(axes(to_end), to, to_end), from_end == from + 1 ? new_run() : part(result, to, to_end));
    std::ranges::copy(unflatten(flat, old_run()), coordinates.begin() + from);
    from = from_end;
    to = to_end;
  }
  return view_of(source, result, coordinates);
}

Exprs broadcast_sizes(const Call& call, const Exprs& a, const Exprs& b) {
  if (a.size() < b.size()) return broadcast_sizes(call, b, a);
  Exprs sizes = a;
  for (int back = 1; back <= count(b); ++back) {
    Expr& size = sizes.end()[-back];
    const Expr other = b.end()[-back];
    if (is_true(other)) continue;
    if (is_true(size) || (call.shapes().equal(size, other) ? is_constant(other) : call.shapes().equal(size, 1)))
      size = other;
  }
  return sizes;
}

Tensor broadcast_to(const Call& call, const Tensor& source, const Exprs& sizes) {
  check_rank(call, count(sizes));
  const int added = count(sizes) - source.rank();
  Exprs coordinates(source.rank(), 0);
  for (int d = 0; d < source.rank(); ++d) {
    if (added >= 0 && is_true(source.sizes[d])) continue;
    if (added >= 0 && call.shapes().equal(source.sizes[d], sizes[added + d])) {
      coordinates[d] = axis(added + d);
    } else if (added < 0 || !call.shapes().equal(source.sizes[d], 1)) {
      call.refuse("Expected a shape that broadcasts to {}, but got {}.", call.hints(sizes), call.hints(source.sizes));
    }
  }
  const auto is_costly = [](Expr e) { return e->op >= Op::Sqrt && e->op <= Op::Pow; };
  if (call.shapes().hint(product(sizes) - product(source.sizes)) <= 0 ||
      std::ranges::none_of(nodes_of({source.value}, kUsesMemory), is_costly))
    return view_of(source, sizes, coordinates);
  const Pointwise costly{source.value, "it broadcasts a costly operand, which would be computed many times"};
  return view_of(call.add_stage(source.dtype, source.sizes, costly), sizes, coordinates);
}

void register_views(Registry& ops) {
  const auto add = [&](const char* name, Results (*lower)(const Call&)) { ops[name] = {.lower = lower}; };
  for (const char* name : {"view", "_unsafe_view", "reshape"}) add(name, view);
  for (const char* name : {"alias", "detach", "clone"})
    add(name, [](const Call& call) { return Results{call.tensor("self")}; });
  add("permute", permute);
  add("transpose", transpose);
  add("squeeze", squeeze);
  add("unsqueeze", [](const Call& call) { return Results{unsqueezed(call, call.tensor("self"))}; });
  add("expand", expand);
  add("select", select_index);
  add("select_backward", select_backward);
  add("slice", slice);
  add("slice_backward", slice_backward);
  add("constant_pad_nd", pad);
  add("cat", [](const Call& call) { return concatenate(call, call.tensors("tensors")); });
  add("stack", stack);
  add("repeat", repeat);
  add("copy", copy);
}

}  // namespace millpond
