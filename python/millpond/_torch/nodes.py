"""Small helpers for FX graphs."""

import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import Node

from .aten import aten
from .shapes import hint

ALIASES = (aten.detach.default, aten.alias.default)


def value_of(node: Any) -> Any:
    """The fake tensor or symbolic number that a node stands for."""
    return node.meta.get("val") if isinstance(node, Node) else node


def is_call(node: Any, *targets: Any) -> bool:
    return isinstance(node, Node) and node.op == "call_function" and node.target in targets


def without_aliases(node: Any) -> Any:
    return without_aliases(node.args[0]) if is_call(node, *ALIASES) else node


def is_view(node: Node) -> bool:
    return getattr(node.target, "is_view", False) or node.target is aten._unsafe_view.default


def elements_of(node: Node) -> int:
    value = value_of(node)
    return hint(value.numel()) if torch.is_tensor(value) else 0


def insert(before: Node, target: Any, args: Sequence[Any], value: Any) -> Node:
    """A new call, which belongs to the same pass and source line as the node that follows it."""
    with before.graph.inserting_before(before):
        node = before.graph.call_function(target, tuple(args))
    node.meta = {key: item for key, item in before.meta.items() if key not in ("tensor_meta", "unbacked_bindings")}
    node.meta["val"] = value
    return node


def result_of(call: Node, number: int) -> Node:
    for user in call.users:
        if user.args[1] == number:
            return user
    node = insert(call.next, operator.getitem, (call, number), value_of(call)[number])
    node.meta = call.meta | {"val": value_of(node)}
    return node
