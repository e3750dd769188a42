"""Runs a function through the backend on any target, and compares it with eager PyTorch on the CPU."""

import re
from dataclasses import dataclass, field

import metal_stand_in
import pytest
import torch
from torch.utils._pytree import tree_leaves

import millpond


@dataclass(frozen=True)
class Target:
    name: str
    device: str = "cpu"
    options: dict = field(default_factory=dict)

    def compile(self, fn, dynamic=False):
        torch._dynamo.reset()
        return torch.compile(fn, backend="millpond", dynamic=dynamic, options=self.options, fullgraph=True)

    def place(self, value):
        if not torch.is_tensor(value) or self.device == "cpu":
            return value
        storage = torch.empty(0, dtype=value.dtype).set_(value.untyped_storage()).to(self.device)
        return storage.as_strided(value.shape, value.stride(), value.storage_offset()).requires_grad_(
            value.requires_grad
        )

    def run(self, fn, *args, dynamic=False):
        return self.run_compiled(self.compile(fn, dynamic), *args)

    def run_compiled(self, compiled, *args):
        """Outputs and gradients, after checking that millpond ran every pool, and on this target."""
        millpond.reset_stats()
        results = evaluate(compiled, *map(self.place, args))
        assert set(millpond.stats().targets) <= {self.name}
        assert not [name for name in millpond.stats().fallbacks if re.search("pool", name)]
        return [t.cpu() for t in results]

    def check(self, fn, *args, dynamic=False, **tolerance):
        got, expected = self.run(fn, *args, dynamic=dynamic), evaluate(fn, *args)
        torch.testing.assert_close(got, expected, equal_nan=True, **(tolerance or {"rtol": 1e-5, "atol": 1e-5}))
        return got

    def needs(self, dtype):
        if self.name == "metal" and dtype == torch.float64:
            pytest.skip("Metal has no float64")


TARGETS = {
    "cpu": Target("cpu"),
    "opencl": Target("opencl", options={"target": "opencl"}),
    "metal": Target("metal", options={"target": "metal", "compile_shader": metal_stand_in.compile_shader}),
    "cuda": Target("cuda", device="cuda"),
}
CPU = TARGETS["cpu"]


def evaluate(fn, *args):
    """The outputs, then the gradients of a fixed weighting of them by small integers."""
    outputs = tree_leaves(fn(*args))
    roots = [y for y in outputs if y.requires_grad]
    inputs = [a for a in args if torch.is_tensor(a) and a.requires_grad]
    random = torch.Generator().manual_seed(1)
    weights = [torch.empty_like(y).copy_(torch.randint(-3, 4, y.shape, generator=random)) for y in roots]
    gradients = torch.autograd.grad(roots, inputs, weights, materialize_grads=True) if roots else ()
    return [t.detach() for t in (*outputs, *gradients)]


def normal(*shape, dtype=torch.float32, grad=False):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(dtype).requires_grad_(grad)


def same_bits(a, b):
    """NaNs may differ among themselves; zeros may not."""
    return a.dtype == b.dtype and bool((((a == b) & (a.signbit() == b.signbit())) | (a.isnan() & b.isnan())).all())
