#include <map>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "kernel/passes.h"

namespace millpond {
namespace {

class Unmasker {
 public:
  Unmasker(int lanes, const std::function<bool(Expr)>& is_usual) : lanes_(lanes), is_usual_(is_usual) {}

  Block run(Block statements) {
    Rewriter rewrite(kUsesMemory, [&](Expr e, const Exprs& args) {
      if (e->op != Op::Load || !parts_of(e).adjacent_lanes) return Expr();
      LoadParts parts = parts_of(e);
      parts.address = args[0];
      parts.predicate = unmasked(args[1]);
      return load(parts, e->exact_in);
    });
    for (Statement& s : statements) {
      for (Expr& value : s.values) value = rewrite(value);
      s.address = rewrite(s.address);
      s.predicate = rewrite(s.predicate);
      if (s.kind == Statement::Kind::Store && s.adjacent_lanes) s.predicate = unmasked(s.predicate);
    }
    return statements;
  }

  /// What the result of `run` takes for granted.
  Expr assumption() const {
    Exprs parts;
    for (const auto& [id, room] : tightest_) parts.push_back(non_negative(room));
    return all_of(parts);
  }

 private:
  Expr unmasked(Expr predicate) {
    Exprs parts = conjuncts_of(predicate);
    remove_if(parts, [&](Expr part) { return assume(part); });
    return all_of(parts);
  }

  bool assume(Expr test) {
    if (test->op != Op::NonNegative || uses(test, kUsesMemory | kUsesAnyFold)) return false;
    const int64_t slope = slope_of(test->args[0], lane(lanes_)).value_or(0);
    if (slope == 0) return false;
    const Expr room = substitute(test->args[0], lane(lanes_), slope < 0 ? lanes_ - 1 : 0);
    if (!is_usual_(non_negative(room))) return false;
    Expr& known = tightest_[without_offset(room)->id];
    if (!known || offset_of(room) < offset_of(known)) known = room;
    return true;
  }

  int lanes_;
  const std::function<bool(Expr)>& is_usual_;
  std::map<uint32_t, Expr> tightest_;
};

}  // namespace

Block branch_around_masks(Block statements, int lanes, const std::function<bool(Expr)>& is_usual) {
  Unmasker unmasker(lanes, is_usual);
  Block plain = unmasker.run(statements);
  const Expr is_inside = unmasker.assumption();
  if (is_true(is_inside)) return statements;
  return {when(is_inside, std::move(plain)), when(negate(is_inside), std::move(statements))};
}

}  // namespace millpond
