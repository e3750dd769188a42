#include <nanobind/stl/optional.h>
#include <nanobind/stl/string.h>
#include <nanobind/stl/string_view.h>
#include <nanobind/stl/vector.h>

#include <ranges>

#include "bindings.h"
#include "expr/rewrite.h"
#include "ops/lower.h"
#include "ops/registry.h"

namespace millpond {
namespace {

Argument argument_from(const std::string& op, const std::string& name, nb::handle given) {
  if (given.is_none()) return {};
  if (nb::isinstance<Value>(given)) return nb::cast<Value>(given);
  if (nb::isinstance<DType>(given)) return nb::cast<DType>(given);
  if (nb::isinstance<nb::bool_>(given)) return nb::cast<bool>(given);
  if (nb::isinstance<nb::float_>(given)) return nb::cast<double>(given);
  if (nb::isinstance<nb::str>(given)) return nb::cast<std::string>(given);
  if (int64_t number = 0; nb::try_cast(given, number)) return number;
  if (!nb::isinstance<nb::list>(given) && !nb::isinstance<nb::tuple>(given)) {
    refuse(op, "Expected {} to be made of 64-bit numbers, but got {}.", name, nb::repr(given).c_str());
  }
  Argument::List items;
  for (const nb::handle item : given) items.push_back(argument_from(op, name, item));
  return items;
}

/// A constant, or (op, value, scales, operands).
nb::object tree_of(Expr e) {
  if (is_constant(e)) return nb::int_(e->value);
  nb::list operands;
  for (const Expr arg : e->args) operands.append(tree_of(arg));
  return nb::make_tuple(name_of(e->op), e->value, std::vector(e->ints.begin(), e->ints.end()), operands);
}

nb::list trees_of(const Exprs& list) {
  nb::list trees;
  for (const Expr e : list) trees.append(tree_of(e));
  return trees;
}

/// The guards, and each output's dtype, sizes and strides, as expressions of the signature.
nb::tuple shape_function(const Graph& graph, const Signature& example) {
  const ExprArena arena;
  Shapes shapes(example);
  const Lowered lowered = lower(graph, shapes, {});
  nb::list outputs;
  for (const Allocation& output : std::span(lowered.allocations).first(graph.outputs().size())) {
    outputs.append(nb::make_tuple(output.dtype, trees_of(output.sizes), trees_of(output.strides)));
  }
  return nb::make_tuple(trees_of(shapes.guards()), outputs);
}

}  // namespace

void bind_graph(nb::module_& module) {
  using namespace nb::literals;
  nb::enum_<DType> dtypes(module, "DType");
  for (int i = 0; i <= static_cast<int>(DType::F64); ++i)
    dtypes.value(std::string(name_of(static_cast<DType>(i))).c_str(), static_cast<DType>(i));
  nb::class_<Value>(module, "Value").def("result", &Value::operator[]);
  nb::class_<Graph>(module, "Graph")
      .def(nb::init<>())
      .def("tensor", &Graph::tensor)
      .def("integer", &Graph::integer)
      .def("call",
           [](Graph& graph, const std::string& op, const nb::dict& given) {
             Arguments arguments;
             for (const auto& [key, value] : given) {
               const auto name = nb::cast<std::string>(key);
               arguments[name] = argument_from(op, name, value);
             }
             return graph.call(op, std::move(arguments));
           })
      .def("output", &Graph::output, "value"_a, "order"_a = nb::none(), "dtype"_a = nb::none())
      .def("shape_function", shape_function);
  module.attr("FIXED") = static_cast<int>(kFixed);
  module.attr("SYMBOLIC") = static_cast<int>(kSymbolic);
  module.attr("MAX_RANK") = kMaxRank;
  module.def("ops", [] {
    const auto names = registry() | std::views::keys;
    return std::vector(names.begin(), names.end());
  });
}

}  // namespace millpond
