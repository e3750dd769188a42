#include "schedule/blocking.h"

#include <ranges>
#include <set>

#include "graph/signature.h"
#include "schedule/structures.h"

namespace millpond {
namespace {

/// Taps, combinations and elements in one item.
constexpr int64_t kItemBudget = 900;
constexpr int64_t kMaxBlock = 40;
constexpr int64_t kMaxShiftedVectors = 8;
/// A larger block must gain this much to be worth trying a larger one still.
constexpr double kWorthwhile = 0.96;
/// On each side of a block, among the choices for its axis.
constexpr int kNeighbours = 2;

std::vector<bool> inlined_under(const Schedule& schedule, const Exprs& roots) {
  return stages_under(*schedule.loops, roots, [&](int id) { return schedule.phase_of(id) != nullptr; });
}

bool inlines_window(const Schedule& schedule, const Exprs& roots, const std::function<bool(int)>& counts) {
  const std::vector<bool> under = inlined_under(schedule, roots);
  return std::ranges::any_of(std::views::iota(0, count(under)), [&](int id) {
    return under[id] && schedule.phase_of(id) == nullptr && schedule.loops->stages[id].as<Window>() != nullptr &&
           counts(id);
  });
}

/// Whether no window of the phase is computed inside another, so that no schedule could make its item smaller.
bool is_smallest(const Schedule& schedule, const Phase& phase) {
  return !inlines_window(schedule, roots_of(schedule, phase), [&](int id) {
    return phase.stage != kOutputs ||
           inlines_window(schedule, expressions_of(schedule.loops->stages[id]), [](int) { return true; });
  });
}

struct AxisChoices {
  std::vector<int64_t> blocks;  // Rising.
  int64_t likely = 1;
};

AxisChoices choices_along(const Schedule& schedule, const Phase& phase, int d, const AxisTraits& traits,
                          const Machine& machine, const Shapes& shapes) {
  const Expr size = schedule.sizes_of(phase)[d];
  const int64_t hint = shapes.hint(size);
  if (d == phase.lane_axis) {
    const int64_t vectors = ceil_divide(hint, phase.lanes * phase.spread);
    // Windows along the vectors need one vector more than they yield.
    const int64_t most = traits.overlap > 1 || (!traits.windowed && d == phase.order.back()) ? kMaxShiftedVectors : 4;
    std::set<int64_t> blocks{phase.spread};
    if (is_constant(size) && vectors <= most) blocks.insert(vectors * phase.spread);
    for (int64_t n = 2; n <= std::min(most, vectors); n *= 2)
      blocks.insert((is_constant(size) ? balanced(vectors, n, 1) : n) * phase.spread);
    const bool likes_many = traits.overlap > 1 || (vectors == 2 && phase.pair_axis < 0);
    return {{blocks.begin(), blocks.end()}, likes_many ? *blocks.rbegin() : phase.spread};
  }
  const auto inside = std::ranges::count_if(std::ranges::find(phase.order, d) + 1, phase.order.end(), [&](int other) {
    return shapes.hint(schedule.sizes_of(phase)[other]) > 1;
  });
  const bool is_row = inside == 0 || (phase.row_axes & uses_axis(d)) != 0;
  const int64_t unit = d == phase.pair_axis ? 2 : 1;
  // Where one or two vectors hold all channels, only a block of planes can share the arithmetic on indices.
  const bool has_few_vectors =
      phase.lane_axis >= 0 && shapes.hint(schedule.sizes_of(phase)[phase.lane_axis]) <= 2 * phase.lanes;
  if (hint == 1 || (!traits.windowed && !is_row && inside > (has_few_vectors ? 2 : 1))) return {{unit}, unit};
  std::set<int64_t> blocks{unit};
  for (const int64_t most : {2, 4, 8, 16, 32}) {
    if (!traits.windowed && !is_row && most > 8) break;
    const int64_t step = ceil_divide(most, traits.period) * traits.period;
    if (is_row || !is_constant(size)) blocks.insert(step);
    if (is_constant(size)) blocks.insert(balanced(hint, step, traits.period));
  }
  if (machine.is_gpu && is_row && traits.windowed) blocks.insert({12, 20, 24, 40});
  if (is_constant(size) && hint <= (is_row ? 2 * kMaxBlock : kMaxBlock)) blocks.insert(hint);
  // Scans fit such blocks exactly.
  for (const int64_t scans : {1, 2}) {
    if (traits.overlap > 4 && traits.period == 1 && scans * traits.overlap <= kMaxBlock)
      blocks.insert(scans * traits.overlap);
  }
  std::erase_if(blocks, [&](int64_t block) {
    return block % unit != 0 || block >= hint + (is_constant(size) ? std::max(traits.period, unit) : hint);
  });

  // A row is moved in whole vectors; elsewhere, a block as long as the overlap shares most of what it can.
  int64_t wanted = traits.period * std::clamp<int64_t>(traits.overlap, 1, 16);
  if (is_row) {
    wanted = std::max<int64_t>(wanted, machine.is_gpu
                                           ? kAlignment / std::min(size_of(schedule.loops->outputs[0].buffer.dtype), 4)
                                           : phase.lanes);
  }
  if (is_row && machine.is_gpu) wanted = std::min<int64_t>(wanted, std::max<int64_t>(8, traits.overlap));
  if (traits.is_irregular && hint <= 16 && blocks.contains(hint)) wanted = hint;
  const auto distance = [&](int64_t block) {
    const bool is_ragged = block % traits.period != 0 || (is_row && block % 4 != 0 && block != hint);
    return std::abs(std::log(static_cast<double>(block) / static_cast<double>(wanted))) + (is_ragged ? 0.5 : 0) -
           (is_row && block == hint ? 0.5 : 0);
  };
  return {{blocks.begin(), blocks.end()}, *std::ranges::min_element(blocks, {}, distance)};
}

std::vector<AxisChoices> choices_of(const Schedule& schedule, const Phase& phase, const Machine& machine,
                                    const Shapes& shapes) {
  const std::vector<AxisTraits> traits = traits_of(schedule, phase);
  std::vector<AxisChoices> choices(traits.size());
  for (int d = 0; d < count(traits); ++d) choices[d] = choices_along(schedule, phase, d, traits[d], machine, shapes);
  return choices;
}

}  // namespace

/// The key holds everything outside a phase that its best block depends on.
Blocker::Trials& Blocker::trials_of(const Schedule& schedule, const Phase& phase) {
  std::vector<int64_t> key{reinterpret_cast<intptr_t>(schedule.loops),
                           phase.stage,
                           phase.lane_axis,
                           phase.pair_axis,
                           phase.order.empty() ? 0 : phase.order.back(),
                           static_cast<int64_t>(phase.stage == kOutputs && schedule.mirrors_outputs)};
  const std::vector<bool> under = inlined_under(schedule, roots_of(schedule, phase));
  for (int id = 0; id < count(under); ++id) {
    const Phase* kept = schedule.phase_of(id);
    if (!under[id]) continue;
    key.push_back(kept != nullptr ? (2 * kept->lane_axis) + 2 + int{kept->pair_axis >= 0 && !machine_.is_gpu}
                                  : -2 - std::ranges::count(schedule.mirrored_inputs, id));
  }
  return trials_[key];
}

const Blocking& Blocker::attempt(const Schedule& schedule, const Phase& phase, int64_t budget) {
  Trials& trials = trials_of(schedule, phase);
  const auto [found, fresh] = trials.tried.try_emplace(phase.block, Blocking{phase.block});
  Blocking& trial = found->second;
  if (!fresh && (trial.cost < HUGE_VAL || budget < kUnbounded)) return trial;
  const ExprArena discarded;
  const Layout layout = lay_out_untiled(schedule, machine_, shapes_);
  const std::optional<Item> item = build_item(schedule, phase, layout, machine_, budget);
  if (!item) return trial;
  trial.item = cost_of(*item, schedule, phase, layout, machine_, shapes_);
  trial.cost = untiled_cost(trial.item, schedule, phase, machine_, shapes_) * jitter_();
  if (trial.cost < trials.best.cost) trials.best = trial;
  return trial;
}

Blocking Blocker::guess(Schedule schedule, int index) {
  Phase& phase = schedule.phases[index];
  if (const Trials& known = trials_of(schedule, phase); !known.tried.empty()) return known.best;
  const std::vector<AxisChoices> choices = choices_of(schedule, phase, machine_, shapes_);
  std::ranges::transform(choices, phase.block.begin(), &AxisChoices::likely);
  // Outer axes give way first.
  Order yielding = phase.order;
  std::ranges::stable_partition(yielding, [&](int d) { return (phase.row_axes & uses_axis(d)) == 0; });
  for (const int d : yielding) {
    if (attempt(schedule, phase, kItemBudget).cost < HUGE_VAL) break;
    phase.block[d] = choices[d].blocks[0];
  }
  if (trials_of(schedule, phase).best.cost == HUGE_VAL)
    attempt(schedule, phase, is_smallest(schedule, phase) ? kUnbounded : kItemBudget);
  return trials_of(schedule, phase).best;
}

Blocking Blocker::refine(Schedule schedule, int index) {
  Phase& phase = schedule.phases[index];
  const Blocking& best = trials_of(schedule, phase).best;
  const std::vector<AxisChoices> choices = choices_of(schedule, phase, machine_, shapes_);
  for (int pass = 0; pass < 2; ++pass) {
    for (const int d : phase.order | std::views::reverse) {
      const std::vector<int64_t>& blocks = choices[d].blocks;
      const auto start = static_cast<int>(std::ranges::find(blocks, best.block[d]) - blocks.begin());
      for (const int direction : {1, -1}) {
        // Costs along a row are jagged, since some lengths suit the vectors and others do not.
        int patience = d == phase.order.back() || machine_.is_gpu ? 2 : 1;
        for (int i = start + direction; i >= 0 && i < count(blocks) && patience > 0; i += direction) {
          const double before = best.cost;
          phase.block = best.block;
          phase.block[d] = blocks[i];
          const double cost = attempt(schedule, phase, kItemBudget).cost;
          patience -= cost == HUGE_VAL ? 2 : cost > before * kWorthwhile ? 1 : 0;
        }
      }
    }
  }
  return best;
}

std::vector<Blocking> Blocker::neighbours(Schedule schedule, int index, int axis) {
  Phase& phase = schedule.phases[index];
  const std::vector<int64_t> blocks = choices_of(schedule, phase, machine_, shapes_)[axis].blocks;
  const auto own = static_cast<int>(std::ranges::find(blocks, phase.block[axis]) - blocks.begin());
  std::vector<Blocking> found;
  for (int i = std::max(own - kNeighbours, 0); i < std::min(own + kNeighbours + 1, count(blocks)); ++i) {
    phase.block[axis] = blocks[i];
    const Blocking& trial = attempt(schedule, phase, kItemBudget);
    if (trial.cost == HUGE_VAL) break;
    if (i != own) found.push_back(trial);
  }
  return found;
}

}  // namespace millpond
