"""The pooling functions of torch.nn.functional, and a few more, for tensors, NumPy arrays and DLPack arrays.

The last one, two or three axes are pooled unless `axes` names others; any other axes are kept.
"""

import types
from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from ._core import ArgumentError
from ._dispatch import apply, random_like
from ._pool import per_axis

Array = TypeVar("Array")
Function = TypeVar("Function", bound=Callable[..., Any])
Size = int | Sequence[int]
Axes = int | Sequence[int] | None
Op = tuple[str, str, int]
"""A function's name, family and rank."""
Padding = int | Literal["same", "valid"] | Sequence[int | tuple[int, int]]


def _sibling(function: Function, name: str) -> Function:
    """The same function under another name, from which it takes its family and rank."""
    code = function.__code__.replace(co_name=name, co_qualname=name)
    sibling: Any = types.FunctionType(code, function.__globals__, name, function.__defaults__)
    sibling.__kwdefaults__ = (function.__kwdefaults__ or {}) | {
        "_op": (name, name.partition("_pool")[0], int(name[-2]))
    }
    sibling.__annotations__ = function.__annotations__
    return sibling


def _shape(op: str, x: Any, rank: int) -> Sequence[int]:
    if not hasattr(x, "shape"):
        raise TypeError(f"[{op}] Expected a tensor, a NumPy array or a DLPack array, but got {type(x).__name__}.")
    if len(x.shape) < rank:
        raise ArgumentError(f"[{op}] Expected an input of at least {rank} axes, but got shape {list(x.shape)}.")
    return x.shape


def _from_end(op: str, x: Any, axes: Size, rank: int) -> tuple[int, ...]:
    """Axes that stay the same when vmap adds one in front."""
    count = len(_shape(op, x, rank))
    numbers = per_axis(op, "axes", axes, rank)
    if not all(-count <= number < count for number in numbers):
        raise ArgumentError(f"[{op}] Expected axes from {-count} to {count - 1}, but got {axes}.")
    return tuple(number % count - count for number in numbers)


def max_pool2d(
    input: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    dilation: Size = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
    *,
    axes: Axes = None,
    _op: Op = ("max_pool2d", "max", 2),
) -> Any:
    """The extreme of each window, and on request its index within the plane. Padding never wins."""
    op, family, rank = _op
    named = None if axes is None else _from_end(op, input, axes, rank)
    return apply((family, rank, named, False, kernel_size, stride, padding, dilation, ceil_mode), input, return_indices)


def avg_pool2d(
    input: Array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
    *,
    dilation: Size = 1,
    axes: Axes = None,
    _op: Op = ("avg_pool2d", "avg", 2),
) -> Array:
    """The mean of each window. Integers divide toward zero."""
    op, family, rank = _op
    named = None if axes is None else _from_end(op, input, axes, rank)
    key = (
        family,
        rank,
        named,
        False,
        kernel_size,
        stride,
        padding,
        ceil_mode,
        count_include_pad,
        divisor_override,
        dilation,
    )
    return apply(key, input)


def sum_pool2d(
    input: Array,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Padding = 0,
    ceil_mode: bool = False,
    *,
    dilation: Size = 1,
    axes: Axes = None,
    _op: Op = ("sum_pool2d", "sum", 2),
) -> Array:
    """The sum of each window. Integers and bools give int64."""
    op, family, rank = _op
    named = None if axes is None else _from_end(op, input, axes, rank)
    return apply((family, rank, named, False, kernel_size, stride, padding, ceil_mode, dilation), input)


def lp_pool2d(
    input: Array,
    norm_type: float,
    kernel_size: Size,
    stride: Size | None = None,
    ceil_mode: bool = False,
    *,
    dilation: Size = 1,
    axes: Axes = None,
    _op: Op = ("lp_pool2d", "lp", 2),
) -> Array:
    """The `norm_type`-th root of each window's sum of powers."""
    op, family, rank = _op
    named = None if axes is None else _from_end(op, input, axes, rank)
    return apply((family, rank, named, False, norm_type, kernel_size, stride, ceil_mode, dilation), input)


def _adapt(which: Op, x: Any, output_size: Any, axes: Axes, with_indices: bool) -> Any:
    op, family, rank = which
    named = None if axes is None else _from_end(op, x, axes, rank)
    sizes = (output_size,) * rank if type(output_size) is int else per_axis(op, "output_size", output_size, rank)
    if None in sizes:
        shape = _shape(op, x, rank)
        sizes = tuple(
            shape[d] if size is None else size for d, size in zip(named or range(-rank, 0), sizes, strict=True)
        )
    if sizes == (1,) * rank:
        return apply((family, rank, named, False, 1), x, with_indices)
    return apply((family, rank, named, False, None), x, with_indices, (), sizes)


