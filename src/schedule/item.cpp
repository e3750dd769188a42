#include "schedule/item.h"

#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "kernel/passes.h"
#include "schedule/evaluator.h"

namespace millpond {
namespace {

Expr item_variable(int axis, Expr items) {
  return is_true(items) ? 0 : variable(VarKind::Loop, axis, uses_loop(axis), {0, items->range.hi - 1});
}

/// Calls `visit` with the coordinates of each element of an item, in memory order.
void for_each_element(const Phase& phase, Exprs coordinates, int depth,
                      const std::function<void(const Exprs&)>& visit) {
  if (depth == count(phase.order)) return visit(coordinates);
  const int d = phase.order[depth];
  const Expr first = coordinates[d];
  const bool in_pairs = d == phase.pair_axis && d != phase.lane_axis;
  for (int64_t i = 0; i < phase.block[d]; i += in_pairs ? 2 : 1) {
    const int64_t vector = i / phase.spread;
    coordinates[d] = d != phase.lane_axis
                         ? first + i + (in_pairs ? half() : 0)
                         : first + (lane(phase.lanes) + (vector * phase.lanes)) * phase.spread + (i % phase.spread);
    for_each_element(phase, coordinates, depth + 1, visit);
  }
}

}  // namespace

std::optional<Item> build_item(const Schedule& schedule, const Phase& phase, const Layout& layout,
                               const Machine& machine, int64_t budget) {
  const Exprs items = item_counts(schedule, phase);
  const Exprs& sizes = schedule.sizes_of(phase);
  Item item;
  Exprs origin;
  std::vector<std::pair<Expr, Expr>> facts;
  for (int d = 0; d < count(items); ++d) {
    item.variables.push_back(item_variable(d, items[d]));
    origin.push_back(item.variables[d] * phase.elements_along(d));
    if (!is_constant(items[d])) facts.emplace_back(item.variables[d], sizes[d] - 1 - origin[d]);
  }
  Accesses accesses(layout, phase.lanes, std::move(facts));
  Evaluator evaluator(*schedule.loops, layout, accesses,
                      {.own_stage = phase.stage,
                       .chunk = machine.is_gpu ? 8 : 16,
                       .lanes = phase.lanes,
                       .lane_elements = phase.lane_axis < 0 ? 1 : phase.elements_along(phase.lane_axis),
                       .budget = budget,
                       .has_masks = machine.has_masks()});
  for_each_element(phase, origin, 0, [&](const Exprs& coordinates) {
    if (!evaluator.spend(1)) return;
    if (phase.stage != kOutputs) {
      const Partial result = evaluator.compute(phase.stage, coordinates);
      accesses.store(layout.scratch.at({phase.stage, Part::Value}), coordinates, result.value, boolean(true));
      if (result.code)
        accesses.store(layout.scratch.at({phase.stage, Part::Code}), coordinates, result.code, boolean(true));
      return;
    }
    for (int i = 0; i < count(layout.outputs); ++i) {
      const Output& output = schedule.loops->outputs[i];
      const Expr condition = output.when ? evaluator.evaluate(output.when, coordinates) : boolean(true);
      accesses.store(layout.outputs[i], coordinates, evaluator.evaluate(output.value, coordinates), condition);
    }
  });
  if (!evaluator.spend(0)) return std::nullopt;
  item.statements = accesses.take_stores();
  if (machine.is_gpu && phase.pair_axis >= 0) item.statements = split_pairs(item.statements, layout.memories);
  if (machine.is_gpu) item.statements = widen_accesses(item.statements, layout.memories);
  item.regroups = evaluator.regroups();
  return item;
}

Exprs source_variables(const Loops& loops, const Updates& updates) {
  Exprs variables = loops.stages[updates.stage].as<Scatter>()->source_sizes;
  for (int d = 0; d < count(variables); ++d) variables[d] = item_variable(d, variables[d]);
  return variables;
}

Item build_update(const Loops& loops, const Updates& updates, const Layout& layout, const Machine& machine,
                  const Exprs& source, Expr is_active) {
  const Stage& stage = loops.stages[updates.stage];
  const Scatter& scatter = *stage.as<Scatter>();
  Item item{.variables = source};
  Accesses accesses(layout, 1, {});
  Evaluator evaluator(loops, layout, accesses, {.own_stage = updates.stage, .chunk = machine.is_gpu ? 8 : 16});
  const auto here = [&](Expr e) { return evaluator.evaluate(e, item.variables); };
  const Expr target = here(scatter.target);
  const auto lies_in = [&](Expr first, Expr end) {
    return both(compare(Op::LessEqual, cast(Type::I64, first), target), less(target, cast(Type::I64, end)));
  };
  const Expr is_wanted = both(is_active, here(scatter.mask));
  if (scatter.fault) {
    accesses.store(layout.faults.at(updates.stage), item.variables, encode_fault(target), boolean(true));
    item.statements = {when(both(is_wanted, negate(lies_in(0, stage.sizes[scatter.axis]))), accesses.take_stores())};
  }
  const Placement& placement = updates.target;
  Exprs coordinates = item.variables;
  coordinates[scatter.axis] = cast(Type::Index, target);
  item.statements.push_back({.kind = Statement::Kind::Update,
                             .values = {here(scatter.value)},
                             .memory = placement.memory,
                             .address = placement.base + dot(coordinates, placement.strides),
                             .predicate = both(is_wanted, lies_in(updates.first, updates.end)),
                             .adds = scatter.adds});
  item.regroups = evaluator.regroups();
  return item;
}

}  // namespace millpond
