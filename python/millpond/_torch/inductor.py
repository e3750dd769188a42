"""While millpond is enabled, Inductor keeps everything but the pools."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch.nn.functional as F
from torch._inductor import config
from torch._inductor.custom_graph_pass import CustomGraphPass
from torch.fx import Graph, Node
from torch.utils._pytree import tree_leaves

from .. import __version__, functional
from .runtime import can_compile


def _with_indices(function: Any) -> Any:
    def call(*args: Any, **kwargs: Any) -> Any:
        position = function.__code__.co_varnames.index("return_indices")
        if len(args) > position:
            return function(*args[:position], True, *args[position + 1 :], **kwargs)
        return function(*args, **kwargs | {"return_indices": True})

    return call


# Lp pooling is mostly elementwise work, which Inductor fuses around its own pool.
_REPLACEMENTS = {
    getattr(F, name): getattr(functional, name)
    for name in functional.__all__
    if hasattr(F, name) and not name.startswith("lp")
}
_REPLACEMENTS |= {
    getattr(F, f"{ours.__name__}_with_indices"): _with_indices(ours)
    for ours in _REPLACEMENTS.values()
    if "max_pool" in ours.__name__
}


def _is_worth_taking(node: Node) -> bool:
    source = node.args[0] if node.args else None
    x = source.meta.get("example_value") if isinstance(source, Node) else None
    y = tree_leaves(node.meta.get("example_value"))[0]
    if type(x) is not torch._subclasses.FakeTensor or not can_compile(x):
        return False
    # Autocast has chosen another dtype; or this is a mean, which Inductor fuses with its producers.
    is_mean = "adaptive_avg" in node.target.__name__ and isinstance(y.size(-1), int) and y.size(-1) == 1  # type: ignore[union-attr]
    return y.dtype == x.dtype and not is_mean


class TakePools(CustomGraphPass):
    def __init__(self, users_own: Any) -> None:
        self._earlier = [*users_own] if isinstance(users_own, list | tuple) else [users_own] * (users_own is not None)

    def __call__(self, graph: Graph) -> None:
        for earlier in self._earlier:
            earlier(graph)
        for node in graph.nodes:
            if node.op == "call_function" and node.target in _REPLACEMENTS and _is_worth_taking(node):
                node.target = _REPLACEMENTS[node.target]

    def uuid(self) -> Any:
        theirs = [earlier.uuid() if isinstance(earlier, CustomGraphPass) else None for earlier in self._earlier]
        return None if None in theirs else repr(("millpond", __version__, theirs))


@contextmanager
def using_millpond() -> Iterator[None]:
    users_own = config.pre_grad_custom_pass
    config.pre_grad_custom_pass = ours = TakePools(users_own)
    try:
        yield
    finally:
        if config.pre_grad_custom_pass is ours:
            config.pre_grad_custom_pass = users_own
