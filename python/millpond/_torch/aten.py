"""ATen's pooling ops in the compiler's terms."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch

from .._primitive import Primitive, primitive, slot

aten = torch.ops.aten


def _pools() -> dict[Any, str]:
    names = {}
    for rank in (2, 3):
        for theirs, ours in {
            f"max_pool{rank}d_with_indices": f"max_pool{rank}d",
            f"_adaptive_avg_pool{rank}d": f"adaptive_avg_pool{rank}d",
            **{
                name: name for name in (f"{family}_pool{rank}d" for family in ("avg", "adaptive_max", "fractional_max"))
            },
        }.items():
            names[getattr(aten, theirs).default] = ours
            names[getattr(aten, f"{theirs}_backward").default] = f"{ours}_backward"
        names[getattr(aten, f"max_unpool{rank}d").default] = f"max_unpool{rank}d"
    return names


POOLS = _pools()


def named_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
    """Every argument of the schema, with the defaults that a call leaves out."""
    parameters = op._schema.arguments
    return {p.name: args[i] if i < len(args) else kwargs.get(p.name, p.default_value) for i, p in enumerate(parameters)}


def pool_primitive(
    name: str,
    tensors: dict[str, Any],
    sizes: Mapping[str, Sequence[Any]],
    settings: dict[str, Any],
    results: Sequence[int],
) -> tuple[Primitive, list[Any], list[Any]]:
    """A primitive that takes `tensors` and `sizes` with each call, and those operands in its order."""
    arguments = settings | {"torch_rules": True} | {key: slot(i) for i, key in enumerate(tensors)}
    integers: list[Any] = []
    for key, values in sizes.items():
        arguments[key] = [slot(len(tensors) + len(integers) + i) for i in range(len(values))]
        integers += values
    return primitive(name, arguments, results), [*tensors.values()], integers
