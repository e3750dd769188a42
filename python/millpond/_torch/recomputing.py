"""What the forward would store only for the backward is computed there again, where that moves fewer bytes."""

import math
import operator
from collections.abc import Callable, Iterable

import torch
from torch.fx import Graph, Node

from .clusters import is_constant
from .nodes import elements_of, insert, is_call, is_view, value_of, without_aliases
from .selection import IS_WANTED, Selection
from .translate import REDUCTIONS

_SHORT_WINDOW = 8


def _forward_nodes(graph: Graph) -> list[Node]:
    nodes = [*graph.nodes]
    last = max((i for i, node in enumerate(nodes) if node.meta.get("partitioner_tag") == "is_forward"), default=-1)
    return nodes[: last + 1]


def _is_live(node: Node, forward: set[Node]) -> bool:
    """Autograd saves a result through a view, which the forward itself does not use."""
    return not is_view(node) or any(
        user.op == "output" or (user in forward and _is_live(user, forward)) for user in node.users
    )


def _bytes_of(nodes: Iterable[Node]) -> int:
    distinct = {without_aliases(node) for node in nodes if elements_of(node)}
    return sum(elements_of(node) * value_of(node).element_size() for node in distinct)


def _is_mask(node: Node) -> bool:
    return getattr(value_of(node), "dtype", None) == torch.bool


class _Recomputer:
    def __init__(self, graph: Graph) -> None:
        self._graph = graph
        self._forward = _forward_nodes(graph)
        self._in_forward = inside = set(self._forward)
        self._selection = Selection(
            self._forward, is_user=lambda user: user.op == "output" or (user in inside and _is_live(user, inside))
        )
        self._want_derivatives()
        self._fused_in_backward = Selection(node for node in graph.nodes if node not in inside).members
        self._clones: dict[Node, Node] = {}

    def _want_derivatives(self) -> None:
        """A pool that only makes a mask has no backward, but the work that uses the mask has one."""
        members = self._selection.members
        steps = {node.meta.get("seq_nr") for node in members} - {None}
        for user in {user for node in members for user in node.users} - self._in_forward:
            if user.meta.get("seq_nr") in steps and not is_view(user):
                user.meta[IS_WANTED] = True

    def _is_needed_outside(self, node: Node) -> bool:
        return any(
            self._is_needed_outside(user)
            if is_view(user)
            else user.op == "output" or (user in self._in_forward and user not in self._selection.members)
            for user in node.users
        )

    def is_light(self, node: Node) -> bool:
        if is_view(node) or is_constant(node):
            return True
        call = self._selection.calls.get(node)
        return (
            call is not None
            and node not in self._selection.anchors
            and call.op not in REDUCTIONS
            and torch.is_tensor(value_of(node))
            and node in self._selection.members
            and not self._is_needed_outside(node)
        )

    def is_light_or_short_average(self, node: Node) -> bool:
        """Over two axes, even a 3x3 average takes longer to compute again than to store."""
        if is_call(node, operator.getitem):
            return self.is_light_or_short_average(node.all_input_nodes[0]) and not self._is_needed_outside(node)
        call = self._selection.calls.get(node)
        if call is None or not call.op.startswith("avg_pool") or call.op.endswith("_backward"):
            # The average may differ in its last bit, and a mask made from it could then disagree with the forward's.
            return self.is_light(node) and not _is_mask(node)
        kernel, rank = call.arguments["kernel_size"], int(call.op[-2])
        is_literal = isinstance(kernel, list) and len(kernel) == rank and all(type(size) is int for size in kernel)
        return is_literal and math.prod(kernel) == max(kernel) <= _SHORT_WINDOW

    def _feeds_kernels(self, node: Node) -> bool:
        return node in self._fused_in_backward or (is_view(node) and all(map(self._feeds_kernels, node.users)))

    def _clone(self, node: Node, before: Node, again: set[Node]) -> Node:
        if node in again and node not in self._clones:
            args, kwargs = torch.fx.map_arg((node.args, node.kwargs), lambda i: self._clone(i, before, again))
            self._clones[node] = clone = insert(before, node.target, args, value_of(node))
            clone.kwargs = kwargs
            self._fused_in_backward.add(clone)
        return self._clones.get(node, node)

    def run(self, is_cheap: Callable[[Node], bool], most_share: float) -> None:
        """Computes nodes again if their sources add at most this share of their own bytes."""
        self._clones.clear()
        backward = [node for node in self._graph.nodes if node not in self._in_forward and node.op != "output"]
        reads = [(user, node) for user in backward for node in user.all_input_nodes if node in self._in_forward]
        saved = {node for user, node in reads if not (is_cheap(node) and self._feeds_kernels(user))}
        again = {node for node in self._forward if is_cheap(node)} - saved
        sources: dict[Node, set[Node]] = {}
        for node in self._forward:
            sources[node] = {s for i in node.all_input_nodes for s in sources[i]} if node in again else {node}
            # A mask is the narrowest point of its chain.
            if _is_mask(node) and _bytes_of(sources[node] - saved) > _bytes_of([node]):
                again.discard(node)
                sources[node] = {node}
        chosen: set[Node] = set()

        def choose(group: set[Node]) -> bool:
            needed = {source for node in group for source in sources[node]}
            pays = _bytes_of(needed - saved) <= most_share * _bytes_of(group)
            if pays:
                chosen.update(group)
                saved.update(needed)
            return pays

        left = [node for node in dict.fromkeys(node for _, node in reads) if node in again and not choose({node})]
        # Nodes that share sources may pay for them together.
        groups: list[set[Node]] = []
        for node in left:
            sharing = [group for group in groups if any(sources[node] & sources[other] - saved for other in group)]
            groups = [group for group in groups if group not in sharing] + [{node}.union(*sharing)]
        for group in groups:
            choose(group)
        for user, node in reads:
            if node in chosen:
                user.replace_input_with(node, self._clone(node, user, again))


def recompute_fused(graph: Graph) -> None:
    graph.eliminate_dead_code()
    recomputer = _Recomputer(graph)
    recomputer.run(recomputer.is_light, 1.1)
    recomputer.run(recomputer.is_light_or_short_average, 0.5)
