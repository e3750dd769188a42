// The algorithms of a window, and the choice among them.
#include <bit>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "expr/value.h"
#include "schedule/evaluator.h"
#include "support/check.h"

namespace millpond {
namespace {

constexpr int64_t kMaxUnrolledTaps = 64;
/// Sums this short are taken tap by tap, which gives the same bits under every schedule.
constexpr int64_t kMaxOrderedSum = 4;
constexpr int64_t kMaxOrderedLoop = 256;
constexpr int64_t kGroupOfTaps = 8;
constexpr int64_t kLongestScan = 32;
/// Below this, comparing each tap is cheaper than two scans.
constexpr int64_t kShortestScannedRoute = 8;
constexpr int64_t kShortestHalvedRoute = 7;
constexpr int64_t kMostShiftedVectors = 16;

/// Takes a code that counts from `origin` to one that counts from place 0.
Partial absolute(const Window& w, Partial partial, Expr origin) {
  if (picks(w) && partial.code) partial.code = partial.code + code_at(w, origin);
  return partial;
}

/// The inverse.
Partial relative(const Window& w, Partial partial, Expr origin) {
  if (picks(w) && partial.code) partial.code = partial.code - code_at(w, origin);
  return partial;
}

}  // namespace

Partial Evaluator::combine(const Window& w, const Partial& a, const Partial& b) {
  if (!a.value || !b.value || !spend(1)) return a.value ? a : b;
  Partial result;
  const Op op = traits_of(w.reducer).combines;
  if (!picks(w) || !w.code) {
    result.value = binary(op, a.value, b.value);
  } else {
    const Expr beats = op == Op::Greatest ? less(a.value, b.value) : less(b.value, a.value);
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
  if (w.reducer == Reducer::Route) return route_in_order(site, first, taps, result);
  // Codes that count from here are the same few constants for every output.
  const Expr origin = site.start + first * w.step;
  result = relative(w, result, origin);
  for (int64_t i = 0; i < taps; ++i) result = combine(w, result, relative(w, tap(site, first + i), origin));
  return absolute(w, result, origin);
}

/// Like `in_order`, for any window. Summing each group apart keeps a long sum accurate.
Partial Evaluator::in_groups(const Site& site, Expr first, int64_t taps, Partial result) {
  if (!site.window.adds_in_groups) return in_order(site, first, taps, result);
  for (int64_t i = 0; i < taps; i += kGroupOfTaps)
    result = combine(site.window, result, in_order(site, first + i, std::min(kGroupOfTaps, taps - i)));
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

Partial Evaluator::slide(const Window& w, const Partial& low, const Partial& high, int64_t shift) {
  const auto part = [&](Expr a, Expr b, Expr nothing) {
    return a || b ? accesses_.slide(a ? a : nothing, b ? b : nothing, shift) : Expr();
  };
  spend(1);
  return {part(low.value, high.value, w.identity), part(low.code, high.code, picks(w) ? 0 : -1)};
}

/// Doubling, for a window along a CPU's vectors: a run of taps is two shorter runs, and runs that begin at neighbouring
/// places are lanes of the same vectors. The code counts from `place`.
Partial Evaluator::run_at(const Site& site, Expr place, int64_t taps) {
  const Window& w = site.window;
  const int64_t lanes = options_.lanes;
  if (offset_of(place) + ((taps - 1) * w.step) > site.reach) return {};
  if (taps == 1 && !site.shifts_taps) return relative(w, tap_at(site, place), place);
  Key key = site.line;
  key.insert(key.end(), {place->id, taps, site.reach});
  if (const auto found = runs_.find(key); found != runs_.end()) return found->second;

  const bool holds_row = taps == 1 && is_constant(place - lane(options_.lanes));
  const int64_t shift = floor_modulo(offset_of(place) - (holds_row ? 0 : offset_of(site.start)), lanes);
  Partial result;
  if (shift != 0) {
    const Partial low = run_at(site, place - shift, taps);
    result = slide(w, low, run_at(site, place + (lanes - shift), taps), shift);
  } else if (taps == 1) {
    result = relative(w, tap_at(site, place), place);
  } else {
    // Runs may overlap where a tap can count twice.
    const auto first = static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(taps - 1)));
    const int64_t second = picks(w) ? first : taps - first;
    const int64_t distance = (taps - second) * w.step;
    const Partial before = run_at(site, place, first);
    result = combine(w, before, absolute(w, run_at(site, place + distance, second), distance));
  }
  return runs_[std::move(key)] = result;
}

Partial Evaluator::along_lanes(const Site& site, int64_t first, int64_t taps) {
  const Expr place = site.start + (first * site.window.step);
  return absolute(site.window, run_at(site, place, taps), place);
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

bool Evaluator::reads_scratch(int stage) const {
  const std::vector<bool> under = stages_under(loops_, expressions_of(loops_.stages[stage]));
  const auto is_kept = [&](const auto& entry) { return under[entry.first.first]; };
  const auto is_mirrored = [&](const auto& entry) {
    return under[entry.first] && layout_.memories[entry.second.memory].is_scratch();
  };
  return std::ranges::any_of(layout_.scratch, is_kept) || std::ranges::any_of(layout_.buffers, is_mirrored);
}

int64_t Evaluator::taps_per_trip(int stage, bool knows_length) {
  const Window& w = *loops_.stages[stage].as<Window>();
  const int64_t taps = taps_per_element(stage);
  // Symbolic windows are mostly short, and a CPU's item has other work to do while a tap is loaded.
  const bool is_reducing = w.adds_in_groups || w.step > w.unit || is_reduction(loops_.stages[stage]);
  if (options_.lanes > 1 && !is_constant(w.max_taps) && !is_reducing) return 1;
  // Several loads must be in flight, even if each feeds many taps.
  const int64_t most = std::min(options_.chunk, (options_.lanes > 1 ? 1 : 4) * options_.chunk / taps);
  return std::max<int64_t>(most / (knows_length ? 1 : 2), w.adds_in_groups && taps == 1 ? kGroupOfTaps : 1);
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
  const int64_t chunk = taps_per_trip(site.stage, is_constant(length));
  const Expr trips = is_constant(length) ? floor_div(length, chunk) : ceil_div(length, chunk);
  MILLPOND_CHECK(fold_depth_ < kMaxFolds);
  const Uses bit = uses_fold(fold_depth_);
  const Uses halves = dot(site.coordinates, Exprs(site.coordinates.size(), 1))->uses & kUsesHalf;
  const std::optional<DType> exact_in = picks(w) ? w.value->exact_in : std::nullopt;
  const Expr counter = variable(VarKind::Counter, fold_depth_, bit, {0, std::max<int64_t>(trips->range.hi - 1, 0)});
  const Expr origin = picks(w) && w.code ? code_at(w, site.start) : 0;
  const Partial initial{w.identity, w.reducer == Reducer::Route ? -1 : 0};
  Node value = *variable(VarKind::Carry, carries_++, bit | halves, {}, w.value->type);
  value.exact_in = exact_in;
  Partial carried{intern(std::move(value))};
  if (w.code) {
    carried.code = variable(VarKind::Carry, carries_++, bit | halves,
                            loops_.read(site.stage, site.coordinates, Part::Code)->range);
  }

  ++fold_depth_;
  const Partial before{carried.value, w.code ? carried.code + origin : Expr()};
  const Expr from = first + counter * chunk;
  const bool trips_are_taps = chunk == 1 && !uses(bounded.taps, kUsesLane);
  if (trips_are_taps) bounded.taps = from + 1;
  bounded.stays_inside = !trips_are_taps && !is_constant(length) && reads_scratch(site.stage);
  // Summing each chunk apart keeps a long sum accurate. Other windows go tap by tap, as they would if unrolled.
  const bool in_chunks =
      w.reducer == Reducer::Sum && !w.adds_in_groups && is_true(at_least(w.max_taps, kMaxOrderedLoop));
  const Partial after = in_chunks || picks(w) ? combine(w, before, in_order(bounded, from, chunk))
                                              : in_groups(bounded, from, chunk, before);
  --fold_depth_;
  regroups_ |= w.adds_in_groups ? chunk % kGroupOfTaps != 0 : in_chunks && is_float(w.value->type);

  Exprs args{counter, trips, carried.value, initial.value, after.value};
  if (w.code) args.insert(args.end(), {carried.code, initial.code, after.code - origin});
  const Expr fold = intern({.op = Op::Fold, .args = std::move(args)});
  Partial result{intern({.op = Op::FoldResult, .type = w.value->type, .exact_in = exact_in, .args = {fold}})};
  if (w.code)
    result.code = origin + intern({.op = Op::FoldResult, .value = 1, .args = {fold}, .range = carried.code->range});
  return is_constant(length) ? in_groups(bounded, first + trips * chunk, length->value % chunk, result) : result;
}

/// Whether neighbouring lanes hold neighbouring windows, which are short enough to be shifted into place.
bool Evaluator::lies_along_lanes(const Site& site) const {
  const Window& w = site.window;
  const auto in_lanes = [](Expr e) { return uses(e, kUsesLane); };
  return options_.lanes > 1 && is_constant(w.taps) && slope_of(w.start, axis(w.axis)) == 1 &&
         slope_of(site.start, lane(options_.lanes)) == 1 && !uses(site.start, kUsesMemory) &&
         std::ranges::count_if(site.coordinates, in_lanes) == 1 &&
         w.taps->value * w.step <= kMostShiftedVectors * options_.lanes;
}

/// Loading such a tap again is no dearer than shifting it.
bool Evaluator::is_plain_load(Expr e) const {
  if (e->op != Op::Read) return false;
  const Stage& source = loops_.stages[stage_of(e)];
  return layout_.scratch.contains({stage_of(e), Part::Value}) ||
         (source.as<Buffer>() != nullptr && size_of(source.dtype) >= 4);
}

Partial Evaluator::reduce(int stage, const Window& w, const Exprs& coordinates) {
  Exprs line = coordinates;
  line[w.axis] = 0;
  Site site{stage, w, coordinates, evaluate(w.start, coordinates), evaluate(w.taps, coordinates), key_of(stage, line)};
  const int64_t most = std::min(site.taps->range.hi, w.max_taps->range.hi);
  const int64_t pace = slope_of(w.start, axis(w.axis)).value_or(kUnbounded);
  const bool routes = w.reducer == Reducer::Route;
  const bool is_reducing = w.adds_in_groups || is_reduction(loops_.stages[stage]);
  const bool overlaps = is_constant(w.taps) && pace > 0 && pace < most && !is_reducing && !routes;
  const bool is_short = most <= kMaxUnrolledTaps &&
                        (most <= options_.chunk || overlaps || most * taps_per_element(stage) <= 2 * kMaxUnrolledTaps);
  const bool shares = overlaps && pace + 1 < most && (picks(w) || most > kMaxOrderedSum);
  const bool in_lanes = !is_reducing && lies_along_lanes(site);
  const bool is_sliding_route = routes && pace == 1 && is_constant(w.taps);
  const bool halves = is_sliding_route && in_lanes && most >= kShortestHalvedRoute;
  const bool scans =
      is_sliding_route && most >= kShortestScannedRoute && most <= kMaxUnrolledTaps && !uses(site.start, kUsesLane);
  site.shares_sums = halves || scans;
  if (in_lanes) {
    const int64_t own = offset_of(coordinates[w.axis]);
    const int64_t last_tap = offset_of(site.start) + ((most - 1) * w.step);
    site.reach = halves ? last_tap - std::max<int64_t>(own, 0)
                        : last_tap + std::max<int64_t>(options_.lane_elements - own, options_.lanes) - 1;
    site.shifts_taps = (is_short || shares || halves) && !is_plain_load(w.value);
  }
  regroups_ |= (shares || site.shares_sums) && !picks(w) && is_float(w.value->type);
  const Partial result = halves     ? route_by_halving(site)
                         : scans    ? route_by_scans(site)
                         : shares   ? (in_lanes ? along_lanes(site, 0, most) : around_pivot(site))
                         : is_short ? in_groups(site, 0, most)
                                    : looped(site, 0, site.taps);
  if (!result.value) return {w.identity, w.code ? Expr(picks(w) ? 0 : -1) : Expr()};
  return relative(w, result, site.start);
}

}  // namespace millpond
