#include "schedule/search.h"

#include <cmath>
#include <numeric>
#include <random>
#include <ranges>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "schedule/blocking.h"
#include "schedule/emit.h"
#include "schedule/structures.h"
#include "support/check.h"

namespace millpond {
namespace {

/// Below this cost on a CPU, a call's overhead hides any gain.
constexpr double kNegligibleCost = 2e4;
/// Schedules whose first estimate is within this factor of the best are refined.
constexpr double kPromising = 1.35;

struct Candidate {
  Schedule schedule;
  std::vector<ItemCost> items;
  double cost = HUGE_VAL;
};

class Search {
 public:
  Search(const Machine& machine, const Shapes& shapes, int seed)
      : machine_(machine), shapes_(shapes), seed_(seed), random_(seed), blocker_(machine, shapes, [this] {
          return jitter();
        }) {}

  Candidate run(const std::vector<Schedule>& schedules) {
    std::vector<Candidate> candidates;
    double least = HUGE_VAL;
    for (int i = 0; i < count(schedules); ++i) {
      Candidate candidate =
          estimate(schedules[(i + std::max(seed_ - 1, 0)) % count(schedules)], least * kPromising, false);
      if (candidate.cost == HUGE_VAL) continue;
      least = std::min(least, candidate.cost);
      candidates.push_back(std::move(candidate));
      if (seed_ > 0 || (!machine_.is_gpu && least < kNegligibleCost)) break;
    }
    MILLPOND_CHECK(!candidates.empty());
    std::ranges::stable_sort(candidates, {}, &Candidate::cost);
    Candidate best = candidates[0];
    for (int i = 0;
         i < std::min(count(candidates), machine_.is_gpu ? 4 : 2) && candidates[i].cost <= least * kPromising; ++i) {
      Candidate refined = estimate(candidates[i].schedule, HUGE_VAL, true);
      if (refined.cost < (seed_ > 0 ? HUGE_VAL : best.cost)) best = std::move(refined);
    }
    return best;
  }

 private:
  double jitter() { return seed_ > 0 ? std::uniform_real_distribution(1.0, 1.8)(random_) : 1; }

  Candidate estimate(const Schedule& schedule, double to_beat, bool refines) {
    Candidate candidate{schedule};
    double total = 0;
    for (int i = 0; i < count(schedule.phases); ++i) {
      const Blocking blocking =
          refines ? blocker_.refine(candidate.schedule, i) : blocker_.guess(candidate.schedule, i);
      total = machine_.is_gpu ? blocking.cost / 2 : total + blocking.cost;
      if (total >= to_beat) return {};
      candidate.schedule.phases[i].block = blocking.block;
      candidate.items.push_back(blocking.item);
    }
    const ExprArena discarded;
    choose_tile(candidate, refines ? 3 : 2);
    return candidate;
  }

  static std::vector<int64_t> tile_choices(int64_t items) {
    std::vector<int64_t> choices;
    for (int64_t most = 1; choices.empty() || choices.back() < items;
         most += most < 4 ? 1 : std::bit_floor(static_cast<uint64_t>(most)) / 2) {
      const int64_t choice = balanced(items, most, 1);
      if (choices.empty() || choice != choices.back()) choices.push_back(choice);
    }
    return choices;
  }

