// The pooling ops. For each pool NAME there are:
//   NAME           its values; for max and min also PyTorch's indices, then the small winner codes
//   NAME_backward  the gradient, from grad_output, the size of the input or of its plane, and the winners or the
//   indices NAME_tangent   for max and min, the elements of another tensor at the winners: the derivative of the
//   backward
#include <cmath>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "ops/placing.h"
#include "ops/pool_chains.h"
#include "ops/registry.h"
#include "ops/tensors.h"

namespace millpond {
namespace {

void check_dtype(const Call& call, PoolKind kind, DType dtype) {
  bool known = dtype != DType::Bool || !kind.averages;
  if (call.flag("torch_rules") && !is_float(dtype)) {
    known = kind.bounds == Bounds::Fixed && (kind.averages ? dtype == DType::I64 : dtype != DType::Bool);
  }
  if (kind.bounds == Bounds::Fractional) known = is_float(dtype);
  if (!known) call.refuse("Expected a floating-point input, but got {}.", name_of(dtype));
  if (call.has("random_samples") && call.tensor("random_samples").dtype != dtype) {
    call.refuse("Expected random samples of dtype {}, but got {}.", name_of(dtype),
                name_of(call.tensor("random_samples").dtype));
  }
}

/// Gives `result` the memory order that eager would, from the strides of the input.
void follow_layout(const Call& call, const Tensor& x, int rank, Tensor& result) {
  if (x.given_strides.empty() || x.rank() != rank + 2 || call.has("axes")) return;
  std::vector<int> order{0};
  for (int d = 2; d < x.rank(); ++d) order.push_back(d);
  order.push_back(1);
  const Exprs& strides = x.given_strides;
  Exprs tests{negate(index_equal(strides[1], 0)), at_least(product(x.sizes), 1)};
  Expr least = 0;
  for (int i = count(order) - 1; i >= 0; --i) {
    tests.push_back(at_least(strides[order[i]], least));
    if (i == 0) tests.push_back(negate(index_equal(least, strides[1])));
    least = strides[order[i]] * x.sizes[order[i]];
  }
  result.prefers_order = all_of(tests);
  result.preferred_order = order;
}

bool keeps_layout(PoolKind kind) {
  return kind.bounds != Bounds::Fractional &&
         (kind.rank < 3 || (kind.bounds == Bounds::Fixed && kind.reducer != Reducer::Sum));
}

Tensor indices_of(const Pool& pool, const Tensor& winners) {
  const Exprs coordinates = winner_coordinates(pool, winners);
  Expr flat = 0;
  Expr plane = 1;
  for (const PoolAxis& a : pool.axes) {
    flat = flat * a.inputs + coordinates[a.axis()];
    plane = plane * a.inputs;
  }
  return {.dtype = DType::I64,
          .sizes = winners.sizes,
          .value = cast(Type::I64, flat),
          .index_bound = is_true(window_has_elements(pool)) ? plane : Expr()};
}

Results forward(const Call& call, PoolKind kind) {
  Tensor x = call.tensor("self");
  check_dtype(call, kind, x.dtype);
  if (call.flag("after_relu")) x.value = rectified(x.value);
  if (kind.bounds == Bounds::Fractional) call.tensor("random_samples");
  const Pool pool = describe_pool(call, kind, x.sizes);
  std::vector<Tensor> made;
  if (kind.reducer == Reducer::Sum) {
    made = {sum_pool(call, pool, x)};
  } else {
    const auto [values, winners] = pick_pool(call, pool, x);
    made = {values, indices_of(pool, winners), winners};
    note_cells(call, pool, made[1], winners);
  }
  const bool is_mean =
      kind.averages && std::ranges::all_of(pool.axes, &PoolAxis::is_global) && kind.bounds == Bounds::Adaptive;
  for (Tensor& result : made) {
    if (keeps_layout(kind) || is_mean) follow_layout(call, x, kind.rank, result);
  }
  return {made.begin(), made.end()};
}

Results backward(const Call& call, PoolKind kind) {
  const Tensor& gradient = call.tensor("grad_output");
  if (!is_float(gradient.dtype))
    call.refuse("Expected a floating-point gradient, but got {}.", name_of(gradient.dtype));
  if (call.has("self") && call.tensor("self").dtype != gradient.dtype) {
    call.refuse("Expected grad_output of dtype {}, but got {}.", name_of(call.tensor("self").dtype),
                name_of(gradient.dtype));
  }
  Exprs sizes = call.has("self") ? call.tensor("self").sizes : call.integers("input_size");
  if (count(sizes) == kind.rank && gradient.rank() >= kind.rank) {
    const Exprs plane = std::exchange(sizes, gradient.sizes);
    const std::vector<int> numbers = pooled_axes(call, kind.rank, Exprs(sizes.size(), 1));
    for (int i = 0; i < kind.rank; ++i) sizes[numbers[i]] = plane[i];
  }
  if (count(sizes) != gradient.rank()) {
    call.refuse("Expected grad_output of {} axes, but got shape {}.", sizes.size(), call.hints(gradient.sizes));
  }
  Pool pool = describe_pool(call, kind, sizes);
  call.require_sizes("grad_output", pool.output_sizes);
  for (const PoolAxis& a : pool.axes) {
    if (is_false(a.outputs) && kind.bounds == Bounds::Adaptive) {
      call.refuse("Expected grad_output with elements in each plane, but got shape {}.", call.hints(gradient.sizes));
    }
  }
  // The axes that are not pooled are the gradient's own, so that later passes see them as the same.
  Exprs result_sizes = gradient.sizes;
  for (const PoolAxis& a : pool.axes) result_sizes[a.axis()] = a.inputs;
  pool.input_sizes = result_sizes;

  Tensor result;
  if (kind.reducer == Reducer::Sum) {
    result = sum_pool_backward(call, pool, gradient);
  } else if (call.has("winners") && kind.bounds != Bounds::Fractional) {
    call.require_sizes("winners", pool.output_sizes);
    result = pick_pool_backward(call, pool, gradient, call.tensor("winners"));
  } else {
    result = call.has("winners") ? add_at_own_indices(call, pool, indices_of(pool, call.tensor("winners")), gradient)
                                 : add_at_any_indices(call, pool, int64_indices(call, pool.output_sizes), gradient);
  }
  if (call.has("self") && keeps_layout(kind)) follow_layout(call, call.tensor("self"), kind.rank, result);
  return {result};
}

Results tangent(const Call& call, PoolKind kind) {
  const Tensor& x = call.tensor("self");
  const Pool pool = describe_pool(call, kind, x.sizes);
  call.require_sizes("winners", pool.output_sizes);
  Tensor result = at_winners(pool, x, call.tensor("winners"));
  if (keeps_layout(kind)) follow_layout(call, x, kind.rank, result);
  return {result};
}

Results lp_pool(const Call& call, int rank) {
  const Tensor& x = call.tensor("self");
  const double norm = call.real("norm_type", 2);
  if (norm == 0 || std::isnan(norm)) call.refuse("Expected a norm_type other than 0, but got {}.", norm);
  Tensor y{.dtype = is_float(x.dtype) ? x.dtype : DType::F32, .sizes = x.sizes};
  y.value = cast(compute_type(y.dtype), x.value);
  if (std::isinf(norm)) {
    y.value = unary(Op::Abs, y.value);
    y = pick_pool(call, describe_pool(call, {.reducer = norm > 0 ? Reducer::Max : Reducer::Min, .rank = rank}, x.sizes),
                  y)
            .values;
  } else {
    const Pool pool = describe_pool(call, {.averages = true, .rank = rank}, x.sizes);
    y.value = power(y.value, norm);
    y = sum_pool(call, pool, y);
    Expr taps = 1;
    for (const PoolAxis& a : pool.axes) taps = taps * a.forward.taps;
    y.value = power(mul(y.value, cast(y.value->type, taps)), 1 / norm);
  }
  if (rank < 3) follow_layout(call, x, rank, y);
  return {y};
}

Results max_unpool(const Call& call, int rank) {
  const Tensor& x = call.tensor("self");
  if (call.flag("torch_rules") && !is_float(x.dtype))
    call.refuse("Expected a floating-point input, but got {}.", name_of(x.dtype));
  const std::vector<int> numbers = pooled_axes(call, rank, x.sizes);
  if (x.rank() == rank + 2 && is_false(x.sizes[1]))
    call.refuse("Expected at least one channel, but got shape {}.", call.hints(x.sizes));
  const Exprs plane = call.integers("output_size");
  if (count(plane) != rank ||
      std::ranges::any_of(plane, [&](Expr size) { return call.shapes().holds(below(size, 0)); })) {
    call.refuse("Expected output_size to be {} sizes of at least 0, but got {}.", rank, call.hints(plane));
  }
  Exprs sizes = x.sizes;
  for (int i = 0; i < rank; ++i) sizes[numbers[i]] = plane[i];
  Tensor y = unpool(call, rank, sizes, int64_indices(call, x.sizes), x);
  if (rank == 2) follow_layout(call, x, rank, y);
  return {y};
}

}  // namespace

void register_pools(Registry& ops) {
  const std::pair<const char*, PoolKind> families[] = {
      {"max", {.reducer = Reducer::Max}},
      {"min", {.reducer = Reducer::Min}},
      {"sum", {}},
      {"avg", {.averages = true}},
      {"adaptive_max", {.bounds = Bounds::Adaptive, .reducer = Reducer::Max}},
      {"adaptive_avg", {.bounds = Bounds::Adaptive, .averages = true}},
      {"fractional_max", {.bounds = Bounds::Fractional, .reducer = Reducer::Max}},
  };
  for (int rank = 1; rank <= 3; ++rank) {
    for (const auto& family : families) {
      PoolKind kind = family.second;
      kind.rank = rank;
      if (kind.bounds == Bounds::Fractional && rank == 1) continue;
      const std::string name = fmt::format("{}_pool{}d", family.first, rank);
      ops[name] = {.lower = [=](const Call& call) { return forward(call, kind); }};
      ops[name + "_backward"] = {.lower = [=](const Call& call) { return backward(call, kind); }};
      if (kind.reducer == Reducer::Sum) continue;
      ops[name].compares = {"self"};
      ops[name + "_tangent"] = {.lower = [=](const Call& call) { return tangent(call, kind); }};
    }
    ops[fmt::format("lp_pool{}d", rank)] = {.lower = [=](const Call& call) { return lp_pool(call, rank); }};
    ops[fmt::format("max_unpool{}d", rank)] = {.lower = [=](const Call& call) { return max_unpool(call, rank); }};
  }
}

}  // namespace millpond
