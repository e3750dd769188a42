#include "schedule/structures.h"

#include <bit>
#include <map>
#include <numeric>
#include <ranges>
#include <set>

#include "expr/index.h"
#include "expr/value.h"
#include "fusion/merge_axes.h"
#include "loop/split.h"
#include "schedule/layout.h"

namespace millpond {
namespace {

constexpr int64_t kMaxPeriod = 8;

using StageSet = std::set<int>;

/// Which axis a CPU's vectors run along.
enum class Lanes : uint8_t {
  Innermost,
  AcrossPlanes,   // The innermost axis that no window of the kernel runs along.
  AcrossWindows,  // The innermost axis that no window of the phase runs along.
  None,
};

struct Variant {
  const Loops* loops;
  StageSet required;
};

StageSet operator|(StageSet a, const StageSet& b) {
  a.insert(b.begin(), b.end());
  return a;
}

/// How many neighbours along an axis read the same element, where that is a constant.
int64_t repeats_along(Expr read, int d) {
  Exprs coordinates = read->args;
  remove_if(coordinates, [&](Expr e) { return !uses(e, uses_axis(d)); });
  const Expr quotient = count(coordinates) == 1 ? without_offset(coordinates[0]) : Expr(0);
  const bool divides = quotient->op == Op::FloorDiv && without_offset(quotient->args[0]) == axis(d);
  return divides ? as_integer(quotient->args[1]).value_or(1) : 1;
}

void mark_waits(Schedule& schedule) {
  std::vector<int> unfinished;
  for (Phase& phase : schedule.phases) {
    const std::vector<bool> read = stages_under(*schedule.loops, roots_of(schedule, phase));
    phase.waits = unfinished.empty() || std::ranges::any_of(unfinished, [&](int stage) { return read[stage]; });
    if (phase.waits) unfinished.clear();
    unfinished.push_back(phase.stage);
  }
}

class Lister {
 public:
  Lister(const Machine& machine, const Shapes& shapes, bool splits_all)
      : machine_(machine), shapes_(shapes), splits_all_(splits_all) {}

  Structures run(const Loops& loops) {
    add_all({&found_.variants.emplace_back(loops), {}});
    if (!machine_.is_gpu) add_merged(loops);
    for (const int64_t ways :
         machine_.is_gpu ? std::vector<int64_t>{4, 16, 64, 256} : std::vector<int64_t>{machine_.lanes}) {
      add_split(loops, ways, false);
      if (machine_.is_gpu) add_split(loops, ways, true);
    }
    return std::move(found_);
  }

 private:
  /// Rows that leave much of their last vector empty can be laid end to end.
  void add_merged(const Loops& loops) {
    const Buffer& output = loops.outputs[0].buffer;
    if (output.sizes.empty()) return;
    const int64_t row = as_integer(output.sizes[memory_order(output, shapes_).back()]).value_or(0);
    if (row % machine_.lanes == 0 || row > 3 * machine_.lanes) return;
    Loops merged = merge_axes(loops, shapes_, row);
    if (merged.outputs[0].buffer.sizes != output.sizes) add_all({&found_.variants.emplace_back(std::move(merged)), {}});
  }

  /// With `in_runs`, each thread reads whole vectors.
  void add_split(const Loops& original, int64_t ways, bool in_runs) {
    Loops loops = original;
    StageSet partials;
    for (int id = 0; id < count(loops.stages); ++id) {
      if (!is_reduction(loops.stages[id])) continue;
      const Window& window = *loops.stages[id].as<Window>();
      const int64_t run = in_runs ? std::min(kAlignment / size_of(loops.stages[id].dtype), 8) : 1;
      const int innermost = memory_orders(loops, shapes_)[id].back();
      const bool is_contiguous = innermost == window.axis;
      // A CPU splits only to fill its vectors.
      const bool has_vectors = !machine_.is_gpu && shapes_.hint(loops.stages[id].sizes[innermost]) >= machine_.lanes;
      const bool may_pay = !has_vectors && shapes_.hint(window.limit) >= 2 * ways * run;
      if (!(may_pay || (splits_all_ && window.adds_in_groups)) ||
          (in_runs && (!is_contiguous || !is_false(modulo(window.limit, run)))))
        continue;
      if (in_runs) loops = split_into_runs(loops, id++, run);
      loops = split_interleaved(loops, id, ways);
      partials.insert(id++);
    }
    if (!partials.empty()) add_all({&found_.variants.emplace_back(std::move(loops)), partials});
  }

