// Walking and rebuilding expressions. Each shared node is met once.
#pragma once

#include <string>
#include <unordered_map>

#include "expr/expr.h"

namespace millpond {

/// `e` with other operands, simplified again.
Expr rebuild(Expr e, Exprs args);

/// Rebuilds expressions from the leaves up, skipping what uses nothing in `touched`.
class Rewriter {
 public:
  /// Gets each node with its rewritten operands. Returns a replacement, or null to rebuild the node.
  using Rule = std::function<Expr(Expr, const Exprs&)>;

  Rewriter(Uses touched, Rule rule) : touched_(touched), rule_(std::move(rule)) {}
  Expr operator()(Expr e);

 private:
  Uses touched_;
  Rule rule_;
  std::unordered_map<Expr, Expr> done_;
};

Expr substitute(Expr e, Expr variable, Expr replacement);
/// Puts `coordinates[i]` in the place of axis i.
Expr at(Expr e, const Exprs& coordinates);

/// The nodes under `roots` that use something in `touched`, each after its operands.
Exprs nodes_of(const Exprs& roots, Uses touched = ~Uses{0});

/// The operands of `e`. Computed in this order, a chain keeps few values waiting, whichever way it leans.
Exprs deepest_first(Expr e);

std::string_view name_of(Op op);
std::string_view name_of(Type type);
/// One node, with `operand` giving the text of each of its operands.
std::string format_node(Expr e, const std::function<std::string(Expr)>& operand);
/// Whole expressions for people to read. Very long ones are cut short.
std::string to_string(Expr e);
std::string to_string(const Exprs& list);

}  // namespace millpond
