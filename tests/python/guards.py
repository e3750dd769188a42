"""Memory that shows what sanitizers cannot see in generated code: stray accesses, and elements left unwritten."""

import ctypes
import math
import mmap
from contextlib import contextmanager

import torch

from millpond._torch import runtime

# As any dtype, these bytes are far from every result.
POISON = 0x77
BAND = 1024


def between_guard_pages(elements, dtype, at_end):
    """Memory that begins or ends at a page which cannot be touched."""
    size, page = elements * dtype.itemsize, mmap.PAGESIZE
    inner = -(-size // page) * page
    memory = mmap.mmap(-1, inner + 2 * page)
    address = ctypes.addressof(ctypes.c_char.from_buffer(memory))
    for offset in (0, page + inner):
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(address + offset), page, 0) == 0
    return torch.frombuffer(memory, dtype=dtype, count=elements, offset=page + (inner - size if at_end else 0))


@contextmanager
def guarded_outputs(at_end):
    """Kernels get poisoned outputs: beside guard pages on the CPU, and between bands on CUDA."""
    banded = []

    def on_cpu(sizes, strides, dtype):
        memory = between_guard_pages(max(math.prod(sizes), 1), dtype, at_end)
        memory.view(torch.uint8).fill_(POISON)
        return memory.as_strided(sizes, strides).detach()

    def on_cuda(sizes, strides, dtype):
        size = math.prod(sizes) * dtype.itemsize
        banded.append(torch.full((size + 2 * BAND,), POISON, dtype=torch.uint8, device="cuda"))
        return torch.from_dlpack(banded[-1][BAND : BAND + size]).view(dtype).as_strided(sizes, strides).detach()

    runtime.lend(on_cpu, on_cuda)
    try:
        yield
    finally:
        runtime.lend(*runtime.ALLOCATORS)
    for memory in banded:
        assert torch.cat([memory[:BAND], memory[-BAND:]]).eq(POISON).all(), "a kernel wrote outside its output"
