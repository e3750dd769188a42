// Index arithmetic. An index is kept as a polynomial in normal form, so that equal addresses are the same node,
// neighbouring ones differ by a visible constant, and a split followed by a merge cancels.
#pragma once

#include "expr/expr.h"

namespace millpond {

Expr operator+(Expr a, Expr b);
Expr operator-(Expr a, Expr b);
Expr operator-(Expr a);
Expr operator*(Expr a, Expr b);
/// The divisor must be positive.
Expr floor_div(Expr a, Expr b);
Expr ceil_div(Expr a, Expr b);
Expr modulo(Expr a, Expr b);
Expr min(Expr a, Expr b);
Expr max(Expr a, Expr b);
Expr product(const Exprs& factors);
Expr dot(const Exprs& a, const Exprs& b);

Expr non_negative(Expr a);
inline Expr at_least(Expr a, Expr b) { return non_negative(a - b); }
inline Expr below(Expr a, Expr b) { return non_negative(b - a - 1); }
Expr index_equal(Expr a, Expr b);
/// Moves what both sides have in common out of the choice.
Expr index_select(Expr condition, Expr a, Expr b);

struct Term {
  Expr factor;
  int64_t coefficient;
};

struct Polynomial {
  absl::InlinedVector<Term, 8> terms;
  int64_t offset = 0;
};

Polynomial polynomial_of(Expr e);
Expr expr_of(Polynomial polynomial);
Exprs factors_of(Expr term);

int64_t offset_of(Expr e);
Expr without_offset(Expr e);
/// The largest number known to divide `e` less its offset; 0 for a constant.
int64_t step_of(Expr e);
/// The constant by which `e` grows with the variable, if it is affine in it.
std::optional<int64_t> slope_of(Expr e, Expr variable);

}  // namespace millpond
