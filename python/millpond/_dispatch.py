"""Sends a direct call to the code for its kind of array."""

import sys
from collections.abc import Callable
from functools import cache
from typing import Any

from ._pool import Key, pool_for


@cache
def _tensor_entry() -> Callable[..., Any]:
    from ._torch.direct import pool_quickly

    return pool_quickly


def apply(
    key: Key, x: Any, with_indices: bool = False, extra: tuple[Any, ...] = (), sizes: tuple[int, ...] = ()
) -> Any:
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        if not torch.compiler.is_dynamo_compiling():
            return _tensor_entry()(key, x, with_indices, extra, sizes)
        from ._torch.traced import pool_tensor

        return pool_tensor(key, x, with_indices, extra, sizes)

    from . import _arrays

    pool = pool_for(key, x)
    outputs = _arrays.run(pool.with_indices if with_indices else pool.values, (x, *extra), sizes)
    return tuple(outputs) if with_indices else outputs[0]


def random_like(x: Any, shape: tuple[int, ...]) -> Any:
    """Uniform samples from the generator that PyTorch or NumPy would use."""
    torch = sys.modules.get("torch")
    if torch is not None and isinstance(x, torch.Tensor):
        return torch.rand(shape, dtype=x.dtype, device=x.device)
    import numpy as np

    from . import _arrays

    return _arrays.library_of(x).asarray(np.random.random_sample(shape), dtype=x.dtype)  # noqa: NPY002
