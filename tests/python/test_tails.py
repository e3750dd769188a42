"""A row that ends inside a vector moves only its own elements, on every instruction set."""

import processes
import pytest
import torch
import torch.nn.functional as F
from guards import between_guard_pages, guarded_outputs

import millpond


def check_tails():
    torch.manual_seed(0)
    for dtype in (torch.uint8, torch.bfloat16, torch.float32, torch.float64):
        for width in (3, 7, 13, 22, 37):
            # A window of its own gives each width a static kernel.
            window = ((width, 3), 1, (width // 2, 1))
            for at_end in (False, True):
                x = between_guard_pages(5 * width, dtype, at_end).view(1, 1, 5, width)
                x.copy_(torch.randint(1, 100, x.shape))
                with guarded_outputs(at_end):
                    got = millpond.max_pool2d(x, *window)
                assert torch.equal(got, F.max_pool2d(x.double(), *window).to(dtype)), (dtype, width, at_end)


@pytest.mark.parametrize("cpu", ["avx512", "avx2", "sse4"])
def test_tails_stay_within_their_tensors(cpu):
    processes.run("import test_tails; test_tails.check_tails()", MILLPOND_CPU=cpu)
