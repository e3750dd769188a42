"""Derivatives of any order, in both directions. Once its winners are known, every pool is a linear map."""

from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.autograd import Function, forward_ad

from .._pool import Pool
from .library import run_visibly
from .shapes import order_of

_in_transform = torch._C._are_functorch_transforms_active


@dataclass(slots=True)
class Map:
    """Not a tuple, which torch.func would take apart."""

    pool: Pool
    output_size: tuple[int, ...]
    """Empty where the pool's settings imply it."""
    input_size: tuple[int, ...]
    input_rank: int
    input_order: tuple[int, ...] | None
    is_transposed: bool = False

    def transposed(self) -> "Map":
        return Map(
            self.pool, self.output_size, self.input_size, self.input_rank, self.input_order, not self.is_transposed
        )


def is_transforming() -> bool:
    """Whether torch.func or forward-mode AD is at work, which a tensor's requires_grad does not tell."""
    return _in_transform() or forward_ad._current_level >= 0


def map_of(pool: Pool, x: torch.Tensor, output_size: tuple[int, ...]) -> Map:
    is_usual = x.stride(-1) == 1 and x.size(-1) != 1 if x.dim() else True
    return Map(pool, output_size, pool.plane_of(x.shape), x.dim(), None if is_usual or 0 in x.stride() else order_of(x))


@cache
def _classic_apply(function: Any) -> Any:
    """With a separate setup_context, which torch.func needs, `apply` takes ten times as long as a small pool."""

    def forward(ctx: Any, *inputs: Any) -> Any:
        output = function.forward(*inputs)
        function.setup_context(ctx, inputs, output)
        return output

    methods = {"forward": forward, "backward": function.backward, "jvp": function.jvp}
    classic = type(function.__name__, (Function,), {name: staticmethod(method) for name, method in methods.items()})
    return super(Function, classic).apply  # type: ignore[misc]


def _apply(function: Any, *args: Any) -> Any:
    if _in_transform():
        return function.apply(*args)
    is_recorded = torch.is_grad_enabled() or forward_ad._current_level >= 0
    return _classic_apply(function)(*args) if is_recorded else function.forward(*args)


def _map_over(size: int, dims: tuple[int | None, ...], tensors: tuple[torch.Tensor, ...], pool: Pool, run: Any) -> Any:
    batched = [t.expand(size, *t.shape) if d is None else t.movedim(d, 0) for t, d in zip(tensors, dims, strict=True)]
    if pool.family != "fractional_max":
        return run(*batched), 0
    # Its samples fix the rank.
    results = [run(*parts) for parts in zip(*batched, strict=True)]
    return (
        torch.stack(results) if torch.is_tensor(results[0]) else tuple(map(torch.stack, zip(*results, strict=True)))
    ), 0


def apply_linear(linear: Map, x: torch.Tensor, *state: torch.Tensor) -> torch.Tensor:
    if linear.pool.family == "max_un" and linear.is_transposed:
        rank = linear.pool.rank
        return x.flatten(-rank).gather(-1, state[0].flatten(-rank)).view(state[0].shape)
    return _apply(_Linear, linear, x, *state)


def apply_picking(linear: Map, with_indices: bool, x: torch.Tensor, *extra: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """The values, the indices if asked for, and the winners."""
    return _apply(_Picking, linear, with_indices, x, *extra)


class _Linear(Function):
    @staticmethod
    def forward(linear: Map, x: torch.Tensor, *state: torch.Tensor) -> torch.Tensor:
        if not linear.is_transposed:
            return run_visibly(linear.pool.tangent, (x, *state), linear.output_size)[0]
        backward = linear.pool.backward(linear.input_order if x.dim() == linear.input_rank else None)
        return run_visibly(backward, (x, *state), linear.output_size + linear.input_size)[0]

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: Any) -> None:
        ctx.linear = inputs[0]
        ctx.save_for_backward(*inputs[2:])
        ctx.save_for_forward(*inputs[2:])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> Any:
        state = ctx.saved_tensors
        return None, apply_linear(ctx.linear.transposed(), gradients[0], *state), *[None] * len(state)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> torch.Tensor:
        return apply_linear(ctx.linear, tangents[1], *ctx.saved_tensors)

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], linear: Map, *tensors: torch.Tensor) -> Any:
        return _map_over(info.batch_size, dims[1:], tensors, linear.pool, lambda *parts: apply_linear(linear, *parts))


class _Picking(Function):
    @staticmethod
    def forward(linear: Map, with_indices: bool, *tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
        pool = linear.pool
        return tuple(run_visibly(pool.with_both if with_indices else pool.with_winners, tensors, linear.output_size))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[torch.Tensor, ...]) -> None:
        ctx.linear, ctx.outputs = inputs[0], len(output)
        ctx.mark_non_differentiable(*output[1:])
        ctx.set_materialize_grads(False)
        ctx.save_for_backward(output[-1], *inputs[3:])
        ctx.save_for_forward(output[-1], *inputs[3:])

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        state = ctx.saved_tensors
        gradient = None if gradients[0] is None else apply_linear(ctx.linear.transposed(), gradients[0], *state)
        return None, None, gradient, *[None] * (len(state) - 1)

    @staticmethod
    def jvp(ctx: Any, *tangents: Any) -> Any:
        return apply_linear(ctx.linear, tangents[2], *ctx.saved_tensors), *[None] * (ctx.outputs - 1)

    @staticmethod
    def vmap(info: Any, dims: tuple[int | None, ...], linear: Map, with_indices: bool, *tensors: torch.Tensor) -> Any:
        return _map_over(
            info.batch_size,
            dims[2:],
            tensors,
            linear.pool,
            lambda *parts: apply_picking(linear, with_indices, *parts),
        )
