#include "expr/value.h"

#include <algorithm>
#include <bit>
#include <cmath>

#include "expr/index.h"
#include "support/check.h"

namespace millpond {
namespace {

bool is_real(Expr e, double value) {
  return is_constant(e) && is_float(e->type) && e->value == std::bit_cast<int64_t>(value);
}

/// For an op that returns one of its operands.
std::optional<DType> exact_for_both(Expr a, Expr b) {
  if (a->exact_in && is_exact_in(*a->exact_in, b)) return a->exact_in;
  if (b->exact_in && is_exact_in(*b->exact_in, a)) return b->exact_in;
  return std::nullopt;
}

template <typename T>
std::optional<T> fold(Op op, T a, T b) {
  using Wrapping = std::conditional_t<std::is_integral_v<T>, uint64_t, T>;
  switch (op) {
    case Op::Add: return static_cast<T>(static_cast<Wrapping>(a) + static_cast<Wrapping>(b));
    case Op::Sub: return static_cast<T>(static_cast<Wrapping>(a) - static_cast<Wrapping>(b));
    case Op::Mul: return static_cast<T>(static_cast<Wrapping>(a) * static_cast<Wrapping>(b));
    case Op::Div: return std::is_integral_v<T> && b <= 0 ? std::nullopt : std::optional<T>(a / b);
    case Op::Greatest: return b > a || std::isnan(b) ? b : a;
    case Op::Least: return b < a || std::isnan(b) ? b : a;
    case Op::Less: return a < b;
    case Op::LessEqual: return a <= b;
    case Op::Equal: return a == b;
    case Op::NotEqual: return a != b;
    default: return std::nullopt;
  }
}

std::optional<Expr> fold(Op op, Type result, Expr a, Expr b) {
  if (!is_constant(a) || !is_constant(b)) return std::nullopt;
  if (is_float(a->type)) {
    // Rounding the float64 result of these ops gives the float32 result.
    if (const auto value = fold(op, a->real(), b->real())) return constant(result, *value);
  } else if (const auto value = fold(op, a->value, b->value)) {
    return integer(result, *value);
  }
  return std::nullopt;
}

}  // namespace

Expr unary(Op op, Expr a) {
  if (op == Op::Neg && a->op == Op::Neg) return a->args[0];
  if (op == Op::Neg && is_constant(a) && is_float(a->type)) return constant(a->type, -a->real());
  const bool keeps_digits = is_float(a->type) && (op == Op::Neg || op == Op::Abs);
  return intern({.op = op, .type = a->type, .exact_in = keeps_digits ? a->exact_in : std::nullopt, .args = {a}});
}

Expr binary(Op op, Expr a, Expr b) {
  MILLPOND_CHECK(a->type == b->type && a->type != Type::Index);
  if (a->type == Type::Bool) return op == Op::Add || op == Op::Greatest ? either(a, b) : both(a, b);
  if (const std::optional<Expr> folded = fold(op, a->type, a, b)) return *folded;
  const auto is = [](Expr e, int value) { return is_real(e, value) || as_integer(e) == value; };
  if ((op == Op::Mul || op == Op::Div) && is(b, 1)) return a;
  if (op == Op::Mul && is(a, 1)) return b;
  if (op == Op::Add && as_integer(b) == 0) return a;
  if (op == Op::Div && is_float(b->type) && is_constant(b)) {
    int exponent = 0;
    const bool power_of_two = std::abs(std::frexp(b->real(), &exponent)) == 0.5 && std::abs(exponent) < 100;
    if (power_of_two) return mul(a, constant(a->type, 1 / b->real()));
  }
  const bool picks = op == Op::Greatest || op == Op::Least;
  if (picks && a == b) return a;
  const bool keeps_digits = picks || (op == Op::Add && (is_real(a, 0) || is_real(b, 0)));
  return intern(
      {.op = op, .type = a->type, .exact_in = keeps_digits ? exact_for_both(a, b) : std::nullopt, .args = {a, b}});
}

Expr quotient(Expr a, Expr divisor, Expr reciprocal) {
  const Expr plain = div(a, divisor);
  if (plain->op != Op::Div || plain == a) return plain;
  return intern({.op = Op::Quotient, .type = a->type, .args = {a, divisor, reciprocal}});
}

Expr compare(Op op, Expr a, Expr b) {
  MILLPOND_CHECK(a->type == b->type);
  if (a->type == Type::Index) {
    if (op == Op::Less) return below(a, b);
    if (op == Op::LessEqual) return at_least(b, a);
    return op == Op::Equal ? index_equal(a, b) : negate(index_equal(a, b));
  }
  if (a->type == Type::Bool) return compare(op, cast(Type::I32, a), cast(Type::I32, b));
  if (const std::optional<Expr> folded = fold(op, Type::Bool, a, b)) return *folded;
  if (a == b && !is_float(a->type)) return boolean(op == Op::Equal || op == Op::LessEqual);
  return intern({.op = op, .type = Type::Bool, .args = {a, b}});
}

Exprs conjuncts_of(Expr condition) {
  if (condition->op == Op::And) return condition->args;
  return is_true(condition) ? Exprs{} : Exprs{condition};
}

Expr all_of(const Exprs& conditions) {
  Exprs parts;
  for (const Expr condition : conditions) {
    if (is_false(condition)) return condition;
    if (!is_true(condition)) std::ranges::copy(conjuncts_of(condition), std::back_inserter(parts));
  }
  std::ranges::sort(parts, {}, [](Expr e) { return e->id; });
  parts.erase(std::unique(parts.begin(), parts.end()), parts.end());
  if (parts.empty()) return boolean(true);
  return parts.size() == 1 ? parts[0] : intern({.op = Op::And, .type = Type::Bool, .args = std::move(parts)});
}

Expr either(Expr a, Expr b) {
  if (is_true(a) || is_false(b) || a == b) return a;
  if (is_true(b) || is_false(a)) return b;
  return intern({.op = Op::Or, .type = Type::Bool, .args = {a, b}});
}

Expr negate(Expr a) {
  if (is_constant(a)) return boolean(is_false(a));
  if (a->op == Op::NonNegative) return below(a->args[0], 0);
  return a->op == Op::Not ? a->args[0] : intern({.op = Op::Not, .type = Type::Bool, .args = {a}});
}

Expr select(Expr condition, Expr a, Expr b) {
  MILLPOND_CHECK(condition->type == Type::Bool && a->type == b->type);
  if (is_true(condition) || a == b) return a;
  if (is_false(condition)) return b;
  if (condition->op == Op::Not) return select(condition->args[0], b, a);
  if (a->type == Type::Index) return index_select(condition, a, b);
  return intern({.op = Op::Select, .type = a->type, .exact_in = exact_for_both(a, b), .args = {condition, a, b}});
}

Expr cast(Type type, Expr a) {
  if (a->type == type) return a;
  if (is_constant(a)) return is_float(a->type) ? constant(type, a->real()) : integer(type, a->value);
  if (type == Type::Bool) return compare(Op::NotEqual, a, integer(a->type, 0));
  if (type == Type::Index && a->op == Op::Cast && a->args[0]->type == type && !is_float(a->type)) return a->args[0];
  Node node{.op = Op::Cast, .type = type, .args = {a}};
  if (type == Type::Index && a->exact_in && !is_float(a->type)) node.range = range_of(*a->exact_in);
  if (type == Type::I32 && a->type == Type::Index) {
    for (const DType dtype : {DType::I16, DType::U8}) {
      if (a->range.lo >= range_of(dtype).lo && a->range.hi <= range_of(dtype).hi) node.exact_in = dtype;
    }
  }
  return intern(std::move(node));
}

bool is_exact_in(DType dtype, Expr a) {
  if (dtype == DType::Bool || size_of(dtype) >= 4 || a->exact_in == dtype) return true;
  return is_constant(a) && round_to(dtype, a) == a;
}

Expr round_to(DType dtype, Expr a) {
  a = cast(compute_type(dtype), a);
  if (dtype == DType::Bool || size_of(dtype) >= 4 || a->exact_in == dtype) return a;
  if (!is_constant(a)) {
    return intern(
        {.op = Op::Round, .type = a->type, .exact_in = dtype, .value = static_cast<int64_t>(dtype), .args = {a}});
  }
  if (is_half(dtype)) return constant(a->type, half_value(dtype, half_bits(dtype, static_cast<float>(a->real()))));
  const Range range = range_of(dtype);
  return integer(a->type, range.lo + floor_modulo(a->value - range.lo, range.hi - range.lo + 1));
}

Range range_of(DType dtype) {
  switch (dtype) {
    case DType::Bool: return {0, 1};
    case DType::U8: return {0, UINT8_MAX};
    case DType::I8: return {INT8_MIN, INT8_MAX};
    case DType::I16: return {INT16_MIN, INT16_MAX};
    case DType::I32: return {INT32_MIN, INT32_MAX};
    default: return {};
  }
}

Expr lowest(DType dtype) {
  if (is_float(dtype)) return constant(compute_type(dtype), -HUGE_VAL);
  return integer(compute_type(dtype), dtype == DType::I64 ? INT64_MIN : range_of(dtype).lo);
}

Expr highest(DType dtype) {
  if (is_float(dtype)) return constant(compute_type(dtype), HUGE_VAL);
  return integer(compute_type(dtype), dtype == DType::I64 ? INT64_MAX : range_of(dtype).hi);
}

uint16_t half_bits(DType dtype, float value) {
  if (dtype == DType::F16) return std::bit_cast<uint16_t>(static_cast<_Float16>(value));
  const auto bits = std::bit_cast<uint32_t>(value);
  return std::isnan(value) ? 0x7FC0 : static_cast<uint16_t>((bits + 0x7FFF + ((bits >> 16) & 1)) >> 16);
}

float half_value(DType dtype, uint16_t bits) {
  if (dtype == DType::F16) return static_cast<float>(std::bit_cast<_Float16>(bits));
  return std::bit_cast<float>(static_cast<uint32_t>(bits) << 16);
}

}  // namespace millpond
