// Arithmetic and logic on tensor elements. Nothing here reassociates floats or changes a result's bits.
#pragma once

#include "expr/expr.h"

namespace millpond {

Expr unary(Op op, Expr a);
/// Both operands must have one type. Integer division rounds toward zero.
Expr binary(Op op, Expr a, Expr b);
inline Expr add(Expr a, Expr b) { return binary(Op::Add, a, b); }
inline Expr sub(Expr a, Expr b) { return binary(Op::Sub, a, b); }
inline Expr mul(Expr a, Expr b) { return binary(Op::Mul, a, b); }
inline Expr div(Expr a, Expr b) { return binary(Op::Div, a, b); }
/// `a / divisor` by one correction of `a * reciprocal`, which is cheaper than a division.
Expr quotient(Expr a, Expr divisor, Expr reciprocal);

Expr compare(Op op, Expr a, Expr b);
inline Expr less(Expr a, Expr b) { return compare(Op::Less, a, b); }
inline Expr equal(Expr a, Expr b) { return compare(Op::Equal, a, b); }
inline Expr is_nan(Expr a) { return compare(Op::NotEqual, a, a); }

Expr all_of(const Exprs& conditions);
inline Expr both(Expr a, Expr b) { return all_of({a, b}); }
Expr either(Expr a, Expr b);
Expr negate(Expr a);
Exprs conjuncts_of(Expr condition);
Expr select(Expr condition, Expr a, Expr b);

Expr cast(Type type, Expr a);
/// The value that `a` has after being stored as `dtype`.
Expr round_to(DType dtype, Expr a);
bool is_exact_in(DType dtype, Expr a);
Range range_of(DType dtype);
Expr lowest(DType dtype);
Expr highest(DType dtype);

/// The bits of the float16 or bfloat16 nearest to `value`, and back.
uint16_t half_bits(DType dtype, float value);
float half_value(DType dtype, uint16_t bits);

}  // namespace millpond
