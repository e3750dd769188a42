"""torch.compile(model, backend="millpond")."""

from collections.abc import Mapping, Sequence
from functools import cache
from typing import Any

import torch
from torch._dynamo.backends.common import aot_autograd
from torch._functorch.partitioners import default_partition
from torch.fx import GraphModule

from .. import _core, _stats
from . import recomputing, saving, shortcut, sizes, workarounds
from .clusters import Clusterer, Wrap
from .nodes import is_view, value_of
from .pool_pass import rewrite_pools

_OPTIONS = ("target", "device", "compile_shader")

workarounds.install()


def partition(
    joint: GraphModule, inputs: Any, *, num_fwd_outputs: int, **settings: Any
) -> tuple[GraphModule, GraphModule]:
    rewrite_pools(joint.graph)
    sizes.compute_from_inputs(joint.graph)
    saving.mask_before_routing(joint.graph)
    recomputing.recompute_fused(joint.graph)
    saving.follow_primal_layouts(joint.graph, num_fwd_outputs)
    joint.graph.eliminate_dead_code()
    joint.recompile()
    return default_partition(joint, inputs, num_fwd_outputs=num_fwd_outputs, **settings)


def ops_left_in(module: GraphModule) -> frozenset[str]:
    return frozenset(
        node.target._schema.name.replace("::", ".")
        for part in module.modules()
        if isinstance(part, GraphModule)
        for node in part.graph.nodes
        if isinstance(node.target, torch._ops.OpOverload)
        and not is_view(node)
        and not isinstance(value_of(node), torch.SymInt)
    )


def _with_programs(module: GraphModule, options: Mapping[str, Any], wrap: Wrap | None) -> GraphModule:
    # These are the bodies of torch.cond and its kin.
    for name, body in [*module.named_children()]:
        if isinstance(body, GraphModule):
            setattr(module, name, _with_programs(body, options, wrap))
    rewrite_pools(module.graph)
    sizes.compute_from_inputs(module.graph)
    module.graph.eliminate_dead_code()
    return Clusterer(module, options, wrap).run()


class CompiledGraph:
    def __init__(self, module: GraphModule, options: Mapping[str, Any], wrap: Wrap | None = None) -> None:
        self.module = _with_programs(module, options, wrap)
        self._boxed_call = True
        self.left = ops_left_in(self.module)
        # Taking the inputs as a list, and emptying it, frees each saved tensor after its last use.
        self.module.graph.set_codegen(torch.fx.graph._BoxedCodeGen())
        self.module.recompile()
        self.run: shortcut.Pass = self.module.forward

    def __call__(self, inputs: list[Any]) -> Any:
        _stats.fallbacks.update(self.left)
        return self.run(inputs)


def check_options(options: Mapping[str, Any]) -> None:
    if unknown := options.keys() - _OPTIONS:
        raise _core.ArgumentError(f"[backend] Expected options among {_OPTIONS}, but got {sorted(unknown)}.")
    if options.get("target") not in (None, *_core.TARGETS):
        raise _core.ArgumentError(f"[backend] Expected a target among {_core.TARGETS}, but got {options['target']!r}.")


def trace(module: GraphModule, inputs: Sequence[Any], partition_fn: Any = partition, **compilers: Any) -> Any:
    return aot_autograd(partition_fn=partition_fn, keep_inference_input_mutations=True, **compilers)(module, inputs)


def backend(
    module: GraphModule, inputs: Sequence[Any], *, options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Any:
    """Modes choose among Inductor's ways of tuning, and make no difference here."""
    check_options(options or {})
    backwards: list[GraphModule] = []
    shortcuts: list[Any] = []
    compile_graph = cache(lambda graph: CompiledGraph(graph, options or {}))

    def remembering(*args: Any, **settings: Any) -> tuple[GraphModule, GraphModule]:
        forward, backward = partition(*args, **settings)
        backwards.append(backward)
        return forward, backward

    def compile_forward(graph: GraphModule, _: Any) -> CompiledGraph:
        forward = compile_graph(graph)
        if forward.left or not shortcut.is_simple(graph, inputs):
            return forward
        if not backwards:
            shortcuts.append(lambda *operands: forward.run([*operands]))
        elif not (backward := compile_graph(backwards[0])).left:
            shortcuts.append(shortcut.differentiable(forward.run, backward.run, backward.module))
        return forward

    general = trace(
        module,
        inputs,
        fw_compiler=compile_forward,
        bw_compiler=lambda graph, _: compile_graph(graph),
        partition_fn=remembering,
    )
    return shortcuts[0] if shortcuts else general
