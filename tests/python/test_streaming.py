"""Large outputs of a CPU bypass its caches, in whole lines."""

import pytest
import torch
import torch.nn.functional as F
from guards import guarded_outputs
from targets import CPU, evaluate, normal

import millpond


@pytest.fixture
def threads():
    before = torch.get_num_threads()
    yield torch.set_num_threads
    torch.set_num_threads(before)


def pool(x):
    return F.avg_pool2d(F.max_pool2d(x, 3, 1, 1), 7, 1, 3)


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_streaming_depends_on_the_threads_and_changes_no_bit(layout, threads):
    x = normal(64, 16, 35, 35).contiguous(memory_format=layout).requires_grad_()
    results = []
    for count in (1, 2):
        threads(count)
        results.append(CPU.run(pool, x))
        explained = millpond.explain(lambda x: F.max_pool2d(x, 3, 1, 1), x.detach())
        assert ("store past the caches" in explained) == (count == 1)
    torch.testing.assert_close(*results, rtol=0, atol=0)
    torch.testing.assert_close(results[0], evaluate(pool, x))


def test_an_output_may_begin_anywhere(threads):
    threads(1)
    with guarded_outputs(at_end=True):
        CPU.check(lambda x: F.max_pool2d(x, 3, 1, 1), normal(1, 901, 35, 35))
