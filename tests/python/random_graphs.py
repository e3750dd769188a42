"""Random chains of pools and their neighbours, checked against eager in float64.

    python random_graphs.py TARGET FIRST_SEED END_SEED [STEP]

Each seed is one graph, and gives ten cases: the chosen schedule and then others in turn, each on new values.

Inputs are small integers, so ties are common and sums are exact. Nothing compares values after a division has rounded
them, since a last bit could then move a winner.
"""

import gc
import math
import os
import random
import sys
import traceback
from unittest import mock

import torch
import torch.nn.functional as F
from guards import between_guard_pages, guarded_outputs
from targets import TARGETS, evaluate, same_bits

from millpond import _core

FLOATS = [torch.float32, torch.float32, torch.float64, torch.float16, torch.bfloat16]
INTEGERS = [torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64]
SIZES = [1, 2, 3, 4, 5, 7, 8, 9, 15, 16, 17, 24, 31, 32, 33, 47, 64, 65, 100, 129, 300]
MAX_ELEMENTS = 40_000
CASES_PER_GRAPH = 10


def unpooled(values, indices, plane):
    """PyTorch 2.11 cannot trace the checks of F.max_unpool on a symbolic size."""
    if len(plane) == 1:
        return unpooled(values[..., None], indices[..., None], [*plane, 1])[..., 0]
    if len(plane) == 2:
        return torch.ops.aten.max_unpool2d(values, indices, plane)
    return torch.ops.aten.max_unpool3d(values, indices, plane, [1] * 3, [0] * 3)


def fractional(x, kernel, sizes):
    """In float32, since the dtype decides where the windows start."""
    samples = (x.detach().flatten(2)[..., : len(kernel)] > 0) * 0.7 + 0.125
    return getattr(F, f"fractional_max_pool{len(kernel)}d")(x.float(), kernel, sizes, _random_samples=samples).to(
        x.dtype
    )


def routed(x, pool, *window):
    """A max pool's backward from indices, with its result for a gradient."""
    values, indices = getattr(torch.ops.aten, pool)(x.detach(), *window)
    return getattr(torch.ops.aten, f"{pool}_backward")(values, x.detach(), *window, indices.clone()) + x


SCOPE = {"F": F, "torch": torch, "__name__": __name__} | {fn.__name__: fn for fn in (unpooled, fractional, routed)}


