"""Chooses the nodes worth compiling: pools, and the neighbours that can fuse with them."""

import operator
from collections.abc import Callable, Iterable

from torch.fx import Node

from .nodes import aten, is_call, is_view, value_of
from .shapes import hint
from .translate import REDUCTIONS, Call, translate

IS_WANTED = "millpond_wanted"
"""The key of a node's meta that makes it worth compiling without a pool beside it."""


def _spreads_over_plane(node: object) -> bool:
    """Whether this begins the backward of a global pool."""
    if not isinstance(node, Node) or not is_call(node, aten.expand.default):
        return False
    small, large = value_of(node.args[0]), value_of(node)
    return small.dim() == large.dim() > 2 and hint(small.size(-1)) == 1 < hint(large.size(-1))


class Selection:
    def __init__(self, nodes: Iterable[Node], is_user: Callable[[Node], bool] = lambda _: True) -> None:
        nodes = [*nodes]
        self.calls: dict[Node, Call] = {node: call for node in nodes if (call := translate(node))}
        self.anchors = {node for node in self.calls if self._is_anchor(node)}
        self.members = set(self.anchors)
        for node in nodes:
            if self.is_candidate(node) and not self.members.isdisjoint(node.all_input_nodes):
                self.members.add(node)
        # A producer that PyTorch needs too is stored anyway.
        for node in reversed(nodes):
            users = [
                user for user in node.users if is_user(user) and (user.users or user.op == "output" or user.is_impure())
            ]
            if self.is_candidate(node) and users and self.members.issuperset(users):
                self.members.add(node)
        # A view of something that is stored costs little in PyTorch, and gives the kernel plain strides.
        for node in nodes:
            is_passed = (is_view(node) and not is_call(node, aten.unsqueeze.default)) or is_call(node, operator.getitem)
            if is_passed and node.args[0] not in self.members:
                self.members.discard(node)

    def is_candidate(self, node: Node) -> bool:
        return node in self.calls or (is_call(node, operator.getitem) and node.args[0] in self.calls)

    def _is_anchor(self, node: Node) -> bool:
        op = self.calls[node].op
        if "pool" in op or op == "scatter_add" or IS_WANTED in node.meta:
            return True
        if op in REDUCTIONS:
            # Over one axis, this is more likely a norm or a softmax than a pool.
            return len(self.calls[node].arguments["dim"]) > 1
        return not is_view(node) and any(map(_spreads_over_plane, node.all_input_nodes))
