"""A tensor that is asked for its size must be stored, and could not fuse. So sizes are computed from the inputs'."""

from typing import Any

import torch
from torch.fx import Graph, Node, Proxy, map_arg
from torch.fx.proxy import GraphAppendingTracer
from torch.utils._sympy.interp import sympy_interp
from torch.utils._sympy.reference import PythonReferenceAnalysis

from .nodes import aten, value_of


def _describe_new(node: Node, like: Node) -> Any:
    """Gives a node, and those that it comes from, the symbolic values that later passes expect."""
    if "val" not in node.meta:
        operands = map_arg(node.args, lambda operand: _describe_new(operand, like))
        node.meta = like.meta | {"val": node.target(*operands)}  # type: ignore[operator]
    return value_of(node)


def compute_from_inputs(graph: Graph) -> None:
    tracer = GraphAppendingTracer(graph)
    symbols = {
        size.node.expr: Proxy(node, tracer)
        for node in graph.find_nodes(op="placeholder")
        if isinstance(size := value_of(node), torch.SymInt) and size.node.expr.is_symbol
    }
    for node in graph.find_nodes(op="call_function", target=aten.sym_size.int):
        size = value_of(node)
        if isinstance(size, torch.SymInt) and size.node.expr.free_symbols and size.node.expr.free_symbols <= {*symbols}:
            with graph.inserting_before(node):
                computed = sympy_interp(PythonReferenceAnalysis, symbols, size.node.expr).node
            _describe_new(computed, node)
            node.replace_all_uses_with(computed)
            graph.erase_node(node)
