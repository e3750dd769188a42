#include "graph/shapes.h"

#include "expr/formula.h"
#include "expr/index.h"
#include "expr/value.h"

namespace millpond {

int64_t Shapes::hint(Expr e) const { return evaluate(e, example_); }
std::vector<int64_t> Shapes::hints(const Exprs& list) const { return Formula(list)(example_); }

bool Shapes::holds(Expr condition) {
  const bool answer = hint(condition) != 0;
  if (!is_constant(condition)) guards_.push_back(answer ? condition : negate(condition));
  return answer;
}

bool Shapes::equal(Expr a, Expr b) { return holds(index_equal(a, b)); }
bool Shapes::happen_to_be_equal(Expr a, Expr b) { return hint(a) == hint(b) && equal(a, b); }

int64_t Shapes::fix(Expr e) {
  const int64_t value = hint(e);
  equal(e, value);
  return value;
}

}  // namespace millpond
