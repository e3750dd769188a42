#include "schedule/timing.h"

#include <cmath>
#include <numeric>

#include "schedule/prefetch.h"

namespace millpond {
namespace {

double weighted(const Amounts& work, const Amounts& weights) {
  return std::inner_product(work.begin(), work.end(), weights.begin(), 0.0);
}
double excess(double amount, double limit) { return std::max(amount - limit, 0.0); }

/// Resources that work at once overlap well, though not perfectly.
double overlapped(double power, std::initializer_list<double> times) {
  double sum = 0;
  for (const double time : times) sum += std::pow(time, power);
  return std::pow(sum, 1 / power);
}

namespace cpu {
/// For each kind of work.
constexpr Amounts kWeights{1.35, 1.85, 0.55, 2.2, 0.15, 1.25, 2.4, 4.6, 2.2, 0.5, 0.5, 1, 0.3, 4.8, 2.5, 6};
constexpr double kPerItem = 7;
constexpr double kPerSpill = 7;
constexpr double kPerLongCode = 1.2;
constexpr double kPerTile = 90;
constexpr double kPerRun = 12;
constexpr double kPerByte[] = {0.09, 0.105, 0.125};
constexpr double kPerScratchByte[] = {0.05, 0.2};
/// An operation in the code costs this many at run time, which keeps small kernels quick to compile.
constexpr double kCodeSizeWeight = 100;
/// Each thread allocates its own, so more than this is a last resort, whatever time it saves.
constexpr double kAmpleScratch = 4 << 20;
}  // namespace cpu

namespace gpu {
/// Instructions for each kind of work.
constexpr Amounts kInstructions{1, 1, 0.9, 0, 0, 1.5, 1, 0.8, 5, 0, 0.6, 0.45};
constexpr double kPerItem = 10;
constexpr double kPerWarp = 25;
constexpr double kPerSpill = 19;
constexpr double kPerUpdate = 100;
constexpr double kRegisterScale = 0.55;
constexpr double kRegistersPerCode = 0.025;
constexpr double kLeastRegisters = 6;

// What a processor does in one cycle.
constexpr double kIssuePerCycle = 4;
constexpr double kLogicPerCycle = 2.8;
constexpr double kWavefrontsPerCycle = 1.25;
constexpr double kCacheBytesPerCycle = 36;
constexpr double kBurstBytesPerCycle = 110;

// The share of these bytes that costs as much as bytes from memory.
constexpr double kRereadShare = 0.085;
constexpr double kPartialStoreShare = 0.43;
constexpr double kPartialLineShare = 0.5;
constexpr double kScatteredShare = 0.045;
constexpr double kRunBytes = 60;
constexpr double kFirstCacheBytes = 256 << 10;

// In cycles.
constexpr double kTileLatency = 1700;
constexpr double kLoadLatency = 250;
constexpr double kCopyLatency = 450;
constexpr double kUpdateLatency = 300;
constexpr double kLatencyPerLoad = 45;
constexpr double kLatencyPerInstruction = 2.7;

constexpr double kMemoryBytesPerCycle = 14;
constexpr double kRegistersPerProcessor = 65536;
constexpr double kThreadsPerProcessor = 2048;
}  // namespace gpu

}  // namespace

double cpu_phase_cost(const PhaseWork& phase, const Machine& machine) {
  using namespace cpu;
  const ItemCost& item = phase.item;
  const double each = kPerItem + weighted(item.work, kWeights) +
                      (kPerSpill * excess(item.registers, machine.registers - 4)) +
                      (kPerLongCode * excess(item.code_size, 1500));
  return (each * phase.items) + (8 * phase.updates) + (item.code_size * kCodeSizeWeight);
}

double cpu_cost(const TileWork& tile, const Machine& machine) {
  using namespace cpu;
  double work = 0;
  for (const PhaseWork& phase : tile.phases)
    work += cpu_phase_cost({phase.item, phase.items * tile.tiles, phase.updates * tile.tiles}, machine);
  // Bytes cost more in each cache that is further away.
  const double moved = tile.read + tile.written + (40 * tile.runs);
  const int distance = moved <= 100 << 10 ? 0 : moved <= kMaxPrefetchedBytes ? 1 : 2;
  const double per_scratch_byte = tile.scratch <= 32 << 10 ? 0 : kPerScratchByte[tile.scratch <= 400 << 10 ? 0 : 1];
  work += tile.tiles *
          (kPerTile + (kPerRun * tile.runs) + (moved * kPerByte[distance]) + (tile.scratch * per_scratch_byte));
  work *= std::max(tile.scratch / kAmpleScratch, 1.0);
  // Threads finish together only if each has several tiles.
  return work > 2e5 ? work * (1 + (std::min(work / 2e5, 8.0) / tile.tiles)) : work;
}

double copy_cost(double bytes, const Machine& machine) {
  return machine.is_gpu ? bytes / gpu::kMemoryBytesPerCycle / machine.processors : bytes * cpu::kPerByte[0];
}

double gpu_cycles(const TileWork& tile, const Machine& machine) {
  using namespace gpu;
  const double warps = tile.threads / 32.0;
  const double most_registers = std::min(255.0, kRegistersPerProcessor / tile.threads);
  const double copied = tile.copied_in + tile.copied_out;
  double instructions = (tile.scratch > 0 ? kPerWarp * warps : 0) + (copied / 64);
  double logic = 0;
  double wavefronts = copied / 64;
  double loaded = 0;
  double unused_line_bytes = 0;
  double stored = tile.copied_out;
  double latency = kTileLatency + (tile.copied_in > 0 ? kCopyLatency : 0);
  double registers = 32;
  double loading_rounds = 1;
  double code = 0;
  double warp_items_so_far = 0;
  for (const auto& [item, items, updates, waits] : tile.phases) {
    const Amounts& work = item.work;
    const double warp_items = std::ceil(items / 32);
    warp_items_so_far = (waits ? 0 : warp_items_so_far) + warp_items;
    const double rounds = std::max(
        std::ceil(warp_items_so_far / warps) - std::ceil((warp_items_so_far - warp_items) / warps), warp_items / warps);
    const double update_rounds = std::ceil(updates / tile.threads);
    const double needed = kLeastRegisters + (item.registers * kRegisterScale) + (item.code_size * kRegistersPerCode);
    const double spilled = kPerSpill * excess(needed, most_registers);
    const double each = kPerItem + weighted(work, kInstructions) + spilled;
    instructions += (warp_items * each) + (update_rounds * warps * kPerUpdate);
    logic += warp_items * (work[kLogic] + (work[kNarrow] / 2));
    wavefronts += items / 32 * (work[kBufferWavefronts] + work[kScratchWavefronts] + spilled);
    loaded += items * work[kLoadedSectors];
    // A loop comes back for the rest of a line too late for memory to serve it in one burst.
    if (work[kWaits] > 1) unused_line_bytes += items * excess(4 * work[kBufferWavefronts], work[kLoadedSectors]);
    stored += items * work[kStoredSectors];
    latency += rounds * ((work[kWaits] * kLoadLatency) + (work[kBufferLoads] * kLatencyPerLoad) +
                         (each * kLatencyPerInstruction));
    latency += (update_rounds * kUpdateLatency) + (std::ceil(update_rounds / kUpdatesInRound) * 2 * kLoadLatency);
    registers = std::max(registers, std::min(needed, most_registers));
    if (work[kBufferLoads] > 0) loading_rounds = std::max(loading_rounds, rounds);
    code += item.code_size;
  }
  const double by_scratch = std::floor(static_cast<double>(machine.shared_bytes_per_processor) / (tile.scratch + 1024));
  const double by_registers =
      (std::min(kThreadsPerProcessor, kRegistersPerProcessor / registers) / tile.threads) - (registers > 32 ? 0.4 : 0);
  const double turns = std::ceil(tile.tiles / machine.processors);
  const double resident = std::clamp(std::min(by_scratch, by_registers), 1.0, std::clamp(turns, 1.0, 32.0));

  const double read = std::max(tile.read, tile.copied_in) + (kRunBytes * tile.runs);
  const double moved = std::max(read + tile.written, 1.0);
  // Sectors that several loads share are fetched again if the resident tiles overflow the first cache.
  const double pressure =
      std::pow(0.35 * resident * tile.read / std::max(kFirstCacheBytes - (resident * tile.scratch), 1e4), 2);
  const double fetched_again = pressure / (1 + pressure) * excess(loaded, tile.read);
  const double wasted = (kRereadShare * excess(moved * tile.tiles, tile.least)) +
                        (kPartialStoreShare * excess(stored, tile.written) * tile.tiles);
  // Groups that load a little at a time keep many places in memory open at once.
  const double scattered =
      1 + (kScatteredShare * std::log2(loading_rounds) * excess(tile.read, tile.copied_in) / moved);
  const double memory =
      (tile.least + wasted + (kPartialLineShare * std::min(unused_line_bytes, tile.read) * tile.tiles)) * scattered /
      kMemoryBytesPerCycle / machine.processors;

  const double busy =
      overlapped(4, {instructions / kIssuePerCycle, logic / kLogicPerCycle, wavefronts / kWavefrontsPerCycle});
  // A group cannot hide its own loads and barriers; only other groups on its processor can.
  const double alone = latency + (0.45 * busy) + (moved / kBurstBytesPerCycle);
  const double cycles = overlapped(4.8, {memory, turns * (read + fetched_again + stored) / kCacheBytesPerCycle,
                                         turns * busy, turns / resident * alone});
  // Estimates for long code and for large groups err on the low side.
  return (cycles + (0.7 * alone)) * (1 + (code / 5e4) + (tile.scratch / 5e6));
}

}  // namespace millpond
