#include "runtime/compiler.h"

#include "expr/index.h"
#include "expr/rewrite.h"

namespace millpond {
namespace {

/// Tests set this to reach schedules that the cost model would not choose.
int schedule_seed() {
  const char* given = std::getenv("MILLPOND_SCHEDULE");
  return given != nullptr ? static_cast<int>(std::strtol(given, nullptr, 10)) : 0;
}

bool sums_floats(const Loops& loops) {
  return std::ranges::any_of(loops.stages, [](const Stage& stage) {
    const auto* window = stage.as<Window>();
    return window != nullptr && !picks(*window) && is_float(stage.dtype) && !is_true(window->max_taps);
  });
}

void check_supported(const Kernel& kernel, const Device& device) {
  // Metal's 31 arguments include the scalars.
  const int most = device.target() == Target::Metal ? 30 : kMaxKernelBuffers;
  if (count(kernel.slots()) > most)
    refuse(kernel.name, "Expected a chain that reads at most {} tensors, but got {}.", most, kernel.slots().size());
  if (device.has_float64() ||
      std::ranges::none_of(nodes_of(expressions_of(kernel.body)), [](Expr e) { return e->type == Type::F64; }))
    return;
  refuse(kernel.name, "Expected float32 or a narrower dtype, since the {} device has no float64, but got float64.",
         device.description());
}

}  // namespace

Compilation compile(const Graph& graph, const Signature& example, const Device& device, LoweringOptions options) {
  Compilation c{.shapes = Shapes(example)};
  options.is_for_gpu = device.machine().is_gpu;
  options.gathers_quickly = device.machine().has_masks();
  c.lowered = lower(graph, c.shapes, options);
  // The last bits of a sum belong to its schedule, and must not change with the luck of a bet.
  if (std::ranges::any_of(c.lowered.allocations, &Allocation::is_bet) && sums_floats(c.lowered.loops)) {
    options.bets = Bets::None;
    return compile(graph, example, device, std::move(options));
  }
  Machine machine = device.machine_at_hand();
  // Every other forced schedule streams its outputs, however small.
  if (schedule_seed() % 2 == 1 && !machine.is_gpu) machine.processors = 0;
  c.fusion = fuse(c.lowered, c.shapes);
  for (const Loops& loops : c.fusion.kernels) {
    const int free_slot = c.lowered.inputs + count(c.lowered.allocations);
    std::optional<std::span<const int64_t>> grouping = options.grouping;
    if (grouping) grouping = grouping->subspan(std::min(grouping->size(), c.grouping.size()));
    const Kernel& kernel =
        c.kernels.emplace_back(schedule_kernel(loops, machine, c.shapes, free_slot, schedule_seed(), grouping)).kernel;
    std::ranges::copy(c.kernels.back().grouping, std::back_inserter(c.grouping));
    check_supported(kernel, device);
    if (kernel.workspace_slot)
      c.lowered.allocations.push_back({.dtype = DType::U8, .sizes = {bytes_of(kernel, free_slot)}, .strides = {1}});
  }
  return c;
}

Expr bytes_of(const Kernel& kernel, int slot) {
  if (slot == kernel.workspace_slot) return kernel.groups * kernel.scratch_bytes;
  const Memory& memory = *std::ranges::find(kernel.memories, slot, &Memory::slot);
  return memory.span * size_of(memory.dtype);
}

std::string explain(const Graph& graph, const Signature& example, const Device& device, bool stages, bool code) {
  const ExprArena arena;
  const Compilation c = compile(graph, example, device, {.bets = Bets::SeparateCells});
  std::string text;
  const auto add = [&](std::string_view title, std::string_view lines) {
    text += fmt::format("  {}\n", title);
    for (size_t end = 0; (end = lines.find('\n')) != std::string_view::npos; lines.remove_prefix(end + 1))
      text += fmt::format("    {}\n", lines.substr(0, end));
  };
  if (stages) add("graph:", graph.to_string());
  for (int i = 0; i < count(c.kernels); ++i) {
    const Kernel& kernel = c.kernels[i].kernel;
    int64_t bytes[2] = {};
    for (const Memory& memory : kernel.memories)
      bytes[memory.written ? 1 : 0] += memory.is_scratch() ? 0 : c.shapes.hint(bytes_of(kernel, memory.slot));
    add(fmt::format("kernel {}: reads {} bytes, writes {}", kernel.name, bytes[0], bytes[1]), c.kernels[i].description);
    if (stages) add("loops:", to_string(c.fusion.kernels[i]));
    if (stages) add("kernel IR:", to_string(kernel));
    if (code) add("code:", device.listing(kernel));
  }
  for (const std::string& reason : c.fusion.reasons) add("not fused: " + reason, "");
  return text;
}

}  // namespace millpond
