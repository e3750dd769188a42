"""Runs a graph of nothing but kernels and views without AOTAutograd's wrappers, which can take as long as a pool."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._functorch._aot_autograd.schemas import OutputType
from torch.autograd import Function
from torch.fx import GraphModule

from .frames import untraced
from .library import PLAIN_TYPES
from .nodes import is_view, value_of
from .shapes import order_of

Pass = Callable[[list[Any]], Any]


def _facts() -> Any:
    return torch._guards.TracingContext.get().fw_metadata


def is_simple(forward: GraphModule, inputs: Sequence[Any]) -> bool:
    """Whether the graph being traced takes the caller's inputs as they are, changes none, and returns new tensors."""
    facts = _facts()
    return (
        len(inputs) == len(facts.input_info) == len(forward.graph.find_nodes(op="placeholder"))
        and all(type(x) in (*PLAIN_TYPES, int, torch.SymInt) for x in inputs)
        and not any(info.mutates_data or info.mutates_metadata for info in facts.input_info)
        and all(info.output_type is OutputType.non_alias for info in facts.output_info)
        and all(issubclass(info.raw_type, torch.Tensor) for info in facts.output_info)
        and facts.grad_enabled_mutation is None
        and not any(isinstance(node.target, torch._ops.HigherOrderOperator) for node in forward.graph.nodes)
    )


def _tangent_orders(backward: GraphModule) -> list[tuple[int, ...] | None]:
    """Kernels take any strides, but a view needs those that it was traced with."""
    return [
        order_of(value_of(node)) if any(map(is_view, node.users)) else None
        for node in backward.graph.find_nodes(op="placeholder")
        if node.name.startswith("tangents")
    ]


def _prepared(tangent: Any, order: tuple[int, ...] | None) -> torch.Tensor:
    if type(tangent) not in PLAIN_TYPES:
        plain = getattr(tangent, "__coerce_same_metadata_as_tangent__", lambda *_: None)(None, torch.Tensor)
        if plain is None:
            raise TypeError(f"[backend] Expected a plain tensor as a gradient, but got {type(tangent).__name__}.")
        tangent = plain
    if order is None or tangent.permute(order).is_contiguous():
        return tangent
    return torch.empty_permuted(tangent.shape, order, dtype=tangent.dtype, device=tangent.device).copy_(tangent)


class _LastDerivative(Function):
    @staticmethod
    def forward(ctx: Any, run: Pass, *inputs: Any) -> Any:
        return tuple(run([*inputs]))

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> Any:
        raise RuntimeError("torch.compile does not support double backward. Use millpond.enable() without it.")


def differentiable(run_forward: Pass, run_backward: Pass, backward: GraphModule) -> Any:
    """For the graph being traced. Its forward returns the outputs, then the tensors that it saves, then the sizes."""
    wanted = [info.requires_grad for info in _facts().output_info]
    outputs, orders = len(wanted), _tangent_orders(backward)
    saved = backward.graph.find_nodes(op="placeholder")[: -len(orders)]
    end = outputs + sum(torch.is_tensor(value_of(node)) for node in saved)
    unwanted = [i for i in range(outputs) if not wanted[i]]

    class CompiledPools(Function):
        @staticmethod
        def forward(ctx: Any, *inputs: Any) -> Any:
            results = run_forward([*inputs])
            ctx.save_for_backward(*results[outputs:end])
            ctx.sizes = results[end:]
            if unwanted:
                ctx.mark_non_differentiable(*[results[i] for i in unwanted])
                ctx.blanks = [(y.shape, y.dtype, y.device) for y in results[:outputs]]
                ctx.set_materialize_grads(False)
            return tuple(results[:outputs])

        @staticmethod
        @untraced
        def backward(ctx: Any, *gradients: Any) -> Any:
            tangents: Any = gradients
            if unwanted:
                tangents = [
                    torch.zeros(shape, dtype=dtype, device=device) if g is None else g
                    for g, (shape, dtype, device), is_wanted in zip(gradients, ctx.blanks, wanted, strict=True)
                    if is_wanted
                ]
            inputs = [*ctx.sizes, *ctx.saved_tensors, *map(_prepared, tangents, orders)]
            return (
                _LastDerivative.apply(run_backward, *inputs) if torch.is_grad_enabled() else tuple(run_backward(inputs))
            )

    return super(Function, CompiledPools).apply
