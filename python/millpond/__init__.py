"""Pooling at the speed of a memory copy.

    torch.compile(model, backend="millpond")
    millpond.enable()
    millpond.max_pool2d(x, 3, 2, 1)

Importing this does not import PyTorch.
"""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from ._core import ArgumentError, DeviceError, InternalError, __version__
from ._stats import Stats, reset_stats, stats
from .functional import *  # noqa: F403
from .functional import __all__ as _functions


def enable() -> None:
    """Sends every pooling call in the process through millpond, until the matching `disable()`."""
    from ._torch import switch

    switch.enable()


def disable() -> None:
    """Undoes one `enable()`. The last one restores PyTorch's own kernels."""
    from ._torch import switch

    switch.disable()


@contextmanager
def enabled() -> Iterator[None]:
    """`enable()` for the length of a `with` block."""
    enable()
    try:
        yield
    finally:
        disable()


def explain(
    fn: Callable[..., Any], *args: Any, target: str | None = None, stages: bool = False, code: bool | None = None
) -> str:
    """Runs `fn(*args)` and its backward through the backend, and describes the kernels.

    `target` shows the kernels for "cpu", "cuda", "opencl" or "metal", on any machine. `stages` adds every IR.
    `code` adds the source or assembly, and is on by default if a target is named.
    """
    from ._torch import explanation

    return explanation.explain(fn, args, target, stages, target is not None if code is None else code)


__all__ = [
    "ArgumentError",
    "DeviceError",
    "InternalError",
    "Stats",
    "__version__",
    "disable",
    "enable",
    "enabled",
    "explain",
    "reset_stats",
    "stats",
]
__all__ += _functions
