"""millpond.enable() and disable()."""

import threading
import warnings
from contextlib import ExitStack
from functools import cache
from typing import Any

import torch

from . import inductor
from .overrides import overrides

_lock = threading.Lock()
_depth = 0
_undo = ExitStack()


@cache
def _kernels() -> list[tuple[Any, str, Any]]:
    return [entry for key in ["CPU"] + ["CUDA"] * torch.cuda.is_available() for entry in overrides(key)]


def _forget_routes() -> None:
    """Tracing remembers which key serves an op. A stale answer would skip autograd, and give gradients of zero."""
    for op, _, _ in _kernels():
        op._dispatch_cache.clear()


def enable() -> None:
    global _depth
    with _lock:
        if _depth == 0:
            kernels = _kernels()
            _undo.callback(_forget_routes)
            library = _undo.enter_context(torch.library._scoped_library("aten", "IMPL"))
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "(?s).*Overriding a previously registered kernel")
                for op, key, kernel in kernels:
                    library.impl(op, kernel, key, with_keyset=True, allow_override=True)
            _forget_routes()
            _undo.enter_context(inductor.using_millpond())
        _depth += 1


def disable() -> None:
    global _depth
    with _lock:
        if _depth == 1:
            _undo.close()
        _depth = max(_depth - 1, 0)
