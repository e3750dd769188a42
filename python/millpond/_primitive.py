"""One op of the compiler with its settings, which can travel through PyTorch's graphs as text."""

import json
from collections.abc import Callable, Sequence
from functools import cached_property, lru_cache
from typing import Any

from . import _core


def slot(number: int) -> dict[str, int]:
    """Stands in the arguments for an operand of the call. Tensors are numbered first, then integers."""
    return {"slot": number}


def map_leaves(value: Any, function: Callable[[Any], Any]) -> Any:
    return [map_leaves(item, function) for item in value] if isinstance(value, list | tuple) else function(value)


class Primitive:
    def __init__(self, spec: str) -> None:
        self.spec = spec
        self.op, self._arguments, self.results, self._order = json.loads(spec)
        self._programs: dict[_core.Device | None, _core.Program] = {}

    def arguments(self, operands: Sequence[Any]) -> dict[str, Any]:
        def fill(leaf: Any) -> Any:
            return operands[leaf["slot"]] if isinstance(leaf, dict) else leaf

        return {name: map_leaves(value, fill) for name, value in self._arguments.items()}

    def add_to(self, graph: _core.Graph, operands: Sequence[_core.Value]) -> None:
        call = graph.call(self.op, self.arguments(operands))
        for result in self.results:
            graph.output(call.result(result), self._order)

    @cached_property
    def _graph(self) -> _core.Graph:
        graph = _core.Graph()
        operands = {}
        for name, value in self._arguments.items():
            for leaf in value if isinstance(value, list) else [value]:
                if isinstance(leaf, dict):
                    operands[leaf["slot"]] = not name.endswith("_size")
        symbolic = _core.SYMBOLIC
        self.add_to(
            graph, [graph.tensor([symbolic]) if operands[i] else graph.integer(symbolic) for i in sorted(operands)]
        )
        return graph

    @cached_property
    def program(self) -> _core.Program:
        """Runs wherever its tensors are."""
        return self.program_for(None)

    def program_for(self, device: _core.Device | None) -> _core.Program:
        if device not in self._programs:
            self._programs[device] = _core.Program(self.op, self._graph, device, fixes_first_call=True)
        return self._programs[device]


parse = lru_cache(maxsize=4096)(Primitive)


def primitive(
    op: str, arguments: dict[str, Any], results: Sequence[int] = (0,), order: Sequence[int] | None = None
) -> Primitive:
    return parse(json.dumps([op, arguments, results, order], sort_keys=True))
