"""Pools on NumPy's arrays, and on others that speak DLPack."""

import ctypes
import sys
from collections.abc import Sequence
from functools import cache, partial
from importlib import metadata
from typing import Any

import numpy as np

from ._core import DType
from ._primitive import Primitive

_host_bytes = partial(np.empty, dtype=np.uint8)
_NUMPY_DTYPES = {np.dtype(name) for name in DType.__members__ if name != "bfloat16"}


def _readable(op: str, array: Any) -> Any:
    if not isinstance(array, np.ndarray):
        if not hasattr(array, "__dlpack__"):
            raise TypeError(
                f"[{op}] Expected a tensor, a NumPy array or a DLPack array, but got {type(array).__name__}."
            )
        return array
    if isinstance(array, np.ma.MaskedArray):
        raise TypeError(f"[{op}] Expected an array without a mask, but got a MaskedArray. Use its filled().")
    native = array.dtype.newbyteorder("=")
    if native not in _NUMPY_DTYPES:
        known = ", ".join(sorted(map(str, _NUMPY_DTYPES)))
        raise TypeError(f"[{op}] Expected an array of {known}, but got one of {array.dtype}.")
    # DLPack counts strides in whole elements, of the machine's byte order.
    if not array.dtype.isnative or any(stride % array.itemsize for stride in array.strides):
        return array.astype(native)
    return array


@cache
def _load_nvrtc() -> None:
    """pip puts NVRTC where the system's loader does not look."""
    for name in ("nvidia-cuda-nvrtc", "nvidia-cuda-nvrtc-cu12"):
        for package in metadata.distributions(name=name):
            for file in package.files or ():
                if file.name.startswith("libnvrtc.so."):
                    ctypes.CDLL(str(file.locate()))


def run(primitive: Primitive, arrays: Sequence[Any], sizes: tuple[int, ...]) -> list[Any]:
    arrays = [_readable(primitive.op, array) for array in arrays]
    if isinstance(arrays[0], np.ndarray):
        return primitive.program.on_numpy(_host_bytes, arrays, sizes)
    _load_nvrtc()
    outputs = primitive.program.on_dlpack(_host_bytes, arrays, sizes)
    return [library_of(arrays[0]).from_dlpack(output) for output in outputs]


def library_of(array: Any) -> Any:
    """The module that makes arrays of this kind; NumPy, for a kind that has none."""
    if hasattr(array, "__array_namespace__"):
        return array.__array_namespace__()
    package = sys.modules[type(array).__module__.partition(".")[0]]
    return package if hasattr(package, "from_dlpack") else np
