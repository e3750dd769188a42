"""Lends PyTorch's allocator, threads and streams to the compiler, and chooses the device for a tensor."""

import ctypes
from collections.abc import Callable, Mapping
from functools import cache
from typing import Any

import torch

from .. import _core

DTYPES: dict[torch.dtype, _core.DType] = {
    getattr(torch, name): dtype for name, dtype in _core.DType.__members__.items()
}
TORCH_DTYPES = {ours: theirs for theirs, ours in DTYPES.items()}
DEVICE_TYPES = ("cpu", "cuda", "mps", "xpu")

Runner = Callable[..., list[torch.Tensor]]


def lend(empty_on_cpu: Callable[..., torch.Tensor], empty_on_cuda: Callable[..., torch.Tensor]) -> None:
    """Both allocators take sizes, strides and a dtype."""
    _core.use_torch(
        tensor_type=torch.Tensor,
        dtypes=[*DTYPES],
        empty_on_cpu=empty_on_cpu,
        empty_on_cuda=empty_on_cuda if torch.cuda.device_count() == 1 else None,
        empty_strided=torch.empty_strided,
        profiler=torch.autograd.profiler,
        record_function=torch._C._profiler._RecordFunctionFast,
        parallel_for=ctypes.cast(ctypes.CDLL(torch._C.__file__).torch_parallel_for, ctypes.c_void_p).value or 0,
    )


_guards: Any = torch._C._dynamo.guards
ALLOCATORS = _guards._empty_strided_cpu, _guards._empty_strided_cuda
lend(*ALLOCATORS)


def can_take(x: torch.Tensor) -> bool:
    return x.dtype in DTYPES and x.layout is torch.strided and not x.is_nested


def can_compile(x: torch.Tensor) -> bool:
    return can_take(x) and x.device.type in DEVICE_TYPES and x.dim() <= _core.MAX_RANK


@cache
def _metal(compile_shader: Callable[[str], Any]) -> _core.Device:
    return _core.metal_device(compile_shader)


def device_for(place: torch.device, options: Mapping[str, Any]) -> _core.Device | None:
    """None where the tensors' own device computes."""
    target = options.get("target") or {"mps": "metal", "xpu": "opencl"}.get(place.type, place.type)
    if target == "metal" and place.type in ("mps", "cpu"):
        if place.type == "cpu" and "compile_shader" not in options:
            raise _core.ArgumentError("[metal] Expected tensors on mps, but got them on cpu.")
        return _metal(options.get("compile_shader", torch.mps.compile_shader))
    if target == "opencl" and place.type in ("cpu", "xpu"):
        return _core.opencl_device(options.get("device", 0))
    if target != place.type:
        raise _core.ArgumentError(f"[{target}] Expected tensors that this target can reach, but got them on {place}.")
    return None


def runner(program: _core.Program, place: torch.device) -> Runner:
    if place.type != "xpu":
        return program.on_tensors

    # PyTorch drives these devices through Level Zero, whose memory OpenCL cannot see.
    def through_host(*operands: Any) -> list[torch.Tensor]:
        on_host = [operand.cpu() if torch.is_tensor(operand) else operand for operand in operands]
        return [output.to(place) for output in program.on_tensors(*on_host)]

    return through_host
