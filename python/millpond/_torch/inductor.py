"""While millpond is enabled, Inductor keeps everything but the pools, and a relu that feeds a max pool alone."""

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
from .._dispatch import apply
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
_MAX_POOLS: dict[Any, int] = {F.max_pool1d: 1, F.max_pool2d: 2, F.max_pool3d: 3}
_RELUS = (F.relu, torch.relu, torch.relu_, "relu", "relu_")


def _is_worth_taking(node: Node) -> bool:
    source = node.args[0] if node.args else None
    x = source.meta.get("example_value") if isinstance(source, Node) else None
    y = tree_leaves(node.meta.get("example_value"))[0]
    if type(x) is not torch._subclasses.FakeTensor or not can_compile(x):
        return False
    # Autocast has chosen another dtype; or this is a mean, which Inductor fuses with its producers.
    is_mean = "adaptive_avg" in node.target.__name__ and isinstance(y.size(-1), int) and y.size(-1) == 1  # type: ignore[union-attr]
    return y.dtype == x.dtype and not is_mean


def _max_pool_after_relu(
    rank: int,
    input: torch.Tensor,
    kernel_size: Any,
    stride: Any = None,
    padding: Any = 0,
    dilation: Any = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> torch.Tensor:
    """The kernel applies the relu, and its derivative only routes. A second relu, on the smaller result, masks."""
    return torch.relu(apply(("max", rank, None, False, kernel_size, stride, padding, dilation, ceil_mode, True), input))


def _storage_of(node: Node) -> int | None:
    value = node.meta.get("example_value")
    return value.untyped_storage()._cdata if torch.is_tensor(value) and can_compile(value) else None


def _take_relu(pool: Node) -> bool:
    relu: Any = pool.args[0]
    if pool.target not in _MAX_POOLS or not torch.is_tensor(pool.meta["example_value"]):
        return False
    if relu.target not in _RELUS or len(relu.users) > 1 or not relu.args:
        return False
    # Nothing else may see the input's memory: the relu may be in place, and the pool now reads it later.
    source = relu.args[0]
    sharers = {node for node in pool.graph.nodes if _storage_of(node) == _storage_of(source)}
    if source.op == "placeholder" or len(source.users) > 1 or not sharers <= {source, relu}:
        return False
    pool.args = _MAX_POOLS[pool.target], source, *pool.args[1:]
    pool.target = _max_pool_after_relu
    pool.graph.erase_node(relu)
    return True


class TakePools(CustomGraphPass):
    def __init__(self, users_own: Any) -> None:
        self._earlier = [*users_own] if isinstance(users_own, list | tuple) else [users_own] * (users_own is not None)

    def __call__(self, graph: Graph) -> None:
        for earlier in self._earlier:
            earlier(graph)
        for node in [*graph.nodes]:
            is_pool = node.op == "call_function" and node.target in _REPLACEMENTS
            if is_pool and _is_worth_taking(node) and not _take_relu(node):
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
