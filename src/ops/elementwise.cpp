// Elementwise ops, with PyTorch's broadcasting and type promotion.
#include <cmath>
#include <numbers>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "ops/registry.h"
#include "ops/tensors.h"

namespace millpond {
namespace {

int category_of(DType dtype) { return dtype == DType::Bool ? 0 : 1 + static_cast<int>(is_float(dtype)); }

DType promote(DType a, DType b) {
  const auto [low, high] = std::minmax(a, b);
  if (low == DType::U8 && high == DType::I8) return DType::I16;
  return low == DType::F16 && high == DType::BF16 ? DType::F32 : high;
}

/// Tensors with axes decide; tensors without, then numbers, only raise the category.
DType common_dtype(const Call& call, const std::vector<std::string>& names) {
  std::optional<DType> by_priority[3];
  for (const std::string& name : names) {
    if (!call.has(name)) continue;
    const Argument& given = call.argument(name);
    int priority = 2;
    DType dtype = std::holds_alternative<double>(given.held) ? DType::F32 : DType::I64;
    if (std::holds_alternative<bool>(given.held)) dtype = DType::Bool;
    if (const Tensor* tensor = call.as_tensor(given)) {
      priority = tensor->rank() == 0 ? 1 : 0;
      dtype = tensor->dtype;
    }
    by_priority[priority] = promote(by_priority[priority].value_or(dtype), dtype);
  }
  std::optional<DType> common;
  for (const std::optional<DType>& dtype : by_priority) {
    if (dtype && (!common || category_of(*dtype) > category_of(*common))) common = dtype;
  }
  return common.value_or(DType::F32);
}

enum class Kind : uint8_t {
  Arithmetic,  // The result has the common dtype.
  Scaling,     // Likewise, but a number keeps its float32 digits beside a half tensor.
  Real,        // Integers become float32 first.
  RealScaling,
  Picking,  // Compares its operands, and returns the common dtype.
  Predicate,
};

/// The operands of one call, broadcast and converted to their common dtype.
class Operands {
 public:
  Operands(const Call& call, const std::vector<std::string>& names, Kind kind)
      : call_(call),
        dtype_(common_dtype(call, names)),
        keeps_digits_(kind == Kind::Scaling || kind == Kind::RealScaling) {
    if ((kind == Kind::Real || kind == Kind::RealScaling) && !is_float(dtype_)) dtype_ = call.dtype(DType::F32);
    std::vector<std::string> all = names;
    all.insert(all.end(), {"condition", "mask"});
    for (const std::string& name : all) {
      const Tensor* tensor = call.has(name) ? call.as_tensor(call.argument(name)) : nullptr;
      if (tensor != nullptr) sizes_ = broadcast_sizes(call, sizes_, tensor->sizes);
    }
  }

  Expr operator[](std::string_view name) const {
    const Tensor* tensor = call_.as_tensor(call_.argument(name));
    if (tensor != nullptr && tensor->dtype == dtype_) return as_given(name);
    const Expr value = cast(type(), tensor != nullptr ? as_given(name) : call_.scalar(name, type()));
    const bool is_number = tensor == nullptr || tensor->rank() == 0;
    return is_number && keeps_digits_ && name != "self" ? value : round_to(dtype_, value);
  }

  Expr as_given(std::string_view name) const { return broadcast_to(call_, call_.tensor(name), sizes_).value; }
  Expr number(double value) const { return constant(type(), value); }
  Expr setting(std::string_view name, double otherwise) const {
    return call_.has(name) ? call_.scalar(name, type()) : number(otherwise);
  }
  const Call& call() const { return call_; }
  DType dtype() const { return dtype_; }
  Type type() const { return compute_type(dtype_); }
  const Exprs& sizes() const { return sizes_; }

