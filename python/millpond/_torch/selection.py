"""Chooses the nodes worth compiling: pools, and the neighbours that can fuse with them."""

import operator
from collections.abc import Callable, Iterable

from torch.fx import Node

from .nodes import aten, elements_of, is_call, is_view, value_of
from .shapes import hint
from .translate import MOVES_DATA, REDUCTIONS, Call, translate

_CHEAP = ("add", "sub", "rsub", "mul", "neg", "_to_copy", "relu", "gt", "ge", "lt", "le")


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
        self._costly: set[Node] = set()
        for node in nodes:
            inputs = node.all_input_nodes
            if self.is_candidate(node) and not self.members.isdisjoint(inputs):
                self.members.add(node)
            call = self.calls.get(node)
            is_cheap = call is None or call.op in _CHEAP or MOVES_DATA[call.op]
            if self.is_candidate(node) and not (is_cheap and self._costly.isdisjoint(inputs)):
                self._costly.add(node)
        # A producer that PyTorch needs too is stored anyway.
        for node in reversed(nodes):
            users = [
                user for user in node.users if is_user(user) and (user.users or user.op == "output" or user.is_impure())
            ]
            if (
                self.is_candidate(node)
                and users
                and all(user in self.members and self.fuses(node, user) for user in users)
            ):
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
        if "pool" in op or op == "scatter_add":
            return True
        if op in REDUCTIONS:
            # Over one axis, this is more likely a norm or a softmax than a pool.
            return len(self.calls[node].arguments["dim"]) > 1
        return not is_view(node) and any(map(_spreads_over_plane, node.all_input_nodes))

    def fuses(self, producer: Node, user: Node) -> bool:
        """Not if the user broadcasts something costly, which would be computed for every element."""
        call = self.calls.get(user)
        repeats = (
            call is not None and "pool" not in call.op and call.op not in ("cat", "constant_pad_nd", "scatter_add")
        )
        return not (repeats and producer in self._costly and 0 < elements_of(producer) < elements_of(user))