  bool is_in_place(const Loops& loops, int stage) const {
    return !machine_.is_gpu && loops.stages[stage].as<Scatter>() != nullptr && strides_in_output(loops, stage);
  }

  /// A CPU scatters one element at a time, so it first computes them in vectors.
  StageSet kept_for_scatter(const Loops& loops, int scatter) const {
    StageSet kept = is_in_place(loops, scatter) ? StageSet{} : StageSet{scatter};
    const Scatter& s = *loops.stages[scatter].as<Scatter>();
    for (const Expr read : reads_in({s.target, s.value})) {
      if (!machine_.is_gpu && loops.stages[stage_of(read)].as<Buffer>() == nullptr) kept.insert(stage_of(read));
    }
    return kept;
  }

  void add_all(Variant variant) {
    const Loops& loops = *variant.loops;
    const bool is_split = !variant.required.empty();
    orders_ = memory_orders(loops, shapes_);
    StageSet operands;
    StageSet inner_windows;
    StageSet all_windows;
    for (int id = 0; id < count(loops.stages); ++id) {
      const Stage& stage = loops.stages[id];
      if (stage.as<Scatter>() != nullptr) variant.required = variant.required | kept_for_scatter(loops, id);
      if (stage.as<Window>() == nullptr) continue;
      all_windows.insert(id);
      const std::vector<bool> under = stages_under(loops, expressions_of(stage));
      for (int other = 0; other < id; ++other) {
        if (under[other] && loops.stages[other].as<Window>() != nullptr) inner_windows.insert(other);
      }
      for (const Expr read : reads_in(expressions_of(stage))) {
        const Stage& source = loops.stages[stage_of(read)];
        if (source.as<Pointwise>() != nullptr || (source.as<Buffer>() != nullptr && !machine_.is_gpu))
          operands.insert(stage_of(read));
      }
    }
    std::vector<StageSet> choices{{}};
    if (!is_split) choices = {{}, inner_windows, operands, operands | inner_windows};
    if (!machine_.is_gpu && !is_split) {
      StageSet last_windows;
      std::ranges::set_difference(all_windows, inner_windows, std::inserter(last_windows, last_windows.end()));
      const bool transposes = memory_order(loops.outputs[0].buffer, shapes_) != source_order(loops);
      if (transposes) choices.push_back(last_windows);
      choices.push_back(operands | all_windows);
    }
    const std::vector<Lanes> cpu_lanes{Lanes::Innermost, Lanes::AcrossPlanes, Lanes::AcrossWindows};
    for (const Lanes lanes : machine_.is_gpu ? std::vector{Lanes::None} : cpu_lanes) {
      for (const StageSet& kept : choices) {
        const Schedule schedule = schedule_of(loops, kept | variant.required, lanes);
        if (const std::optional<Schedule> paired = in_pairs(schedule)) add(*paired);
        add(schedule);
      }
    }
    if (machine_.is_gpu && !is_true(loops.outputs[0].buffer.span)) {
      // Where the layout changes, threads may follow the input's rather than the output's.
      for (const StageSet& kept : choices) {
        Schedule schedule = schedule_of(loops, kept | variant.required, Lanes::None);
        if (std::popcount(schedule.phases.back().row_axes) < 2) break;
        schedule.phases.back().order = source_order(loops);
        add(schedule);
      }
    }
    if (machine_.is_gpu) return;
    Schedule scalar = schedule_of(loops, variant.required, Lanes::None);
    if (is_split) {
      // With few results, vectors across them would leave too few tiles for the threads.
      Schedule mixed = schedule_of(loops, variant.required, Lanes::Innermost);
      mixed.phases.back() = scalar.phases.back();
      add(mixed);
    }
    add(scalar);
  }

  /// The order of the largest stage that the outputs read in their own coordinates.
  Order source_order(const Loops& loops) const {
    Loops with_outputs = loops;
    with_outputs.add({.sizes = loops.outputs[0].buffer.sizes, .body = Pointwise{loops.outputs[0].value}});
    return memory_orders(with_outputs, shapes_).back();
  }

