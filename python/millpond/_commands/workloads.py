"""Pools as models call them, for the demo and the benchmark."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

from .timing import Step

Function = Callable[[torch.Tensor], torch.Tensor]
INPUT_BYTES = {"cpu": 12 << 20, "cuda": 256 << 20}


class Workload(NamedTuple):
    sample: tuple[int, ...]
    function: Function

    def input(self, device: str, dtype: torch.dtype = torch.float32, channels_last: bool = False) -> torch.Tensor:
        batch = max(INPUT_BYTES[device] // (math.prod(self.sample) * dtype.itemsize), 1)
        x = torch.randn(batch, *self.sample, device=device, dtype=dtype)
        return x.movedim(1, -1).contiguous().movedim(-1, 1) if channels_last else x


WORKLOADS = {
    "max 3x3 stride 2": Workload((64, 112, 112), lambda x: F.max_pool2d(x, 3, 2, 1)),
    "avg 3x3": Workload((192, 35, 35), lambda x: F.avg_pool2d(x, 3, 1, 1)),
    "max 9x9": Workload((128, 40, 40), lambda x: F.max_pool2d(x, 9, 1, 4)),
    "avg 21x21": Workload((16, 160, 160), lambda x: F.avg_pool2d(x, 21, 1, 10)),
    "adaptive avg to 6x6": Workload((256, 45, 61), lambda x: F.adaptive_avg_pool2d(x, 6)),
    "global avg": Workload((1024, 7, 7), lambda x: F.adaptive_avg_pool2d(x, 1)),
    "max 3-D": Workload((32, 16, 48, 48), lambda x: F.max_pool3d(x, 3, 2, 1)),
    "relu and max": Workload((64, 110, 110), lambda x: F.max_pool2d(x.relu(), 3, 2, ceil_mode=True)),
}


def step_of(function: Function, x: torch.Tensor, gradient: torch.Tensor) -> Step:
    """The forward, and the backward too if `x` needs a gradient."""

    def step() -> Any:
        y = function(x)
        return (y, *torch.autograd.grad(y, x, gradient)) if x.requires_grad else (y,)

    return step
