#include "ops/pool_chains.h"

#include <bit>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "ops/tensors.h"

namespace millpond {
namespace {

/// Loading this many taps in whole vectors is quicker than gathering one.
constexpr int64_t kMostCodesToChooseAmong = 8;

bool is_global(const Pool& pool) { return std::ranges::all_of(pool.axes, &PoolAxis::is_global); }

Exprs divisor_factors(const Call& call, const Pool& pool) {
  if (!pool.kind.averages) return {};
  if (call.has("divisor_override")) {
    const Expr divisor = call.integer("divisor_override");
    if (call.shapes().equal(divisor, 0)) call.refuse("Expected a divisor_override other than 0, but got 0.");
    return {divisor};
  }
  Exprs factors;
  for (const PoolAxis& a : pool.axes) factors.push_back(a.divisor);
  return factors;
}

/// Keeps the factors apart, so that each reciprocal is computed once for its row or column. A half result hides the
/// error of a bare reciprocal; `exactly` corrects it for wider ones.
Expr divide(Expr sum, const Exprs& factors, bool exactly) {
  Expr divisor = integer(sum->type, 1);
  Expr reciprocal = divisor;
  for (const Expr factor : factors) {
    divisor = mul(divisor, cast(sum->type, factor));
    reciprocal = mul(reciprocal, div(integer(sum->type, 1), cast(sum->type, factor)));
  }
  if (!is_float(sum->type)) return div(sum, divisor);
  return exactly ? quotient(sum, divisor, reciprocal) : mul(sum, reciprocal);
}

DType accumulator_dtype(const Pool& pool, DType dtype) {
  if (is_float(dtype)) return dtype;
  Expr taps = 1;
  for (const PoolAxis& a : pool.axes) taps = taps * a.forward.max_taps;
  return size_of(dtype) <= 2 && taps->range.hi < INT16_MAX ? DType::I32 : DType::I64;
}

/// How many codes each axis takes. Powers of two decode faster, where they need no wider dtype.
Exprs code_fields(const Pool& pool) {
  Exprs exact;
  Exprs rounded;
  for (const PoolAxis& a : pool.axes) {
    exact.push_back(a.extent);
    const bool rounds = pool.has_literal_window && a.extent->value < 256;
    rounded.push_back(rounds ? Expr(std::bit_ceil(static_cast<uint64_t>(a.extent->value))) : a.extent);
  }
  const bool fits = std::ranges::all_of(exact, is_constant) && product(rounded)->value <= 256;
  return fits ? rounded : exact;
}

DType code_dtype(Shapes& shapes, Expr codes) {
  if (is_constant(codes)) return dtype_holding({0, codes->value - 1});
  return shapes.holds(at_least(INT32_MAX, codes)) ? DType::I32 : DType::I64;
}

/// Whether the codes of a global pool are simply positions in the flattened plane.
bool is_flat(const Pool& pool) {
  const Exprs fields = code_fields(pool);
  for (int i = 1; i < count(fields); ++i) {
    if (fields[i] != pool.axes[i].inputs) return false;
  }
  return is_global(pool);
}

/// The gradient on the input's grid, with zeros between outputs: stride and dilation together leave gaps in the taps.
Tensor spread(const Tensor& gradient, const PoolAxis& a) {
  Exprs sizes = gradient.sizes;
  sizes[a.axis()] = a.outputs * a.stride;
  Exprs coordinates = axes(gradient.rank());
  coordinates[a.axis()] = floor_div(axis(a.axis()), a.stride);
  Tensor result = view_of(gradient, sizes, coordinates);
  result.value = select(index_equal(modulo(axis(a.axis()), a.stride), 0), result.value, integer(result.value->type, 0));
  return result;
}

}  // namespace

Tensor sum_pool(const Call& call, const Pool& pool, const Tensor& x) {
  Tensor y{.dtype = accumulator_dtype(pool, x.dtype), .sizes = x.sizes};
  y.value = cast(compute_type(y.dtype), x.value);
  if (is_global(pool) && !(call.options().sums_by_axis() && is_float(y.dtype))) {
    y = tensor_of(call, reduce(call, y, pool.axis_numbers(), Reducer::Sum));
  } else {
    // Outer axes go first: they vectorize freely, and leave less for the innermost one.
    for (const PoolAxis& a : pool.axes) {
      if (!a.is_identity()) y = tensor_of(call, add_window(call, y, a.forward, a.outputs));
    }
  }
  // Eager's sums start from +0, which turns a sum of -0 into +0.
  y.value = divide(add(y.value, integer(y.value->type, 0)), divisor_factors(call, pool), !is_half(x.dtype));
  y.dtype = pool.kind.averages || is_float(x.dtype) ? x.dtype : DType::I64;
  y.value = cast(compute_type(y.dtype), y.value);
  return y;
}

Tensor sum_pool_backward(const Call& call, const Pool& pool, const Tensor& gradient) {
  const bool overlaps = std::ranges::any_of(pool.axes, [](const PoolAxis& a) { return !is_true(a.backward.max_taps); });
  Tensor g{.dtype = gradient.dtype, .sizes = gradient.sizes};
  // How it rounds must not depend on what a plan happens to know about the sizes.
  const bool is_literal = pool.has_literal_window;
  const bool is_one_term = is_literal ? !overlaps : pool.kind.bounds == Bounds::Adaptive && is_global(pool);
  g.value = divide(gradient.value, divisor_factors(call, pool), !is_half(g.dtype) && is_one_term);
  if (!overlaps) g.value = add(g.value, integer(g.value->type, 0));
  if (is_global(pool)) return broadcast_to(call, view_of(g, pool.output_sizes, axes(g.rank())), pool.input_sizes);
  // Outer axes vectorize freely and go first, unless they would enlarge what the innermost one must read.
  std::vector<PoolAxis> order = pool.axes;
  const bool enlarges = std::ranges::any_of(order, [](const PoolAxis& a) { return a.stride != 1; });
  if (is_literal && enlarges) std::ranges::reverse(order);
  for (const PoolAxis& a : order) {
    if (a.is_identity()) continue;
    Window window = a.backward;
    if (a.forward.step > 1 && a.stride > 1) {
      g = spread(g, a);
      window = a.forward;
      window.start = axis(a.axis()) - substitute(a.forward.start, axis(a.axis()), 0) - (a.extent - 1);
      window.period = a.stride;
    }
    g = tensor_of(call, add_window(call, g, window, a.inputs));
  }
  if (overlaps) g.value = add(g.value, integer(g.value->type, 0));
  return g;
}

Picked pick_pool(const Call& call, const Pool& pool, const Tensor& x) {
  Tensor y{.dtype = x.dtype == DType::Bool ? DType::U8 : x.dtype, .sizes = x.sizes};
  y.value = x.dtype == DType::Bool ? round_to(DType::U8, x.value) : x.value;
  const Expr identity = traits_of(pool.kind.reducer).identity(y.dtype);
  const Exprs fields = code_fields(pool);
  Expr code = 0;
  if (is_flat(pool)) {
    const int stage = reduce(call, y, pool.axis_numbers(), pool.kind.reducer);
    y = tensor_of(call, stage);
    code = code_of(call, stage);
  } else {
    // Innermost first, which breaks ties as a row-major scan does.
    Expr radix = 1;
    Expr first_code = 0;
    for (int i = count(pool.axes) - 1; i >= 0; --i) {
      const PoolAxis& a = pool.axes[i];
      if (!a.is_identity()) {
        Window window = a.forward;
        window.reducer = pool.kind.reducer;
        window.code = code;
        window.radix = radix;
        const int stage = add_window(call, y, window, a.outputs);
        y = tensor_of(call, stage);
        code = code_of(call, stage);
      }
      first_code = first_code + a.first_offset() * radix;
      radix = radix * fields[i];
    }
    // Padding reads as the identity, and must not win even a window in which everything is.
    if (std::ranges::any_of(pool.axes, &PoolAxis::padded)) code = select(equal(y.value, identity), first_code, code);
  }
  y.dtype = x.dtype;
  y.value = x.dtype == DType::Bool ? cast(Type::Bool, y.value) : y.value;
  const DType dtype = code_dtype(call.shapes(), product(fields));
  return {y, {.dtype = dtype, .sizes = y.sizes, .value = cast(compute_type(dtype), code)}};
}

Exprs winner_coordinates(const Pool& pool, const Tensor& winners) {
  const Exprs offsets = unflatten(cast(Type::Index, winners.value), code_fields(pool));
  Exprs coordinates = axes(winners.rank());
  for (int i = 0; i < count(offsets); ++i) coordinates[pool.axes[i].axis()] = pool.axes[i].forward.start + offsets[i];
  return coordinates;
}

Tensor at_winners(const Pool& pool, const Tensor& x, const Tensor& winners) {
  const auto at_code = [&](Expr code) {
    return view_of(x, pool.output_sizes, winner_coordinates(pool, {.sizes = winners.sizes, .value = code}));
  };
  const int64_t codes = as_integer(product(code_fields(pool))).value_or(kUnbounded);
  Tensor result = at_code(codes <= kMostCodesToChooseAmong ? 0 : winners.value);
  for (int64_t code = 1; codes <= kMostCodesToChooseAmong && code < codes; ++code)
    result.value = select(index_equal(cast(Type::Index, winners.value), code), at_code(code).value, result.value);
  result.value = select(window_has_elements(pool), result.value, integer(result.value->type, 0));
  return result;
}

Expr window_has_elements(const Pool& pool) {
  Exprs inside;
  for (const PoolAxis& a : pool.axes) {
    if (a.padded && a.forward.step > 1) inside.push_back(below(a.forward.start + a.first_offset(), a.inputs));
  }
  return all_of(inside);
}

Tensor pick_pool_backward(const Call& call, const Pool& pool, const Tensor& gradient, const Tensor& winners) {
  const Expr zero = integer(gradient.value->type, 0);
  Tensor g{.dtype = gradient.dtype, .sizes = gradient.sizes, .value = gradient.value};
  Expr code = cast(Type::Index, winners.value);
  const Exprs fields = code_fields(pool);
  if (is_flat(pool)) {
    Exprs origin = axes(g.rank());
    Exprs here;
    for (const PoolAxis& a : pool.axes) here.push_back(std::exchange(origin[a.axis()], 0));
    Exprs plane = fields;
    plane[0] = pool.axes[0].inputs;
    const Expr won = index_equal(at(code, origin), flatten(here, plane));
    return {.dtype = g.dtype, .sizes = pool.input_sizes, .value = select(won, add(at(g.value, origin), zero), zero)};
  }
  if (std::ranges::all_of(pool.axes, &PoolAxis::is_identity)) g.value = add(g.value, zero);
  // Every window that a row wins agrees on the winner within that row, so the rest of the code can be passed on.
  for (int i = 0; i < count(pool.axes); ++i) {
    const PoolAxis& a = pool.axes[i];
    if (a.is_identity()) continue;
    const Expr radix = product({fields.begin() + i + 1, fields.end()});
    Window window = a.backward;
    window.reducer = Reducer::Route;
    window.key = code;
    window.radix = radix;
    // Unsigned codes can be loaded with the largest of them as padding.
    window.no_key = code->range.lo >= 0 && is_true(at_least(code->range.hi, a.extent * radix)) ? code->range.hi : -1;
    window.key_origin = substitute(a.forward.start, axis(a.axis()), position());
    window.code = modulo(code, radix);
    const int stage = add_window(call, g, window, a.inputs);
    g = tensor_of(call, stage);
    code = code_of(call, stage);
  }
  return g;
}

}  // namespace millpond
