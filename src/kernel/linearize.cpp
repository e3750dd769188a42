#include <span>
#include <unordered_set>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "kernel/passes.h"

namespace millpond {
namespace {

/// A burst of prefetches would wait for the few misses that a core can have in flight.
Block spread_prefetches(Block block) {
  const auto is_prefetch = [](const Statement& s) { return s.kind == Statement::Kind::Prefetch; };
  const auto end = std::find_if(block.rbegin(), block.rend(), is_prefetch).base();
  const auto first = std::stable_partition(block.begin(), end, std::not_fn(is_prefetch));
  if (first == end) return block;
  Block spread(block.begin(), first);
  auto next = end;
  for (auto prefetch = first; prefetch != end; ++prefetch) {
    spread.push_back(*prefetch);
    const auto share = (block.end() - next) / (end - prefetch);
    std::move(next, next + share, std::back_inserter(spread));
    next += share;
  }
  return spread;
}

/// A first cache keeps this many lines, whatever their addresses.
constexpr int kLinesKept = 8;
constexpr size_t kMostInStep = 8;

Exprs values_stored_by(std::span<const Statement> statements) {
  Exprs values;
  for (const Statement& s : statements) {
    if (s.kind == Statement::Kind::Drain && !values.empty()) continue;
    if (s.kind != Statement::Kind::Store || values.size() >= kMostInStep) break;
    values.insert(values.end(), s.values.begin(), s.values.end());
  }
  return values;
}

class Linearizer {
 public:
  explicit Linearizer(Kernel& kernel) : kernel_(kernel) {}

  void take_from_host(Expr e) {
    if (!is_constant(e) && std::ranges::count(kernel_.scalars, e) == 0) kernel_.scalars.push_back(e);
  }

  Block run(const Block& block) {
    return in_scope({}, 0, [&] {
      for (auto next = block.begin(); next != block.end(); ++next) {
        const Statement& statement = *next;
        if (statement.kind == Statement::Kind::Prefetch && uses(statement.address, kUsesAnyFold)) {
          scopes_.back().prefetches.push_back(statement);
          continue;
        }
        if ((statement.kind == Statement::Kind::Store || statement.kind == Statement::Kind::Update) &&
            scopes_.back().roots.empty())
          set_roots(expressions_of(block));
        compute_in_step(values_stored_by({next, block.end()}));
        for (const Expr e : expressions_of(statement)) compute(e);
        Statement copy = statement;
        if (!statement.body.empty()) copy.body = run(statement.body);
        scopes_.back().block.push_back(std::move(copy));
      }
    });
  }

 private:
  struct Scope {
    Exprs roots;
    Uses open_folds;
    Exprs defined;
    /// From buffers, in the order of their use, last first.
    Exprs loads;
    /// By their condition, where that depends on data.
    std::unordered_map<Expr, Exprs> selections;
    /// They use the counter of a Fold, and wait for its loop.
    Block prefetches;
    Block block;
  };

  Block in_scope(Exprs roots, Uses fold, const std::function<void()>& fill) {
    scopes_.push_back({.open_folds = fold | (scopes_.empty() ? 0 : scopes_.back().open_folds)});
    set_roots(std::move(roots));
    fill();
    Scope scope = std::move(scopes_.back());
    scopes_.pop_back();
    for (const Expr e : scope.defined) available_.erase(e);
    return spread_prefetches(std::move(scope.block));
  }

  void set_roots(Exprs roots) {
    for (const Expr e : nodes_of(roots, kUsesMemory)) {
      if (e->op == Op::Select && uses(e->args[0], kUsesMemory) && can_compute_here(e))
        scopes_.back().selections[e->args[0]].push_back(e);
      const bool is_direct = e->op == Op::Load && !kernel_.memories[e->value].is_scratch() &&
                             !uses(e->args[0], kUsesMemory) && !uses(e->args[1], kUsesMemory);
      if (is_direct && kernel_.threads > 1 && can_compute_here(e)) scopes_.back().loads.push_back(e);
    }
    std::ranges::reverse(scopes_.back().loads);
    scopes_.back().roots = std::move(roots);
  }

  /// A winner's value and its code are chosen together, since there are few registers to keep conditions in.
  void compute_siblings(Expr selection) {
    const auto siblings = scopes_.back().selections.extract(selection->args[0]);
    if (siblings.empty() || siblings.mapped().size() > 2) return;
    for (const Expr sibling : siblings.mapped()) compute(sibling);
  }

  /// A GPU's compiler will not move a load above a division, which branches, so loads are issued in batches.
  void load_ahead() {
    constexpr int batch_bytes = 128;
    Exprs loads = std::exchange(scopes_.back().loads, {});
    for (int bytes = 0; bytes < batch_bytes && !loads.empty(); loads.pop_back()) {
      if (!available_.contains(loads.back()))
        bytes += std::max(parts_of(loads.back()).width * size_of(kernel_.memories[loads.back()->value].dtype), 4);
      compute(loads.back());
    }
    scopes_.back().loads = std::move(loads);
  }

  /// What a value still needs, in order.
  struct Steps {
    Exprs all;
    Exprs loads;
  };

  Steps steps_to(Expr result) const {
    Steps steps;
    std::unordered_set<Expr> seen;
    const auto visit = [&](const auto& self, Expr e) -> void {
      if (!uses(e, kUsesMemory) || available_.contains(e) || !seen.insert(e).second) return;
      for (const Expr arg : deepest_first(e)) self(self, arg);
      if (!can_compute_here(e)) return;
      steps.all.push_back(e);
      if (e->op == Op::Load && !kernel_.memories[e->value].is_scratch()) steps.loads.push_back(e);
    };
    visit(visit, result);
    return steps;
  }