  Schedule schedule_of(const Loops& loops, const StageSet& kept, Lanes lanes) const {
    Schedule schedule{.loops = &loops};
    for (const int stage : kept) schedule.phases.push_back({.stage = stage, .order = orders_[stage]});
    schedule.phases.push_back({.order = memory_order(loops.outputs[0].buffer, shapes_)});
    if (const int last = count(loops.stages) - 1; last >= 0 && is_in_place(loops, last))
      schedule.scatters_in_place = last;
    mark_waits(schedule);
    for (Phase& phase : schedule.phases) {
      const Exprs& sizes = schedule.sizes_of(phase);
      const std::vector<AxisTraits> traits = traits_of(schedule, phase);
      const auto is_long = [&](int d) { return shapes_.hint(sizes[d]) > 1; };
      if (phase.stage == kOutputs && !sizes.empty()) {
        for (const int row : {phase.order.back(), source_order(loops).back()})
          phase.row_axes |= is_long(row) ? uses_axis(row) : 0;
      }
      const auto is_free = [&](int d) {
        const auto runs_along = [&](const Stage& stage) {
          return stage.as<Window>() != nullptr && stage.as<Window>()->axis == d;
        };
        if (lanes == Lanes::Innermost) return is_long(d);
        if (2 * shapes_.hint(sizes[d]) < machine_.lanes || traits[d].windowed) return false;
        return lanes == Lanes::AcrossWindows || std::ranges::none_of(loops.stages, runs_along);
      };
      const auto inward = phase.order | std::views::reverse;
      auto chosen = std::ranges::find_if(inward, is_free);
      if (chosen == inward.end())
        chosen = std::ranges::max_element(inward, {}, [&](int d) { return shapes_.hint(sizes[d]); });
      phase.block.assign(sizes.size(), 1);
      if (lanes == Lanes::None || chosen == inward.end() || is_true(sizes[*chosen])) continue;
      phase.lane_axis = *chosen;
      phase.lanes = machine_.lanes;
      phase.block[*chosen] = phase.spread = traits[*chosen].period;
    }
    return schedule;
  }

  /// A CPU moves pairs of narrow elements more cheaply than single ones, and a GPU compares them so.
  std::optional<Schedule> in_pairs(Schedule schedule) const {
    const Loops& loops = *schedule.loops;
    bool found = false;
    for (Phase& phase : schedule.phases) {
      const Exprs& sizes = schedule.sizes_of(phase);
      const std::vector<AxisTraits> traits = traits_of(schedule, phase);
      if (phase.stage != kOutputs && loops.stages[phase.stage].as<Scatter>() != nullptr) return std::nullopt;
      if (machine_.is_gpu) {
        if (std::ranges::none_of(traits, &AxisTraits::compares_halves)) continue;
        for (const int d : phase.order) {
          if (!traits[d].windowed && shapes_.hint(sizes[d]) > 1) phase.pair_axis = d;
        }
        if (phase.pair_axis >= 0) phase.block[phase.pair_axis] = 2;
      } else {
        const int d = phase.pair_axis = phase.lane_axis;
        if (d < 0 || d != phase.order.back() || traits[d].windowed || !is_false(modulo(sizes[d], 2)) ||
            shapes_.hint(sizes[d]) <= phase.lanes || !is_narrow(loops))
          return std::nullopt;
        phase.block[d] = phase.spread = 2;
      }
      found |= phase.pair_axis >= 0;
    }
    return found ? std::optional(schedule) : std::nullopt;
  }

  bool is_narrow(const Loops& loops) const {
    const Buffer* largest = &loops.outputs[0].buffer;
    for (const Stage& stage : loops.stages) {
      const auto* buffer = stage.as<Buffer>();
      if (buffer != nullptr &&
          shapes_.hint(buffer->span * size_of(buffer->dtype) - largest->span * size_of(largest->dtype)) > 0)
        largest = buffer;
    }
    return size_of(largest->dtype) <= 2 && largest->dtype != DType::F16;
  }

  /// The large inputs that can be copied in aligned chunks.
  std::vector<int> inputs_to_mirror(const Loops& loops) const {
    int64_t largest = 0;
    const auto elements = [&](const Stage& stage) {
      return stage.as<Buffer>() != nullptr ? shapes_.hint(stage.as<Buffer>()->span) : 0;
    };
    for (const Stage& stage : loops.stages) largest = std::max(largest, elements(stage));
    std::vector<int> inputs;
    for (int id = 0; id < count(loops.stages); ++id) {
      const Stage& stage = loops.stages[id];
      if (2 * elements(stage) > largest && stage.as<Buffer>()->aligned && is_constant(stage.as<Buffer>()->span))
        inputs.push_back(id);
    }
    return inputs;
  }

