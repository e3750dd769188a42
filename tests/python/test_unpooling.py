"""Placing values at indices gathers where it knows or bets that each stays in its own cell, and otherwise scatters."""

import math
import os
import random
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from guards import guarded_outputs
from random_graphs import random_input, unpooled
from targets import CPU, evaluate, normal, same_bits

import millpond

SEEDS = range(int(os.environ.get("MILLPOND_UNPOOLINGS", "4")))


def scattered(values, indices, shape):
    """On one thread and in one plane, eager too keeps the last of duplicates."""
    planes = torch.zeros(math.prod(shape[:2]), math.prod(shape[2:]), dtype=values.dtype)
    return planes.scatter_(1, indices.reshape(len(planes), -1), values.reshape(len(planes), -1)).view(shape)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_unpoolings(target, seed):
    rng = random.Random(seed)
    rank = rng.choice([1, 2, 2, 3])
    shape = [rng.choice([1, 3]), rng.choice([1, 3, 16, 42])]
    shape += [math.ceil((7e4 / math.prod(shape)) ** (1 / rank)) + rng.randint(0, 3) for _ in range(rank)]
    x = random_input(rng, shape, rng.choice([torch.float32, torch.bfloat16, torch.float16]))
    kernel = [rng.choice([1, 2, 2, 3, 4]) for _ in range(rank)]
    stride = kernel if rng.random() < 0.4 else [rng.choice([1, 2, 2, 5]) for _ in range(rank)]
    padding = [rng.choice([0, k // 2]) if stride != kernel else 0 for k in kernel]
    ceil_mode, dynamic = rng.random() < 0.3, rng.random() < 0.25

    def pool(x):
        return getattr(F, f"max_pool{rank}d")(x, kernel, stride, padding, ceil_mode=ceil_mode, return_indices=True)

    def unpool(values, indices):
        return unpooled(values, indices, shape[2:])

    expected = scattered(*pool(x.contiguous()), shape)
    with mock.patch.dict(os.environ, MILLPOND_SCHEDULE=str(seed % 2 * seed)), guarded_outputs(at_end=target is CPU):
        values, indices = target.run(pool, x)
        assert same_bits(target.run(unpool, values, indices, dynamic=dynamic)[0], expected)
        assert same_bits(target.run(lambda x: unpool(*pool(x)), x, dynamic=dynamic)[0], expected)


@pytest.mark.parametrize("seed", SEEDS)
def test_random_backwards_from_indices_add_in_eagers_order(target, seed):
    rng = random.Random(seed)
    rank = rng.choice([2, 2, 3])
    shape = [rng.choice([1, 3]), rng.choice([1, 3, 16, 42])]
    shape += [math.ceil((7e4 / math.prod(shape)) ** (1 / rank)) + rng.randint(0, 3) for _ in range(rank)]
    x = random_input(rng, shape, rng.choice([torch.float32, torch.bfloat16]))
    kernel, stride, dilation = ([rng.choice(among) for _ in range(rank)] for among in ([1, 2, 3], [1, 2, 3], [1, 1, 2]))
    window = kernel, stride, [rng.choice([0, k // 2]) for k in kernel], dilation, rng.random() < 0.3
    values, indices = getattr(torch.ops.aten, f"max_pool{rank}d_with_indices")(x, *window)
    g = torch.empty_like(values).copy_(normal(*values.shape))

    def backward(g, x, i):
        return getattr(torch.ops.aten, f"max_pool{rank}d_with_indices_backward")(g, x, *window, i)

    with mock.patch.dict(os.environ, MILLPOND_SCHEDULE=str(seed % 2 * seed)), guarded_outputs(at_end=target is CPU):
        compiled = target.compile(backward)
        for _ in range(2):
            expected = backward(g.float().contiguous(), x.float().contiguous(), indices.contiguous()).to(x.dtype)
            assert same_bits(target.run_compiled(compiled, g, x, indices)[0], expected)
            indices[0, 0] = indices[0, 0].flip(-1, -2)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
def test_tiles_share_out_the_large_plane_of_a_fractional_backward(target, dtype, order):
    x = torch.empty_permuted((1, 3, 700, 150), order, dtype=dtype).copy_(normal(1, 3, 700, 150)).requires_grad_()
    samples = torch.tensor([[[0, 0], [0.3, 0.99], [0.5, 1e5]]], dtype=dtype)

    def pool(x, samples):
        return F.fractional_max_pool2d(x, 3, (411, 75), return_indices=True, _random_samples=samples)

    values, indices, gradient = target.run(pool, x, samples)
    assert torch.equal(indices[:, :2], pool(x[:, :2], samples[:, :2])[1])
    expected = evaluate(lambda x: x.flatten(2).gather(2, indices.flatten(2)).view(values.shape), x)
    assert torch.equal(gradient, expected[1])


@pytest.mark.parametrize(
    ("pool", "shape"),
    [
        (lambda x: F.max_pool2d(x, 2, return_indices=True), (2, 3, 9, 20)),
        (lambda x: F.max_pool2d(x, 3, 3, 1, return_indices=True), (3, 10, 13)),
        (lambda x: F.max_pool3d(x, 2, ceil_mode=True, return_indices=True), (2, 3, 5, 6, 7)),
        (lambda x: F.adaptive_max_pool2d(x, (2, 3), return_indices=True), (2, 3, 8, 9)),
    ],
)
@pytest.mark.parametrize("dynamic", [False, True])
def test_the_backward_of_unpooling_reads_at_the_winners(target, pool, shape, dynamic):
    def fn(x):
        values, indices = pool(x)
        return unpooled(values * 2, indices, x.shape[-3 if len(shape) == 5 else -2 :])

    target.check(fn, normal(*shape, grad=True), dynamic=dynamic, rtol=0, atol=0)
    assert millpond.stats().fallbacks == []


@pytest.mark.parametrize("kernel", [3, 7])
def test_unpooling_of_overlapping_windows_in_channels_last(target, kernel):
    def fn(x):
        return unpooled(*F.max_pool2d(x, kernel, 2, kernel // 2, return_indices=True), x.shape[2:])

    x = normal(2, 64, 56, 56, dtype=torch.bfloat16).contiguous(memory_format=torch.channels_last)
    target.check(fn, x, rtol=0, atol=0)


def test_a_lost_bet_changes_no_result(target):
    x = normal(2, 8, 65, 64).contiguous(memory_format=torch.channels_last)
    values, indices = F.max_pool2d(x, 2, return_indices=True)
    compiled = target.compile(lambda v, i: F.max_unpool2d(v, i, 2, output_size=x.shape))
    assert torch.equal(target.run_compiled(compiled, values, indices)[0], scattered(values, indices, x.shape))
    assert millpond.stats().launched == 2
    for stray, launches in [(64 * 64 + 63, 4), (0, 3), (1, 1)]:
        indices[1, 7, 31, 31] = stray
        assert torch.equal(target.run_compiled(compiled, values, indices)[0], scattered(values, indices, x.shape))
        assert millpond.stats().launched == launches


@pytest.mark.parametrize("bad", [-1, 1 << 16, 1 << 32])
def test_a_bad_index_loses_the_bet_and_raises(bad):
    values, indices = F.max_pool2d(normal(1, 256, 256), 2, return_indices=True)
    indices[0, 0, 0] = bad
    with pytest.raises(RuntimeError, match=f"Expected indices from 0 to 65535, but got {bad}"):
        CPU.run(lambda v, i: F.max_unpool2d(v, i, 2), values, indices)


def test_arrays_lose_a_bet_too():
    values, indices = F.max_pool2d(normal(1, 1, 300, 300), 3, 2, 1, return_indices=True)
    for _ in range(3):
        got = millpond.max_unpool2d(values.numpy(), indices.numpy(), 2)
        assert torch.equal(torch.from_numpy(got), scattered(values, indices, (1, 1, 300, 300)))


@pytest.mark.parametrize("order", [(0, 1, 2, 3), (0, 2, 3, 1)])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_a_backward_adds_at_any_indices_in_order(target, order, dtype):
    x, g = (torch.empty_permuted(s, order, dtype=dtype).copy_(normal(*s)) for s in [(3, 21, 19, 18), (3, 21, 9, 9)])
    indices = torch.randint(0, 19 * 18, g.shape, generator=torch.Generator().manual_seed(0))

    def backward(g, x, i):
        return torch.ops.aten.max_pool2d_with_indices_backward(g, x, [2, 2], [2, 2], [0, 0], [1, 1], False, i)

    assert torch.equal(target.run(backward, g, x, indices)[0], backward(g.float(), x.float(), indices).to(dtype))