def adaptive_max_pool2d(
    input: Any,
    output_size: int | Sequence[int | None],
    return_indices: bool = False,
    *,
    axes: Axes = None,
    _op: Op = ("adaptive_max_pool2d", "adaptive_max", 2),
) -> Any:
    """The maximum of each of `output_size` bins."""
    return _adapt(_op, input, output_size, axes, return_indices)


def adaptive_avg_pool2d(
    input: Array,
    output_size: int | Sequence[int | None],
    *,
    axes: Axes = None,
    _op: Op = ("adaptive_avg_pool2d", "adaptive_avg", 2),
) -> Array:
    """The mean of each of `output_size` bins."""
    return _adapt(_op, input, output_size, axes, False)


def fractional_max_pool2d(
    input: Any,
    kernel_size: Size,
    output_size: Size | None = None,
    output_ratio: float | Sequence[float] | None = None,
    return_indices: bool = False,
    _random_samples: Any = None,
    *,
    _op: Op = ("fractional_max_pool2d", "fractional_max", 2),
) -> Any:
    """The maximum of windows that lie a random, fractional stride apart."""
    op, family, rank = _op
    shape = _shape(op, input, rank + 1)
    if output_size is not None:
        sizes = per_axis(op, "output_size", output_size, rank)
    elif output_ratio is not None:
        ratios = per_axis(op, "output_ratio", output_ratio, rank)
        sizes = tuple(int(size * ratio) for size, ratio in zip(shape[-rank:], ratios, strict=True))
    else:
        raise ArgumentError(f"[{op}] Expected an output_size or an output_ratio, but got neither.")
    if _random_samples is None:
        _random_samples = random_like(input, (shape[0] if len(shape) > rank + 1 else 1, shape[-rank - 1], rank))
    return apply((family, rank, None, True, kernel_size), input, return_indices, (_random_samples,), sizes)


def max_unpool2d(
    input: Array,
    indices: Any,
    kernel_size: Size,
    stride: Size | None = None,
    padding: Size = 0,
    output_size: Sequence[int] | None = None,
    *,
    _op: Op = ("max_unpool2d", "max_unpool2d", 2),
) -> Array:
    """Zeros, with each element of the input at its index. Of two with one index, the later stays."""
    op, _, rank = _op
    kernels = per_axis(op, "kernel_size", kernel_size, rank)
    strides = kernels if stride is None else per_axis(op, "stride", stride, rank)
    geometry = zip(
        _shape(op, input, rank)[-rank:], kernels, strides, per_axis(op, "padding", padding, rank), strict=True
    )
    sizes = tuple((size - 1) * step + kernel - 2 * pad for size, kernel, step, pad in geometry)
    if output_size is not None:
        given = per_axis(op, "output_size", output_size[2:] if len(output_size) == rank + 2 else output_size, rank)
        if not all(abs(a - b) < step for a, b, step in zip(given, sizes, strides, strict=True)):
            raise ArgumentError(f"[{op}] Expected an output_size within a stride of {sizes}, but got {given}.")
        sizes = given
    return apply(("max_un", rank, None, False), input, False, (indices,), sizes)


max_pool1d = _sibling(max_pool2d, "max_pool1d")
max_pool3d = _sibling(max_pool2d, "max_pool3d")
min_pool1d = _sibling(max_pool2d, "min_pool1d")
min_pool2d = _sibling(max_pool2d, "min_pool2d")
min_pool3d = _sibling(max_pool2d, "min_pool3d")
avg_pool1d = _sibling(avg_pool2d, "avg_pool1d")
avg_pool3d = _sibling(avg_pool2d, "avg_pool3d")
sum_pool1d = _sibling(sum_pool2d, "sum_pool1d")
sum_pool3d = _sibling(sum_pool2d, "sum_pool3d")
lp_pool1d = _sibling(lp_pool2d, "lp_pool1d")
lp_pool3d = _sibling(lp_pool2d, "lp_pool3d")
adaptive_max_pool1d = _sibling(adaptive_max_pool2d, "adaptive_max_pool1d")
adaptive_max_pool3d = _sibling(adaptive_max_pool2d, "adaptive_max_pool3d")
adaptive_avg_pool1d = _sibling(adaptive_avg_pool2d, "adaptive_avg_pool1d")
adaptive_avg_pool3d = _sibling(adaptive_avg_pool2d, "adaptive_avg_pool3d")
fractional_max_pool3d = _sibling(fractional_max_pool2d, "fractional_max_pool3d")
max_unpool1d = _sibling(max_unpool2d, "max_unpool1d")
max_unpool3d = _sibling(max_unpool2d, "max_unpool3d")

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "fractional_max_pool2d",
    "fractional_max_pool3d",
    "lp_pool1d",
    "lp_pool2d",
    "lp_pool3d",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "max_unpool1d",
    "max_unpool2d",
    "max_unpool3d",
    "min_pool1d",
    "min_pool2d",
    "min_pool3d",
    "sum_pool1d",
    "sum_pool2d",
    "sum_pool3d",
]
