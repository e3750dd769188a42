#include "expr/index.h"

#include <algorithm>
#include <numeric>

#include "expr/value.h"
#include "support/check.h"

namespace millpond {
namespace {

bool by_id(Expr a, Expr b) { return a->id < b->id; }

int64_t checked_multiply(int64_t a, int64_t b) {
  const int64_t result = saturating_multiply(a, b);
  if (std::abs(result) == kUnbounded)
    throw UserError("Expected sizes whose product fits in 62 bits, but it overflows.");
  return result;
}

Range multiply(Range a, Range b) {
  const auto [lo, hi] = std::minmax({saturating_multiply(a.lo, b.lo), saturating_multiply(a.lo, b.hi),
                                     saturating_multiply(a.hi, b.lo), saturating_multiply(a.hi, b.hi)});
  return {lo, hi};
}

Range add(Range a, Range b) {
  return {a.lo == -kUnbounded || b.lo == -kUnbounded ? -kUnbounded : saturating_add(a.lo, b.lo),
          a.hi == kUnbounded || b.hi == kUnbounded ? kUnbounded : saturating_add(a.hi, b.hi)};
}

Range termwise_range(const Polynomial& p) {
  Range range{p.offset, p.offset};
  for (const auto& [factor, coefficient] : p.terms)
    range = add(range, multiply(factor->range, {coefficient, coefficient}));
  return range;
}

void append(Polynomial& sum, Expr e, int64_t scale) {
  if (e->op == Op::Const || e->op == Op::Sum) {
    sum.offset += checked_multiply(e->value, scale);
    for (int i = 0; i < count(e->args); ++i) sum.terms.push_back({e->args[i], checked_multiply(e->ints[i], scale)});
  } else {
    sum.terms.push_back({e, scale});
  }
}

void normalize(Polynomial& p) {
  std::ranges::sort(p.terms, by_id, &Term::factor);
  size_t kept = 0;
  for (const Term& term : p.terms) {
    if (kept > 0 && p.terms[kept - 1].factor == term.factor) {
      p.terms[kept - 1].coefficient += term.coefficient;
    } else {
      p.terms[kept++] = term;
    }
  }
  p.terms.resize(kept);
  p.terms.erase(std::remove_if(p.terms.begin(), p.terms.end(), [](const Term& term) { return term.coefficient == 0; }),
                p.terms.end());
}

/// Term-by-term ranges lose that a - b * (a / b) is a remainder, so this also tries reading each quotient so.
Range range_of(const Polynomial& p) {
  Range range = termwise_range(p);
  for (const auto& [factor, coefficient] : p.terms) {
    if (factor->op != Op::FloorDiv || p.terms.size() == 1) continue;
    const std::optional<int64_t> divisor = as_integer(factor->args[1]);
    if (!divisor || coefficient % *divisor != 0) continue;
    const int64_t scale = -coefficient / *divisor;
    Polynomial rest = p;
    append(rest, factor, -coefficient);
    append(rest, factor->args[0], -scale);
    normalize(rest);
    if (rest.terms.size() >= p.terms.size()) continue;
    const Range other = add(range_of(rest), multiply({0, *divisor - 1}, {scale, scale}));
    range = {std::max(range.lo, other.lo), std::min(range.hi, other.hi)};
  }
  return range;
}

Expr product_node(Exprs factors) {
  if (factors.empty()) return 1;
  if (factors.size() == 1) return factors[0];
  std::ranges::sort(factors, by_id);
  Range range{1, 1};
  for (const Expr factor : factors) range = multiply(range, factor->range);
  return intern({.op = Op::Product, .args = std::move(factors), .range = range});
}

Expr linear(Expr a, int64_t a_scale, Expr b, int64_t b_scale) {
  MILLPOND_CHECK(a->type == Type::Index && b->type == Type::Index);
  Polynomial sum;
  sum.terms.reserve(a->args.size() + b->args.size() + 2);
  append(sum, a, a_scale);
  append(sum, b, b_scale);
  return expr_of(std::move(sum));
}

/// The commonest sum by far, which needs no new normal form.
Expr shifted(Expr a, int64_t amount) {
  if (amount == 0) return a;
  if (a->op != Op::Sum || a->value + amount == 0 || std::abs(amount) > INT32_MAX) return linear(a, 1, amount, 1);
  return intern({.op = Op::Sum,
                 .value = a->value + amount,
                 .args = a->args,
                 .ints = a->ints,
                 .range = add(a->range, {amount, amount})});
}

/// `term / divisor` where that is exact for a single-term divisor.
std::optional<Expr> divide_term(const Term& term, const Term& divisor) {
  if (term.coefficient % divisor.coefficient != 0) return std::nullopt;
  Exprs factors = factors_of(term.factor);
  for (const Expr factor : factors_of(divisor.factor)) {
    const auto found = std::ranges::find(factors, factor);
    if (found == factors.end()) return std::nullopt;
    factors.erase(found);
  }
  return product_node(std::move(factors)) * (term.coefficient / divisor.coefficient);
}

Expr floor_div_node(Expr a, Expr b) {
  const int64_t least = std::max<int64_t>(b->range.lo, 1);
  const int64_t most = std::max(b->range.hi, least);
  const auto [lo, hi] = a->range;
  const Range range{lo == -kUnbounded ? lo : floor_divide(lo, lo < 0 ? least : most),
                    hi == kUnbounded ? hi : floor_divide(hi, hi < 0 ? most : least)};
  if (range.lo == range.hi) return range.lo;
  return intern({.op = Op::FloorDiv, .args = {a, b}, .range = range});
}

Expr floor_div_by_constant(Expr a, int64_t divisor) {
  const Polynomial p = polynomial_of(a);
  Polynomial whole{.offset = floor_divide(p.offset, divisor)};
  Polynomial rest{.offset = floor_modulo(p.offset, divisor)};
  int64_t common = divisor;
  for (const Term& term : p.terms) {
    if (term.coefficient % divisor == 0) {
      whole.terms.push_back({term.factor, term.coefficient / divisor});
    } else {
      rest.terms.push_back(term);
      common = std::gcd(common, term.coefficient);
    }
  }
  for (Term& term : rest.terms) term.coefficient /= common;
  rest.offset /= common;
  return expr_of(std::move(whole)) + floor_div_node(expr_of(std::move(rest)), divisor / common);
}

/// Decides or restates `p >= 0` when it bounds a quotient or a remainder, which removes the division.
std::optional<Expr> compare_division(const Polynomial& p, Expr whole) {
  for (const auto& [term, coefficient] : p.terms) {
    for (const Expr factor : factors_of(term)) {
      if (factor->op != Op::FloorDiv || known_on_host(factor) || !known_on_host(factor->args[1])) continue;
      const Expr dividend = factor->args[0];
      const Expr divisor = factor->args[1];
      if (term == factor && std::abs(coefficient) == 1) {
        const Expr rest = whole - factor * coefficient;
        if (known_on_host(rest)) {
          return coefficient > 0 ? at_least(dividend, -rest * divisor) : below(dividend, (rest + 1) * divisor);
        }
      }
      const Expr remainder = dividend - factor * divisor;
      if ((whole - remainder)->range.lo >= 0 || (whole - (divisor - 1 - remainder))->range.lo >= 0)
        return boolean(true);
    }
  }
  return std::nullopt;
}

}  // namespace

Polynomial polynomial_of(Expr e) {
  Polynomial p;
  append(p, e, 1);
  return p;
}

Expr expr_of(Polynomial polynomial) {
  normalize(polynomial);
  const auto& [terms, offset] = polynomial;
  if (terms.empty()) return offset;
  if (terms.size() == 1 && offset == 0 && terms[0].coefficient == 1) return terms[0].factor;
  Node node{.op = Op::Sum, .value = offset, .range = range_of(polynomial)};
  node.args.reserve(terms.size());
  node.ints.reserve(terms.size());
  for (const Term& term : terms) {
    node.args.push_back(term.factor);
    node.ints.push_back(term.coefficient);
  }
  return intern(std::move(node));
}

Exprs factors_of(Expr term) { return term->op == Op::Product ? term->args : Exprs{term}; }

Expr operator+(Expr a, Expr b) {
  if (is_constant(a)) std::swap(a, b);
  return is_constant(b) ? shifted(a, b->value) : linear(a, 1, b, 1);
}

Expr operator-(Expr a, Expr b) { return is_constant(b) ? shifted(a, -b->value) : linear(a, 1, b, -1); }
Expr operator-(Expr a) { return a * -1; }

Expr operator*(Expr a, Expr b) {
  if (is_constant(a)) std::swap(a, b);
  if (is_constant(a)) return checked_multiply(a->value, b->value);
  if (is_constant(b)) return b->value == 1 ? a : linear(a, b->value, 0, 0);
  const Polynomial left = polynomial_of(a);
  const Polynomial right = polynomial_of(b);
  Polynomial result;
  append(result, b, left.offset);
  for (const Term& x : left.terms) {
    result.terms.push_back({x.factor, checked_multiply(x.coefficient, right.offset)});
    for (const Term& y : right.terms) {
      Exprs factors = factors_of(x.factor);
      std::ranges::copy(factors_of(y.factor), std::back_inserter(factors));
      result.terms.push_back({product_node(std::move(factors)), checked_multiply(x.coefficient, y.coefficient)});
    }
  }
  return expr_of(std::move(result));
}

Expr floor_div(Expr a, Expr b) {
  if (is_constant(b)) {
    if (b->value == 0) return 0;  // Only a tensor without elements has this size, and nothing reads it.
    return b->value == 1 ? a : floor_div_by_constant(a, b->value);
  }
  if (a == b) return 1;
  const Polynomial divisor = polynomial_of(b);
  if (divisor.terms.size() != 1 || divisor.offset != 0) return floor_div_node(a, b);
  Expr whole = 0;
  Expr rest = offset_of(a);
  for (const Term& term : polynomial_of(a).terms) {
    if (const std::optional<Expr> exact = divide_term(term, divisor.terms[0])) {
      whole = whole + *exact;
    } else {
      rest = rest + term.factor * term.coefficient;
    }
  }
  if (rest->range.lo >= 0 && (b - rest)->range.lo > 0) return whole;
  // Splitting must not make the dividend negative, which would cost a slower division.
  return rest->range.lo >= 0 || a->range.lo < 0 || known_on_host(rest) ? whole + floor_div_node(rest, b)
                                                                       : floor_div_node(a, b);
}

Expr ceil_div(Expr a, Expr b) { return floor_div(a + b - 1, b); }
Expr modulo(Expr a, Expr b) { return a - floor_div(a, b) * b; }

Expr min(Expr a, Expr b) {
  const Range gap = (b - a)->range;
  if (gap.lo >= 0) return a;
  if (gap.hi <= 0) return b;
  if (by_id(b, a)) std::swap(a, b);
  const Range range{std::min(a->range.lo, b->range.lo), std::min(a->range.hi, b->range.hi)};
  return intern({.op = Op::Min, .args = {a, b}, .range = range});
}

Expr max(Expr a, Expr b) {
  const Range gap = (b - a)->range;
  if (gap.lo >= 0) return b;
  if (gap.hi <= 0) return a;
  if (by_id(b, a)) std::swap(a, b);
  const Range range{std::max(a->range.lo, b->range.lo), std::max(a->range.hi, b->range.hi)};
  return intern({.op = Op::Max, .args = {a, b}, .range = range});
}

Expr product(const Exprs& factors) {
  return std::accumulate(factors.begin(), factors.end(), Expr(1), std::multiplies());
}

Expr dot(const Exprs& a, const Exprs& b) {
  Polynomial sum;
  for (int i = 0; i < count(a); ++i) {
    if (is_constant(b[i])) {
      append(sum, a[i], b[i]->value);
    } else {
      append(sum, a[i] * b[i], 1);
    }
  }
  return expr_of(std::move(sum));
}

Expr non_negative(Expr a) {
  if (a->range.lo >= 0 || a->range.hi < 0) return boolean(a->range.lo >= 0);
  // Dividing by the common step gives the elements of one aligned vector the same bounds check.
  const int64_t step = step_of(a);
  Polynomial p = polynomial_of(a);
  for (Term& term : p.terms) term.coefficient /= step;
  p.offset = floor_divide(p.offset, step);
  if (step > 1) a = expr_of(p);
  if (const std::optional<Expr> restated = compare_division(p, a)) return *restated;
  return intern({.op = Op::NonNegative, .type = Type::Bool, .args = {a}});
}

Expr index_equal(Expr a, Expr b) {
  const Expr gap = a - b;
  if (is_constant(gap) || gap->range.lo > 0 || gap->range.hi < 0) return boolean(is_false(gap));
  if (offset_of(gap) % step_of(gap) != 0) return boolean(false);
  // What was loaded goes on the left and the rest on the right, so that each side is shared between taps.
  Polynomial loaded = polynomial_of(without_offset(gap));
  const Uses left = uses(gap, kUsesMemory) ? kUsesMemory : ~Uses{0};
  loaded.terms.erase(std::remove_if(loaded.terms.begin(), loaded.terms.end(),
                                    [&](const Term& term) { return !uses(term.factor, left); }),
                     loaded.terms.end());
  const Expr side = expr_of(std::move(loaded));
  return intern({.op = Op::Equal, .type = Type::Bool, .args = {side, side - gap}});
}

Expr index_select(Expr condition, Expr a, Expr b) {
  Polynomial common;
  const Polynomial right = polynomial_of(b);
  for (const Term& term : polynomial_of(a).terms) {
    const auto same = [&](const Term& other) {
      return other.factor == term.factor && other.coefficient == term.coefficient;
    };
    if (std::ranges::any_of(right.terms, same)) common.terms.push_back(term);
  }
  const Expr shared = expr_of(std::move(common));
  a = a - shared;
  b = b - shared;
  const Range range{std::min(a->range.lo, b->range.lo), std::max(a->range.hi, b->range.hi)};
  return shared + intern({.op = Op::Select, .args = {condition, a, b}, .range = range});
}

int64_t offset_of(Expr e) { return e->op == Op::Const || e->op == Op::Sum ? e->value : 0; }
Expr without_offset(Expr e) { return e - offset_of(e); }

int64_t step_of(Expr e) {
  if (e->op != Op::Sum) return is_constant(e) ? 0 : 1;
  return std::accumulate(e->ints.begin(), e->ints.end(), int64_t{0}, std::gcd<int64_t, int64_t>);
}

std::optional<int64_t> slope_of(Expr e, Expr variable) {
  if (e->op != Op::Sum) {
    if (e == variable) return 1;
    return uses(e, variable->uses) ? std::nullopt : std::optional<int64_t>(0);
  }
  int64_t slope = 0;
  for (int i = 0; i < count(e->args); ++i) {
    if (e->args[i] == variable) {
      slope = e->ints[i];
    } else if (uses(e->args[i], variable->uses)) {
      return std::nullopt;
    }
  }
  return slope;
}

}  // namespace millpond
