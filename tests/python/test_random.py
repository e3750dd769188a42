import re

import processes
import pytest
import random_graphs
import torch
import torch.nn.functional as F
from hypothesis import assume, given, settings
from hypothesis import strategies as st
from targets import CPU, evaluate, same_bits

import millpond


@pytest.mark.parametrize("seed", range(12))
def test_random_graphs(target, seed):
    for offset in range(2 if target.name == "cpu" else 1):
        random_graphs.check(target, 1000 * len(target.name) + 100 * offset + seed, 4 if target.name == "cpu" else 1)


def test_transposed_padding_stays_within_scratch():
    random_graphs.check(CPU, 2923)


def test_lanes_that_run_past_an_axis_of_one_element():
    processes.run("import random_graphs; assert not random_graphs.main('cpu', 7074, 7075)", MILLPOND_CPU="avx2")


def test_tiles_that_take_turns_in_a_workspace(target):
    random_graphs.check(target, 60077, 3)


def test_scratch_stays_small_for_a_tiny_symbolic_volume():
    x = torch.zeros(2, 3, 9, 47, 2, dtype=torch.bfloat16)
    for axis in range(x.dim()):
        torch._dynamo.mark_dynamic(x, axis)
    text = millpond.explain(lambda x: F.max_pool3d(x, 5, 1, 2, return_indices=True), x)
    assert "tiles" in text
    assert all(int(size) < 8 << 20 for size in re.findall(r"(\d+) bytes of scratch", text))


@pytest.mark.parametrize("cpu", ["avx2", "sse4"])
def test_lower_instruction_sets(cpu):
    processes.run("import random_graphs; assert not random_graphs.main('cpu', 0, 6)", MILLPOND_CPU=cpu)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(st.data())
def test_direct_calls_match_eager(data):
    rank = data.draw(st.integers(1, 3))
    family = data.draw(st.sampled_from(["max", "avg", "adaptive_max", "adaptive_avg"]))
    dtype = data.draw(st.sampled_from(random_graphs.FLOATS))

    def per_axis(low, high):
        return data.draw(st.lists(st.integers(low, high), min_size=rank, max_size=rank))

    plane, kernel = per_axis(1, 20), per_axis(1, 6)
    args = [kernel]
    if not family.startswith("adaptive"):
        assume(all(k <= size for k, size in zip(kernel, plane, strict=True)))
        args += [per_axis(1, 4), [min(p, k // 2) for p, k in zip(per_axis(0, 3), kernel, strict=True)]]
    x = random_graphs.random_input(data.draw(st.randoms(use_true_random=True)), [2, 3, *plane], dtype)
    name = f"{family}_pool{rank}d"
    got = evaluate(lambda x: getattr(millpond, name)(x, *args), x.requires_grad_())
    expected = evaluate(lambda x: getattr(F, name)(x, *args), x.detach().double().contiguous().requires_grad_())
    torch.testing.assert_close(got, [t.to(dtype) for t in expected], equal_nan=True)
    assert family.endswith("avg") or same_bits(got[0], expected[0].to(dtype))
