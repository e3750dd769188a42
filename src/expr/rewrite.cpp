#include "expr/rewrite.h"

#include <unordered_set>

#include "expr/index.h"
#include "expr/value.h"

namespace millpond {

Expr rebuild(Expr e, Exprs args) {
  if (args == e->args) return e;
  switch (e->op) {
    case Op::Sum: return dot(args, Exprs(e->ints.begin(), e->ints.end())) + e->value;
    case Op::Product: return product(args);
    case Op::FloorDiv: return floor_div(args[0], args[1]);
    case Op::Min: return min(args[0], args[1]);
    case Op::Max: return max(args[0], args[1]);
    case Op::NonNegative: return non_negative(args[0]);
    case Op::Add:
    case Op::Sub:
    case Op::Mul:
    case Op::Div:
    case Op::Pow:
    case Op::Greatest:
    case Op::Least: return binary(e->op, args[0], args[1]);
    case Op::Neg:
    case Op::Abs: return unary(e->op, args[0]);
    case Op::Quotient: return quotient(args[0], args[1], args[2]);
    case Op::Cast: return cast(e->type, args[0]);
    case Op::Round: return round_to(static_cast<DType>(e->value), args[0]);
    case Op::Less:
    case Op::LessEqual:
    case Op::Equal:
    case Op::NotEqual: return compare(e->op, args[0], args[1]);
    case Op::And: return all_of(args);
    case Op::Or: return either(args[0], args[1]);
    case Op::Not: return negate(args[0]);
    case Op::Select: return select(args[0], args[1], args[2]);
    default: break;
  }
  Node node = *e;
  node.args = std::move(args);
  node.uses &= e->op == Op::Read ? kUsesMemory : ~kUsesHalf;
  return intern(std::move(node));
}

Expr Rewriter::operator()(Expr e) {
  if (!e || !uses(e, touched_)) return e;
  if (e->args.empty()) {
    const Expr replaced = rule_(e, e->args);
    return replaced ? replaced : e;
  }
  if (const auto found = done_.find(e); found != done_.end()) return found->second;
  Exprs args = e->args;
  for (Expr& arg : args) arg = (*this)(arg);
  const Expr replaced = rule_(e, args);
  return done_[e] = replaced ? replaced : rebuild(e, std::move(args));
}

Expr substitute(Expr e, Expr variable, Expr replacement) {
  return Rewriter(variable->uses, [&](Expr node, const Exprs&) { return node == variable ? replacement : Expr(); })(e);
}

Expr at(Expr e, const Exprs& coordinates) {
  Uses moved = 0;
  for (int i = 0; i < count(coordinates); ++i) moved |= coordinates[i] == axis(i) ? 0 : uses_axis(i);
  return Rewriter(moved,
                  [&](Expr node, const Exprs&) { return node->op == Op::Var ? coordinates[node->value] : Expr(); })(e);
}

Exprs nodes_of(const Exprs& roots, Uses touched) {
  Exprs found;
  std::unordered_set<Expr> seen;
  const auto visit = [&](const auto& self, Expr e) -> void {
    if (!e || !uses(e, touched) || !seen.insert(e).second) return;
    for (const Expr arg : e->args) self(self, arg);
    found.push_back(e);
  };
  for (const Expr root : roots) visit(visit, root);
  return found;
}

Exprs deepest_first(Expr e) {
  Exprs args = e->args;
  if (args.size() == 2 && args[1]->depth > args[0]->depth + 1) std::swap(args[0], args[1]);
  return args;
}

}  // namespace millpond