 private:
  const Call& call_;
  DType dtype_;
  bool keeps_digits_;
  Exprs sizes_;
};

using X = const Operands&;

Expr like(Expr x, double value) { return constant(x->type, value); }
Expr reciprocal(Expr x) { return div(like(x, 1), x); }
Expr sigmoid(Expr x) { return reciprocal(add(like(x, 1), unary(Op::Exp, unary(Op::Neg, x)))); }
Expr at_least_value(Expr x, Expr bound) { return select(less(x, bound), bound, x); }
Expr at_most_value(Expr x, Expr bound) { return select(less(bound, x), bound, x); }

Expr clamp(X x, std::string_view low, std::string_view high) {
  Expr value = x["self"];
  for (const auto& [name, op] : {std::pair(low, Op::Greatest), std::pair(high, Op::Least)}) {
    if (!x.call().has(name)) continue;
    const Expr bound = x[name];
    if (is_constant(bound) && is_false(is_nan(bound))) {
      value = op == Op::Greatest ? at_least_value(value, bound) : at_most_value(value, bound);
    } else {
      value = binary(op, value, bound);
    }
  }
  return value;
}

Expr pow(X x) {
  const Expr exponent = x["exponent"];
  if (is_constant(exponent)) {
    const double number = is_float(x.dtype()) ? exponent->real() : static_cast<double>(exponent->value);
    if (is_float(x.dtype()) || number >= 0) return power(x["self"], number);
  }
  if (!is_float(x.dtype()))
    x.call().refuse("Expected a constant exponent of at least 0 for {}, but got another.", name_of(x.dtype()));
  return binary(Op::Pow, x["self"], exponent);
}

/// GELU is x * gate(x). Returns the gate and its derivative.
std::pair<Expr, Expr> gelu_gate(X operands) {
  const Expr x = operands["self"];
  const Expr half = like(x, 0.5);
  const Expr one = like(x, 1);
  const Expr square = mul(x, x);
  const double root_two_over_pi = std::numbers::sqrt2 * std::numbers::inv_sqrtpi;
  if (operands.call().word("approximate") != "tanh") {
    return {mul(half, add(one, unary(Op::Erf, mul(x, like(x, 1 / std::numbers::sqrt2))))),
            mul(like(x, root_two_over_pi / 2), unary(Op::Exp, mul(square, like(x, -0.5))))};
  }
  constexpr double cubic = 0.044715;
  const Expr tanh = unary(Op::Tanh, mul(like(x, root_two_over_pi), add(x, mul(like(x, cubic), mul(square, x)))));
  const Expr slope = mul(like(x, root_two_over_pi), add(one, mul(like(x, 3 * cubic), square)));
  return {mul(half, add(one, tanh)), mul(mul(half, sub(one, mul(tanh, tanh))), slope)};
}

/// Mish is x * tanh(softplus(x)), and that gate needs only one exponential. It is 1 long before that overflows.
Expr mish_gate(Expr x) {
  const Expr e = unary(Op::Exp, at_most_value(x, like(x, 30)));
  const Expr grown = mul(e, add(e, like(x, 2)));
  return div(grown, add(grown, like(x, 2)));
}

Expr sixfold_hardsigmoid(Expr x) { return at_most_value(rectified(add(x, like(x, 3))), like(x, 6)); }

Expr elu(X operands) {
  const Expr x = operands["self"];
  const Expr scale = operands.setting("scale", 1);
  // This keeps the digits that exp(x) - 1 would lose near zero.
  const Expr tanh = unary(Op::Tanh, mul(x, mul(operands.setting("input_scale", 1), like(x, 0.5))));
  const Expr below_zero = div(add(tanh, tanh), sub(like(x, 1), tanh));
  return select(less(like(x, 0), x), mul(x, scale), mul(below_zero, mul(operands.setting("alpha", 1), scale)));
}

Expr elu_backward(X operands) {
  const Expr x = operands["self_or_result"];
  const Expr scale = operands.setting("scale", 1);
  const Expr input_scale = operands.setting("input_scale", 1);
  const Expr depth = mul(operands.setting("alpha", 1), scale);
  const Expr height =
      operands.call().flag("is_result") ? add(x, depth) : mul(depth, unary(Op::Exp, mul(x, input_scale)));
  return mul(operands["grad_output"], select(compare(Op::LessEqual, x, like(x, 0)), mul(input_scale, height), scale));
}

Results convert(const Call& call) {
  const Tensor& x = call.tensor("self");
  const DType dtype = call.dtype(x.dtype);
  if (dtype == x.dtype) return {x};
  return {Tensor{.dtype = dtype, .sizes = x.sizes, .value = round_to(dtype, round_to(x.dtype, x.value))}};
}

Results batch_norm(const Call& call) {
  const Tensor& x = call.tensor("input");
  if (x.rank() < 2) call.refuse("Expected an input with a channel axis, but got shape {}.", call.hints(x.sizes));
  const auto per_channel = [&](std::string_view name, double otherwise) {
    if (!call.has(name)) return like(x.value, otherwise);
    call.require_sizes(name, {x.sizes[1]});
    return cast(x.value->type, view_of(call.tensor(name), x.sizes, {axis(1)}).value);
  };
  const Expr deviation = unary(Op::Sqrt, add(per_channel("running_var", 1), like(x.value, call.real("eps", 1e-5))));
  const Expr scale = mul(reciprocal(deviation), per_channel("weight", 1));
  const Expr shift = sub(per_channel("bias", 0), mul(per_channel("running_mean", 0), scale));
  return {Tensor{.dtype = x.dtype, .sizes = x.sizes, .value = add(mul(x.value, scale), shift)}};
}

class Table {
 public:
  explicit Table(Registry& ops) : ops_(ops) {}

