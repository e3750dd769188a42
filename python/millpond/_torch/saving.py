"""Decides, on the joint graph of a forward and its backward, what the backward gets from the forward."""

from typing import Any

import torch
from torch.fx import Graph, Node

from .._pool import VALUES
from .._primitive import parse
from . import library
from .clusters import ORDER
from .nodes import aten, insert, is_call, result_of, value_of, without_aliases
from .shapes import hint, order_of


def mask_before_routing(graph: Graph) -> None:
    """Behind a relu, a max pool's own result tells which gradients pass, and is smaller than the relu's."""
    for node in graph.find_nodes(op="call_function", target=aten.threshold_backward.default):
        routed, activation, threshold = node.args
        backward: Any = routed.args[0] if len(routed.users) == 1 and routed.args else None
        if not is_call(backward, library.call) or not isinstance(threshold, int | float):
            continue
        spec, (gradient, *state), integers = backward.args
        arguments = parse(spec).arguments([gradient, *state, *integers])
        if "winners" not in arguments or not parse(spec).op.endswith("_backward"):
            continue
        forward = arguments["winners"].args[0]
        if not is_call(forward, library.call) or without_aliases(forward.args[1][0]) is not without_aliases(activation):
            continue
        values = result_of(forward, VALUES)
        with value_of(values).fake_mode:
            mask_value = torch.empty_like(value_of(values), dtype=torch.bool)
            masked_value = torch.empty_like(value_of(values))
        mask = insert(values.next, aten.le.Scalar, (values, threshold), mask_value)
        mask.meta = values.meta | {"val": mask_value}
        masked = insert(backward, aten.masked_fill.Scalar, (gradient, mask, 0), masked_value)
        backward.update_arg(1, [masked, *state])
        node.replace_all_uses_with(routed)


def follow_primal_layouts(graph: Graph, forward_outputs: int) -> None:
    """A gradient that only leaves the graph may lie in memory as its input does, which spares a transposition."""
    primals = [node for node in graph.find_nodes(op="placeholder") if node.name.startswith("primals")]
    output = graph.find_nodes(op="output")[0]
    for primal, gradient in zip(primals, output.args[0][forward_outputs:], strict=False):
        x = value_of(primal)
        only_leaves = isinstance(gradient, Node) and len(gradient.users) == 1 and torch.is_tensor(x)
        if only_leaves and x.dim() == value_of(gradient).dim() and 0 not in map(hint, x.stride()):
            gradient.meta[ORDER] = order_of(x)
