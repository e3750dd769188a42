"""A pool with its settings, and the primitives that run it and its derivatives."""

import operator
from collections.abc import Sequence
from functools import cached_property
from numbers import Real
from typing import Any

from ._core import ArgumentError
from ._primitive import Primitive, primitive, slot

VALUES, INDICES, WINNERS = range(3)
MAX_POOLS = 4096

_PICKING = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")
_SUMMING = ("kernel_size", "stride", "padding", "ceil_mode")
SETTINGS = {
    "max": (*_PICKING, "after_relu"),
    "min": _PICKING,
    "avg": (*_SUMMING, "count_include_pad", "divisor_override", "dilation"),
    "sum": (*_SUMMING, "dilation"),
    "lp": ("norm_type", "kernel_size", "stride", "ceil_mode", "dilation"),
    "adaptive_max": ("output_size",),
    "adaptive_avg": ("output_size",),
    "fractional_max": ("kernel_size",),
    "max_un": (),
}
"""In PyTorch's order. An adaptive size of None comes with each call, as do those of the last two families."""

Key = tuple[Any, ...]
"""The family, the rank, the axes, whether PyTorch's limits on ranks and dtypes apply, and then the settings."""


class Pool:
    def __init__(self, key: Key) -> None:
        self.key = key
        self.family, self.rank, self.axes, torch_rules, *values = key
        self.name = f"{self.family}{'' if self.family == 'max_un' else '_'}pool{self.rank}d"
        self.picks = self.family.endswith(("max", "min"))
        self.settings = dict(zip(SETTINGS[self.family], values, strict=False))
        self.takes_size = "kernel_size" not in self.settings and self.settings.get("output_size") is None
        self.takes_size |= self.family == "fractional_max"
        self._extra = {"fractional_max": ["random_samples"], "max_un": ["indices"]}.get(self.family, [])
        self.settings |= {"axes": self.axes, "torch_rules": torch_rules}
        self._backwards: dict[tuple[int, ...] | None, Primitive] = {}

    def _primitive(
        self,
        suffix: str,
        tensors: list[str],
        sizes: Sequence[str] = (),
        results: Sequence[int] = (VALUES,),
        order: Sequence[int] | None = None,
    ) -> Primitive:
        """Its operands are `tensors`, the family's own tensor, the output's size if it takes one, then `sizes`."""
        tensors = tensors + self._extra
        arguments: dict[str, Any] = {name: slot(i) for i, name in enumerate(tensors)}
        for i, name in enumerate(["output_size"] * self.takes_size + [*sizes]):
            arguments[name] = [slot(len(tensors) + i * self.rank + d) for d in range(self.rank)]
        return primitive(self.name + suffix, self.settings | arguments, results, order)

    def forward(self, *results: int) -> Primitive:
        return self._primitive("", ["self"], results=results)

    @cached_property
    def values(self) -> Primitive:
        return self.forward(VALUES)

    @cached_property
    def with_indices(self) -> Primitive:
        return self.forward(VALUES, INDICES)

    @cached_property
    def with_winners(self) -> Primitive:
        return self.forward(VALUES, WINNERS)

    @cached_property
    def with_both(self) -> Primitive:
        return self.forward(VALUES, INDICES, WINNERS)

    @cached_property
    def tangent(self) -> Primitive:
        return self._primitive("_tangent", ["self", "winners"]) if self.picks else self.values

    def backward(self, order: tuple[int, ...] | None = None) -> Primitive:
        if order not in self._backwards:
            tensors = ["grad_output", "winners"] if self.picks else ["grad_output"]
            self._backwards[order] = self._primitive("_backward", tensors, ["input_size"], order=order)
        return self._backwards[order]

    def plane_of(self, shape: Sequence[int]) -> tuple[int, ...]:
        return tuple(shape[-self.rank :] if self.axes is None else (shape[d] for d in self.axes))


_pools: dict[Key, Pool] = {}


def _frozen(value: Any, op: str) -> Any:
    if isinstance(value, list | tuple):
        return tuple(_frozen(item, op) for item in value)
    if value is None or isinstance(value, bool | str):
        return value
    if hasattr(value, "__index__"):
        return operator.index(value)
    if isinstance(value, Real):
        return float(value)
    raise TypeError(f"[{op}] Expected settings made of numbers, but got {value!r}.")


def _as_global(key: Key, x: Any) -> Key:
    """A window as large as its input would otherwise need a kernel for every size."""
    family, rank, axes, torch_rules, *values = key
    shape = getattr(x, "shape", ())
    if family not in ("max", "avg") or axes is not None or len(shape) <= rank:
        return key
    if torch_rules and not (x.is_floating_point() and x.numel()):
        return key
    settings = dict(zip(SETTINGS[family], values, strict=False))
    kernel = settings["kernel_size"]
    is_whole = (tuple(kernel) if isinstance(kernel, list | tuple) else (kernel,) * rank) == tuple(shape[-rank:])
    usual = {
        "stride": (None, (), 1, (1,) * rank, _frozen(kernel, family)),
        "padding": (0, (0,) * rank),
        "dilation": (1, (1,) * rank),
        "divisor_override": (None,),
        "after_relu": (False,),
    }
    is_plain = all(_frozen(settings.get(name, choices[0]), family) in choices for name, choices in usual.items())
    return (f"adaptive_{family}", rank, None, torch_rules, 1) if is_whole and is_plain else key


def pool_for(key: Key, x: Any = None) -> Pool:
    try:
        return _pools[key]
    except (KeyError, TypeError):
        key = _frozen(_as_global(key, x), f"{key[0]}_pool{key[1]}d")
    if len(_pools) >= MAX_POOLS:
        _pools.clear()
    if key not in _pools:
        _pools[key] = Pool(key)
    return _pools[key]


def per_axis(op: str, name: str, value: Any, rank: int) -> tuple[Any, ...]:
    if not isinstance(value, list | tuple):
        return (value,) * rank
    if len(value) != rank:
        raise ArgumentError(f"[{op}] Expected {name} to be one number or {rank} of them, but got {value}.")
    return tuple(value)
