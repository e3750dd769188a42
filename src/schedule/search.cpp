#include "schedule/search.h"

#include <cmath>
#include <numeric>
#include <random>
#include <ranges>
#include <set>

#include "expr/index.h"
#include "expr/rewrite.h"
#include "schedule/cost.h"
#include "schedule/emit.h"
#include "schedule/structures.h"
#include "support/check.h"

namespace millpond {
namespace {

/// Taps and elements in one item.
constexpr int64_t kItemBudget = 700;
constexpr int64_t kMaxBlock = 40;
/// Below this cost on a CPU, a call's overhead hides any gain.
constexpr double kNegligibleCost = 2e4;

struct Candidate {
  Schedule schedule;
  std::vector<ItemCost> items;
  double cost = HUGE_VAL;
};

/// The smallest multiple of `unit` that covers `size` in as few parts as `most` does.
int64_t balanced(int64_t size, int64_t most, int64_t unit) { return ceil_divide(ceil_divide(size, ceil_divide(size, most)), unit) * unit; }

class Search {
 public:
  Search(const Machine& machine, const Shapes& shapes, int seed) : machine_(machine), shapes_(shapes), seed_(seed), random_(seed) {}

  Candidate run(const std::vector<Schedule>& schedules) {
    Candidate best;
    for (int i = 0; i < count(schedules); ++i) {
      const Schedule& schedule = schedules[(i + std::max(seed_ - 1, 0)) % count(schedules)];
      Candidate candidate{schedule};
      if (!choose_blocks(candidate, best.cost)) continue;
      choose_tile(candidate);
      if (candidate.cost < best.cost) best = std::move(candidate);
      if (best.cost < HUGE_VAL && (seed_ > 0 || (!machine_.is_gpu && best.cost < kNegligibleCost))) break;
    }
    MILLPOND_CHECK(best.cost < HUGE_VAL);
    return best;
  }

 private:
  struct Blocking {
    std::vector<int64_t> block;
    ItemCost item;
    double cost = HUGE_VAL;
  };

  double jitter() { return seed_ > 0 ? std::uniform_real_distribution(1.0, 1.5)(random_) : 1; }

  /// Everything outside a phase that its best block depends on.
  static std::vector<int64_t> context_of(const Schedule& schedule, const Phase& phase) {
    std::vector<int64_t> key{reinterpret_cast<intptr_t>(schedule.loops), phase.stage, phase.lane_axis,
                             static_cast<int64_t>(phase.stage == kOutputs && schedule.mirrors_outputs)};
    const auto is_kept = [&](int id) { return schedule.phase_of(id) != nullptr; };
    const std::vector<bool> under = stages_under(*schedule.loops, roots_of(schedule, phase), is_kept);
    for (int id = 0; id < count(under); ++id) {
      if (under[id]) key.push_back(is_kept(id) ? schedule.phase_of(id)->lane_axis : -2 - std::ranges::count(schedule.mirrored_inputs, id));
    }
    return key;
  }

  bool choose_blocks(Candidate& candidate, double to_beat) {
    double total = 0;
    for (Phase& phase : candidate.schedule.phases) {
      const auto [found, fresh] = blockings_.try_emplace(context_of(candidate.schedule, phase));
      if (fresh) found->second = best_block(candidate.schedule, phase, to_beat);
      if (found->second.cost == HUGE_VAL) return false;
      phase.block = found->second.block;
      candidate.items.push_back(found->second.item);
      total = machine_.is_gpu ? found->second.cost / 2 : total + found->second.cost;
      if (total > to_beat) return false;
    }
    return true;
  }

  std::set<int64_t> block_choices(const Schedule& schedule, const Phase& phase, int d, const AxisTraits& traits) const {
    const Expr size = schedule.sizes_of(phase)[d];
    const int64_t hint = shapes_.hint(size);
    if (d == phase.lane_axis) {
      const int64_t vectors = ceil_divide(hint, phase.lanes * phase.spread);
      return is_constant(size) && vectors <= 4 ? std::set{vectors * phase.spread} : std::set<int64_t>{};
    }
    const auto inside = std::ranges::count_if(std::ranges::find(phase.order, d) + 1, phase.order.end(),
                                              [&](int other) { return shapes_.hint(schedule.sizes_of(phase)[other]) > 1; });
    std::set<int64_t> choices;
    if (!traits.windowed && inside > 1) return choices;
    const bool is_row = inside == 0;
    for (const int64_t most : {2, 4, 8, 16, 32}) {
      if (!traits.windowed && !is_row && most > (machine_.is_gpu ? 8 : 4)) break;
      const int64_t step = ceil_divide(most, traits.period) * traits.period;
      if (is_row || !is_constant(size)) choices.insert(step);
      if (is_constant(size)) choices.insert(balanced(hint, step, traits.period));
    }
    if (machine_.is_gpu && is_row && traits.windowed) choices.insert({12, 20, 24, 40});
    if (is_constant(size) && hint <= (is_row ? 2 * kMaxBlock : kMaxBlock)) choices.insert(hint);
    std::erase_if(choices, [&](int64_t block) { return block > 1 && block >= hint + (is_constant(size) ? 1 : hint); });
    return choices;
  }

