#include "ops/lower.h"

#include <numeric>

#include "expr/index.h"
#include "expr/value.h"
#include "graph/arguments.h"
#include "ops/inputs.h"
#include "ops/registry.h"

namespace millpond {
namespace {

const OpDefinition& definition_of(const Graph::Call& call) {
  const auto found = registry().find(call.op);
  if (found == registry().end())
    refuse("graph", "Expected the name of an op that millpond compiles, but got {:?}.", call.op);
  return found->second;
}

/// Which nodes feed a comparison, however indirectly.
std::vector<bool> nodes_feeding_comparisons(const Graph& graph) {
  std::vector<bool> feeds(graph.nodes().size());
  for (int id = count(graph.nodes()) - 1; id >= 0; --id) {
    const auto* call = std::get_if<Graph::Call>(&graph.nodes()[id]);
    if (call == nullptr) continue;
    const std::vector<std::string>& compared = definition_of(*call).compares;
    for (const auto& [name, argument] : call->arguments) {
      if (feeds[id] || std::ranges::count(compared, name) > 0) {
        for_each_value(argument, [&](Value value) { feeds[value.node] = true; });
      }
    }
  }
  return feeds;
}

std::vector<int> order_of(const Graph::Output& output, const Tensor& tensor, Shapes& shapes) {
  std::vector<int> usual(tensor.rank());
  std::iota(usual.begin(), usual.end(), 0);
  if (!output.order) return tensor.prefers_order && shapes.holds(tensor.prefers_order) ? tensor.preferred_order : usual;
  if (!std::ranges::is_permutation(*output.order, usual)) {
    refuse("graph", "Expected an output's order to name each of its {} axes once, but got {}.", usual.size(),
           *output.order);
  }
  return *output.order;
}

/// Keeps each kernel's size bounded, so that compiling takes time in proportion to the graph.
void close_if_full(Tensor& tensor, const std::string& op, Loops& loops) {
  constexpr int kMaxWindows = 6;
  constexpr int kMaxReads = 24;
  const Exprs reads = reads_in({tensor.value});
  const auto is_window = [&](Expr read) { return loops.stages[stage_of(read)].as<Window>() != nullptr; };
  if (count(reads) <= kMaxReads && std::ranges::count_if(reads, is_window) <= kMaxWindows) return;
  const Pointwise full{tensor.value, "it gathers too many pools or tensors for one kernel"};
  const int stage = loops.add({op, tensor.dtype, tensor.sizes, full});
  tensor.value = loops.read(stage, axes(tensor.rank()));
}

void store(const Tensor& tensor, Buffer buffer, Loops& loops) {
  for (const Tensor& piece : tensor.pieces) {
    buffer.sizes = piece.sizes;
    store(piece, buffer, loops);
    buffer.offset = buffer.offset + piece.sizes[tensor.pieces_axis] * buffer.strides[tensor.pieces_axis];
  }
  if (tensor.pieces.empty()) loops.outputs.push_back({buffer, round_to(buffer.dtype, tensor.value)});
}

}  // namespace

const Registry& registry() {
  static const Registry ops = [] {
    Registry all;
    for (const auto add : {register_elementwise, register_views, register_factories, register_indexing,
                           register_reductions, register_pools}) {
      add(all);
    }
    return all;
  }();
  return ops;
}

Lowered lower(const Graph& graph, Shapes& shapes, const LoweringOptions& options) {
  Lowered lowered{.allocations = std::vector<Allocation>(graph.outputs().size()), .options = options};
  for (const Graph::Node& node : graph.nodes()) {
    const auto* input = std::get_if<Graph::Input>(&node);
    if (input != nullptr && input->is_tensor) ++lowered.inputs;
  }

  InputReader inputs(shapes, lowered);
  const std::vector<bool> rounds = nodes_feeding_comparisons(graph);
  std::vector<Results> results;
  for (const Graph::Node& node : graph.nodes()) {
    const auto* call = std::get_if<Graph::Call>(&node);
    Results made = call != nullptr ? definition_of(*call).lower(Call(*call, results, shapes, lowered))
                                   : Results{inputs.read(std::get<Graph::Input>(node))};
    for (Result& result : made) {
      auto* tensor = std::get_if<Tensor>(&result);
      // Narrow integers wrap at every op; half floats keep their extra digits where no comparison can tell.
      if (tensor != nullptr && (rounds[results.size()] || !is_float(tensor->dtype))) {
        tensor->value = round_to(tensor->dtype, tensor->value);
      }
      if (tensor != nullptr && call != nullptr) close_if_full(*tensor, call->op, lowered.loops);
    }
    results.push_back(std::move(made));
  }
  if (!inputs.finished()) refuse("run", "Expected an argument for every input of the graph, but got too many.");

  for (int i = 0; i < count(graph.outputs()); ++i) {
    const Graph::Output& output = graph.outputs()[i];
    const Results& made = results[output.value.node];
    const Tensor* tensor =
        output.value.result < count(made) ? std::get_if<Tensor>(&made[output.value.result]) : nullptr;
    if (tensor == nullptr) refuse("graph", "Expected each output to be a tensor, but got {}.", to_string(output.value));
    const DType dtype = output.dtype.value_or(tensor->dtype);
    const Exprs strides = dense_strides(tensor->sizes, order_of(output, *tensor, shapes));
    lowered.allocations[i] = {.dtype = dtype, .sizes = tensor->sizes, .strides = strides};
    store(*tensor, {lowered.inputs + i, dtype, tensor->sizes, strides, 0, product(tensor->sizes)}, lowered.loops);
  }
  std::erase_if(lowered.loops.outputs, [](const Output& output) { return is_false(product(output.buffer.sizes)); });
  return lowered;
}

}  // namespace millpond
