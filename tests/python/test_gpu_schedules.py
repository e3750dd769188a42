import re

import pytest
import torch
import torch.nn.functional as F
from targets import normal

import millpond
from millpond import _core

# Each function with the seeds that reach all of its structures: a schedule's seed counts through them.
CASES = {
    "max": (lambda x: F.max_pool2d(x.abs(), 5, 2, 2), range(1, 33, 2)),
    "scans": (lambda x: F.max_pool2d(x, (9, 11), 1, (4, 3)), range(9, 17, 3)),
    "global": (lambda x: F.adaptive_max_pool2d(x, 1), range(1, 49, 5)),
}


def sample():
    return normal(2, 3, 24, 40, dtype=torch.bfloat16, grad=True)


@pytest.mark.parametrize(("name", "seed"), [(name, seed) for name, (_, seeds) in CASES.items() for seed in seeds])
def test_every_structure(target, name, seed, monkeypatch):
    monkeypatch.setenv("MILLPOND_SCHEDULE", str(seed))
    target.check(CASES[name][0], sample(), rtol=0, atol=0)


@pytest.mark.parametrize("seed", [0, 2, 5])
def test_a_loop_stays_within_its_tile(target, seed, monkeypatch):
    monkeypatch.setenv("MILLPOND_SCHEDULE", str(seed))
    target.check(lambda x: F.avg_pool2d(x, [1, 70], [1, 2], [0, 24]), normal(3, 5, 129, 16).permute(0, 3, 1, 2))


def test_the_seeds_reach_every_kind_of_step(monkeypatch):
    seen = ""
    for fn, seeds in CASES.values():
        for seed in seeds:
            monkeypatch.setenv("MILLPOND_SCHEDULE", str(seed))
            seen += millpond.explain(fn, sample().detach(), target="metal", code=False)
    for step in (
        "threads\n",
        "copy the inputs",
        "copy the outputs",
        "operand:",
        "pairs along",
        "max_pool2d along",
        "adaptive_max_pool2d along",
    ):
        assert step in seen


@pytest.mark.parametrize("capability", [75, 90])
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16, torch.float64])
def test_nvrtc_compiles_the_cuda_text(dtype, capability, monkeypatch):
    def fn(x, indices):
        return F.max_unpool2d(F.avg_pool2d(F.gelu(x), 2), indices, 2), F.max_pool2d(x, 3)

    monkeypatch.setenv("MILLPOND_SCHEDULE", "4")
    text = millpond.explain(
        fn, normal(2, 3, 16, 16, dtype=dtype, grad=True), torch.zeros(2, 3, 8, 8).long(), target="cuda"
    )
    sources = re.findall(r"code:\n((?:    .*\n?)+)", text)
    assert len(sources) >= 3
    assert all(_core.compile_cuda(source, capability).startswith(b"\x7fELF") for source in sources)


@pytest.mark.parametrize("capability", [75, 90])
def test_nvrtc_compiles_pairs(capability):
    text = millpond.explain(lambda x: F.max_pool2d(x, 13, 1), torch.zeros(512, 80, 80).half(), target="cuda")
    assert "greatest_f16(v" in text
    assert _core.compile_cuda(text.split("code:\n")[1], capability).startswith(b"\x7fELF")


def test_refined_blocks_leave_a_good_tile():
    def cycles(layout):
        x = torch.zeros(128, 32, 32, 32, 32, dtype=torch.bfloat16).to(memory_format=layout).requires_grad_()
        text = millpond.explain(lambda x: F.avg_pool3d(x, 3, 1, 1), x, target="cuda")
        return sum(map(float, re.findall(r"estimated (\S+) cycles", text)))

    assert cycles(torch.channels_last_3d) < 3 * cycles(torch.contiguous_format)


def test_metal_refuses_float64():
    with pytest.raises(RuntimeError, match="no float64"):
        millpond.explain(lambda x: F.max_pool2d(x, 2), normal(1, 4, 4, dtype=torch.float64), target="metal")


def test_a_missing_opencl_device_says_what_to_install():
    with pytest.raises(Exception, match=r"OpenCL device 99.*Install"):
        torch.compile(lambda x: F.max_pool2d(x, 2), backend="millpond", options={"target": "opencl", "device": 99})(
            normal(1, 4, 4)
        )
