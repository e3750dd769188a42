#pragma once

#include "expr/expr.h"
#include "graph/signature.h"

namespace millpond {

/// Answers questions about symbolic sizes from the call being compiled, and records each answer as a guard. The
/// plan then serves every call that passes the guards.
class Shapes {
 public:
  explicit Shapes(Signature example) : example_(std::move(example)) {}

  const Signature& example() const { return example_; }
  const Exprs& guards() const { return guards_; }

  /// The value in the call being compiled. Unguarded, so it may steer speed but never meaning.
  int64_t hint(Expr e) const;
  std::vector<int64_t> hints(const Exprs& list) const;

  bool holds(Expr condition);
  bool equal(Expr a, Expr b);
  /// Like `equal`, but a plan that assumes nothing is valid too, so a difference adds no guard.
  bool happen_to_be_equal(Expr a, Expr b);
  /// Compiles the value in.
  int64_t fix(Expr e);

 private:
  Signature example_;
  Exprs guards_;
};

}  // namespace millpond
