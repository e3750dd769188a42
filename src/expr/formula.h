#pragma once

#include <span>

#include "expr/expr.h"

namespace millpond {

/// Integer expressions compiled for the host. It outlives their arena, and evaluates without it.
class Formula {
 public:
  Formula() = default;
  /// Symbol i is input i. Other variables become the inputs `first_extra`, `first_extra + 1`, ... in the order of
  /// `extra`; anything else that the host cannot know counts as 0.
  explicit Formula(const Exprs& results, const Exprs& extra = {}, int first_extra = 0);

  /// Sums and products saturate at kUnbounded.
  std::vector<int64_t> operator()(std::span<const int64_t> inputs) const;

 private:
  struct Step {
    Op op;
    int64_t value;
    int first_operand;
    int operands;
  };
  struct Operand {
    int step;
    int64_t scale;
  };

  std::vector<Step> steps_;
  std::vector<Operand> operands_;
  std::vector<int> results_;
};

int64_t evaluate(Expr e, std::span<const int64_t> symbols);

}  // namespace millpond
