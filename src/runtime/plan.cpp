#include "runtime/plan.h"

#include <numeric>

#include "expr/index.h"
#include "runtime/compiler.h"
#include "runtime/kernel_cache.h"
#include "runtime/stats.h"

namespace millpond {

int64_t TensorLayout::bytes() const {
  return std::accumulate(sizes.begin(), sizes.end(), int64_t{size_of(dtype)}, saturating_multiply);
}

bool Launches::run(void* const* slots, void* stream) const {
  if (!bet_slots_.empty() && !device_->can_wait(stream)) return false;
  for (const int slot : bet_slots_) device_->clear_fault(slots[slot], stream);
  for (const Check& check : checks_) device_->clear_fault(slots[check.slot], stream);
  for (const Step& step : steps_) {
    if (step.grid.groups <= 0) continue;
    void* buffers[kMaxKernelBuffers];
    for (int i = 0; i < count(step.slots); ++i) buffers[i] = slots[step.slots[i]];
    step.executable->launch(step.grid, buffers, stream);
    counters.launched[static_cast<int>(device_->target())].fetch_add(1, std::memory_order_relaxed);
  }
  if (std::ranges::any_of(bet_slots_, [&](int slot) { return device_->read_fault(slots[slot], stream) != 0; }))
    return false;
  for (const Check& check : checks_) {
    const int64_t fault = device_->read_fault(slots[check.slot], stream);
    if (fault != 0)
      refuse(check.op, "Expected indices from 0 to {}, but got {}.", check.limit - 1, decode_fault(fault));
  }
  return true;
}

Plan::Plan(const Graph& graph, const Signature& example, const Device& device, const LoweringOptions& options)
    : signature_size_(example.size()) {
  const ExprArena arena;
  const Compilation c = compile(graph, example, device, options);
  regroups_ = std::ranges::any_of(c.kernels, &ScheduledKernel::regroups);
  regroups_ |= options.grouping && *options.grouping != c.shapes.hints(c.grouping);
  if (regroups_ && options.grouping) return;
  grouping_ = Formula(c.grouping);
  pattern_.device_ = &device;
  Exprs numbers;
  const auto add = [&](const Exprs& more) {
    numbers.insert(numbers.end(), more.begin(), more.end());
    return std::vector<int64_t>(more.size());
  };
  for (const Allocation& a : c.lowered.allocations)
    pattern_.allocations.push_back({a.dtype, add(a.sizes), add(a.strides)});
  for (const auto& [kernel, description, regroups, grouping, group_cost] : c.kernels) {
    Exprs bytes;
    for (const int slot : kernel.slots()) bytes.push_back(bytes_of(kernel, slot));
    add({kernel.groups, kernel.workspace_slot ? 0 : kernel.scratch_bytes});
    const Grid grid{.group_cost = group_cost,
                    .scalars = add(kernel.scalars.empty() ? Exprs{0} : kernel.scalars),
                    .buffer_bytes = add(bytes)};
    pattern_.steps_.push_back({executable_for(device.translate(kernel), device), kernel.slots(), grid});
  }
  for (int i = 0; i < count(c.lowered.allocations); ++i) {
    const Allocation& a = c.lowered.allocations[i];
    if (a.is_bet()) pattern_.bet_slots_.push_back(c.lowered.inputs + i);
    if (!a.fault_limit) continue;
    pattern_.checks_.push_back({c.lowered.inputs + i, a.fault_op, 0});
    numbers.push_back(a.fault_limit);
  }
  if (!pattern_.bet_slots_.empty()) bets_ = options.bets;
  is_symbolic_ = !std::ranges::all_of(numbers, is_constant);
  numbers_ = Formula(numbers);
  guards_ = Formula(c.shapes.guards());
}

bool Plan::serves(const Device& device, const Signature& signature) const {
  return &device == pattern_.device_ && signature.size() == signature_size_ &&
         std::ranges::count(guards_(signature), 0) == 0;
}

Launches Plan::launches_for(const Signature& signature) const {
  const std::vector<int64_t> numbers = numbers_(signature);
  if (std::ranges::count(numbers, kUnbounded) > 0)
    refuse("run", "Expected sizes whose product fits in 62 bits, but it overflows.");
  auto next = numbers.begin();
  const auto fill = [&](std::vector<int64_t>& list) { std::ranges::generate(list, [&] { return *next++; }); };
  Launches launches = pattern_;
  for (TensorLayout& allocation : launches.allocations) {
    fill(allocation.sizes);
    fill(allocation.strides);
  }
  for (Launches::Step& step : launches.steps_) {
    step.grid.groups = *next++;
    step.grid.scratch_bytes = *next++;
    fill(step.grid.scalars);
    fill(step.grid.buffer_bytes);
    for (const int64_t bytes : step.grid.buffer_bytes) launches.bytes = saturating_add(launches.bytes, bytes);
    launches.cost += step.grid.group_cost * static_cast<double>(step.grid.groups);
  }
  for (Launches::Check& check : launches.checks_) check.limit = *next++;
  return launches;
}

}  // namespace millpond
