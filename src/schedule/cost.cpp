// Adds items up into the cost of a kernel.
#include "schedule/cost.h"

#include <cmath>

#include "expr/index.h"
#include "schedule/prefetch.h"

namespace millpond {
namespace {

// What one of a GPU's processors does in a cycle.
constexpr double kIssuePerCycle = 3.6;
constexpr double kMemoryBytesPerCycle = 13;
constexpr double kCacheBytesPerCycle = 26;
constexpr double kRegistersPerProcessor = 65536;
constexpr double kThreadsPerProcessor = 2048;

/// An operation in the code costs this many at run time, which keeps small kernels quick to compile.
constexpr double kCodeSizeWeight = 60;

double amount(const Shapes& shapes, Expr e) { return static_cast<double>(shapes.hint(e)); }

/// Resources that work at once overlap well, though not perfectly.
double overlapped(std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += time * time * time;
  return std::cbrt(sum);
}

/// What one tile moves to and from its buffers.
struct Traffic {
  double read = 0;
  double written = 0;
  double runs = 0;
  /// Of the whole kernel, each byte counted once.
  double least = 0;
};

double least_bytes(const Loops& loops, const Shapes& shapes) {
  double bytes = 0;
  const auto add = [&](const Buffer& buffer) { bytes += std::min(amount(shapes, product(buffer.sizes)), amount(shapes, buffer.span)) * size_of(buffer.dtype); };
  for (const Output& output : loops.outputs) add(output.buffer);
  for (const Stage& stage : loops.stages) {
    if (const auto* buffer = stage.as<Buffer>()) add(*buffer);
  }
  return bytes;
}

Traffic traffic_of(const Schedule& schedule, const Layout& layout, const Shapes& shapes) {
  Traffic traffic{.least = least_bytes(*schedule.loops, shapes)};
  for (const Stream& stream : layout.streams) {
    const Runs runs = runs_of(stream, shapes);
    const double number = amount(shapes, product(runs.counts));
    const double bytes = number * amount(shapes, runs.length) * size_of(stream.buffer->dtype);
    (layout.memories[stream.memory].written ? traffic.written : traffic.read) += bytes;
    traffic.runs += number;
  }
  return traffic;
}

/// A tile's items in one phase. Sizes that are symbolic may be smaller than the region.
double items_in(const Schedule& schedule, const Layout& layout, int phase, const Shapes& shapes) {
  const std::vector<int64_t> all = shapes.hints(item_counts(schedule, schedule.phases[phase]));
  double items = 1;
  for (int d = 0; d < count(all); ++d) items *= static_cast<double>(std::min(all[d], shapes.hint(layout.regions[phase].counts[d])));
  return items;
}

/// The source elements that a tile's phase scatters.
double updates_in(const Schedule& schedule, const Layout& layout, int index, const Shapes& shapes) {
  const Phase& phase = schedule.phases[index];
  const Scatter* scatter = phase.stage == kOutputs ? nullptr : schedule.loops->stages[phase.stage].as<Scatter>();
  if (scatter == nullptr) return 0;
  double updates = 1;
  for (int d = 0; d < count(phase.block); ++d) {
    const Expr covered = layout.regions[index].counts[d] * phase.elements_along(d);
    updates *= amount(shapes, d == scatter->axis ? scatter->source_sizes[d] : min(covered, scatter->source_sizes[d]));
  }
  return updates;
}

double cpu_cost(const std::vector<ItemCost>& items, const Schedule& schedule, const Layout& layout, const Shapes& shapes) {
  const double tiles = amount(shapes, product(layout.tile_counts));
  const Traffic traffic = traffic_of(schedule, layout, shapes);
  double per_tile = 0;
  double code = 0;
  for (int i = 0; i < count(items); ++i) {
    per_tile += 30 + (items[i].operations * items_in(schedule, layout, i, shapes)) + (8 * updates_in(schedule, layout, i, shapes));
    code += items[i].code_size * kCodeSizeWeight;
  }
  // Scratch is written and read once, through whichever cache holds it.
  const double scratch = amount(shapes, layout.scratch_bytes);
  per_tile += scratch * (scratch <= 28 << 10 ? 0 : scratch <= 400 << 10 ? 0.1 : 0.4);
  const double moved = traffic.read + traffic.written + (40 * traffic.runs);
  per_tile += (25 * traffic.runs) + (moved * (moved <= 100 << 10 ? 0.04 : moved <= kMaxPrefetchedBytes ? 0.07 : 0.4));
  // The next tile must be far enough ahead for its lines to arrive.
  per_tile += 150;
  const double work = per_tile * tiles;
  // Threads finish together only if each has several tiles.
  const double imbalance = work > 1e5 ? 1 + (std::min(work / 1e5, 8.0) / tiles) : 1;
  return (work * imbalance) + code;
}

double resident_threads(int registers) {
  return std::min(kThreadsPerProcessor, kRegistersPerProcessor / (std::ceil(std::max(registers, 32) / 8.0) * 8));
}

double gpu_cost(const std::vector<ItemCost>& items, const Schedule& schedule, const Layout& layout, const Machine& machine, const Shapes& shapes) {
  const double tiles = amount(shapes, product(layout.tile_counts));
  const Traffic traffic = traffic_of(schedule, layout, shapes);
  const double warps = schedule.threads / 32.0;
  double issue = schedule.uses_scratch() ? 40 * warps : 0;
  double wavefronts = 0;
  double cache_bytes = traffic.read + (16 * traffic.runs);
  double serial = 350;
  int registers = 0;
  for (int i = 0; i < count(items); ++i) {
    const double elements = items_in(schedule, layout, i, shapes);
    const double warp_items = schedule.uses_scratch() ? std::ceil(elements / 32) : elements / 32;
    const double updates = std::ceil(updates_in(schedule, layout, i, shapes) / schedule.threads);
    issue += (warp_items * items[i].operations) + (updates * warps * 100);
    wavefronts += elements / 32 * items[i].wavefronts;
    cache_bytes += elements * items[i].stored_sectors;
    serial += (std::ceil(warp_items / warps) * (items[i].waiting + (2 * items[i].operations))) + (updates * 1200);
    registers = std::max(registers, items[i].registers);
  }
  for (const auto* mirrors : {&layout.input_mirrors, &layout.output_mirrors}) {
    for (const Mirror& mirror : *mirrors) {
      const double bytes = amount(shapes, layout.memories[mirror.scratch].span) * size_of(layout.memories[mirror.scratch].dtype);
      issue += (bytes / 512 * 8) + (25 * warps);
      wavefronts += bytes / 128 * 1.5;
      serial += bytes / 16 / schedule.threads * 20;
      cache_bytes += bytes * (mirrors == &layout.output_mirrors ? 1 : 0) + (mirrors == &layout.input_mirrors ? std::max(bytes - traffic.read, 0.0) : 0);
    }
  }
  if (!layout.input_mirrors.empty()) serial += 900;

  const double scratch = amount(shapes, layout.scratch_bytes);
  const double by_scratch = std::floor(static_cast<double>(machine.shared_bytes_per_processor) / (scratch + 1024));
  const double resident = std::clamp(std::min(by_scratch, std::floor(resident_threads(registers) / schedule.threads)), 1.0, 32.0);
  const double turns = std::ceil(tiles / machine.processors);
  const double memory_bytes = traffic.least + (0.2 * std::max((cache_bytes * tiles) - traffic.least, 0.0));
  double cycles = overlapped({memory_bytes / kMemoryBytesPerCycle / machine.processors, turns * cache_bytes / kCacheBytesPerCycle,
                              turns * issue / kIssuePerCycle, turns * wavefronts, std::max(turns / resident, 1.0) * serial});
  if (scratch > static_cast<double>(scratch_limit(schedule, machine))) cycles *= 100 * std::sqrt(scratch);
  // Scratch that grows with a symbolic size would sooner or later need another kernel.
  if (!is_constant(layout.scratch_bytes)) cycles *= std::sqrt(scratch);
  return cycles;
}

}  // namespace

double untiled_cost(const ItemCost& item, const Schedule& schedule, const Phase& phase, const Machine& machine, const Shapes& shapes) {
  const double items = amount(shapes, product(item_counts(schedule, phase)));
  if (!machine.is_gpu) return (items * item.operations) + (item.code_size * kCodeSizeWeight);
  const double warps = std::max(items / 32 / machine.processors, 1.0);
  const double resident = resident_threads(item.registers) / 32 * (schedule.uses_scratch() ? 0.6 : 1);
  const double memory = least_bytes(*schedule.loops, shapes) / kMemoryBytesPerCycle / machine.processors;
  return overlapped({memory / count(schedule.phases), warps * item.stored_sectors * 32 / kCacheBytesPerCycle * 1.5,
                     warps * item.operations / kIssuePerCycle, warps * item.wavefronts,
                     std::max(warps / resident, 1.0) * (350 + item.waiting + (2 * item.operations))}) + item.code_size;
}

double tiled_cost(const std::vector<ItemCost>& items, const Schedule& schedule, const Layout& layout, const Machine& machine, const Shapes& shapes) {
  if (!layout.is_valid) return HUGE_VAL;
  return machine.is_gpu ? gpu_cost(items, schedule, layout, machine, shapes) : cpu_cost(items, schedule, layout, shapes);
}

int64_t scratch_limit(const Schedule& schedule, const Machine& machine) {
  const bool scatters = std::ranges::any_of(schedule.loops->stages, [](const Stage& stage) { return stage.as<Scatter>() != nullptr; });
  return machine.shared_bytes_per_group - (scatters ? kClaimBytes : 0);
}

}  // namespace millpond
