"""Which nodes of an ATen graph the compiler can take, and as what."""

from typing import Any, NamedTuple

import torch
from torch.fx import Node

from .. import _core
from .._primitive import map_leaves, parse
from . import library
from .aten import named_arguments
from .nodes import aten, is_call, value_of
from .runtime import DTYPES, can_compile
from .shapes import hint

_OPS = frozenset(_core.ops())
REDUCTIONS = ("mean", "sum", "amax", "amin")
_NO_MEANING = ("layout", "device", "pin_memory", "memory_format", "non_blocking", "implicit")
_BATCH_NORMS = (
    aten._native_batch_norm_legit_no_training.default,
    aten.native_batch_norm.default,
    aten.cudnn_batch_norm.default,
)
_LONG_ROW = 8192
_MANY_ROWS = 64


class Call(NamedTuple):
    op: str
    arguments: dict[str, Any]
    results: list[int]
    """For each of the node's results, which of the op's it is."""

    def operands(self) -> list[Node]:
        found: list[Node] = []
        map_leaves([*self.arguments.values()], lambda leaf: found.append(leaf) if isinstance(leaf, Node) else None)
        return found


def _is_known(leaf: Any, place: torch.device) -> bool:
    value = value_of(leaf)
    if torch.is_tensor(value):
        return isinstance(leaf, Node) and can_compile(value) and value.device == place
    if isinstance(leaf, Node):
        return isinstance(value, int | torch.SymInt)
    return (
        leaf is None
        or isinstance(leaf, float | str | _core.DType)
        or (isinstance(leaf, int) and -(2**63) <= leaf < 2**63)
    )


def _is_like_a_pool(arguments: dict[str, Any]) -> bool:
    """Whether a reduction takes one axis of a feature map, or whole planes."""
    rank = value_of(arguments["self"]).dim()
    dims = sorted(d % rank for d in arguments.get("dim") or ()) if rank else []
    takes_planes = 0 < rank - len(dims) <= 2 and dims == [*range(rank - len(dims), rank)]
    return rank > 2 and (len(dims) == 1 or takes_planes)


def _scatters_quickly(arguments: dict[str, Any]) -> bool:
    """One group of threads owns each row, which is slow if rows are few and long."""
    target, index, dim = value_of(arguments["self"]), value_of(arguments["index"]), arguments["dim"]
    if target.dim() == 0 or index.dim() != target.dim():
        return False
    length, updates = hint(target.size(dim)), hint(index.size(dim))
    if max(length, updates) <= _LONG_ROW:
        return True
    has_many_rows = length <= 4 * _LONG_ROW and hint(index.numel()) >= _MANY_ROWS * updates
    return dim in (-1, target.dim() - 1) and (target.is_cpu or has_many_rows)


def _is_worth_compiling(op: str, arguments: dict[str, Any], result: torch.Tensor) -> bool:
    match op:
        case "mean" | "sum" | "amax" | "amin":
            return _is_like_a_pool(arguments)
        case "scatter_add":
            return _scatters_quickly(arguments)
        case "gather":
            return False  # PyTorch's needs no wait for the check of its indices.
        case "view":
            return "size" in arguments
        case "div":
            return arguments.get("rounding_mode") is None
        case "pow":
            return result.is_floating_point()
        case "arange":
            return not any(isinstance(value, float) for value in arguments.values())
        case "slice_backward":
            return not isinstance(arguments["step"], Node) and arguments["step"] == 1
        case "repeat":
            sizes = zip(value_of(arguments["self"]).shape[::-1], result.shape[::-1], strict=False)
            return all(hint(before) in (1, hint(after)) for before, after in sizes)
        case "stack":
            return all(value_of(t).dtype == result.dtype for t in arguments["tensors"])
        case "cat":
            return all((t.dtype, t.dim()) == (result.dtype, result.dim()) for t in map(value_of, arguments["tensors"]))
    return True


def _named(node: Node) -> tuple[str, dict[str, Any]]:
    target: Any = node.target
    arguments = named_arguments(target, node.args, node.kwargs)
    if target in _BATCH_NORMS and not arguments.get("training"):
        if all(user.args[1] == 0 or not user.users for user in node.users):
            return "batch_norm_inference", arguments | {"eps": arguments.get("eps", arguments.get("epsilon"))}
    elif target is aten.as_strided.default:
        given, result = value_of(node.args[0]), value_of(node)
        layouts = [
            str((t.shape, [s for n, s in zip(t.shape, t.stride(), strict=True) if hint(n) > 1], t.storage_offset()))
            for t in (given, result)
        ]
        if layouts[0] == layouts[1]:
            return "alias", {"self": node.args[0]}
    return target._schema.name.removeprefix("aten::"), arguments


def translate(node: Node) -> Call | None:
    if is_call(node, library.call):
        operands: Any = node.args
        spec, tensors, integers = operands
        primitive = parse(spec)
        return Call(primitive.op, primitive.arguments([*tensors, *integers]), primitive.results)
    if not isinstance(node.target, torch._ops.OpOverload) or node.target._schema.is_mutable:
        return None
    op, arguments = _named(node)
    result = value_of(node)[0] if op == "batch_norm_inference" else value_of(node)
    if op not in _OPS or "pool" in op or not torch.is_tensor(result) or not can_compile(result):
        return None
    arguments = {name: value for name, value in arguments.items() if name not in _NO_MEANING}
    if "dtype" in arguments:
        arguments["dtype"] = DTYPES[result.dtype]
    known: list[bool] = []
    map_leaves([*arguments.values()], lambda leaf: known.append(_is_known(leaf, result.device)))
    return Call(op, arguments, [0]) if all(known) and _is_worth_compiling(op, arguments, result) else None