  void operator()(const std::string& name, Kind kind, const std::vector<std::string>& operands,
                  const std::function<Expr(X)>& compute) const {
    OpDefinition& op = ops_[name];
    op.lower = [=](const Call& call) {
      const Operands x(call, operands, kind);
      return Results{
          Tensor{.dtype = kind == Kind::Predicate ? DType::Bool : x.dtype(), .sizes = x.sizes(), .value = compute(x)}};
    };
    if (kind == Kind::Picking || kind == Kind::Predicate) op.compares = operands;
    std::erase(op.compares, "grad_output");
  }

 private:
  Registry& ops_;
};

void register_arithmetic(const Table& define) {
  const std::vector<std::string> one{"self"};
  const std::vector<std::string> two{"self", "other"};
  define("add", Kind::Arithmetic, two, [](X x) { return add(x["self"], mul(x["other"], x.setting("alpha", 1))); });
  define("sub", Kind::Arithmetic, two, [](X x) { return sub(x["self"], mul(x["other"], x.setting("alpha", 1))); });
  define("rsub", Kind::Arithmetic, two, [](X x) { return sub(x["other"], mul(x["self"], x.setting("alpha", 1))); });
  define("mul", Kind::Scaling, two, [](X x) { return mul(x["self"], x["other"]); });
  define("div", Kind::RealScaling, two, [](X x) { return div(x["self"], x["other"]); });
  define("pow", Kind::Scaling, {"self", "exponent"}, pow);
  define("neg", Kind::Arithmetic, one, [](X x) { return unary(Op::Neg, x["self"]); });
  define("abs", Kind::Arithmetic, one,
         [](X x) { return x.dtype() == DType::Bool ? x["self"] : unary(Op::Abs, x["self"]); });
  define("reciprocal", Kind::Real, one, [](X x) { return reciprocal(x["self"]); });
  for (const Op op : {Op::Sqrt, Op::Rsqrt, Op::Exp, Op::Log, Op::Erf, Op::Tanh}) {
    define(std::string(name_of(op)), Kind::Real, one, [op](X x) { return unary(op, x["self"]); });
  }
}

void register_comparisons(const Table& define) {
  const std::vector<std::string> two{"self", "other"};
  for (const auto& [name, op] :
       {std::pair("lt", Op::Less), {"le", Op::LessEqual}, {"eq", Op::Equal}, {"ne", Op::NotEqual}}) {
    define(name, Kind::Predicate, two, [op = op](X x) { return compare(op, x["self"], x["other"]); });
  }
  define("gt", Kind::Predicate, two, [](X x) { return less(x["other"], x["self"]); });
  define("ge", Kind::Predicate, two, [](X x) { return compare(Op::LessEqual, x["other"], x["self"]); });
  define("isnan", Kind::Predicate, {"self"}, [](X x) { return is_nan(x["self"]); });
  const auto truth = [](Expr value) { return cast(Type::Bool, value); };
  define("logical_and", Kind::Predicate, two, [=](X x) { return both(truth(x["self"]), truth(x["other"])); });
  define("logical_or", Kind::Predicate, two, [=](X x) { return either(truth(x["self"]), truth(x["other"])); });
  define("logical_not", Kind::Predicate, {"self"}, [=](X x) { return negate(truth(x["self"])); });
  define("maximum", Kind::Picking, two, [](X x) { return binary(Op::Greatest, x["self"], x["other"]); });
  define("minimum", Kind::Picking, two, [](X x) { return binary(Op::Least, x["self"], x["other"]); });
  for (const char* name : {"sign", "sgn"})
    define(name, Kind::Picking, {"self"}, [](X x) { return sign_of(x["self"]); });
  for (const char* name : {"clamp", "clamp_min", "clamp_max"}) {
    define(name, Kind::Picking, {"self", "min", "max"}, [](X x) { return clamp(x, "min", "max"); });
  }
  define("where", Kind::Arithmetic, two,
         [=](X x) { return select(truth(x.as_given("condition")), x["self"], x["other"]); });
  define("masked_fill", Kind::Arithmetic, {"self"},
         [=](X x) { return select(truth(x.as_given("mask")), x["value"], x["self"]); });
}

void register_activations(const Table& define) {
  const std::vector<std::string> one{"self"};
  const std::vector<std::string> from_input{"grad_output", "self"};
  const std::vector<std::string> from_output{"grad_output", "output"};
  define("relu", Kind::Picking, one, [](X x) { return rectified(x["self"]); });
  define("threshold_backward", Kind::Picking, from_input,
         [](X x) { return select(compare(Op::LessEqual, x["self"], x["threshold"]), x.number(0), x["grad_output"]); });
  define("hardtanh", Kind::Picking, one, [](X x) { return clamp(x, "min_val", "max_val"); });
  define("hardtanh_backward", Kind::Picking, from_input, [](X x) {
    const Expr cut =
        either(compare(Op::LessEqual, x["self"], x["min_val"]), compare(Op::LessEqual, x["max_val"], x["self"]));
    return select(cut, x.number(0), x["grad_output"]);
  });
  for (const auto& [name, scaled] : {std::pair("leaky_relu", "self"), {"leaky_relu_backward", "grad_output"}}) {
    define(name, Kind::Picking, from_input, [scaled = scaled](X x) {
      return select(less(x.number(0), x["self"]), x[scaled], mul(x[scaled], x.setting("negative_slope", 0.01)));
    });
  }
  define("sigmoid", Kind::Real, one, [](X x) { return sigmoid(x["self"]); });
  define("sigmoid_backward", Kind::Real, from_output,
         [](X x) { return mul(mul(x["grad_output"], sub(x.number(1), x["output"])), x["output"]); });
  define("tanh_backward", Kind::Real, from_output,
         [](X x) { return mul(x["grad_output"], sub(x.number(1), mul(x["output"], x["output"]))); });
  define("silu", Kind::Real, one,
         [](X x) { return div(x["self"], add(x.number(1), unary(Op::Exp, unary(Op::Neg, x["self"])))); });
  define("silu_backward", Kind::Real, from_input, [](X x) {
    const Expr gate = sigmoid(x["self"]);
    return mul(mul(x["grad_output"], gate), add(x.number(1), mul(x["self"], sub(x.number(1), gate))));
  });
  define("gelu", Kind::Real, one, [](X x) { return mul(x["self"], gelu_gate(x).first); });
  define("gelu_backward", Kind::Real, from_input, [](X x) {
    const auto [gate, slope] = gelu_gate(x);
    return mul(x["grad_output"], add(gate, mul(x["self"], slope)));
  });
  define("mish", Kind::Real, one, [](X x) { return mul(x["self"], mish_gate(x["self"])); });
  define("mish_backward", Kind::Real, from_input, [](X x) {
    const Expr gate = mish_gate(x["self"]);
    const Expr slope = mul(sigmoid(x["self"]), sub(x.number(1), mul(gate, gate)));
    return mul(x["grad_output"], add(gate, mul(x["self"], slope)));
  });
  define("elu", Kind::Real, one, elu);
  define("elu_backward", Kind::Picking, {"grad_output", "self_or_result"}, elu_backward);
  define("hardsigmoid", Kind::Real, one, [](X x) { return div(sixfold_hardsigmoid(x["self"]), x.number(6)); });
  define("hardsigmoid_backward", Kind::Picking, from_input, [](X x) {
    return select(less(unary(Op::Abs, x["self"]), x.number(3)), mul(x["grad_output"], x.number(1.0 / 6)), x.number(0));
  });
  define("hardswish", Kind::Real, one,
         [](X x) { return div(mul(x["self"], sixfold_hardsigmoid(x["self"])), x.number(6)); });
  define("hardswish_backward", Kind::Picking, from_input, [](X x) {
    const Expr slope = select(compare(Op::LessEqual, x.number(3), x["self"]), x.number(1),
                              add(div(x["self"], x.number(3)), x.number(0.5)));
    return select(compare(Op::LessEqual, x["self"], x.number(-3)), x.number(0), mul(x["grad_output"], slope));
  });
}

}  // namespace

Expr rectified(Expr x) { return at_least_value(x, like(x, 0)); }

Expr sign_of(Expr x) {
  return select(less(like(x, 0), x), like(x, 1), select(less(x, like(x, 0)), like(x, -1), like(x, 0)));
}

Expr power(Expr base, double exponent) {
  if (exponent == 0) return like(base, 1);
  if (exponent == 1) return base;
  if (exponent == 0.5) return unary(Op::Sqrt, base);
  if (exponent == -0.5) return unary(Op::Rsqrt, base);
  if (exponent == -0.25 || exponent == -0.75 || exponent == -1 || exponent == -2)
    return reciprocal(power(base, -exponent));
  if (exponent == 0.25 || exponent == 0.75) {
    // Unlike a square root, a power takes -inf as it does +inf, and -0 as +0.
    const Expr radicand = select(equal(base, like(base, -HUGE_VAL)), like(base, HUGE_VAL), base);
    const Expr root = unary(Op::Abs, unary(Op::Sqrt, radicand));
    return exponent == 0.25 ? unary(Op::Sqrt, root) : mul(root, unary(Op::Sqrt, root));
  }
  const bool multiplies = exponent == 2 || exponent == 3 || exponent == 4 || !is_float(base->type);
  if (!multiplies) return binary(Op::Pow, base, like(base, exponent));
  const Expr root = power(base, std::floor(exponent / 2));
  return std::fmod(exponent, 2) == 0 ? mul(root, root) : mul(mul(root, root), base);
}

void register_elementwise(Registry& ops) {
  const Table define(ops);
  register_arithmetic(define);
  register_comparisons(define);
  register_activations(define);
  ops["_to_copy"] = {.lower = convert};
  ops["batch_norm_inference"] = {.lower = batch_norm};
}

}  // namespace millpond
