"""Sizes that may be symbolic, and the compiler's shape functions evaluated on them."""

import math
import operator
from collections.abc import Callable, Sequence
from functools import reduce
from typing import Any

import torch

from .. import _core
from .._primitive import Primitive
from .runtime import DTYPES, TORCH_DTYPES

UNKNOWN_SIZE = 1024
"""Stands in for a size that depends on data, where only speed is at stake."""

_OPERATIONS: dict[str, Callable[..., Any]] = {
    "product": lambda *factors: math.prod(factors),
    "floor_div": operator.floordiv,
    "min": torch.sym_min,
    "max": torch.sym_max,
    "non_negative": lambda a: a >= 0,
    "equal": operator.eq,
    "and": lambda *parts: reduce(operator.and_, parts),
    "or": operator.or_,
    "not": torch.sym_not,
    "select": torch.sym_ite,
}


def hint(size: Any) -> int:
    """The value in the call being traced. Asking adds no guard."""
    if not isinstance(size, torch.SymInt):
        return int(size)
    return UNKNOWN_SIZE if size.node.hint is None else int(size.node.hint)


class SizeNames:
    """Gives equal symbolic sizes one name, so that kernels know them to be equal."""

    def __init__(self) -> None:
        self._names: dict[Any, int] = {}

    def __call__(self, size: Any) -> int:
        if not isinstance(size, torch.SymInt) or size.node.expr.is_number:
            return _core.FIXED
        return self._names.setdefault(size.node.expr, len(self._names))

    def add_input(self, graph: _core.Graph, value: Any) -> _core.Value:
        return graph.tensor([*map(self, value.shape)]) if torch.is_tensor(value) else graph.integer(self(value))


def order_of(tensor: torch.Tensor) -> tuple[int, ...]:
    """Its axes from outermost to innermost in memory."""
    return tuple(sorted(range(tensor.dim()), key=lambda d: (-hint(tensor.stride(d)), hint(tensor.size(d)) == 1)))


def _evaluate(tree: Any, signature: Sequence[Any]) -> Any:
    if isinstance(tree, int):
        return tree
    op, value, scales, trees = tree
    operands = [_evaluate(operand, signature) for operand in trees]
    if op == "var":
        return signature[value]
    return sum(map(operator.mul, scales, operands), value) if op == "sum" else _OPERATIONS[op](*operands)


def _shape_function(primitive: Primitive, operands: Sequence[Any]) -> tuple[list[Any], list[Any], list[Any]]:
    signature: list[Any] = []
    for operand in operands:
        is_tensor = torch.is_tensor(operand)
        signature += (
            [operand.dim(), DTYPES[operand.dtype].value, 0, *operand.shape, *operand.stride()]
            if is_tensor
            else [operand]
        )
    graph, names = _core.Graph(), SizeNames()
    primitive.add_to(graph, [names.add_input(graph, operand) for operand in operands])
    guards, outputs = graph.shape_function([*map(hint, signature)])
    return signature, guards, outputs


def result_dtypes(primitive: Primitive, operands: Sequence[Any]) -> list[torch.dtype]:
    return [TORCH_DTYPES[dtype] for dtype, _, _ in _shape_function(primitive, operands)[2]]


def empty_results(primitive: Primitive, operands: Sequence[Any]) -> list[torch.Tensor]:
    signature, guards, outputs = _shape_function(primitive, operands)
    for guard in guards:
        torch._check(_evaluate(guard, signature))

    def numbers(trees: list[Any]) -> list[Any]:
        return [_evaluate(tree, signature) for tree in trees]

    return [
        operands[0].new_empty_strided(numbers(sizes), numbers(strides), dtype=TORCH_DTYPES[dtype])
        for dtype, sizes, strides in outputs
    ]
