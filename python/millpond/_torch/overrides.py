"""Kernels that take the place of ATen's in the dispatcher.

At a device's key they serve every caller that reaches it, and so leave autograd's rules as they are. At the autograd
key they take plain tensors early, in order to save less for the backward.
"""

from collections.abc import Callable, Iterator
from typing import Any

import torch

from .._core import ArgumentError
from .._pool import INDICES, VALUES, per_axis
from .._primitive import Primitive
from .aten import POOLS, aten, named_arguments, pool_primitive
from .autograd import is_transforming
from .direct import pool_tensor, program_for, with_fast_path
from .frames import untraced
from .library import is_plain, run
from .runtime import can_take

Kernel = Callable[..., Any]
_MAX_PRIMITIVES = 4096


def _hashable(value: Any) -> Any:
    return tuple(value) if type(value) is list else value


def _functional(op: Any) -> Kernel:
    name = POOLS[op]
    results = (VALUES, INDICES)[: len(op._schema.returns)]
    primitives: dict[tuple[Any, ...], Primitive] = {}

    def compute(*args: Any) -> list[torch.Tensor]:
        arguments = named_arguments(op, args, {})
        tensors = {key: value for key, value in arguments.items() if torch.is_tensor(value)}
        sizes = {key: value for key, value in arguments.items() if key == "output_size" and set(value) != {1}}
        settings = {key: value for key, value in arguments.items() if key not in tensors and key not in sizes}
        key = (*map(_hashable, settings.values()), *map(len, sizes.values()))
        if key not in primitives:
            if len(primitives) >= _MAX_PRIMITIVES:
                primitives.clear()
            primitives[key] = pool_primitive(name, tensors, sizes, settings, results)[0]
        return run(primitives[key], *tensors.values(), *sizes.get("output_size", ()))

    return compute


def _on_device(op: Any, original: Any) -> Kernel:
    compute = _functional(op)

    def kernel(keys: Any, *args: Any) -> Any:
        if not can_take(args[0]):
            return original.call_boxed(keys, *args)
        outputs = compute(*args)
        return outputs[0] if len(outputs) == 1 else tuple(outputs)

    return kernel


def _into_outputs(op: Any, original: Any) -> Kernel:
    compute = _functional(op)

    def kernel(keys: Any, *args: Any, **targets: torch.Tensor) -> Any:
        if not can_take(args[0]):
            return original.call_boxed(keys, *args, **targets)
        pairs = [*zip(targets.values(), compute(*args), strict=True)]
        for target, result in pairs:
            if (target.dtype, target.device) != (result.dtype, result.device):
                expected, given = (f"{t.dtype} on {t.device}" for t in (result, target))
                raise ArgumentError(f"[{POOLS[op]}] Expected an out tensor of {expected}, but got one of {given}.")
        filled = [target.resize_(result.shape).copy_(result) for target, result in pairs]
        return filled[0] if len(filled) == 1 else tuple(filled)

    return kernel


def _early(op: Any, family: str, rank: int, original: Any) -> Kernel:
    with_indices = len(op._schema.returns) == 2
    defaults = tuple(_hashable(parameter.default_value) for parameter in op._schema.arguments[1:])
    head = family, rank, None, True

    def request(x: torch.Tensor, args: tuple[Any, ...]) -> tuple[Any, ...]:
        if family == "fractional_max":
            return (*head, tuple(args[0])), x, True, (args[2],), per_axis(family, "output_size", args[1], rank)
        if not family.startswith("adaptive"):
            return (*head, *map(_hashable, args), *defaults[len(args) :]), x, with_indices, (), ()
        sizes = per_axis(family, "output_size", args[0], rank)
        is_global = sizes == (1,) * rank
        return (*head, 1 if is_global else None), x, with_indices, (), () if is_global else sizes

    def is_ours(x: torch.Tensor) -> bool:
        # A global average is `mean` in PyTorch, with laxer rules.
        is_odd = family == "adaptive_avg" and not (x.numel() and x.dim() - rank in (1, 2))
        return not is_odd and not is_transforming()

    def decide(keys: Any, x: torch.Tensor, *args: Any) -> Any:
        return program_for(*request(x, args)) if is_ours(x) else None

    def kernel(keys: Any, x: torch.Tensor, *args: Any) -> Any:
        if is_plain(x) and can_take(x) and is_ours(x):
            return pool_tensor(*request(x, args))
        return original.call_boxed(keys, x, *args)

    return with_fast_path(decide, kernel)


def _out_forms(op: Any) -> list[Any]:
    packet = op.overloadpacket
    forms = [getattr(packet, name) for name in ("out", "output", "grad_input") if name in packet.overloads()]
    if op in (aten._adaptive_avg_pool2d.default, aten._adaptive_avg_pool3d.default):
        forms.append(getattr(aten, packet.__name__.removeprefix("_")).out)
    return forms


def overrides(device_key: str) -> Iterator[tuple[Any, str, Kernel]]:
    """Each op with a dispatch key and its new kernel. Call this while PyTorch's own are in place."""
    original = torch.library.get_kernel
    for op in POOLS:
        yield op, device_key, untraced(_on_device(op, original(op, device_key)))
        for form in _out_forms(op):
            yield form, device_key, untraced(_into_outputs(op, original(form, device_key)))
    early = []
    for rank in (1, 2, 3):
        early.append((getattr(aten, f"max_pool{rank}d_with_indices"), "max", rank))
        families = ("max", "avg", "adaptive_avg", "adaptive_max") + ("fractional_max",) * (rank > 1)
        early += [(getattr(aten, f"{family}_pool{rank}d"), family, rank) for family in families]
    for packet, family, rank in early:
        op = packet.default
        is_composite = op.has_kernel_for_dispatch_key(torch._C.DispatchKey.CompositeImplicitAutograd)
        # Inference mode skips the autograd key.
        for key in [f"Autograd{device_key}"] + [device_key] * is_composite:
            yield op, key, _early(op, family, rank, original(op, key))
