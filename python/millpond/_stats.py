from typing import NamedTuple

from . import _core

fallbacks: set[str] = set()


class Stats(NamedTuple):
    """What has happened since `reset_stats()`."""

    compiled: int
    """Kernels that no cache held."""
    launched: int
    targets: list[str]
    """Those that kernels were launched on."""
    fallbacks: list[str]
    """Ops of compiled graphs that ran in PyTorch."""


def stats() -> Stats:
    launched = _core.launched()
    targets = [name for name, count in zip(_core.TARGETS, launched, strict=True) if count]
    return Stats(_core.compiled(), sum(launched), targets, sorted(fallbacks))


def reset_stats() -> None:
    _core.reset_counters()
    fallbacks.clear()
