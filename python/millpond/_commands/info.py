import platform
from collections.abc import Callable
from importlib import metadata

from .. import _core


def _version(package: str) -> str:
    return next((found.version for found in metadata.distributions(name=package)), "not installed")


def _devices(count: Callable[[], int], device: Callable[[int], _core.Device]) -> list[str]:
    try:
        return [f"{i}: {device(i).description}" for i in range(count())] or ["no devices"]
    except _core.DeviceError as error:
        return [f"unavailable. {error}"]


def main() -> None:
    is_mac = platform.system() == "Darwin"
    sections = {
        "millpond": [_core.__version__],
        "python": [platform.python_version()],
        "torch": [_version("torch")],
        "numpy": [_version("numpy")],
        "cpu": [_core.cpu_device().description],
        "cuda": _devices(_core.cuda_device_count, _core.cuda_device),
        "opencl": _devices(_core.opencl_device_count, _core.opencl_device),
        "metal": ["through PyTorch, for tensors on mps" if is_mac else "unavailable. It needs macOS."],
        "cache": [_core.cache_directory() + ("" if _core.cache_is_usable() else " (unused: missing, or not private)")],
    }
    for name, lines in sections.items():
        for line in lines:
            print(f"{name:9}{line}")
