"""Keeps sizes symbolic where PyTorch's tracing would fix them, and so compile again for each."""

from typing import Any

import torch
from torch._C import DispatchKey

from .._pool import INDICES, VALUES
from .aten import aten, pool_primitive
from .shapes import empty_results


def _like_input(gradient: torch.Tensor, x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


def _fractional_max_pool3d(x: torch.Tensor, kernel: list[int], size: list[int], samples: torch.Tensor) -> Any:
    operands = {"self": x, "random_samples": samples}
    settings = {"kernel_size": kernel, "output_size": size}
    primitive, tensors, _ = pool_primitive("fractional_max_pool3d", operands, {}, settings, (VALUES, INDICES))
    return tuple(empty_results(primitive, tensors))


def _max_pool1d(*args: Any, **kwargs: Any) -> torch.Tensor:
    return aten.max_pool1d_with_indices(*args, **kwargs)[0]


def _register(op: Any, key: DispatchKey, function: Any) -> None:
    if key not in op.py_kernels:
        op.py_impl(key)(function)


def install() -> None:
    """These rules apply to tracing alone."""
    for op in (aten.fractional_max_pool2d_backward.default, aten.fractional_max_pool3d_backward.default):
        _register(op, DispatchKey.Meta, _like_input)
    _register(aten.fractional_max_pool3d.default, DispatchKey.Meta, _fractional_max_pool3d)
    _register(aten.max_pool1d.default, DispatchKey.CompositeImplicitAutograd, _max_pool1d)
