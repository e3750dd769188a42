"""torch.mps.compile_shader for machines without Metal: it builds the text as C++ and runs it on CPU tensors."""

import ctypes
import re
import subprocess
import tempfile
import types
from pathlib import Path

import torch

THREADGROUP_BYTES = 32 << 10
BUFFERS = 31

LAUNCHER = """
static void** bound;
extern "C" bool launch(void** arguments, long threads, long group_size) {{
  using namespace fibers;
  bound = arguments;
  body = [] {{ {name}({buffers}, *static_cast<Scalars*>(bound[{last}]), thread, group); }};
  for (group = 0; group < threads / group_size; ++group) {{
    if (!run_group(group_size)) return false;
  }}
  return true;
}}
"""


def compile_shader(source):
    name = re.search(r"kernel void (\w+)", source)[1]
    indices = [int(i) for i in re.findall(r"\[\[buffer\((\d+)\)\]\]", source)]
    assert indices == list(range(len(indices)))
    assert len(indices) <= BUFFERS
    assert not re.search(r"\bdouble\b", source)
    arrays = re.findall(r"(?:threadgroup|DECLARE_SHARED) (uint4|int) \w+\[(\d+)\];", source)
    assert sum(int(length) * (16 if kind == "uint4" else 4) for kind, length in arrays) <= THREADGROUP_BYTES

    text = re.sub(r"threadgroup uint4 chunks\[(\d+)\];", r"static uint4* chunks = before_guard_pages(\1);", source)
    text = re.sub(r"DECLARE_SHARED (\w+ \w+\[\d+\];)", r"static \1", text)
    buffers = ", ".join(f"Bound{{bound[{i}]}}" for i in indices[:-1])
    text += LAUNCHER.format(name=name, buffers=buffers, last=indices[-1])
    with tempfile.TemporaryDirectory() as folder:
        flags = [
            "-std=c++20",
            "-w",
            "-shared",
            "-fPIC",
            "-fwrapv",
            "-ffp-contract=off",
            "-fsanitize=alignment",
            "-fsanitize-undefined-trap-on-error",
        ]
        command = [
            "g++",
            *flags,
            "-I",
            Path(__file__).with_name("metal"),
            "-x",
            "c++",
            "-",
            "-o",
            f"{folder}/shader.so",
        ]
        subprocess.run(command, input=text, text=True, check=True)
        launch = ctypes.CDLL(f"{folder}/shader.so").launch
    launch.restype = ctypes.c_bool

    def kernel(*arguments, threads, group_size):
        assert len(arguments) == len(indices)
        assert threads[0] % group_size[0] == 0
        tensors = [a if torch.is_tensor(a) else torch.tensor(a, dtype=torch.int64) for a in arguments]
        pointers = (ctypes.c_void_p * len(tensors))(*(t.data_ptr() for t in tensors))
        assert launch(pointers, ctypes.c_long(threads[0]), ctypes.c_long(group_size[0])), "threads missed a barrier"

    return types.SimpleNamespace(**{name: kernel})
