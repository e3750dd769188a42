// The algorithms of a Route. Its taps are the windows of the forward pool, and a tap's code is that window's key.
#include "expr/index.h"
#include "expr/value.h"
#include "schedule/evaluator.h"

namespace millpond {

/// These differ only in the sign of a zero. Without mask registers, clearing lanes is cheaper than choosing them.
Expr Evaluator::add_if(Expr condition, Expr sum, Expr term) const {
  if (options_.has_masks) return select(condition, add(sum, term), sum);
  return add(sum, select(condition, term, integer(term->type, 0)));
}

Partial Evaluator::route_in_order(const Site& site, Expr first, int64_t taps, Partial result) {
  const Window& w = site.window;
  for (int64_t i = 0; i < taps && spend(1); ++i) {
    const Partial next = tap(site, first + i);
    if (!next.value) continue;
    const Expr place = site.start + (first + i) * w.step;
    const Expr wanted = floor_div(site.coordinates[w.axis] - evaluate(w.key_origin, site.coordinates, place), w.unit);
    const Expr won =
        both(accesses_.simplify(below(first + i, site.taps)), index_equal(floor_div(next.code, w.radix), wanted));
    const Expr sum = result.value ? result.value : w.identity;
    if (w.code) result.code = select(won, modulo(next.code, w.radix), result.code ? result.code : -1);
    // Only the last window of the chain has to turn -0 into +0.
    result.value = result.value || !w.code ? add_if(won, sum, next.value) : select(won, next.value, sum);
  }
  return result;
}

/// The reverse of van Herk, Gil and Werman, for a block of as many outputs as there are taps. Windows that reach the
/// block's end, and whose winners lie between here and there, all have the same winner. So one scan forwards carries a
/// single sum to each such winner, and one scan backwards does the same for windows that began before the block.
std::vector<Partial> Evaluator::scan_block(const Site& site) {
  const Window& w = site.window;
  const int64_t taps = site.taps->value;
  const Expr unit = code_at(w, w.step);
  std::vector<Partial> block(taps);
  for (const bool forwards : {false, true}) {
    Partial carried;
    for (int64_t n = 0; n < taps && spend(2); ++n) {
      const int64_t i = forwards ? n : taps - 1 - n;
      // The window that begins at output i, or the one that ends there. Its code then counts from the block.
      const int64_t begins = forwards ? i : i - (taps - 1);
      const Partial next = forwards || n > 0 ? tap_at(site, site.start + ((begins + taps - 1) * w.step)) : Partial{};
      if (next.value) {
        const Expr code = next.code + unit * begins;
        const Expr joins = forwards ? below(next.code, unit * (taps - begins)) : at_least(next.code, unit * -begins);
        const Partial before = carried.value ? carried : Partial{w.identity, -1};
        // A tap without a key adds zero, and lies before any winner that is still to come.
        carried = {add_if(joins, before.value, next.value),
                   select(joins, forwards ? max(before.code, code) : code, before.code)};
      }
      if (!carried.value) continue;
      // A sum that has arrived is zero from then on, so only a code needs both bounds.
      const Expr is_reached = below(carried.code, unit * i + w.radix);
      const Expr is_ahead = at_least(carried.code, unit * i);
      const Expr arrives = w.code ? both(is_reached, is_ahead) : forwards ? is_reached : is_ahead;
      Partial& here = block[i];
      here.value = here.value ? add_if(arrives, here.value, carried.value) : select(arrives, carried.value, w.identity);
      if (w.code) here.code = select(arrives, carried.code, here.code ? here.code : unit * i - 1);
      carried.value = select(arrives, w.identity, carried.value);
    }
  }
  for (int64_t i = 0; i < taps; ++i) {
    if (block[i].code) block[i].code = block[i].code - unit * i;
  }
  return block;
}

/// The reverse of doubling, along a CPU's vectors. A window passes its gradient to the one of its two runs of taps that
/// holds the winner, and so on down to single taps. Runs that pass theirs to the same shorter run agree on the winner.
/// This is what reaches the run of `taps` that begins where the window `place` does.
Partial Evaluator::routed_to_run(const Site& site, Expr place, int64_t taps) {
  const Window& w = site.window;
  const int64_t lanes = options_.lanes;
  const int64_t all = site.taps->value;
  if (offset_of(place) + lanes - 1 + ((taps - 1) * w.step) < site.reach) return {};
  if (taps == all && !site.shifts_taps) return tap_at(site, place);
  Key key = site.line;
  key.insert(key.end(), {place->id, taps, site.reach});
  if (const auto found = runs_.find(key); found != runs_.end()) return found->second;

  const int64_t shift = floor_modulo(offset_of(place) - offset_of(site.start) - ((all - 1) * w.step), lanes);
  Partial result;
  if (shift != 0) {
    const Partial low = routed_to_run(site, place - shift, taps);
    result = slide(w, low, routed_to_run(site, place + (lanes - shift), taps), shift);
  } else if (taps == all) {
    result = tap_at(site, place);
  } else if (spend(2)) {
    const int64_t longer = std::min(2 * taps, all);
    const int64_t distance = (longer - taps) * w.step;
    const Expr end = code_at(w, taps * w.step);
    if (const Partial own = routed_to_run(site, place, longer); own.value) {
      const Expr stays = below(own.code, end);
      result = {select(stays, own.value, w.identity), select(stays, own.code, -1)};
    }
    if (const Partial earlier = routed_to_run(site, place - distance, longer); earlier.value) {
      const Expr comes = at_least(earlier.code, end);
      if (!result.value) result = {w.identity, -1};
      result = {add_if(comes, result.value, earlier.value),
                select(comes, earlier.code - code_at(w, distance), result.code)};
    }
  }
  return runs_[std::move(key)] = result;
}

Partial Evaluator::route_by_halving(const Site& site) {
  const Window& w = site.window;
  const Partial result = routed_to_run(site, site.start + ((site.taps->value - 1) * w.step), 1);
  return result.value && !w.code ? Partial{add(result.value, w.identity)} : result;
}

Partial Evaluator::route_by_scans(const Site& site) {
  const int64_t first = floor_divide(offset_of(site.start), site.window.step);
  Key key = site.line;
  key.push_back((site.start - (first * site.window.step))->id);
  auto found = blocks_.find(key);
  if (found == blocks_.end() || first < found->second.first || first >= found->second.first + site.taps->value)
    found = blocks_.insert_or_assign(std::move(key), std::pair(first, scan_block(site))).first;
  return found->second.second[first - found->second.first];
}

}  // namespace millpond
