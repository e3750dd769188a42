#include <cmath>

#include "expr/rewrite.h"
#include "kernel/passes.h"

namespace millpond {
namespace {

class Tracer {
 public:
  explicit Tracer(const Kernel& kernel) : kernel_(kernel) { gather(kernel.body); }

  std::unordered_set<Expr> run() {
    for (const Expr e : tested_) trace(e);
    return is_hopeless_ ? std::unordered_set<Expr>{} : std::move(sources_);
  }

 private:
  void gather(const Block& block) {
    for (const Statement& s : block) {
      gather(s.body);
      if (s.kind == Statement::Kind::Store) stored_[s.memory].push_back(s.values[0]);
      if (s.kind == Statement::Kind::Update) updated_.insert(s.memory);
      if (s.kind == Statement::Kind::Let && tests_for_nan(s.values[0])) tested_.push_back(s.values[0]->args[1]);
      for (const Expr fold : s.folds) {
        for (const Carry& carry : carries_of(fold))
          carried_[carry.variable].insert(carried_[carry.variable].end(), {carry.initial, carry.next});
      }
    }
  }

  /// The values that `e` merely chooses among or moves, if that is all it does.
  std::optional<Exprs> passed_on(Expr e) {
    switch (e->op) {
      case Op::Greatest:
      case Op::Least:
      case Op::Shuffle: return e->args;
      case Op::Select:
        // Other selections may mask lanes in which a NaN means nothing.
        if (e->args[0]->op != Op::Or) return std::nullopt;
        return Exprs{e->args[1], e->args[2]};
      case Op::Var: return carried_[e];
      case Op::FoldResult: return Exprs{carries_of(e->args[0])[e->value].variable};
      case Op::Load:
        if (!kernel_.memories[e->value].is_scratch() || updated_.contains(static_cast<int>(e->value)))
          return std::nullopt;
        trace(parts_of(e).fill);
        return std::exchange(stored_[static_cast<int>(e->value)], {});
      default: return std::nullopt;
    }
  }

  void trace(Expr e) {
    if (!seen_.insert(e).second) return;
    if (is_constant(e)) {
      is_hopeless_ |= std::isnan(e->real());
    } else if (const std::optional<Exprs> origins = passed_on(e)) {
      for (const Expr origin : *origins) trace(origin);
    } else {
      sources_.insert(e);
    }
  }

  const Kernel& kernel_;
  Exprs tested_;
  std::unordered_map<int, Exprs> stored_;
  std::unordered_set<int> updated_;
  std::unordered_map<Expr, Exprs> carried_;
  std::unordered_set<Expr> seen_;
  std::unordered_set<Expr> sources_;
  bool is_hopeless_ = false;
};

}  // namespace

bool tests_for_nan(Expr e) {
  const bool tests = e->op == Op::Greatest || e->op == Op::Least || (e->op == Op::NotEqual && e->args[0] == e->args[1]);
  return tests && is_float(e->args[0]->type);
}

std::unordered_set<Expr> nan_sources(const Kernel& kernel) { return Tracer(kernel).run(); }

}  // namespace millpond
