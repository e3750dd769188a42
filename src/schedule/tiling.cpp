#include "schedule/tiling.h"

#include <bit>
#include <ranges>

#include "schedule/blocking.h"
#include "schedule/structures.h"

namespace millpond {
namespace {

using Tile = std::vector<int64_t>;

constexpr int kMaxRecounts = 3;

std::vector<int64_t> tile_choices(int64_t items) {
  std::vector<int64_t> choices;
  for (int64_t most = 1; choices.empty() || choices.back() < items;
       most += most < 4 ? 1 : std::bit_floor(static_cast<uint64_t>(most)) / 2) {
    const int64_t choice = balanced(items, most, 1);
    if (choices.empty() || choice != choices.back()) choices.push_back(choice);
  }
  return choices;
}

class Tiler {
 public:
  Tiler(const Candidate& untiled, const Machine& machine, const Shapes& shapes, const std::function<double()>& jitter)
      : untiled_(untiled),
        machine_(machine),
        shapes_(shapes),
        jitter_(jitter),
        last_(untiled.schedule.phases.back()),
        items_(shapes.hints(item_counts(untiled.schedule, last_))),
        outward_(last_.order.rbegin(), last_.order.rend()) {}

  Candidate run(bool is_thorough) {
    Tile tile(items_.size(), 1);
    if (machine_.is_gpu && !untiled_.schedule.uses_scratch()) {
      // Threads simply take the items in memory order, which the model sees as this tile.
      int64_t room = 256;
      for (const int d : outward_) room /= tile[d] = balanced(items_[d], room, 1);
      return attempt(tile);
    }
    // Tiles that are one run in memory come first, then those with short rows. Each axis is then varied from the best.
    attempt(tile);
    if (!untiled_.schedule.tile.empty() && is_thorough) attempt(fitted(untiled_.schedule.tile));
    grow(tile, 0);
    if (outward_.size() > 1 && untiled_.schedule.phases.size() > 1) {
      const int row = outward_[0];
      const int64_t elements = traits_of(untiled_.schedule, last_)[row].windowed ? 64 : 16;
      tile[row] = balanced(items_[row], ceil_divide(elements, last_.elements_along(row)), 1);
      grow(tile, 1);
    }
    for (int pass = 0; pass < (is_thorough ? 2 : 1) && best().cost < HUGE_VAL; ++pass) {
      for (const int d : outward_) vary(best().schedule.tile, d);
    }
    if (is_thorough && machine_.is_gpu && !outward_.empty()) recount_short_rows();
    return best();
  }

  Candidate adjust() {
    if (machine_.is_gpu && !untiled_.schedule.uses_scratch()) return run(false);
    attempt(fitted(untiled_.schedule.tile));
    for (const int d : outward_) {
      const std::vector<int64_t> choices = tile_choices(items_[d]);
      Tile tile = best().schedule.tile;
      const auto own = static_cast<int>(std::ranges::lower_bound(choices, tile[d]) - choices.begin());
      for (int i = std::max(own - 2, 0); i < std::min(own + 3, count(choices)); ++i) {
        tile[d] = choices[i];
        attempt(tile);
      }
    }
    return best();
  }

 private:
  Tile fitted(Tile tile) const {
    for (const int d : outward_) tile[d] = balanced(items_[d], tile[d], 1);
    return tile;
  }

  Candidate with_best_threads(Candidate trial, const Layout& layout) const {
    Candidate best{trial.schedule, trial.items};
    const double noise = jitter_();
    for (const int threads : machine_.is_gpu ? std::vector{64, 128, 256, 512} : std::vector{1}) {
      if (!trial.schedule.uses_scratch() && machine_.is_gpu && threads != 256) continue;
      trial.schedule.threads = std::min(threads, machine_.max_threads);
      trial.cost = tiled_cost(trial.items, trial.schedule, layout, machine_, shapes_) * noise;
      if (trial.cost < best.cost) best = trial;
    }
    return best;
  }

  const Candidate& attempt(const Tile& tile) {
    const auto [found, is_fresh] = tried_.try_emplace(tile, untiled_);
    Candidate& trial = found->second;
    trial.schedule.tile = tile;
    if (is_fresh) trial = with_best_threads(trial, lay_out(trial.schedule, machine_, shapes_));
    return trial;
  }

  Candidate& best() {
    return std::ranges::min_element(tried_, {}, [](const auto& entry) { return entry.second.cost; })->second;
  }

  void vary(Tile tile, int d) {
    double least = HUGE_VAL;
    for (const int64_t choice : tile_choices(items_[d])) {
      tile[d] = choice;
      const double cost = attempt(tile).cost;
      if (least < HUGE_VAL && cost > 3 * least) break;
      least = std::min(least, cost);
    }
  }

  void grow(Tile tile, int first) {
    for (const int d : outward_ | std::views::drop(first)) {
      vary(tile, d);
      tile[d] = items_[d];
    }
  }

  /// Items were counted as if a warp had whole rows. In a tile that cuts them, it meets more lines and other banks.
  void recount_short_rows() {
    std::vector<Candidate> recounted;
    const auto is_settled = [&](const Candidate& c) {
      return c.cost == HUGE_VAL || c.schedule.tile[outward_[0]] == items_[outward_[0]];
    };
    while (!is_settled(best())) {
      Candidate trial = best();
      best().cost = trial.cost = HUGE_VAL;
      if (count(recounted) == kMaxRecounts) continue;
      const ExprArena discarded;
      const Layout layout = lay_out(trial.schedule, machine_, shapes_);
      for (int i = 0; i < count(trial.items); ++i) {
        const Phase& phase = trial.schedule.phases[i];
        if (const std::optional<Item> item = build_item(trial.schedule, phase, layout, machine_, kUnbounded))
          trial.items[i] = cost_of(*item, trial.schedule, phase, layout, machine_, shapes_);
      }
      recounted.push_back(with_best_threads(trial, layout));
    }
    for (const Candidate& c : recounted) tried_[c.schedule.tile] = c;
  }

  const Candidate& untiled_;
  const Machine& machine_;
  const Shapes& shapes_;
  const std::function<double()>& jitter_;
  const Phase& last_;
  Tile items_;
  Order outward_;
  std::map<Tile, Candidate> tried_;
};

}  // namespace

Candidate choose_tile(const Candidate& untiled, const Machine& machine, const Shapes& shapes,
                      const std::function<double()>& jitter, bool is_thorough) {
  const ExprArena discarded;
  return Tiler(untiled, machine, shapes, jitter).run(is_thorough);
}

Candidate adjust_tile(const Candidate& tiled, const Machine& machine, const Shapes& shapes,
                      const std::function<double()>& jitter) {
  const ExprArena discarded;
  return Tiler(tiled, machine, shapes, jitter).adjust();
}

}  // namespace millpond
