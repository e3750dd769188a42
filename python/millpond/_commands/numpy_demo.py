"""The demo where PyTorch is absent."""

from functools import partial
from typing import Any

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from .. import functional
from .timing import medians


def _with_numpy(image: Any, size: int, reduction: str) -> Any:
    for axis in (1, 0):
        image = getattr(sliding_window_view(image, size, axis), reduction)(-1)
    return image


def main() -> None:
    image = np.random.default_rng(0).random((512, 512), dtype=np.float32)
    print(f"{'filter on a 512x512 image':28}{'NumPy':>10}{'millpond':>11}{'speedup':>9}")
    for reduction, family in (("max", "max"), ("min", "min"), ("mean", "avg")):
        pool = getattr(functional, f"{family}_pool2d")
        for size in (3, 15):
            steps = {"numpy": partial(_with_numpy, image, size, reduction), "ours": partial(pool, image, size, 1)}
            np.testing.assert_allclose(steps["ours"](), steps["numpy"](), rtol=1e-5)
            theirs, ours = medians(steps, budget=0.1).values()
            print(f"{f'{reduction} {size}x{size}':28}{theirs * 1e3:8.2f}ms{ours * 1e3:9.2f}ms{theirs / ours:8.1f}x")
    print("The results match NumPy's.")
