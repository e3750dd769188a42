#include "millpond/millpond.h"

#include <numeric>

#include "runtime/dlpack_call.h"
#include "runtime/plan_cache.h"
#include "support/check.h"

namespace millpond {
namespace {

constexpr size_t kMaxCachedPools = 1024;

DlpackCall call_of(const std::vector<Operand>& inputs) {
  DlpackCall call("run");
  for (const Operand& input : inputs) std::visit([&](const auto& operand) { call.add(operand); }, input);
  return call;
}

/// Checks an output against what the kernels write, and returns its address.
void* output_slot(const DLTensor& output, const TensorLayout& expected, const DlpackCall& call) {
  DlpackCall described("run");
  described.add(output);
  const auto [dtype, is_aligned, sizes, strides] = read_tensor(described.signature);
  bool fits = dtype == expected.dtype && std::ranges::equal(sizes, expected.sizes);
  for (int d = 0; fits && expected.bytes() > 0 && d < count(sizes); ++d)
    fits = sizes[d] == 1 || strides[d] == expected.strides[d];
  if (!fits) {
    refuse("run", "Expected a {} output of shape {} with strides {}, but got {} {} with {}.", name_of(expected.dtype),
           expected.sizes, expected.strides, name_of(dtype), sizes, strides);
  }
  if (&described.device() != &call.device()) {
    refuse("run", "Expected an output on {}, but got one on {}.", call.device().description(),
           described.device().description());
  }
  if (!is_aligned && call.device().machine().is_gpu)
    refuse("run", "Expected an output aligned to {} bytes, but got address {}.", kAlignment, described.slots[0]);
  return described.slots[0];
}

}  // namespace

struct Program::State : PlanCache {
  using PlanCache::PlanCache;

  std::shared_ptr<const Launches> launches_for(const DlpackCall& call) {
    const std::shared_ptr<const Launches> found = find(call.device(), call.signature);
    return found ? found : prepare(call.device(), call.signature);
  }
};

Program::Program(Graph graph) : state_(std::make_shared<State>(std::move(graph), false)) {}

std::vector<TensorLayout> Program::output_layouts(const std::vector<Operand>& inputs) const {
  std::vector<TensorLayout> layouts = state_->launches_for(call_of(inputs))->allocations;
  layouts.resize(state_->graph().outputs().size());
  return layouts;
}

void Program::run(const std::vector<Operand>& inputs, const std::vector<DLTensor>& outputs, void* stream) const {
  if (outputs.size() != state_->graph().outputs().size())
    refuse("run", "Expected {} outputs, but got {}.", state_->graph().outputs().size(), outputs.size());
  DlpackCall call = call_of(inputs);
  const std::shared_ptr<const Launches> launches = state_->launches_for(call);
  std::vector<std::shared_ptr<void>> temporaries;
  for (int i = 0; i < count(launches->allocations); ++i) {
    const TensorLayout& layout = launches->allocations[i];
    call.slots.push_back(i < count(outputs)
                             ? output_slot(outputs[i], layout, call)
                             : temporaries.emplace_back(call.device().allocate(layout.bytes(), stream)).get());
  }
  if (launches->run(call.slots.data(), stream)) return;
  state_->lose_bet(call.device(), call.signature);
  run(inputs, outputs, stream);
}

void pool(const std::string& op, const DLTensor& input, const DLTensor& output, Arguments arguments, void* stream) {
  std::vector<int> order(std::clamp(output.ndim, 0, kMaxRank));
  std::iota(order.begin(), order.end(), 0);
  if (output.strides != nullptr)
    std::ranges::stable_sort(order, std::greater(), [&](int d) { return output.strides[d]; });
  Graph graph;
  arguments["self"] = graph.tensor();
  graph.output(graph.call(op, std::move(arguments)), order);

  static std::mutex mutex;
  static auto& programs = *new std::map<std::pair<std::string, std::vector<int>>, Program>;
  std::unique_lock lock(mutex);
  if (programs.size() == kMaxCachedPools) programs.clear();
  const Program program = programs.try_emplace({graph.to_string(), order}, graph).first->second;
  lock.unlock();
  program.run({input}, {output}, stream);
}

}  // namespace millpond
