"""Global pools of planes that are not one run of memory."""

import pytest
import torch
import torch.nn.functional as F
from targets import CPU, evaluate, normal, same_bits

import millpond

VIEWS = {
    "cropped": lambda x: F.pad(x, (1, 2, 0, 1))[..., :-1, 1:-2],
    "transposed": lambda x: x.mT.contiguous().mT,
    "both": lambda x: F.pad(x.mT, (0, 3))[..., :-3].mT,
}
views = pytest.mark.parametrize("view", VIEWS.values(), ids=VIEWS)


@views
@pytest.mark.parametrize("rank", [2, 3])
def test_the_first_of_equals_wins(view, rank):
    # Most planes have a largest element of zero, with either sign.
    x = normal(3, 5, *(4, 19, 37)[-rank:])
    x = view(torch.where(x.abs() < 0.1, x * 0, -x.abs()))
    x[0, 0, ..., 3, 20] = x[0, 0, ..., 7, 2] = torch.nan
    pool = getattr(F, f"adaptive_max_pool{rank}d")

    def fn(x):
        return pool(x, 1, return_indices=True)

    assert all(map(same_bits, CPU.run(fn, x.requires_grad_()), evaluate(fn, x)))


@views
@pytest.mark.parametrize("rank", [2, 3])
def test_an_average_runs_in_vectors_and_keeps_its_bits(view, rank):
    pool = getattr(F, f"adaptive_avg_pool{rank}d")

    def fn(x):
        return pool(x, 1)

    compiled = CPU.compile(fn, dynamic=True)
    for plane in [(3, 70, 90), (4, 65, 65)]:
        x = view(normal(2, 32, *plane[-rank:]))
        first = CPU.run_compiled(compiled, x)[0]
        torch.testing.assert_close(first, fn(x))
        assert torch.equal(CPU.run_compiled(compiled, x)[0], first)
    assert any(f"lanes along axis {axis}" in millpond.explain(fn, x, code=False) for axis in (rank, rank + 1))