  Blocking best_block(const Schedule& schedule, Phase& phase, double to_beat) {
    const std::vector<AxisTraits> traits = traits_of(schedule, phase);
    Blocking best;
    std::set<std::vector<int64_t>> tried;
    // The cost of the phase's present block; 0 if it was tried before.
    const auto attempt = [&](int64_t budget) {
      if (!tried.insert(phase.block).second) return 0.0;
      const Layout layout = lay_out_untiled(schedule, machine_, shapes_);
      const std::optional<Item> item = build_item(schedule, phase, layout, machine_, budget);
      if (!item) return HUGE_VAL;
      const ItemCost counted = cost_of(*item, schedule, phase, layout, machine_, shapes_);
      const double cost = untiled_cost(counted, schedule, phase, machine_, shapes_) * jitter();
      if (cost < best.cost) best = {phase.block, counted, cost};
      return cost;
    };
    // A phase that holds one window cannot be made smaller, so it has no budget.
    const auto is_kept = [&](int id) { return schedule.phase_of(id) != nullptr; };
    const std::vector<bool> under = stages_under(*schedule.loops, roots_of(schedule, phase), is_kept);
    const auto is_inner_window = [&](int id) {
      return under[id] && !is_kept(id) && schedule.loops->stages[id].as<Window>() != nullptr &&
             (phase.stage != kOutputs || reads_inlined_window(schedule, id));
    };
    const bool is_smallest = std::ranges::none_of(std::views::iota(0, count(under)), is_inner_window);
    if (attempt(is_smallest ? kUnbounded : kItemBudget) == HUGE_VAL) return best;
    for (int pass = 0; pass < 2; ++pass) {
      for (const int d : phase.order | std::views::reverse) {
        std::set<int64_t> choices = block_choices(schedule, phase, d, traits[d]);
        if (pass > 0 && d != phase.lane_axis) choices.insert(1);
        for (const int64_t block : choices) {
          phase.block[d] = block;
          if (attempt(kItemBudget) > 3 * best.cost && block > best.block[d]) break;
        }
        phase.block = best.block;
      }
      if (best.cost > 2 * to_beat) break;
    }
    return best;
  }

  static bool reads_inlined_window(const Schedule& schedule, int stage) {
    const auto is_kept = [&](int id) { return schedule.phase_of(id) != nullptr; };
    const std::vector<bool> under = stages_under(*schedule.loops, expressions_of(schedule.loops->stages[stage]), is_kept);
    return std::ranges::any_of(std::views::iota(0, count(under)), [&](int id) {
      return under[id] && !is_kept(id) && schedule.loops->stages[id].as<Window>() != nullptr;
    });
  }

  static std::vector<int64_t> tile_choices(int64_t items) {
    std::vector<int64_t> choices;
    for (int64_t most = 1; choices.empty() || choices.back() < items; most += most < 4 ? 1 : std::bit_floor(static_cast<uint64_t>(most)) / 2) {
      const int64_t choice = balanced(items, most, 1);
      if (choices.empty() || choice != choices.back()) choices.push_back(choice);
    }
    return choices;
  }

  void choose_tile(Candidate& candidate) {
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
    // Tiles that are one run in memory come first; then each axis is varied from the best of them.
    attempt();
    for (int pass = 0; pass < 3; ++pass) {
      for (const int d : order | std::views::reverse) {
        double least = HUGE_VAL;
        for (const int64_t choice : tile_choices(items[d])) {
          trial.tile[d] = choice;
          const double cost = attempt();
          if (least < HUGE_VAL && cost > 3 * least) break;
          least = std::min(least, cost);
        }
        if (pass > 0) trial.tile = candidate.schedule.tile;
        if (pass == 0) trial.tile[d] = items[d];
      }
      if (candidate.cost == HUGE_VAL) return;
      trial.tile = candidate.schedule.tile;
    }
  }

  const Machine& machine_;
  const Shapes& shapes_;
  int seed_;
  std::minstd_rand random_;
  std::map<std::vector<int64_t>, Blocking> blockings_;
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
  const auto is_sane = [&](const Exprs& all) { return std::ranges::all_of(larger.hints(all), [](int64_t size) { return size > 0; }); };
  const bool all_sane = is_sane(loops.outputs[0].buffer.sizes) && std::ranges::all_of(loops.stages, is_sane, &Stage::sizes);
  return all_sane ? larger : Shapes(shapes.example());
}

}  // namespace

ScheduledKernel schedule_kernel(const Loops& loops, const Machine& machine, Shapes& shapes, int free_slot, int seed) {
  const Shapes typical = typical_shapes(loops, shapes);
  const Structures structures = list_structures(loops, machine, typical);
  const Candidate best = Search(machine, typical, seed).run(structures.schedules);
  ScheduledKernel result = emit(best.schedule, machine, shapes, free_slot);
  result.group_cost = best.cost / static_cast<double>(typical.hint(result.kernel.groups));
  result.description += fmt::format("estimated {:.3g} {}\n", best.cost, machine.is_gpu ? "cycles" : "operations");
  return result;
}

}  // namespace millpond