  void choose_tile(Candidate& candidate, int passes) {
    Schedule trial = candidate.schedule;
    const Order& order = trial.phases.back().order;
    const std::vector<int64_t> items = shapes_.hints(item_counts(trial, trial.phases.back()));
    std::map<std::vector<int64_t>, double> tried;
    const auto attempt = [&] {
      const auto [found, fresh] = tried.try_emplace(trial.tile, HUGE_VAL);
      if (!fresh) return found->second;
      const Layout layout = lay_out(trial, machine_, shapes_);
      const double noise = jitter();
      for (const int threads : machine_.is_gpu ? std::vector{64, 128, 256, 512} : std::vector{1}) {
        if (!trial.uses_scratch() && machine_.is_gpu && threads != 256) continue;
        trial.threads = std::min(threads, machine_.max_threads);
        const double cost = tiled_cost(candidate.items, trial, layout, machine_, shapes_) * noise;
        found->second = std::min(found->second, cost);
        if (cost < candidate.cost) candidate = {trial, candidate.items, cost};
      }
      return found->second;
    };
    trial.tile.assign(items.size(), 1);
    if (machine_.is_gpu && !trial.uses_scratch()) {
      // Threads simply take the items in memory order, which the model sees as this tile.
      int64_t room = 256;
      for (const int d : order | std::views::reverse) room /= trial.tile[d] = balanced(items[d], room, 1);
      attempt();
      return;
    }
    const auto vary = [&](int d) {
      double least = HUGE_VAL;
      for (const int64_t choice : tile_choices(items[d])) {
        trial.tile[d] = choice;
        const double cost = attempt();
        if (least < HUGE_VAL && cost > 3 * least) break;
        least = std::min(least, cost);
      }
    };
    const auto grow = [&](const Order& outward) {
      for (const int d : outward) {
        vary(d);
        trial.tile[d] = items[d];
      }
    };
    // Tiles that are one run in memory come first, then those with short rows. Each axis is then varied from the best.
    Order outward(order.rbegin(), order.rend());
    attempt();
    grow(outward);
    if (outward.size() > 1 && trial.phases.size() > 1) {
      const Phase& last = trial.phases.back();
      const int row = outward[0];
      trial.tile.assign(items.size(), 1);
      trial.tile[row] = balanced(
          items[row], ceil_divide(traits_of(trial, last)[row].windowed ? 64 : 16, last.elements_along(row)), 1);
      grow({outward.begin() + 1, outward.end()});
    }
    for (int pass = 1; pass < passes && candidate.cost < HUGE_VAL; ++pass) {
      for (const int d : outward) {
        trial.tile = candidate.schedule.tile;
        vary(d);
      }
    }
  }

  const Machine& machine_;
  const Shapes& shapes_;
  int seed_;
  std::minstd_rand random_;
  Blocker blocker_;
};

/// A symbolic kernel may first meet a tiny call, and must still suit the large ones that follow.
Shapes typical_shapes(const Loops& loops, const Shapes& shapes) {
  constexpr int64_t kSmallCall = 1 << 16;
  constexpr int64_t kTypicalSize = 64;
  Exprs sizes;
  for (const Stage& stage : loops.stages) {
    if (stage.as<Buffer>() == nullptr) continue;
    if (shapes.hint(product(stage.sizes)) >= kSmallCall) return Shapes(shapes.example());
    sizes.insert(sizes.end(), stage.sizes.begin(), stage.sizes.end());
  }
  Signature example = shapes.example();
  for (const Expr e : nodes_of(sizes)) {
    if (e->op == Op::Var) example[e->value] = std::max(example[e->value], kTypicalSize);
  }
  const Shapes larger(example);
  const auto is_sane = [&](const Exprs& all) {
    return std::ranges::all_of(larger.hints(all), [](int64_t size) { return size > 0; });
  };
  const bool all_sane =
      is_sane(loops.outputs[0].buffer.sizes) && std::ranges::all_of(loops.stages, is_sane, &Stage::sizes);
  return all_sane ? larger : Shapes(shapes.example());
}

}  // namespace

ScheduledKernel schedule_kernel(const Loops& loops, const Machine& machine, Shapes& shapes, int free_slot, int seed) {
  const Shapes typical = typical_shapes(loops, shapes);
  const Structures structures = list_structures(loops, machine, typical);
  const Candidate best = Search(machine, typical, seed).run(structures.schedules);
  ScheduledKernel result = emit(best.schedule, machine, shapes, typical, free_slot);
  result.group_cost = best.cost / static_cast<double>(typical.hint(result.kernel.groups));
  result.description += fmt::format("estimated {:.3g} {}\n", best.cost, machine.is_gpu ? "cycles" : "operations");
  return result;
}

}  // namespace millpond
