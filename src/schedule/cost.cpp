// Adds items up into the cost of a kernel.
#include "schedule/cost.h"

#include <cmath>

#include "expr/index.h"
#include "schedule/prefetch.h"
#include "schedule/timing.h"

namespace millpond {
namespace {

constexpr int64_t kSectorBytes = 32;

double amount(const Shapes& shapes, Expr e) { return static_cast<double>(shapes.hint(e)); }

double least_bytes(const Loops& loops, const Shapes& shapes) {
  double bytes = 0;
  const auto add = [&](const Buffer& buffer) {
    bytes += std::min(amount(shapes, product(buffer.sizes)), amount(shapes, buffer.span)) * size_of(buffer.dtype);
  };
  for (const Output& output : loops.outputs) add(output.buffer);
  for (const Stage& stage : loops.stages) {
    if (const auto* buffer = stage.as<Buffer>()) add(*buffer);
  }
  return bytes;
}

/// A tile's items in one phase. Sizes that are symbolic may be smaller than the region.
double items_in(const Schedule& schedule, const Layout& layout, int phase, const Shapes& shapes) {
  const std::vector<int64_t> all = shapes.hints(item_counts(schedule, schedule.phases[phase]));
  double items = 1;
  for (int d = 0; d < count(all); ++d)
    items *= static_cast<double>(std::min(all[d], shapes.hint(layout.regions[phase].counts[d])));
  return items;
}

/// The source elements that a tile's phase scatters.
double updates_in(const Layout& layout, int phase, const Shapes& shapes) {
  const auto found = layout.updates.find(phase);
  return found == layout.updates.end() ? 0 : amount(shapes, product(found->second.sources.counts));
}

double bytes_of(const std::vector<Mirror>& mirrors, const Layout& layout, const Shapes& shapes) {
  double bytes = 0;
  for (const Mirror& mirror : mirrors)
    bytes += amount(shapes, layout.memories[mirror.scratch].span) * size_of(layout.memories[mirror.scratch].dtype);
  return bytes;
}

}  // namespace

double untiled_cost(const ItemCost& item, const Schedule& schedule, const Phase& phase, const Machine& machine,
                    const Shapes& shapes) {
  const double items = amount(shapes, product(item_counts(schedule, phase)));
  if (!machine.is_gpu) return cpu_phase_cost({item, items}, machine);
  // A tile of one item for each thread, which moves this phase's share of the kernel's bytes.
  const int threads = std::min(machine.max_threads, 128);
  TileWork tile{
      .phases = {{item, std::min<double>(items, threads)}}, .tiles = std::ceil(items / threads), .threads = threads};
  tile.least = least_bytes(*schedule.loops, shapes) / count(schedule.phases);
  tile.read = tile.least / tile.tiles;
  if (schedule.uses_scratch()) {
    tile.scratch = std::min(least_bytes(*schedule.loops, shapes) / tile.tiles * 0.6,
                            static_cast<double>(machine.shared_bytes_per_group));
  }
  return gpu_cycles(tile, machine);
}

double tiled_cost(const std::vector<ItemCost>& items, const Schedule& schedule, const Layout& layout,
                  const Machine& machine, const Shapes& shapes) {
  if (!layout.is_valid) return HUGE_VAL;
  TileWork tile{.tiles = amount(shapes, product(layout.tile_counts)),
                .threads = schedule.threads,
                .scratch = amount(shapes, layout.scratch_bytes),
                .least = least_bytes(*schedule.loops, shapes),
                .copied_in = bytes_of(layout.input_mirrors, layout, shapes),
                .copied_out = bytes_of(layout.output_mirrors, layout, shapes)};
  for (int i = 0; i < count(items); ++i) {
    tile.phases.push_back(
        {items[i], items_in(schedule, layout, i, shapes), updates_in(layout, i, shapes), schedule.phases[i].waits});
  }
  for (const Stream& stream : layout.streams) {
    const Runs runs = runs_of(stream, shapes);
    const double number = amount(shapes, product(runs.counts));
    const bool is_written = layout.memories[stream.memory].written;
    const int64_t bytes = shapes.hint(runs.length) * size_of(stream.buffer->dtype);
    // A GPU moves whole sectors, and must read those that it writes in part. Its memory takes them two at a time.
    const int64_t unit = is_written && bytes > 2 * kSectorBytes ? 2 * kSectorBytes : kSectorBytes;
    const int64_t shared = machine.is_gpu && number > 1 && bytes % unit != 0 ? (is_written ? 4 : 1) * kSectorBytes : 0;
    (is_written ? tile.written : tile.read) += number * static_cast<double>(bytes + shared);
    tile.runs += number;
  }
  if (machine.is_gpu && !schedule.uses_scratch()) {
    // Threads take the items in order, whatever tile stands for them here.
    const double scale = schedule.threads / tile.phases[0].items;
    for (double* each : {&tile.phases[0].items, &tile.read, &tile.written, &tile.runs}) *each *= scale;
    tile.tiles = std::ceil(amount(shapes, product(item_counts(schedule, schedule.phases[0]))) / schedule.threads);
  }
  if (!machine.is_gpu) return cpu_cost(tile, machine);
  double cycles = gpu_cycles(tile, machine);
  if (tile.scratch > static_cast<double>(scratch_limit(schedule, machine))) cycles *= 100 * std::sqrt(tile.scratch);
  // Scratch that grows with a symbolic size would sooner or later need another kernel.
  return is_constant(layout.scratch_bytes) ? cycles : cycles * std::sqrt(tile.scratch);
}

double least_cost(const Loops& loops, const Machine& machine, const Shapes& shapes) {
  return copy_cost(least_bytes(loops, shapes), machine);
}

int64_t scratch_limit(const Schedule& schedule, const Machine& machine) {
  const bool scatters =
      std::ranges::any_of(schedule.loops->stages, [](const Stage& stage) { return stage.as<Scatter>() != nullptr; });
  return machine.shared_bytes_per_group - (scatters ? kClaimBytes : 0);
}

}  // namespace millpond
