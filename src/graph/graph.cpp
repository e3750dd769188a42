#include "graph/arguments.h"
#include "support/check.h"
#include "support/integers.h"
#include "support/overloaded.h"

namespace millpond {

void for_each_value(const Argument& argument, const std::function<void(Value)>& visit) {
  if (const auto* value = std::get_if<Value>(&argument.held)) visit(*value);
  if (const auto* list = std::get_if<Argument::List>(&argument.held)) {
    for (const Argument& item : *list) for_each_value(item, visit);
  }
}

std::string to_string(const Argument& argument) {
  return std::visit(Overloaded{
                        [](std::monostate) { return std::string("None"); },
                        [](const std::string& word) { return fmt::format("{:?}", word); },
                        [](DType dtype) { return std::string(name_of(dtype)); },
                        [](Value value) {
                          return value.result == 0 ? fmt::format("%{}", value.node)
                                                   : fmt::format("%{}[{}]", value.node, value.result);
                        },
                        [](const Argument::List& list) {
                          std::vector<std::string> items(list.size());
                          for (int i = 0; i < count(list); ++i) items[i] = to_string(list[i]);
                          return fmt::format("[{}]", fmt::join(items, ", "));
                        },
                        [](auto number) { return fmt::to_string(number); },
                    },
                    argument.held);
}

Value Graph::tensor(std::vector<int> size_names) {
  if (size_names.empty()) size_names = {kFixed};
  return add(Input{.size_names = std::move(size_names)});
}

Value Graph::integer(int size_name) { return add(Input{.is_tensor = false, .size_names = {size_name}}); }

Value Graph::call(std::string op, Arguments arguments) {
  for (const auto& [name, argument] : arguments) check_known(argument);
  return add(Call{std::move(op), std::move(arguments)});
}

void Graph::output(Value value, std::optional<std::vector<int>> order, std::optional<DType> dtype) {
  check_known(value);
  outputs_.push_back({value, std::move(order), dtype});
}

Value Graph::add(Node node) {
  if (count(nodes_) >= kMaxNodes) refuse("graph", "Expected at most {} nodes, but got more.", kMaxNodes);
  nodes_.push_back(std::move(node));
  return {.node = count(nodes_) - 1};
}

void Graph::check_known(const Argument& argument) const {
  for_each_value(argument, [&](Value value) {
    if (value.node < 0 || value.node >= count(nodes_) || value.result < 0) {
      refuse("graph", "Expected a value of this graph, but got {}.", millpond::to_string(value));
    }
  });
}

std::string Graph::to_string() const {
  std::string text;
  for (int id = 0; id < count(nodes_); ++id) {
    if (const auto* input = std::get_if<Input>(&nodes_[id])) {
      text += fmt::format("%{} = {}\n", id, input->is_tensor ? "tensor" : "integer");
      continue;
    }
    const auto& [op, arguments] = std::get<Call>(nodes_[id]);
    std::vector<std::string> given;
    for (const auto& [name, argument] : arguments)
      given.push_back(fmt::format("{}={}", name, millpond::to_string(argument)));
    text += fmt::format("%{} = {}({})\n", id, op, fmt::join(given, ", "));
  }
  for (const Output& output : outputs_) text += fmt::format("output {}\n", millpond::to_string(output.value));
  return text;
}

}  // namespace millpond