  void add(const Schedule& schedule) {
    const auto same_phase = [](const Phase& a, const Phase& b) {
      return a.stage == b.stage && a.lane_axis == b.lane_axis && a.pair_axis == b.pair_axis && a.order == b.order;
    };
    const auto is_same = [&](const Schedule& other) {
      return other.loops == schedule.loops && std::ranges::equal(other.phases, schedule.phases, same_phase);
    };
    if (std::ranges::any_of(found_.schedules, is_same)) return;
    found_.schedules.push_back(schedule);
    if (!machine_.is_gpu) return;
    const std::vector<int> inputs = inputs_to_mirror(*schedule.loops);
    const auto is_plain = [](const Output& output) { return !output.when && is_constant(output.buffer.span); };
    for (const auto& [in, out] : {std::pair(true, false), {false, true}, {true, true}}) {
      if ((in && inputs.empty()) || (out && !std::ranges::all_of(schedule.loops->outputs, is_plain))) continue;
      Schedule& mirrored = found_.schedules.emplace_back(schedule);
      mirrored.mirrored_inputs = in ? inputs : std::vector<int>{};
      mirrored.mirrors_outputs = out;
    }
  }

  const Machine& machine_;
  const Shapes& shapes_;
  bool splits_all_;
  std::vector<Order> orders_;
  Structures found_;
};

}  // namespace

Structures list_structures(const Loops& loops, const Machine& machine, const Shapes& shapes, bool splits_all) {
  return Lister(machine, shapes, splits_all).run(loops);
}

Exprs roots_of(const Schedule& schedule, const Phase& phase) {
  return phase.stage == kOutputs ? expressions_of(schedule.loops->outputs)
                                 : expressions_of(schedule.loops->stages[phase.stage]);
}

std::vector<AxisTraits> traits_of(const Schedule& schedule, const Phase& phase) {
  const Loops& loops = *schedule.loops;
  const int rank = count(schedule.sizes_of(phase));
  std::vector<AxisTraits> traits(rank);
  // For each axis of each stage that the phase computes, the axes of the phase that it follows.
  std::map<int, std::vector<Uses>, std::greater<>> follows;
  std::vector<int64_t> repeats(rank, 1);
  const auto follow = [&](const Stage& reader, const Exprs& roots, const std::vector<Uses>& own) {
    for (const Expr read : reads_in(roots)) {
      for (int d = 0; d < count(own); ++d) {
        if (std::has_single_bit(own[d]) && reader.as<Scatter>() == nullptr) {
          int64_t& known = repeats[std::countr_zero(own[d] / uses_axis(0))];
          known = std::max(known, repeats_along(read, d));
        }
      }
      if (schedule.phase_of(stage_of(read)) != nullptr) continue;
      std::vector<Uses>& theirs = follows[stage_of(read)];
      theirs.resize(read->args.size());
      for (int e = 0; e < count(theirs); ++e) {
        for (int d = 0; d < count(own); ++d)
          theirs[e] |= (axes_used(reader, read->args[e]) & uses_axis(d)) != 0 ? own[d] : 0;
      }
    }
  };
  std::vector<Uses> identity(rank);
  for (int d = 0; d < rank; ++d) identity[d] = uses_axis(d);
  if (phase.stage == kOutputs) {
    follow({}, roots_of(schedule, phase), identity);
  } else {
    follows[phase.stage] = identity;
  }
  for (const auto& [id, own] : follows) {
    const Stage& stage = loops.stages[id];
    follow(stage, expressions_of(stage), own);
    const auto* window = stage.as<Window>();
    for (int d = 0; window != nullptr && d < rank; ++d) {
      traits[d].compares_halves |= picks(*window) && is_half(window->value->exact_in.value_or(DType::F32));
      if ((own[window->axis] & uses_axis(d)) == 0) continue;
      traits[d].windowed = true;
      const int64_t pace = slope_of(window->start, axis(window->axis)).value_or(window->period > 1 ? 1 : 0);
      if (pace > 0) traits[d].overlap += (as_integer(extent_of(*window)).value_or(1) - 1) / pace;
      traits[d].is_irregular |= pace == 0 && !is_reduction(stage);
      if (traits[d].period * window->period <= kMaxPeriod) traits[d].period *= window->period;
    }
  }
  for (int d = 0; d < rank; ++d) {
    const int64_t period = std::lcm(traits[d].period, repeats[d]);
    if (repeats[d] == 1 || period > kMaxPeriod) continue;
    traits[d].windowed = true;
    traits[d].period = period;
  }
  return traits;
}

}  // namespace millpond
