#include "schedule/evaluator.h"

#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"

namespace millpond {

Evaluator::Key Evaluator::key_of(int stage, const Exprs& coordinates) {
  Key key{stage};
  for (const Expr coordinate : coordinates) key.push_back(coordinate->id);
  return key;
}

Expr Evaluator::evaluate(Expr e, const Exprs& coordinates, Expr tap, Expr fill) {
  const Expr filled = e->op == Op::Cast ? e->args[0] : e;
  return Rewriter(kUsesAnyAxis | kUsesPosition | kUsesMemory, [&](Expr node, const Exprs& args) {
    if (node->op == Op::Var) return node->kind() == VarKind::Position ? tap : coordinates[node->value];
    return node->op == Op::Read ? read(node, args, node == filled ? fill : Expr()) : Expr();
  })(e);
}

Expr Evaluator::read(Expr node, const Exprs& coordinates, Expr fill) {
  const int stage = stage_of(node);
  const auto kept = stage == options_.own_stage ? layout_.scratch.end() : layout_.scratch.find({stage, part_of(node)});
  const bool is_kept = kept != layout_.scratch.end();
  if (!is_kept && loops_.stages[stage].as<Buffer>() == nullptr) {
    const Partial result = compute(stage, coordinates);
    return part_of(node) == Part::Code ? result.code : result.value;
  }
  Placement placement = is_kept ? kept->second : layout_.buffers.at(stage);
  const DType dtype = layout_.memories[placement.memory].dtype;
  const Type type = std::max(compute_type(dtype), Type::I32);
  const std::optional<DType> exact_in = node->type == type ? node->exact_in : std::nullopt;
  if (fill) fill = cast(type, fill);
  if (!fill || !is_exact_in(exact_in.value_or(dtype), fill)) fill = integer(type, 0);
  // Scratch is padded to whole items, but a window's padding begins right after the last element.
  for (int d = 0; d < count(coordinates); ++d) {
    if (uses(node->args[d], kUsesPosition)) placement.limits[d] = loops_.stages[stage].sizes[d];
    // Lanes that run along an axis of one element are in no row of memory.
    if (is_true(placement.limits[d])) placement.strides[d] = 0;
  }
  const Expr value = accesses_.load(placement, coordinates, fill, exact_in);
  if (node->type != Type::Index || is_constant(value)) return cast(node->type, value);
  return intern({.op = Op::Cast, .args = {value}, .range = node->range});
}

Partial Evaluator::compute(int stage, const Exprs& coordinates) {
  Key key = key_of(stage, coordinates);
  if (const auto found = computed_.find(key); found != computed_.end()) return found->second;
  const Stage& source = loops_.stages[stage];
  Partial result;
  if (const auto* window = source.as<Window>()) {
    result = reduce(stage, *window, coordinates);
  } else if (const auto* pointwise = source.as<Pointwise>()) {
    result.value = evaluate(pointwise->value, coordinates);
  } else if (const auto* scatter = source.as<Scatter>()) {
    result.value = evaluate(scatter->initial, coordinates);
  } else {
    result.value = read(loops_.read(stage, coordinates), coordinates, {});
  }
  return computed_[std::move(key)] = result;
}

/// A picking window's codes count from position 0 here, so that neighbouring windows can share them.
Partial Evaluator::tap_at(const Site& site, Expr place) {
  const Window& w = site.window;
  Key key = site.line;
  key.push_back(place->id);
  if (const auto found = taps_.find(key); found != taps_.end()) return found->second;
  const Expr is_inside = accesses_.within(place, w.limit);
  if (is_false(is_inside) || !spend(1)) return {};
  const auto here = [&](Expr e, Expr fill = {}) { return evaluate(e, site.coordinates, place, fill); };
  const auto masked = [&](Expr e, Expr fill) { return accesses_.masked(here(e, fill), is_inside, fill); };
  Partial fresh;
  if (w.reducer == Reducer::Route) {
    fresh.value = site.shares_sums ? masked(w.value, w.identity) : here(w.value, w.identity);
    fresh.code = masked(w.key, site.shares_sums ? -1 : w.no_key);
  } else {
    fresh.value = masked(w.value, w.identity);
    if (w.code) fresh.code = code_at(w, place) + here(w.code);
  }
  return taps_[std::move(key)] = fresh;
}

Partial Evaluator::tap(const Site& site, Expr number) {
  const Window& w = site.window;
  const Expr is_tap = accesses_.simplify(below(number, site.taps));
  if (is_false(is_tap)) return {};
  if (site.stays_inside) number = min(number, w.max_taps - 1);
  Partial result = site.shifts_taps ? along_lanes(site, number->value, 1) : tap_at(site, site.start + number * w.step);
  if (result.value && w.reducer != Reducer::Route) result.value = accesses_.masked(result.value, is_tap, w.identity);
  return result;
}

}  // namespace millpond
