"""A pool on a tensor, outside any compiled graph."""

import math
from collections.abc import Callable
from typing import Any

import torch

from .._core import ArgumentError, Program, fast_path
from .._pool import Key, Pool, per_axis, pool_for
from . import autograd
from .frames import untraced
from .library import run_visibly
from .runtime import DEVICE_TYPES, DTYPES, can_take

_is_grad_enabled = torch.is_grad_enabled


def _check(pool: Pool, x: Any) -> None:
    if not torch.is_tensor(x):
        raise TypeError(f"[{pool.name}] Expected tensors alone, but got {type(x).__name__} beside one.")
    if not can_take(x):
        known = ", ".join(dtype.name for dtype in DTYPES.values())
        raise TypeError(f"[{pool.name}] Expected a dense tensor of {known}, but got a {x.layout} one of {x.dtype}.")
    if not (x.is_cpu or x.is_cuda) and x.device.type not in (*DEVICE_TYPES, "meta"):
        raise ArgumentError(f"[{pool.name}] Expected a tensor on {', '.join(DEVICE_TYPES)}, but got one on {x.device}.")


def _lp_in_steps(pool: Pool, x: torch.Tensor) -> Any:
    """PyTorch's own steps around the pool, which decide the gradient of a window of zeros."""
    settings = pool.settings
    norm, kernel, stride, ceil_mode = (settings[name] for name in ("norm_type", "kernel_size", "stride", "ceil_mode"))
    if norm == 0:
        raise ArgumentError(f"[{pool.name}] Expected a norm_type other than 0, but got 0.")
    if math.isinf(norm):
        key: Key = ("max" if norm > 0 else "min", *pool.key[1:4], kernel, stride, 0, settings["dilation"], ceil_mode)
        return pool_tensor(key, x.abs(), False, (), ())
    key = ("avg", *pool.key[1:4], kernel, stride, 0, ceil_mode, True, None, settings["dilation"])
    mean = pool_tensor(key, x.pow(norm), False, (), ())
    taps = math.prod(per_axis(pool.name, "kernel_size", kernel, pool.rank))
    return (mean.sign() * mean.abs().relu()).mul(taps).pow(1 / norm)


def pool_tensor(key: Key, x: torch.Tensor, with_indices: bool, extra: tuple[Any, ...], sizes: tuple[int, ...]) -> Any:
    pool = pool_for(key, x)
    is_tracked = (x.requires_grad and _is_grad_enabled()) or autograd.is_transforming()
    for tensor in (x, *extra):
        _check(pool, tensor)
    if not is_tracked:
        outputs = run_visibly(pool.with_indices if with_indices else pool.values, (x, *extra), sizes)
    elif pool.family == "lp":
        return _lp_in_steps(pool, x)
    elif pool.picks:
        outputs = [*autograd.apply_picking(autograd.map_of(pool, x, sizes), with_indices, x, *extra)]
    else:
        return autograd.apply_linear(autograd.map_of(pool, x, sizes), x, *extra)
    return (outputs[0], outputs[1]) if with_indices else outputs[0]


def with_fast_path(decide: Callable[..., Any], general: Callable[..., Any]) -> Callable[..., Any]:
    """Like both of these, a function of a key or a dispatch key set, a tensor, and settings. For a tensor that PyTorch
    need not watch, `decide` is asked once for that key and those settings, and from then on C++ runs its answer."""
    modes = torch._C._len_torch_dispatch_stack, torch._C._is_tracing, torch._C._are_functorch_transforms_active
    return fast_path(modes, _is_grad_enabled, torch.autograd.forward_ad, untraced(decide), untraced(general))


def program_for(
    key: Key, x: torch.Tensor, with_indices: bool, extra: tuple[Any, ...], sizes: tuple[int, ...]
) -> tuple[Program, tuple[int, ...]] | None:
    """What `pool_tensor` would run on such a tensor, unless that depends on its shape."""
    pool = pool_for(key, x)
    return None if pool.family != key[0] else ((pool.with_indices if with_indices else pool.values).program, sizes)


pool_quickly = with_fast_path(program_for, pool_tensor)
