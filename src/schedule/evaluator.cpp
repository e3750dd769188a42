#include "schedule/evaluator.h"

#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "support/check.h"

namespace millpond {
namespace {

constexpr int64_t kMaxUnrolledTaps = 64;
/// Sums this short are taken tap by tap, which gives the same bits under every schedule.
constexpr int64_t kMaxOrderedSum = 4;
constexpr int64_t kMaxOrderedLoop = 256;
constexpr int64_t kLongestScan = 32;

bool picks(const Window& window) { return window.reducer == Reducer::Max || window.reducer == Reducer::Min; }

std::vector<int64_t> key_of(int stage, const Exprs& coordinates) {
  std::vector<int64_t> key{stage};
  for (const Expr coordinate : coordinates) key.push_back(coordinate->id);
  return key;
}

}  // namespace

Expr Evaluator::evaluate(Expr e, const Exprs& coordinates, Expr tap, Expr fill) {
  return Rewriter(kUsesAnyAxis | kUsesPosition | kUsesMemory, [&](Expr node, const Exprs& args) {
    if (node->op == Op::Var) return node->kind() == VarKind::Position ? tap : coordinates[node->value];
    return node->op == Op::Read ? read(node, args, node == e ? fill : Expr()) : Expr();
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
  if (!fill || fill->type != type || !is_exact_in(exact_in.value_or(dtype), fill)) fill = integer(type, 0);
  // Scratch is padded to whole items, but a window's padding begins right after the last element.
  for (int d = 0; d < count(coordinates); ++d) {
    if (uses(node->args[d], kUsesPosition)) placement.limits[d] = loops_.stages[stage].sizes[d];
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
Partial Evaluator::tap(const Site& site, Expr number) {
  const Window& w = site.window;
  const Expr place = site.start + number * w.step;
  const Expr is_tap = accesses_.simplify(below(number, site.taps));
  if (is_false(is_tap)) return {};
  Key key = site.line;
  key.push_back(place->id);
  auto found = taps_.find(key);
  if (found == taps_.end()) {
    const Expr is_inside = accesses_.within(place, w.limit);
    if (is_false(is_inside) || !spend(1)) return {};
    const auto here = [&](Expr e, Expr fill = {}) { return evaluate(e, site.coordinates, place, fill); };
    Partial fresh{here(w.value, w.identity)};
    if (w.reducer != Reducer::Route) fresh.value = accesses_.masked(fresh.value, is_inside, w.identity);
    if (w.code) fresh.code = picks(w) ? place * w.radix + here(w.code) : here(w.code);
    found = taps_.emplace(std::move(key), fresh).first;
  }
  Partial result = found->second;
  if (w.reducer != Reducer::Route) result.value = accesses_.masked(result.value, is_tap, w.identity);
  return result;
}

Partial Evaluator::combine(const Window& w, const Partial& a, const Partial& b) {
  if (!a.value || !b.value || !spend(1)) return a.value ? a : b;
  Partial result;
  if (!picks(w)) {
    result.value = add(a.value, b.value);
  } else if (!w.code) {
    result.value = binary(w.reducer == Reducer::Max ? Op::Greatest : Op::Least, a.value, b.value);
  } else {
    const Expr beats = w.reducer == Reducer::Max ? less(a.value, b.value) : less(b.value, a.value);
    Expr takes = either(beats, is_nan(b.value));
    if (w.unordered) {
      const Expr is_later_nan = both(is_nan(b.value), either(negate(is_nan(a.value)), below(a.code, b.code)));
      takes = either(either(beats, is_later_nan), both(equal(a.value, b.value), below(b.code, a.code)));
    }
    result = {select(takes, b.value, a.value), select(takes, b.code, a.code)};
  }
  accesses_.note_combined(result.value, a.value, b.value);
  return result;
}

Partial Evaluator::in_order(const Site& site, Expr first, int64_t taps, Partial result) {
  const Window& w = site.window;
  for (int64_t i = 0; i < taps; ++i) {
    const Partial next = tap(site, first + i);
    if (w.reducer != Reducer::Route || !next.value) {
      result = combine(w, result, next);
      continue;
    }
    if (!spend(1)) break;
    const Expr place = site.start + (first + i) * w.step;
    const Expr key = select(accesses_.within(place, w.limit), evaluate(w.key, site.coordinates, place), -1);
    const Expr wanted = site.coordinates[w.axis] - evaluate(w.key_origin, site.coordinates, place);
    const Expr won = both(accesses_.simplify(below(first + i, site.taps)), index_equal(key, wanted));
    const Expr sum = result.value ? result.value : w.identity;
    if (w.code) result.code = select(won, next.code, result.code ? result.code : -1);
    // Only the last window of the chain has to turn -0 into +0.
    result.value = select(won, result.value || !w.code ? add(sum, next.value) : next.value, sum);
  }
  return result;
}

/// Van Herk, Gil and Werman: a window is a suffix before the pivot and a prefix after it. Nothing is subtracted.
Partial Evaluator::around_pivot(const Site& site) {
  const Window& w = site.window;
  const int64_t taps = site.taps->value;
  const int64_t first = floor_divide(offset_of(site.start), w.step);
  Key key = site.line;
  key.push_back((site.start - (first * w.step))->id);
  auto found = pivots_.find(key);
  if (found == pivots_.end() || first < found->second.first || first >= found->second.left) {
    const int64_t scanned = taps > kMaxUnrolledTaps ? kLongestScan : taps;
    Pivot fresh{.left = first + scanned, .right = first + taps, .first = first};
    for (int64_t i = 0; i < scanned; ++i) fresh.suffixes.push_back(tap(site, i));
    if (scanned < taps) fresh.suffixes.push_back(looped(site, scanned, taps));
    for (int i = count(fresh.suffixes) - 2; i >= 0; --i)
      fresh.suffixes[i] = combine(w, fresh.suffixes[i], fresh.suffixes[i + 1]);
    fresh.prefixes.emplace_back();
    found = pivots_.insert_or_assign(std::move(key), std::move(fresh)).first;
  }
  Pivot& pivot = found->second;
  while (pivot.right + count(pivot.prefixes) <= first + taps) {
    const Partial next = tap(site, pivot.right + count(pivot.prefixes) - 1 - first);
    pivot.prefixes.push_back(combine(w, pivot.prefixes.back(), next));
  }
  return combine(w, pivot.suffixes[first - pivot.first], pivot.prefixes[first + taps - pivot.right]);
}

int64_t Evaluator::taps_per_element(int stage) {
  if (const auto found = taps_per_element_.find(stage); found != taps_per_element_.end()) return found->second;
  int64_t taps = 1;
  for (const Expr read : reads_in(expressions_of(loops_.stages[stage]))) {
    if (layout_.scratch.contains({stage_of(read), Part::Value})) continue;
    const auto* window = loops_.stages[stage_of(read)].as<Window>();
    const int64_t own = window != nullptr ? std::min(window->max_taps->range.hi, kMaxUnrolledTaps) : 1;
    taps = std::max(taps, saturating_multiply(own, taps_per_element(stage_of(read))));
  }
  return taps_per_element_[stage] = taps;
}

/// Taps `[first, end)` in a loop, which skips those outside the input.
Partial Evaluator::looped(const Site& site, Expr first, Expr end) {
  const Window& w = site.window;
  Expr lowest_start = site.start;
  Expr highest_start = site.start;
  if (uses(site.start, kUsesLane)) {
    lowest_start = substitute(site.start, lane(options_.lanes), 0);
    highest_start = substitute(site.start, lane(options_.lanes), options_.lanes - 1);
  }
  Site bounded = site;
  bounded.taps = end;
  if (uses(end, kUsesLane)) end = w.max_taps;
  const bool may_leave = w.max_taps->range.hi > kMaxUnrolledTaps && !is_reduction(loops_.stages[site.stage]) &&
                         !uses(site.start, kUsesMemory);
  if (may_leave && (!uses(site.start, kUsesLane) || slope_of(site.start, lane(options_.lanes)) >= 0)) {
    first = max(first, ceil_div(-highest_start, w.step));
    end = min(end, ceil_div(w.limit - lowest_start, w.step));
  }
  const Expr length = end - first;
  // Several loads must be in flight, even if each feeds many taps.
  const int64_t taps = taps_per_element(site.stage);
  const int64_t chunk = std::max<int64_t>(
      std::min(options_.chunk, (options_.lanes > 1 ? 1 : 4) * options_.chunk / taps) / (is_constant(length) ? 1 : 2),
      1);
  const Expr trips = is_constant(length) ? floor_div(length, chunk) : ceil_div(length, chunk);
  MILLPOND_CHECK(fold_depth_ < kMaxFolds);
  const Uses bit = uses_fold(fold_depth_);
  const Expr counter = variable(VarKind::Counter, fold_depth_, bit, {0, std::max<int64_t>(trips->range.hi - 1, 0)});
  const Expr origin = picks(w) && w.code ? site.start * w.radix : 0;
  const Partial initial{w.identity, w.reducer == Reducer::Route ? -1 : 0};
  Partial carried{variable(VarKind::Carry, carries_++, bit, {}, w.value->type)};
  if (w.code) {
    carried.code =
        variable(VarKind::Carry, carries_++, bit, loops_.read(site.stage, site.coordinates, Part::Code)->range);
  }

  ++fold_depth_;
  const Partial before{carried.value, w.code ? carried.code + origin : Expr()};
  const Expr from = first + counter * chunk;
  // Summing each chunk apart keeps a long sum accurate. Other windows go tap by tap, as they would if unrolled.
  const bool in_chunks = w.reducer == Reducer::Sum &&
                         (is_reduction(loops_.stages[site.stage]) || is_true(at_least(w.max_taps, kMaxOrderedLoop)));
  const Partial after = in_chunks || picks(w) ? combine(w, before, in_order(bounded, from, chunk))
                                              : in_order(bounded, from, chunk, before);
  --fold_depth_;
  regroups_ |= in_chunks && is_float(w.value->type);

  Exprs args{counter, trips, carried.value, initial.value, after.value};
  if (w.code) args.insert(args.end(), {carried.code, initial.code, after.code - origin});
  const Expr fold = intern({.op = Op::Fold, .args = std::move(args)});
  const std::optional<DType> exact_in = picks(w) ? w.value->exact_in : std::nullopt;
  Partial result{intern({.op = Op::FoldResult, .type = w.value->type, .exact_in = exact_in, .args = {fold}})};
  if (w.code)
    result.code = origin + intern({.op = Op::FoldResult, .value = 1, .args = {fold}, .range = carried.code->range});
  return is_constant(length) ? in_order(bounded, first + trips * chunk, length->value % chunk, result) : result;
}

Partial Evaluator::reduce(int stage, const Window& w, const Exprs& coordinates) {
  Exprs line = coordinates;
  line[w.axis] = 0;
  const Site site{
      stage, w, coordinates, evaluate(w.start, coordinates), evaluate(w.taps, coordinates), key_of(stage, line)};
  const int64_t most = std::min(site.taps->range.hi, w.max_taps->range.hi);
  const int64_t pace = slope_of(w.start, axis(w.axis)).value_or(kUnbounded);
  const bool overlaps = is_constant(w.taps) && pace > 0 && pace < most && !is_reduction(loops_.stages[stage]) &&
                        w.reducer != Reducer::Route;
  const bool is_short = most <= kMaxUnrolledTaps &&
                        (most <= options_.chunk || overlaps || most * taps_per_element(stage) <= 2 * kMaxUnrolledTaps);
  // A plane summed as one row has another order than its windows would, where a plan cannot tell that they cover it.
  regroups_ |= is_reduction(loops_.stages[stage]) && !picks(w) && is_float(w.value->type);
  Partial result;
  if (overlaps && (picks(w) || most > kMaxOrderedSum)) {
    regroups_ |= !picks(w) && is_float(w.value->type);
    result = around_pivot(site);
  } else {
    result = is_short ? in_order(site, 0, most) : looped(site, 0, site.taps);
  }
  if (!result.value) return {w.identity, w.code ? Expr(picks(w) ? 0 : -1) : Expr()};
  if (picks(w) && w.code) result.code = result.code - site.start * w.radix;
  return result;
}

}  // namespace millpond
