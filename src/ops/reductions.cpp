// Reductions over whole axes, which are windows too.
#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "ops/registry.h"
#include "ops/tensors.h"

namespace millpond {
namespace {

int add_window_at(const Call& call, const Tensor& source, const Exprs& coordinates, Window window, Exprs sizes) {
  window.value = at(staged(call, source).value, coordinates);
  window.identity = traits_of(window.reducer).identity(source.dtype);
  if (picks(window) && !window.code) window.code = 0;
  if (picks(window) && !window.radix) window.radix = 1;
  for (Expr* operand : {&window.code, &window.key}) *operand = at(*operand, coordinates);
  return stage_of(call.add_stage(source.dtype, std::move(sizes), window).value);
}

Results reduction(const Call& call, Reducer reducer, bool averages) {
  Tensor x = call.tensor("self");
  std::vector<int> reduced;
  for (const Expr d : call.integers("dim")) reduced.push_back(call.wrap_axis(d, x.rank()));
  if (reduced.empty()) {
    for (int d = 0; d < x.rank(); ++d) reduced.push_back(d);
  }
  std::ranges::sort(reduced);
  if (reduced.empty() || std::ranges::adjacent_find(reduced) != reduced.end()) {
    call.refuse("Expected one or more different axes, but got {}.", reduced);
  }
  const DType dtype = call.dtype(reducer == Reducer::Sum && !averages && !is_float(x.dtype) ? DType::I64 : x.dtype);
  if (averages && !is_float(dtype)) call.refuse("Expected a floating-point input, but got {}.", name_of(dtype));
  if (dtype != x.dtype) x.value = round_to(dtype, x.value);
  x.dtype = dtype == DType::Bool ? DType::U8 : dtype;
  x.value = cast(compute_type(x.dtype), x.value);

  Tensor y = tensor_of(call, reduce(call, x, reduced, reducer));
  Exprs kept;
  Expr length = 1;
  for (int d = 0; d < x.rank(); ++d) {
    if (std::ranges::count(reduced, d) == 0) kept.push_back(x.sizes[d]);
    if (std::ranges::count(reduced, d) != 0) length = length * x.sizes[d];
  }
  if (picks(reducer) && is_false(length))
    call.refuse("Expected axes with elements, but got shape {}.", call.hints(x.sizes));
  if (reducer == Reducer::Sum) y.value = add(y.value, integer(y.value->type, 0));
  if (averages) y.value = div(y.value, cast(y.value->type, length));
  y.dtype = dtype;
  y.value = cast(compute_type(dtype), y.value);
  return {call.flag("keepdim") ? y : reshape(call, y, kept)};
}

}  // namespace

Tensor tensor_of(const Call& call, int stage) {
  const Stage& source = call.loops().stages[stage];
  Exprs coordinates = axes(count(source.sizes));
  for (int d = 0; d < count(coordinates); ++d) {
    if (is_true(source.sizes[d])) coordinates[d] = 0;
  }
  return {.dtype = source.dtype, .sizes = source.sizes, .value = call.loops().read(stage, coordinates)};
}

Tensor staged(const Call& call, const Tensor& source) {
  if (source.value->op == Op::Read || is_constant(source.value)) return source;
  return call.add_stage(source.dtype, source.sizes, Pointwise{source.value});
}

int add_window(const Call& call, const Tensor& source, Window window, Expr outputs) {
  Exprs coordinates = axes(source.rank());
  coordinates[window.axis] = position();
  Exprs sizes = source.sizes;
  window.limit = std::exchange(sizes[window.axis], outputs);
  return add_window_at(call, source, coordinates, window, std::move(sizes));
}

int reduce(const Call& call, const Tensor& source, const std::vector<int>& reduced, Reducer reducer) {
  Exprs sizes = source.sizes;
  Exprs lengths;
  for (const int d : reduced) lengths.push_back(std::exchange(sizes[d], 1));
  const Exprs within = unflatten(position(), lengths);
  Exprs coordinates = axes(source.rank());
  for (int i = 0; i < count(reduced); ++i) coordinates[reduced[i]] = within[i];
  const Expr length = product(lengths);
  const Window window{.axis = reduced.back(),
                      .reducer = reducer,
                      .start = 0,
                      .taps = length,
                      .max_taps = length,
                      .limit = length,
                      .adds_in_groups = reducer == Reducer::Sum && is_float(source.dtype)};
  return add_window_at(call, source, coordinates, window, std::move(sizes));
}

void register_reductions(Registry& ops) {
  ops["sum"] = {.lower = [](const Call& call) { return reduction(call, Reducer::Sum, false); }};
  ops["mean"] = {.lower = [](const Call& call) { return reduction(call, Reducer::Sum, true); }};
  ops["amax"] = {.lower = [](const Call& call) { return reduction(call, Reducer::Max, false); }, .compares = {"self"}};
  ops["amin"] = {.lower = [](const Call& call) { return reduction(call, Reducer::Min, false); }, .compares = {"self"}};
}

}  // namespace millpond
