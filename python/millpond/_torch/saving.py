"""Decides, on the joint graph of a forward and its backward, what the backward gets from the forward."""

from typing import Any

import torch
from torch.fx import Graph, Node

from .._pool import VALUES
from .._primitive import parse
from . import library
from .clusters import ORDER, is_constant
from .nodes import aten, elements_of, insert, is_call, is_view, result_of, value_of, without_aliases
from .selection import Selection
from .shapes import hint, order_of
from .translate import REDUCTIONS


def _forward_nodes(graph: Graph) -> list[Node]:
    nodes = [*graph.nodes]
    last = max((i for i, node in enumerate(nodes) if node.meta.get("partitioner_tag") == "is_forward"), default=-1)
    return nodes[: last + 1]


def _is_live(node: Node, forward: set[Node]) -> bool:
    """Autograd saves a result through a view, which the forward itself does not use."""
    return not is_view(node) or any(
        user.op == "output" or (user in forward and _is_live(user, forward)) for user in node.users
    )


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


def recompute_fused(graph: Graph) -> None:
    """What the forward would store only for the backward is computed there again, if that saves no more bytes."""
    graph.eliminate_dead_code()
    forward = _forward_nodes(graph)
    in_forward = set(forward)
    selection = Selection(
        forward, is_user=lambda user: user.op == "output" or (user in in_forward and _is_live(user, in_forward))
    )
    in_backward = Selection(node for node in graph.nodes if node not in in_forward).members
    clones: dict[Node, Node] = {}

    def is_needed_outside(node: Node) -> bool:
        return any(
            is_needed_outside(user)
            if is_view(user)
            else user.op == "output" or (user in in_forward and user not in selection.members)
            for user in node.users
        )

    def is_cheap(node: Node) -> bool:
        call = selection.calls.get(node)
        if is_view(node) or is_constant(node):
            return True
        is_light = (
            call is not None
            and node not in selection.anchors
            and call.op not in REDUCTIONS
            and torch.is_tensor(value_of(node))
        )
        return is_light and node in selection.members and not is_needed_outside(node)

    def sources(node: Node) -> set[Node]:
        return {source for i in node.all_input_nodes for source in sources_of[i]} if is_cheap(node) else {node}

    sources_of: dict[Node, set[Node]] = {}
    for node in forward:
        sources_of[node] = sources(node)

    def size(node: Node) -> int:
        return elements_of(node) * value_of(node).element_size() if elements_of(node) else 0

    def clone(node: Node, before: Node) -> Node:
        if node not in clones and is_cheap(node):
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda i: clone(i, before))
            clones[node] = insert(before, node.target, args, value_of(node))
            clones[node].kwargs = kwargs
        return clones.get(node, node)

    def feeds_kernels(node: Node) -> bool:
        return node in in_backward or (is_view(node) and all(map(feeds_kernels, node.users)))

    saved: set[Node] = set()
    for user in [node for node in graph.nodes if node not in in_forward and node.op != "output"]:
        for node in [i for i in user.all_input_nodes if i in in_forward]:
            extra = sum(map(size, sources_of[node] - saved))
            if is_cheap(node) and feeds_kernels(user) and extra <= size(node) * 1.1:
                user.replace_input_with(node, clone(node, user))
                saved |= sources_of[node]
            else:
                saved.add(node)


def follow_primal_layouts(graph: Graph, forward_outputs: int) -> None:
    """A gradient that only leaves the graph may lie in memory as its input does, which spares a transposition."""
    primals = [node for node in graph.find_nodes(op="placeholder") if node.name.startswith("primals")]
    output = graph.find_nodes(op="output")[0]
    for primal, gradient in zip(primals, output.args[0][forward_outputs:], strict=False):
        x = value_of(primal)
        only_leaves = isinstance(gradient, Node) and len(gradient.users) == 1 and torch.is_tensor(x)
        if only_leaves and x.dim() == value_of(gradient).dim() and 0 not in map(hint, x.stride()):
            gradient.meta[ORDER] = order_of(x)