class Chain:
    def __init__(self, rng, rank, shape, dtype, scatters):
        self.rng, self.rank, self.dtype, self.scatters = rng, rank, dtype, scatters
        self.probe = torch.zeros(shape)
        self.steps = []
        self.is_exact = True
        self.has_sums = False

    @property
    def plane(self):
        return self.probe.shape[-self.rank :]

    def window(self, dilates):
        kernel, stride, padding, dilation = [], [], [], []
        slides = self.rng.random() < 0.25
        for size in self.plane:
            k = self.rng.choice([1, 2, 2, 3, 3, 3, 4, 5, 7, 9, 13, 20, 70][: 13 if self.rank < 3 else 9])
            d = self.rng.choice([1, 1, 1, 2, 3]) if dilates else 1
            d = min(d, size)  # Eager's backward is unsafe on windows that hold only padding.
            p = self.rng.choice([0, k // 2, self.rng.randint(0, k // 2)])
            while (k - 1) * d + 1 > size + (2 * p if dilates or self.rank < 3 else 0):
                k -= 1
                p = min(p, k // 2)
            kernel, padding, dilation = [*kernel, k], [*padding, p], [*dilation, d]
            stride.append(1 if slides else self.rng.choice([1, 1, 2, 2, 3, k, self.rng.randint(1, 9)]))
        return f"{kernel}, {stride}, {padding}" + f", {dilation}" * dilates + f", {self.rng.random() < 0.3}"

    def bins(self):
        if self.rng.random() < 0.25:
            return [1] * self.rank
        return [self.rng.choice([1, 2, 3, 6, 7, size, size + 3, max(size // 2, 1)]) for size in self.plane]

    def scattering(self):
        kind = self.rng.choice(["unpooled"] + ["routed", "fractional"] * (self.rank > 1 and min(self.plane) > 3))
        if kind == "fractional":
            kernel = [self.rng.randint(1, 3) for _ in self.plane]
            sizes = [self.rng.randint(1, size - k) for size, k in zip(self.plane, kernel, strict=True)]
            return f"fractional(x, {kernel}, {sizes})"
        if kind == "routed":
            self.has_sums = True
            self.is_exact &= self.dtype.itemsize > 2
            return f"routed(x, 'max_pool{self.rank}d_with_indices', {self.window(True)})"
        return f"unpooled(*F.max_pool{self.rank}d(x, {self.window(True)}, True), x.shape[2:])"

    def pool(self, is_last):
        if self.scatters and self.is_exact and self.dtype.is_floating_point and self.rng.random() < 0.7:
            return self.scattering()
        kinds = ["max", "max"] * self.is_exact
        if self.dtype.is_floating_point:
            kinds += ["avg", "avg", "adaptive_avg"] + ["adaptive_max"] * self.is_exact
        kind = self.rng.choice(kinds)
        settings = self.bins() if kind.startswith("adaptive") else self.window(kind == "max")
        if kind.endswith("max"):
            return f"F.{kind}_pool{self.rank}d(x, {settings}, {is_last and self.rng.random() < 0.4})"
        self.has_sums = True
        if kind == "avg" and self.rank > 1 and self.rng.random() < 0.3:
            self.is_exact &= self.dtype.itemsize > 2
            return f"F.avg_pool{self.rank}d(x, {settings}, True, 4)"
        self.is_exact = False
        return f"F.{kind}_pool{self.rank}d(x, {settings}{f', {self.rng.random() < 0.5}' * (kind == 'avg')})"

    def neighbour(self):
        pads = [self.rng.randint(0, 2) for _ in range(2 * self.rank)]
        choices = [
            f"F.pad(x, {pads}, value=1)",
            "x.transpose(-1, -2)",
            "torch.cat([x, x + 1], 1)",
            "torch.cat([x + 2, x], -1)",
        ]
        choices += ["x[..., ::2]", "x.flatten(0, 1).unsqueeze(0)", "x + 1", "x[:, :1] + x"]
        choices += ["x[..., -3:]", "x[:, -1].unsqueeze(1)", "torch.stack([x, x + 1], 2).flatten(1, 2)"]
        if self.dtype.is_floating_point:
            choices.append(
                "x.float().to(x.dtype)" if self.is_exact else "x.to(torch.promote_types(x.dtype, torch.float32))"
            )
        if self.is_exact:
            choices += ["x.relu()", "x.clamp(1, 3)", f"x + F.max_pool{self.rank}d(x, 3, 1, 1, return_indices=True)[0]"]
        across = self.rng.randrange(self.rank + 2)
        if self.is_exact and self.dtype.itemsize > 2:
            choices += [f"x.sum({across}, keepdim=True, dtype=x.dtype)", f"x - x.amax({across}, keepdim=True).detach()"]
        return self.rng.choice(choices + ["-x", "x * 2"] * self.dtype.is_floating_point)

    def grow(self, length):
        pool_at = self.rng.randrange(length)
        for i in range(length):
            step = self.pool(i == length - 1) if i == pool_at or self.rng.random() < 0.3 else self.neighbour()
            result = eval(step, SCOPE | {"x": self.probe})
            self.probe = result if torch.is_tensor(result) else result[0]
            self.steps.append(step)
            self.has_sums |= "sum" in step or "amax" in step  # Eager's amax gives either zero.
            if self.probe.numel() > 4 * MAX_ELEMENTS:
                break
        return "def fn(x):\n" + "".join(f"    x = {step}\n" for step in self.steps) + "    return x\n"


def random_values(rng, shape, dtype):
    generator = torch.Generator().manual_seed(rng.getrandbits(32))
    values = torch.randint(0 if dtype == torch.uint8 else -4, 5, shape, generator=generator).double()
    for special in (math.nan, math.inf, -math.inf, -0.0) if dtype.is_floating_point else ():
        share = rng.choice([0, 0, 0, 0.002, 0.05, 0.9 if special <= 0 else 0])
        values[torch.rand(shape, generator=generator) < share] = special
    return values


def random_input(rng, shape, dtype):
    dims = list(range(len(shape)))
    order = rng.choice([dims, dims, [0, *dims[2:], 1], [0, *dims[2:], 1], rng.sample(dims, len(dims))])
    strides, stride, has_gaps = [0] * len(shape), 1, rng.random() < 0.2
    for d in reversed(order):
        strides[d] = stride * (rng.choice([1, 1, 2]) if has_gaps else 1)
        stride = strides[d] * shape[d] + (rng.randint(0, 3) if has_gaps else 0)
    span = 1 + sum((size - 1) * step for size, step in zip(shape, strides, strict=True))
    memory = between_guard_pages(span, dtype, at_end=rng.random() < 0.5)
    return memory.as_strided(shape, strides).copy_(random_values(rng, shape, dtype))


class Rescheduled:
    """Stands in for a Program, and compiles again at each call, under the schedule that is then forced."""

    program_type = _core.Program

    def __init__(self, *args, **settings):
        self.make = lambda: self.program_type(*args, **settings)

    def on_tensors(self, *operands):
        return self.make().on_tensors(*operands)


def compare(got, chain, fn, x):
    wide = torch.empty(x.shape, dtype=torch.float64 if x.is_floating_point() else torch.int64).copy_(x.detach())
    expected = evaluate(fn, wide.requires_grad_(x.requires_grad))
    for ours, theirs in zip(got, expected, strict=True):
        slack = 4 * torch.finfo(x.dtype).eps * len(chain.steps) if theirs.is_floating_point() else 0
        scale = theirs.nan_to_num(0, 0, 0).abs().max().item() + 4
        torch.testing.assert_close(ours.to(theirs.dtype), theirs, rtol=slack, atol=slack * scale, equal_nan=True)
    if not chain.has_sums and x.is_floating_point() and not any("relu" in step for step in chain.steps):
        assert same_bits(got[0], expected[0].to(got[0].dtype))


def check(target, seed, cases=CASES_PER_GRAPH):
    rng = random.Random(seed)
    rank = rng.choice([1, 2, 2, 2, 3])
    dtype = rng.choice(FLOATS * 3 + INTEGERS * (rank > 1))
    dtype = torch.float32 if dtype == torch.float64 and target.name == "metal" else dtype
    shape = [rng.choice([1, 2, 3]), rng.choice([1, 3, 8, 16, 20, 42, 64]), *(rng.choice(SIZES) for _ in range(rank))]
    while math.prod(shape) > MAX_ELEMENTS:
        shape[rng.randrange(1, len(shape))] = rng.choice(SIZES[:9])
    chain = Chain(rng, rank, shape, dtype, scatters=seed % 5 == 4)
    source = chain.grow(rng.choice([1, 1, 1, 2, 2, 3, 4, 6]))
    x = random_input(rng, shape, dtype).requires_grad_(dtype.is_floating_point and rng.random() < 0.6)
    dynamic, first = rng.random() < 0.25, rng.randint(1, 1000)
    scope = SCOPE.copy()
    exec(source, scope)
    compiled = target.compile(scope["fn"], dynamic)
    for schedule in [first, 0, *range(first + 1, first + cases)][:cases]:
        x.detach().copy_(random_values(rng, shape, dtype))
        try:
            with (
                mock.patch.dict(os.environ, MILLPOND_SCHEDULE=str(schedule)),
                mock.patch.object(_core, "Program", Rescheduled),
                guarded_outputs(at_end=target.name == "cpu" and rng.random() < 0.5),
            ):
                got = target.run_compiled(compiled, x)
            compare(got, chain, scope["fn"], x)
        except Exception as error:
            facts = f"{dtype} {shape} by {x.stride()}, {x.requires_grad=} {dynamic=} {schedule=}"
            error.add_note(f"seed {seed}: {facts}\n{source}")
            raise


def main(name, *seeds):
    failed = 0
    gc.freeze()  # Tracing collects often, and would walk all of PyTorch each time.
    for seed in range(*map(int, seeds)):
        print(f"{seed}\r", end="", file=sys.stderr)
        try:
            check(TARGETS[name], seed)
        except Exception as error:
            failed += 1
            print("".join(traceback.format_exception_only(error))[-1200:], flush=True)
    print(f"{len(range(*map(int, seeds))) - failed} graphs passed, {failed} failed")
    return failed > 0


if __name__ == "__main__":
    sys.exit(main(*sys.argv[1:]))
