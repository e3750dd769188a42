// Reductions over whole axes, which are windows too.
#include <ranges>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "loop/access.h"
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

/// `code` and `radix` are those of a Window.
int reduce_as_one(const Call& call, const Tensor& source, const std::vector<int>& reduced, Reducer reducer,
                  Expr code = {}, Expr radix = {}) {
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
                      .code = code,
                      .radix = radix,
                      .adds_in_groups = reducer == Reducer::Sum && is_float(source.dtype)};
  return add_window_at(call, source, coordinates, window, std::move(sizes));
}

/// How far apart neighbours along each axis are, in the largest buffer that the tensor reads. Zeros if there is none.
Exprs steps_in_memory(const Call& call, const Tensor& source) {
  Expr address = 0;
  int64_t largest = 0;
  for (const Expr read : reads_in({source.value})) {
    const auto* buffer = call.loops().stages[stage_of(read)].as<Buffer>();
    if (buffer == nullptr || call.shapes().hint(buffer->span) <= largest ||
        !std::ranges::all_of(read->args, is_monotone))
      continue;
    largest = call.shapes().hint(buffer->span);
    address = dot(read->args, buffer->strides);
  }
  Exprs steps;
  for (int d = 0; d < source.rank(); ++d) {
    Exprs next(source.rank(), 0);
    next[d] = 1;
    steps.push_back(at(address, next) - at(address, Exprs(source.rank(), 0)));
  }
  return steps;
}

/// Whether these axes, from the outermost on, step through memory as one axis would.
Expr lie_end_to_end(std::vector<int> order, const Exprs& steps, const Exprs& sizes) {
  std::erase_if(order, [&](int d) { return sizes[d]->range.hi <= 1; });
  Exprs tests;
  for (int i = 1; i < count(order); ++i)
    tests.push_back(index_equal(steps[order[i - 1]], steps[order[i]] * sizes[order[i]]));
  return all_of(tests);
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

Expr code_of(const Call& call, int stage) {
  return call.loops().read(stage, tensor_of(call, stage).value->args, Part::Code);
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

int reduce(const Call& call, const Tensor& source, std::vector<int> reduced, Reducer reducer) {
  const Exprs steps = steps_in_memory(call, source);
  const auto is_one_run = [&] { return call.shapes().holds(lie_end_to_end(reduced, steps, source.sizes)); };
  if (call.options().is_for_gpu || is_one_run()) return reduce_as_one(call, source, reduced, reducer);

  // A CPU's vectors need a run of memory. A sum may take a transposed plane in its own order, but ties may not.
  const int last = count(reduced) - 1;
  if (!picks(reducer) && call.shapes().holds(below(steps[reduced[last - 1]], steps[reduced[last]])))
    std::swap(reduced[last - 1], reduced[last]);
  const auto step_along = [&](int d) {
    return call.shapes().hint(source.sizes[d]) > 1 ? call.shapes().hint(steps[d]) : kUnbounded;
  };
  const int innermost = std::ranges::min(std::views::iota(0, source.rank()), {}, step_along);
  if (std::ranges::count(reduced, innermost) == 0 || is_one_run()) return reduce_as_one(call, source, reduced, reducer);

  const int row = reduced[last];
  reduced.pop_back();
  if (!picks(reducer))
    return reduce_as_one(call, tensor_of(call, reduce_as_one(call, source, reduced, reducer)), {row}, reducer);
  const int rows = reduce_as_one(call, source, {row}, reducer);
  return reduce_as_one(call, tensor_of(call, rows), reduced, reducer, code_of(call, rows), source.sizes[row]);
}

void register_reductions(Registry& ops) {
  ops["sum"] = {.lower = [](const Call& call) { return reduction(call, Reducer::Sum, false); }};
  ops["mean"] = {.lower = [](const Call& call) { return reduction(call, Reducer::Sum, true); }};
  ops["amax"] = {.lower = [](const Call& call) { return reduction(call, Reducer::Max, false); }, .compares = {"self"}};
  ops["amin"] = {.lower = [](const Call& call) { return reduction(call, Reducer::Min, false); }, .compares = {"self"}};
}

}  // namespace millpond
