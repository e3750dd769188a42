"""The pooling functions of torch.nn.functional, and a few more, for tensors, NumPy arrays and DLPack arrays.

The last one, two or three axes are pooled unless `axes` names others; any other axes are kept.
"""

from collections.abc import Callable, Sequence
from typing import Any, Literal, TypeVar

from ._core import ArgumentError
from ._dispatch import apply, random_like
from ._pool import per_axis

Array = TypeVar("Array")
Function = TypeVar("Function", bound=Callable[..., Any])
Size = int | Sequence[int]
Axes = int | Sequence[int] | None
Padding = int | Literal["same", "valid"] | Sequence[int | tuple[int, int]]


def _named(name: str, function: Function) -> Function:
    function.__name__ = function.__qualname__ = name
    return function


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


def _picking(family: str, rank: int):  # type: ignore[no-untyped-def]
    op = f"{family}_pool{rank}d"

    def pool(
        input: Any,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Padding = 0,
        dilation: Size = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
        *,
        axes: Axes = None,
    ) -> Any:
        """The extreme of each window, and on request its index within the plane. Padding never wins."""
        named = None if axes is None else _from_end(op, input, axes, rank)
        return apply(
            (family, rank, named, False, kernel_size, stride, padding, dilation, ceil_mode), input, return_indices
        )

    return _named(op, pool)


def _averaging(rank: int):  # type: ignore[no-untyped-def]
    op = f"avg_pool{rank}d"

    def pool(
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
    ) -> Array:
        """The mean of each window. Integers divide toward zero."""
        named = None if axes is None else _from_end(op, input, axes, rank)
        key = (
            "avg",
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

    return _named(op, pool)


def _summing(rank: int):  # type: ignore[no-untyped-def]
    op = f"sum_pool{rank}d"

    def pool(
        input: Array,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Padding = 0,
        ceil_mode: bool = False,
        *,
        dilation: Size = 1,
        axes: Axes = None,
    ) -> Array:
        """The sum of each window. Integers and bools give int64."""
        named = None if axes is None else _from_end(op, input, axes, rank)
        return apply(("sum", rank, named, False, kernel_size, stride, padding, ceil_mode, dilation), input)

    return _named(op, pool)


def _lp(rank: int):  # type: ignore[no-untyped-def]
    op = f"lp_pool{rank}d"

    def pool(
        input: Array,
        norm_type: float,
        kernel_size: Size,
        stride: Size | None = None,
        ceil_mode: bool = False,
        *,
        dilation: Size = 1,
        axes: Axes = None,
    ) -> Array:
        """The `norm_type`-th root of each window's sum of powers."""
        named = None if axes is None else _from_end(op, input, axes, rank)
        return apply(("lp", rank, named, False, norm_type, kernel_size, stride, ceil_mode, dilation), input)

    return _named(op, pool)


def _adapt(family: str, rank: int, op: str, x: Any, output_size: Any, axes: Axes, with_indices: bool) -> Any:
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


def _adaptive_max(rank: int):  # type: ignore[no-untyped-def]
    op = f"adaptive_max_pool{rank}d"

    def pool(
        input: Any, output_size: int | Sequence[int | None], return_indices: bool = False, *, axes: Axes = None
    ) -> Any:
        """The maximum of each of `output_size` bins."""
        return _adapt("adaptive_max", rank, op, input, output_size, axes, return_indices)

    return _named(op, pool)


def _adaptive_avg(rank: int):  # type: ignore[no-untyped-def]
    op = f"adaptive_avg_pool{rank}d"

    def pool(input: Array, output_size: int | Sequence[int | None], *, axes: Axes = None) -> Array:
        """The mean of each of `output_size` bins."""
        return _adapt("adaptive_avg", rank, op, input, output_size, axes, False)

    return _named(op, pool)


def _fractional(rank: int):  # type: ignore[no-untyped-def]
    op = f"fractional_max_pool{rank}d"

    def pool(
        input: Any,
        kernel_size: Size,
        output_size: Size | None = None,
        output_ratio: float | Sequence[float] | None = None,
        return_indices: bool = False,
        _random_samples: Any = None,
    ) -> Any:
        """The maximum of windows that lie a random, fractional stride apart."""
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
        return apply(
            ("fractional_max", rank, None, True, kernel_size), input, return_indices, (_random_samples,), sizes
        )

    return _named(op, pool)


def _unpooling(rank: int):  # type: ignore[no-untyped-def]
    op = f"max_unpool{rank}d"

    def unpool(
        input: Array,
        indices: Any,
        kernel_size: Size,
        stride: Size | None = None,
        padding: Size = 0,
        output_size: Sequence[int] | None = None,
    ) -> Array:
        """Zeros, with each element of the input at its index. Of two with one index, the later stays."""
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

    return _named(op, unpool)


max_pool1d, max_pool2d, max_pool3d = (_picking("max", rank) for rank in (1, 2, 3))
min_pool1d, min_pool2d, min_pool3d = (_picking("min", rank) for rank in (1, 2, 3))
avg_pool1d, avg_pool2d, avg_pool3d = map(_averaging, (1, 2, 3))
sum_pool1d, sum_pool2d, sum_pool3d = map(_summing, (1, 2, 3))
lp_pool1d, lp_pool2d, lp_pool3d = map(_lp, (1, 2, 3))
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max, (1, 2, 3))
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg, (1, 2, 3))
fractional_max_pool2d, fractional_max_pool3d = map(_fractional, (2, 3))
max_unpool1d, max_unpool2d, max_unpool3d = map(_unpooling, (1, 2, 3))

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
