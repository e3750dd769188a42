"""millpond::call, the operator that stands for any primitive while PyTorch traces."""

from collections.abc import Sequence
from typing import Any

import torch

from .._primitive import Primitive, parse
from . import runtime, shapes

PLAIN_TYPES = (torch.Tensor, torch.nn.Parameter)
_dispatch_modes = torch._C._len_torch_dispatch_stack
_is_jit_tracing = torch._C._is_tracing

_library = torch.library.Library("millpond", "DEF")
_library.define("call(str spec, Tensor[] tensors, SymInt[] integers) -> Tensor[]", tags=[torch.Tag.pt2_compliant_tag])
call = torch.ops.millpond.call.default


def run(primitive: Primitive, x: torch.Tensor, *operands: Any) -> list[torch.Tensor]:
    """Runs it on tensors that hold their data, unseen by PyTorch."""
    if x.is_cpu or x.is_cuda:
        return primitive.program.on_tensors(x, *operands)
    return runtime.runner(primitive.program_for(runtime.device_for(x.device, {})), x.device)(x, *operands)


def is_plain(x: torch.Tensor) -> bool:
    """Whether nothing needs to see what is done with it, autograd and torch.func aside."""
    return type(x) in PLAIN_TYPES and not _dispatch_modes() and not _is_jit_tracing() and not x.is_meta


def run_visibly(primitive: Primitive, tensors: Sequence[torch.Tensor], integers: Sequence[int]) -> list[torch.Tensor]:
    if all(map(is_plain, tensors)):
        return run(primitive, *tensors, *integers)
    return call(primitive.spec, [*tensors], [*integers])


def _kernel(spec: str, tensors: list[torch.Tensor], integers: list[int]) -> list[torch.Tensor]:
    return run(parse(spec), *tensors, *integers)


def _fake(spec: str, tensors: list[torch.Tensor], integers: list[int]) -> list[torch.Tensor]:
    return shapes.empty_results(parse(spec), [*tensors, *integers])


_library.impl("call", _kernel, "CompositeExplicitAutograd")
torch.library.register_fake("millpond::call", _fake, lib=_library)
