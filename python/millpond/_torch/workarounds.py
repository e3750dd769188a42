"""What PyTorch's tracing lacks."""

from functools import cache
from typing import Any

import torch


def _like_input(gradient: torch.Tensor, x: torch.Tensor, *_: Any) -> torch.Tensor:
    return x.new_empty(x.shape)


@cache
def install() -> None:
    # Its shape function is in C++, and cannot take symbolic sizes.
    torch.ops.aten.fractional_max_pool3d_backward.default.py_impl(torch._C.DispatchKey.Meta)(_like_input)