  /// Results that read parts of the same many lines advance together, or a CPU would fetch each line for each of them.
  void compute_in_step(std::span<const Expr> results) {
    if (kernel_.lanes == 1 || results.size() < 2) return;
    std::vector<Steps> together{steps_to(results[0])};
    if (count(together[0].loads) < kLinesKept) return;
    const auto shares_line = [&](Expr a, Expr b) {
      const int64_t distance = a->value == b->value ? as_integer(b->args[0] - a->args[0]).value_or(-1) : -1;
      return distance >= 0 && distance < kLineBytes / size_of(kernel_.memories[a->value].dtype);
    };
    for (const Expr result : results.subspan(1)) {
      Steps steps = steps_to(result);
      if (steps.all.size() == together[0].all.size() && std::ranges::equal(together[0].loads, steps.loads, shares_line))
        together.push_back(std::move(steps));
    }
    for (int i = 0; count(together) > 1 && i < count(together[0].all); ++i) {
      for (const Steps& steps : together) compute(steps.all[i]);
    }
  }

  void define(Expr e) {
    available_.insert(e);
    scopes_.back().defined.push_back(e);
  }

  void compute(Expr e) {
    if (is_constant(e) || available_.contains(e)) return;
    if (known_on_host(e) && (e->op == Op::Var || e->op == Op::FloorDiv)) return take_from_host(e);
    if (e->op == Op::Var) return;
    if (e->op == Op::Fold) return compute_folds(e);
    for (const Expr arg : kernel_.lanes > 1 ? deepest_first(e) : e->args) compute(arg);
    if (available_.contains(e)) return;
    if (is_prepared_division(kernel_, e)) {
      take_from_host(division_multiplier(e->args[1]));
      take_from_host(division_shift(e->args[1]));
    }
    define(e);
    scopes_.back().block.push_back({.kind = Statement::Kind::Let, .values = {e}});
    if (e->op == Op::Select) compute_siblings(e);
    if (e->op == Op::Load && !kernel_.memories[e->value].is_scratch()) load_ahead();
  }

  bool can_compute_here(Expr e) const { return !uses(e, kUsesAnyFold & ~scopes_.back().open_folds); }

  void hoist_invariants(Expr fold) {
    std::unordered_set<Expr> seen;
    const auto visit = [&](const auto& self, Expr e) -> void {
      if (!seen.insert(e).second) return;
      if (can_compute_here(e)) return compute(e);
      for (const Expr arg : e->args) self(self, arg);
    };
    for (const Expr arg : fold->args) visit(visit, arg);
  }

  void place_prefetches() {
    const auto is_closed = [&](Expr e) { return e->op == Op::Var && std::ranges::count(counters_, e) == 0; };
    Block& waiting = scopes_[scopes_.size() - 1 - counters_.size()].prefetches;
    std::erase_if(waiting, [&](const Statement& prefetch) {
      if (std::ranges::any_of(nodes_of({prefetch.address}, kUsesAnyFold), is_closed)) return false;
      compute(prefetch.address);
      scopes_.back().block.push_back(prefetch);
      return true;
    });
  }

  /// Folds that count alike become one loop, so that they share loads and hide each other's latency.
  void compute_folds(Expr first) {
    hoist_invariants(first);
    if (available_.contains(first)) return;
    Exprs folds{first};
    for (const Expr other : nodes_of(scopes_.back().roots)) {
      const bool alike = other->op == Op::Fold && other->args[0] == first->args[0] && other->args[1] == first->args[1];
      if (!alike || other == first || available_.contains(other) || !can_compute_here(other)) continue;
      const auto waits = [&](Expr e) { return e->op == Op::Fold && can_compute_here(e) && !available_.contains(e); };
      if (std::ranges::any_of(nodes_of(other->args), waits)) continue;
      hoist_invariants(other);
      folds.push_back(other);
    }
    Exprs nexts;
    for (const Expr fold : folds) {
      for (const Carry& carry : carries_of(fold)) nexts.push_back(carry.next);
    }
    counters_.push_back(first->args[0]);
    Block body = in_scope(nexts, first->args[0]->uses, [&] {
      place_prefetches();
      for (std::span<const Expr> rest = nexts; !rest.empty(); rest = rest.subspan(1)) {
        compute_in_step(rest.first(std::min(rest.size(), kMostInStep)));
        compute(rest[0]);
      }
    });
    counters_.pop_back();
    Statement statement = loop(first->args[0], 0, first->args[1], 1, std::move(body));
    for (const Expr fold : folds) define(fold);
    statement.folds = std::move(folds);
    scopes_.back().block.push_back(std::move(statement));
  }

  Kernel& kernel_;
  std::vector<Scope> scopes_;
  /// Of the Folds whose loops are open.
  Exprs counters_;
  std::unordered_set<Expr> available_;
};

}  // namespace

void linearize(Kernel& kernel) {
  Linearizer linearizer(kernel);
  for (const Memory& memory : kernel.memories) {
    if (memory.is_scratch()) linearizer.take_from_host(memory.scratch_offset);
  }
  if (kernel.workspace_slot) linearizer.take_from_host(kernel.scratch_bytes);
  kernel.body = linearizer.run(kernel.body);
}

}  // namespace millpond
