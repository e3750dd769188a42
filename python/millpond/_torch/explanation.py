"""millpond.explain()."""

import types
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import GraphModule
from torch.utils._pytree import tree_leaves

from .. import _core
from . import backend, runtime
from .nodes import elements_of, value_of


def _device(target: str | None) -> _core.Device | None:
    backend.check_options({"target": target})
    if target is None:
        return None
    return _core.cpu_device() if target == "cpu" else _core.model_gpu(_core.TARGETS.index(target))


def _saved_bytes(backward: GraphModule) -> int:
    saved = [node for node in backward.graph.find_nodes(op="placeholder") if not node.name.startswith("tangents")]
    return sum(elements_of(node) * value_of(node).element_size() for node in saved if elements_of(node))


def explain(fn: Callable[..., Any], args: Sequence[Any], target: str | None, stages: bool, code: bool) -> str:
    device = _device(target)
    lines: list[str] = []

    def describing(program: _core.Program, run: runtime.Runner) -> runtime.Runner:
        def described(*operands: Any) -> list[torch.Tensor]:
            lines.append(program.explain(device, stages, code, *operands).rstrip())
            return run(*operands)

        return described

    def compiler(title: Callable[[GraphModule], str]) -> Callable[..., Any]:
        def compile_pass(module: GraphModule, _: Any) -> Any:
            heading, compiled = title(module), backend.CompiledGraph(module, {}, describing)

            def run(inputs: list[Any]) -> Any:
                lines.append(heading)
                results = compiled(inputs)
                if left := sorted(compiled.left):
                    lines.append(f"  left to PyTorch, as unknown or not next to a pool: {', '.join(left)}")
                return results

            run._boxed_call = True  # type: ignore[attr-defined]
            return run

        return compile_pass

    def explaining(module: GraphModule, inputs: Sequence[Any]) -> Any:
        backward = compiler(lambda graph: f"backward, from {_saved_bytes(graph)} saved bytes")
        return backend.trace(module, inputs, fw_compiler=compiler(lambda _: "forward"), bw_compiler=backward)

    def call(*inputs: Any) -> Any:
        return fn(*inputs)

    # Dynamo limits how often it compiles one code object.
    fresh = types.FunctionType(call.__code__.replace(), call.__globals__, closure=call.__closure__)
    outputs = tree_leaves(torch.compile(fresh, backend=explaining, dynamic=False)(*args))
    roots = [y for y in outputs if torch.is_tensor(y) and y.requires_grad]
    leaves = [*tree_leaves(args), *(fn.parameters() if isinstance(fn, torch.nn.Module) else ())]
    if roots and (leaves := [x for x in leaves if torch.is_tensor(x) and x.requires_grad]):
        torch.autograd.grad(roots, leaves, [torch.ones_like(y) for y in roots], allow_unused=True)
    return "\n".join(lines)
