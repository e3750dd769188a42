"""Replaces connected nodes of a selection by calls of compiled programs. All else keeps its order."""

import operator
from collections.abc import Callable, Mapping
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from .. import _core
from .._primitive import map_leaves
from . import runtime
from .nodes import aten, elements_of, is_call, is_view, value_of
from .selection import Selection
from .shapes import SizeNames, order_of

MAX_NODES = 256
MAX_INPUTS = 24
_MAX_CONSTANT = 1 << 16
ORDER = "millpond_order"
"""The key of a node's meta under which its memory order may be overridden."""

Wrap = Callable[[_core.Program, runtime.Runner], runtime.Runner]


def is_constant(node: Node) -> bool:
    """A small ramp, or a view of one, that can be computed once."""
    if is_view(node):
        return len(node.all_input_nodes) == 1 and is_constant(node.all_input_nodes[0])
    return is_call(node, aten.linspace.default) and not node.all_input_nodes and elements_of(node) <= _MAX_CONSTANT


def _evaluate(node: Any) -> Any:
    return node.target(*map(_evaluate, node.args), **node.kwargs) if hasattr(node, "target") else node


def _is_written(node: Node) -> bool:
    return node.op == "output" or (node.op == "call_function" and node.is_impure())


class Clusterer:
    def __init__(self, module: GraphModule, options: Mapping[str, Any], wrap: Wrap | None) -> None:
        self._module, self._options, self._wrap = module, options, wrap
        self._selection = Selection(module.graph.nodes)
        self._position = {node: i for i, node in enumerate(module.graph.nodes)}
        self._graph = Graph()
        self._copies: dict[Node, Node] = {}
        self._open: list[set[Node]] = []
        self._attributes: dict[str, Any] = {
            str(node.target): operator.attrgetter(str(node.target))(module)
            for node in module.graph.find_nodes(op="get_attr")
        }

    def run(self) -> GraphModule:
        for node in self._module.graph.nodes:
            if is_call(node, operator.getitem) and node in self._selection.members:
                continue
            if node in self._selection.members:
                self._join(node)
                continue
            for cluster in [*self._open]:
                if _is_written(node) or not cluster.isdisjoint(node.all_input_nodes):
                    self._close(cluster)
            self._copy(node)
        self._graph.eliminate_dead_code()
        return GraphModule(self._attributes, self._graph)

    def _inputs(self, cluster: set[Node]) -> list[Node]:
        calls = self._selection.calls
        used = {operand for node in cluster if node in calls for operand in calls[node].operands()}
        return sorted(used - cluster, key=self._position.__getitem__)

    def _join(self, node: Node) -> None:
        inputs = {i for i in node.all_input_nodes if torch.is_tensor(value_of(i))}
        joined = {node, *(user for user in node.users if is_call(user, operator.getitem))}
        for cluster in [*self._open]:
            if inputs.isdisjoint(cluster) and inputs.isdisjoint(self._inputs(cluster)):
                continue
            if len(cluster) + len(joined) <= MAX_NODES and len(self._inputs(cluster | joined)) <= MAX_INPUTS:
                self._open.remove(cluster)
                joined |= cluster
            else:
                self._close(cluster)
        self._open.append(joined)

    def _copy(self, node: Node) -> Node:
        """Also makes, when first needed, the views of a cluster's results."""
        if node not in self._copies:
            self._copies[node] = self._graph.node_copy(node, self._copy)
        return self._copies[node]

    def _attach(self, value: Any) -> str:
        name = f"millpond_{len(self._attributes)}"
        self._attributes[name] = value
        return name

    def _operand(self, node: Node) -> Node:
        if not is_constant(node):
            return self._copy(node)
        with torch.utils._python_dispatch._disable_current_modes():
            return self._graph.get_attr(self._attach(_evaluate(node)))

    def _close(self, cluster: set[Node]) -> None:
        self._open.remove(cluster)
        nodes = sorted(cluster, key=self._position.__getitem__)
        if self._selection.anchors.isdisjoint(cluster):
            for node in nodes:
                self._copy(node)
            return

        def escapes(node: Node) -> bool:
            return any(user not in cluster or (is_view(user) and escapes(user)) for user in node.users)

        outputs = [node for node in nodes if torch.is_tensor(value_of(node)) and not is_view(node) and escapes(node)]
        if not outputs:
            return
        # A 1-D pool ends with a squeeze, which would take PyTorch as long as a small kernel.
        if len(outputs) == len(users := [*outputs[0].users]) == 1 and is_call(users[0], aten.squeeze.dim):
            outputs = users if users[0] in cluster else outputs
        inputs = self._inputs(cluster)
        place = value_of(outputs[0]).device
        operands = [*map(self._operand, inputs)]
        graph = self._build(nodes, inputs, outputs)
        if not any(torch.is_tensor(value_of(node)) for node in inputs):
            graph.tensor([_core.FIXED])  # It tells the device.
            operands.append(self._graph.call_function(torch.empty, (0,), {"device": place}))
        name = "+".join(
            dict.fromkeys(self._selection.calls[node].op for node in nodes if node in self._selection.anchors)
        )
        program = _core.Program(name, graph, runtime.device_for(place, self._options), fixes_first_call=False)
        run = runtime.runner(program, place)
        run = self._wrap(program, run) if self._wrap else run
        results = self._graph.call_function(operator.call, (self._graph.get_attr(self._attach(run)), *operands))
        for i, node in enumerate(outputs):
            self._copies[node] = self._graph.call_function(operator.getitem, (results, i))

    def _build(self, nodes: list[Node], inputs: list[Node], outputs: list[Node]) -> _core.Graph:
        graph, names, calls = _core.Graph(), SizeNames(), self._selection.calls
        values = {node: names.add_input(graph, value_of(node)) for node in inputs}

        def convert(leaf: Any) -> Any:
            return values[leaf] if isinstance(leaf, Node) else leaf

        for node in nodes:
            if node in calls:
                values[node] = graph.call(
                    calls[node].op, {key: map_leaves(item, convert) for key, item in calls[node].arguments.items()}
                )
            elif node.users:
                source, number = node.all_input_nodes[0], node.args[1]
                values[node] = values[source].result(calls[source].results[number])  # type: ignore[index]
        for node in outputs:
            graph.output(
                values[node], node.meta.get(ORDER) or order_of(value_of(node)), runtime.DTYPES[value_of(node).dtype]
            )
        return graph
