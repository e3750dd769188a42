"""Turns ATen's pools into primitives. A backward then takes its forward's small winners, and only the input's size."""

import operator
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node

from .._pool import INDICES, VALUES, WINNERS
from .._primitive import parse
from . import library, shapes
from .aten import POOLS, named_arguments, pool_primitive
from .nodes import aten, insert, is_call, result_of, value_of, without_aliases
from .runtime import can_compile

_GEOMETRY = ("kernel_size", "stride", "padding", "dilation", "ceil_mode")


def _plane_of(x: Node, rank: int, before: Node) -> list[Any]:
    return [
        insert(before, aten.sym_size.int, (x, d), size) if isinstance(size, torch.SymInt) else size
        for d, size in [*enumerate(value_of(x).shape)][-rank:]
    ]


def _geometry(arguments: dict[str, Any], rank: int) -> list[Any]:
    found = [arguments.get(name) for name in _GEOMETRY]
    return [value * rank if isinstance(value, list) and len(value) == 1 else value for value in found]


class _Forward(NamedTuple):
    call: Node
    op: str
    arguments: dict[str, Any]

    def is_undone_by(self, name: str, arguments: dict[str, Any]) -> bool:
        rank = int(self.op[-2])
        return (
            f"{self.op}_backward" == name
            and without_aliases(self.arguments["self"]) is without_aliases(arguments["self"])
            and _geometry(self.arguments, rank) == _geometry(arguments, rank)
        )


def _maker_of(indices: Any) -> _Forward | None:
    indices = without_aliases(indices)
    if not is_call(indices, operator.getitem) or not is_call(call := indices.args[0], library.call):
        return None
    primitive = parse(call.args[0])
    arguments = primitive.arguments([*call.args[1], *call.args[2]])
    is_atens = primitive.results == [VALUES, INDICES, WINNERS] and arguments.get("torch_rules")
    return _Forward(call, primitive.op, arguments) if is_atens and indices.args[1] == INDICES else None


def _rewrite(node: Node) -> None:
    name = POOLS[node.target]
    arguments: dict[str, Any] = {
        key: [*value] if isinstance(value, list) else value
        for key, value in named_arguments(node.target, node.args, node.kwargs).items()
    }
    if name.endswith("_backward"):
        if (forward := _maker_of(arguments.get("indices"))) and forward.is_undone_by(name, arguments):
            del arguments["indices"]
            arguments["winners"] = result_of(forward.call, WINNERS)
            arguments |= {key: forward.arguments[key] for key in ("random_samples",) if key in forward.arguments}
        arguments["input_size"] = _plane_of(arguments.pop("self"), int(name.removesuffix("_backward")[-2]), node)
    _replace(node, name, arguments)


def _replace(node: Node, name: str, arguments: dict[str, Any]) -> None:
    tensors = {key: value for key, value in arguments.items() if torch.is_tensor(value_of(value))}
    numbers = {
        key: value if isinstance(value, list) else [value] for key, value in arguments.items() if key not in tensors
    }
    sizes = {key: values for key, values in numbers.items() if any(isinstance(value, Node) for value in values)}
    settings = {key: arguments[key] for key in numbers if key not in sizes}

    picks = not torch.is_tensor(value_of(node))
    primitive, operands, integers = pool_primitive(
        name, tensors, sizes, settings, (VALUES, INDICES, WINNERS) if picks else (VALUES,)
    )
    values = [*value_of(node)] if picks else [value_of(node)]
    if picks:
        dtype = shapes.result_dtypes(primitive, [*map(value_of, operands + integers)])[WINNERS]
        with values[0].fake_mode:
            values.append(torch.empty_like(values[0], dtype=dtype))
    call = insert(node, library.call, (primitive.spec, operands, integers), values)
    node.replace_all_uses_with(call if picks else result_of(call, VALUES))
    node.graph.erase_node(node)


def _before_reshape(node: Any) -> Any:
    if is_call(node, aten._unsafe_view.default) and is_call(node.args[0], aten.clone.default):
        return node.args[0].args[0]
    return node.args[0] if is_call(node, aten.view.default) else None


def _take_at_winners(node: Node) -> None:
    """The backward of unpooling gathers from flattened planes. By a pool's own indices, that needs only its winners."""
    if not is_call(gather := _before_reshape(node), aten.gather.default):
        return
    source, indices = _before_reshape(gather.args[0]), _before_reshape(gather.args[2])
    if source is None or not (forward := _maker_of(indices)) or not can_compile(value_of(source)):
        return
    x, y, flat_x, flat_y = map(value_of, (forward.arguments["self"], indices, gather.args[0], gather))
    planes = x.dim() - int(forward.op[-2])
    shapes_that_agree = [
        (value_of(source).shape, x.shape),
        (value_of(node).shape, y.shape),
        (flat_x.shape[:-1], x.shape[:planes]),
        (flat_y.shape[:-1], x.shape[:planes]),
    ]
    # Only dilation can leave a window without elements, and its index names no winner.
    is_dilated = any(step != 1 for step in forward.arguments.get("dilation", ()))
    if gather.args[1] == -1 and not is_dilated and all(str(a) == str(b) for a, b in shapes_that_agree):
        operands = {"self": source, "winners": result_of(forward.call, WINNERS)}
        _replace(node, f"{forward.op}_tangent", forward.arguments | operands)


def _skip_restriding(node: Node) -> None:
    """The backward of a channels-last global mean copies its gradient through zeros, to no effect."""
    scatter: Any = node.args[0]
    if not is_call(scatter, aten.as_strided_scatter.default) or not is_call(scatter.args[1], aten.copy.default):
        return
    source = scatter.args[1].args[1]
    while is_call(source, aten.squeeze.dim):
        source = source.args[0]
    given, result, whole = value_of(source), value_of(node), value_of(scatter)
    if (
        given.dtype != result.dtype
        or str(given.shape) != str(result.shape)
        or str(whole.numel()) != str(result.numel())
    ):
        return
    is_dense = result.is_contiguous() and value_of(scatter.args[1]).is_contiguous()
    if is_dense and all(is_call(user, aten.expand.default) for user in node.users):
        node.replace_all_uses_with(source)


def rewrite_pools(graph: Graph) -> None:
    for node in [*graph.nodes]:
        if is_call(node, *POOLS):
            if all(can_compile(value) for value in map(value_of, node.all_input_nodes) if torch.is_tensor(value)):
                _rewrite(node)
        elif is_call(node, aten.view.default):
            _take_at_winners(node)
        elif is_call(node, aten.as_strided.default):
            _skip_restriding(node)
