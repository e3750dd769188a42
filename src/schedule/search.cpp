#include "schedule/search.h"

#include <cmath>
#include <random>
#include <ranges>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "schedule/blocking.h"
#include "schedule/emit.h"
#include "schedule/structures.h"
#include "schedule/tiling.h"
#include "support/check.h"

namespace millpond {
namespace {

/// A call's overhead hides a gain of this size.
constexpr double kNegligibleCost = 2e4;
/// Above this cost on a CPU, a wider search pays for itself within a few hundred calls.
constexpr double kLargeCost = 1.5e7;
/// A first estimate is optimistic, but not by this factor.
constexpr double kMisrefined = 1.3;
/// Polishing seldom gains more than this factor.
constexpr double kWorthPolishing = 1.5;
constexpr int kPolishingPasses = 3;

/// How hard to search.
struct Effort {
  /// Schedules whose first estimate is within this factor of the best are refined.
  double promising;
  int refined;
  int polished;
};

/// Longer code can take minutes to compile. The cost model avoids it, and a forced schedule must too.
constexpr int kMaxForcedCode = 4000;

int code_size_of(const Candidate& candidate) {
  int size = 0;
  for (const ItemCost& item : candidate.items) size += item.code_size;
  return size;
}

void keep_best(std::vector<Candidate>& candidates, int most, double factor) {
  std::ranges::stable_sort(candidates, {}, &Candidate::cost);
  candidates.resize(std::min(count(candidates), most));
  while (candidates.back().cost > factor * candidates[0].cost) candidates.pop_back();
}

class Search {
 public:
  Search(const Machine& machine, const Shapes& shapes, int seed)
      : machine_(machine), shapes_(shapes), seed_(seed), random_(seed), blocker_(machine, shapes, [this] {
          return jitter();
        }) {}

  Candidate run(const std::vector<Schedule>& schedules) {
    floor_ = least_cost(*schedules[0].loops, machine_, shapes_);
    std::vector<Candidate> candidates = first_estimates(schedules);
    keep_best(candidates, effort_at(least_).refined, effort_at(least_).promising);
    for (Candidate& candidate : candidates) {
      Candidate refined = estimate(candidate.schedule, HUGE_VAL, true);
      // Blocks that are best alone may leave no good tile that fits in scratch.
      if (refined.cost > kMisrefined * candidate.cost)
        refined = std::ranges::min(refined, with_best_tile(candidate, true), {}, &Candidate::cost);
      candidate = std::move(refined);
    }
    keep_best(candidates, count(candidates), kWorthPolishing);
    for (Candidate& candidate : candidates | std::views::take(effort_at(candidates[0].cost).polished))
      polish(candidate);
    return *std::ranges::min_element(candidates, {}, &Candidate::cost);
  }

 private:
  /// A longer search pays for itself only if a kernel is far from the speed of a copy, by much.
  Effort effort_at(double cost) const {
    const bool is_heavy = machine_.is_gpu ? cost > (1.2 * floor_) + kNegligibleCost : cost > kLargeCost;
    if (is_heavy) return {.promising = 1.8, .refined = 5, .polished = 3};
    return {.promising = 1.35, .refined = machine_.is_gpu ? 4 : 2, .polished = 0};
  }

  double jitter() { return seed_ > 0 ? std::uniform_real_distribution(1.0, 1.8)(random_) : 1; }

  std::vector<Candidate> first_estimates(const std::vector<Schedule>& schedules) {
    std::vector<Candidate> candidates;
    for (int i = 0; i < count(schedules); ++i) {
      const Schedule& schedule = schedules[(i + std::max(seed_ - 1, 0)) % count(schedules)];
      Candidate candidate = estimate(schedule, least_ * effort_at(least_).promising, false);
      if (candidate.cost == HUGE_VAL) continue;
      least_ = std::min(least_, candidate.cost);
      if (seed_ > 0 && code_size_of(candidate) <= kMaxForcedCode) return {candidate};
      candidates.push_back(std::move(candidate));
      if (seed_ == 0 && !machine_.is_gpu && least_ < kNegligibleCost) break;
    }
    MILLPOND_CHECK(!candidates.empty());
    return candidates;
  }

  Candidate with_best_tile(const Candidate& candidate, bool is_thorough) {
    return choose_tile(candidate, machine_, shapes_, [this] { return jitter(); }, is_thorough);
  }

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
    return with_best_tile(candidate, refines);
  }

  /// With one phase's block changed, and a tile of about the same elements.
  Candidate reblocked(Candidate candidate, int index, const Blocking& blocking) {
    Phase& phase = candidate.schedule.phases[index];
    for (int d = 0; phase.stage == kOutputs && d < count(phase.block); ++d)
      candidate.schedule.tile[d] = ceil_divide(candidate.schedule.tile[d] * phase.block[d], blocking.block[d]);
    phase.block = blocking.block;
    candidate.items[index] = blocking.item;
    return adjust_tile(candidate, machine_, shapes_, [this] { return jitter(); });
  }

  /// Changes blocks and the tile together, since each decides how much of the other is wasted at the borders.
  void polish(Candidate& candidate) {
    Candidate best = candidate;
    for (int pass = 0; pass < kPolishingPasses; ++pass) {
      const double before = best.cost;
      for (int i = count(best.items) - 1; i >= 0; --i) {
        for (int d = 0; d < count(best.schedule.phases[i].block); ++d) {
          for (const Blocking& blocking : blocker_.neighbours(best.schedule, i, d)) {
            Candidate trial = reblocked(best, i, blocking);
            if (trial.cost < 0.99 * best.cost) best = std::move(trial);
          }
        }
      }
      if (best.cost > 0.97 * before) break;
    }
    if (best.cost < candidate.cost) best = with_best_tile(best, true);
    if (best.cost < candidate.cost) candidate = std::move(best);
  }

  const Machine& machine_;
  const Shapes& shapes_;
  int seed_;
  std::minstd_rand random_;
  Blocker blocker_;
  double floor_ = 0;
  /// Of the first estimates.
  double least_ = HUGE_VAL;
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

void keep_grouping(std::vector<Schedule>& schedules, std::span<const int64_t> wanted, const Shapes& shapes) {
  const auto differs = [&](const Schedule& schedule) {
    const std::vector<int64_t> own = shapes.hints(grouping_of(*schedule.loops));
    return std::ranges::mismatch(own, wanted).in1 != own.end();
  };
  if (!std::ranges::all_of(schedules, differs)) std::erase_if(schedules, differs);
}

}  // namespace

ScheduledKernel schedule_kernel(const Loops& loops, const Machine& machine, Shapes& shapes, int free_slot, int seed,
                                std::optional<std::span<const int64_t>> grouping) {
  const Shapes typical = typical_shapes(loops, shapes);
  Structures structures = list_structures(loops, machine, typical, grouping.has_value());
  if (grouping) keep_grouping(structures.schedules, *grouping, shapes);
  const Candidate best = Search(machine, typical, seed).run(structures.schedules);
  ScheduledKernel result = emit(best.schedule, machine, shapes, typical, free_slot);
  result.grouping = grouping_of(*best.schedule.loops);
  result.group_cost = best.cost / static_cast<double>(typical.hint(result.kernel.groups));
  result.description += fmt::format("estimated {:.3g} {}\n", best.cost, machine.is_gpu ? "cycles" : "operations");
  return result;
}

}  // namespace millpond
