#include "schedule/search.h"

#include <cmath>
#include <random>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "schedule/blocking.h"
#include "schedule/emit.h"
#include "schedule/structures.h"
#include "schedule/tiling.h"
#include "support/check.h"

namespace millpond {
namespace {

/// Below this cost on a CPU, a call's overhead hides any gain.
constexpr double kNegligibleCost = 2e4;
/// Schedules whose first estimate is within this factor of the best are refined.
constexpr double kPromising = 1.35;
/// Above this cost on a CPU, a wider search pays for itself within a few hundred calls.
constexpr double kLargeCost = 1.5e7;
constexpr double kPromisingIfLarge = 1.8;
/// A first estimate is optimistic, but not by this factor.
constexpr double kMisrefined = 3;

/// Longer code can take minutes to compile. The cost model avoids it, and a forced schedule must too.
constexpr int kMaxForcedCode = 4000;

int code_size_of(const Candidate& candidate) {
  int size = 0;
  for (const ItemCost& item : candidate.items) size += item.code_size;
  return size;
}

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
          estimate(schedules[(i + std::max(seed_ - 1, 0)) % count(schedules)], promising(least), false);
      if (candidate.cost == HUGE_VAL) continue;
      if (seed_ > 0 && code_size_of(candidate) <= kMaxForcedCode) {
        candidates = {std::move(candidate)};
        least = candidates[0].cost;
        break;
      }
      least = std::min(least, candidate.cost);
      candidates.push_back(std::move(candidate));
      if (seed_ == 0 && !machine_.is_gpu && least < kNegligibleCost) break;
    }
    MILLPOND_CHECK(!candidates.empty());
    std::ranges::stable_sort(candidates, {}, &Candidate::cost);
    Candidate best;
    const int most = std::min(count(candidates), machine_.is_gpu || least > kLargeCost ? 4 : 2);
    for (int i = 0; i < most && candidates[i].cost <= promising(least); ++i) {
      Candidate refined = estimate(candidates[i].schedule, HUGE_VAL, true);
      if (refined.cost < best.cost) best = std::move(refined);
    }
    // Blocks are refined before the tile is known, and may leave no good tile that fits in scratch.
    return best.cost < kMisrefined * least ? best : candidates[0];
  }

 private:
  double promising(double least) const {
    return least * (!machine_.is_gpu && least > kLargeCost ? kPromisingIfLarge : kPromising);
  }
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
    return choose_tile(candidate, machine_, shapes_, [this] { return jitter(); }, refines);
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
