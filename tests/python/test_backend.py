"""Fusion, symbolic sizes and what is saved for the backward."""

import pytest
import torch
import torch.nn.functional as F
from targets import CPU, evaluate, normal
from torch import nn

import millpond

CHAINS = {
    "scale, relu, max": lambda x: F.max_pool2d((x * torch.linspace(1, 2, 4).view(4, 1, 1) - 0.5).relu(), 3, 2),
    "average minus input": lambda x: F.avg_pool2d(x, 5, 1, 2, count_include_pad=False) - x,
    "siblings into cat": lambda x: torch.cat([F.max_pool2d(x, 3, 1, 1), x, F.max_pool2d(x, 7, 1, 3)], 1),
    "two moments": lambda x: F.avg_pool2d(x * x, 7, 1) - F.avg_pool2d(x, 7, 1) ** 2,
    "global": lambda x: F.adaptive_avg_pool2d(F.silu(x), 1).sigmoid(),
    "pad and pool of a pool": lambda x: F.avg_pool2d(F.max_pool2d(F.pad(x, (0, 1, 0, 1)), 2), 2),
    "views": lambda x: F.max_pool1d(x.exp().flatten(0, 1).transpose(1, 2), 2),
}


@pytest.mark.parametrize("name", CHAINS)
def test_a_chain_is_one_kernel(name):
    CPU.check(CHAINS[name], normal(2, 4, 12, 12))
    assert (millpond.stats().launched, millpond.stats().fallbacks) == (1, [])
    CPU.check(CHAINS[name], normal(2, 12, 12, 4).movedim(-1, 1).requires_grad_())


NEIGHBOURS = {
    "slices": lambda x: F.max_pool2d(x[:, 1:, 2:-1, -7:], 2),
    "empty slice": lambda x: torch.cat([F.avg_pool2d(x, 2)[:, 4:], F.avg_pool2d(x, 2)], 1),
    "select": lambda x: F.avg_pool2d(x[:, -2], 2),
    "stack": lambda x: torch.stack([F.max_pool2d(x, 3, 1, 1), x], -2),
    "repeated edge": lambda x: F.avg_pool2d(torch.cat([x[..., :1].repeat(1, 1, 1, 4), x], -1), (1, 5), 1) - x,
    "strips": lambda x: x * (F.adaptive_avg_pool2d(x, (None, 1)) + F.adaptive_avg_pool2d(x, (1, None))).sigmoid(),
    "across channels": lambda x: F.max_pool2d(x, 2).mean(1),
    "unpool": lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape) * x,
    "relu and pad": lambda x: F.avg_pool2d(F.pad(x.relu(), (0, 1, 0, 1)), 3, 2),
}


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("name", NEIGHBOURS)
def test_a_backward_leaves_nothing_to_pytorch(name, dynamic):
    CPU.check(NEIGHBOURS[name], normal(2, 4, 12, 14, grad=True), dynamic=dynamic)
    assert millpond.stats().fallbacks == []
    CPU.check(NEIGHBOURS[name], normal(2, 12, 14, 4).movedim(-1, 1).requires_grad_(), dynamic=dynamic)


def test_batch_norm_fuses_and_convolution_stays():
    model = nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.ReLU(), nn.MaxPool2d(2)).eval()
    with torch.no_grad():
        CPU.check(model, normal(2, 3, 10, 10))
    assert (millpond.stats().launched, millpond.stats().fallbacks) == (1, ["aten.convolution"])


def test_a_chain_without_a_pool_stays_with_pytorch():
    CPU.check(lambda x: x.relu() * 2, normal(3, 3))
    assert millpond.stats().launched == 0


def test_pools_inside_branches():
    CPU.check(
        lambda x: torch.cond(x.sum() > 0, lambda x: F.max_pool2d(x, 2), lambda x: F.avg_pool2d(x, 2), (x,)),
        normal(1, 4, 4),
    )
    assert millpond.stats().launched == 1


def test_random_numbers_come_in_eagers_order():
    def fn(x):
        return F.fractional_max_pool2d(F.dropout(x), 2, 5) + F.fractional_max_pool2d(x, 3, 5)

    results = []
    for function in (fn, CPU.compile(fn)):
        torch.manual_seed(3)
        results.append(function(normal(2, 3, 12, 12)))
    assert torch.equal(*results)


def test_an_input_is_pooled_before_it_is_overwritten():
    def fn(x):
        y = F.max_pool2d(x, 2)
        x.zero_()
        return y

    assert torch.equal(CPU.compile(fn)(normal(1, 4, 4)), fn(normal(1, 4, 4)))


POOLS = {
    "max": lambda m, x: m.max_pool2d(x, 3, 2, 1, ceil_mode=True),
    "avg": lambda m, x: m.avg_pool2d(x, 7, 1, 3),
    "adaptive max": lambda m, x: m.adaptive_max_pool2d(x, 3),
    "adaptive avg": lambda m, x: m.adaptive_avg_pool2d(x, (x.size(2) // 3, 5)),
    "fractional": lambda m, x: m.fractional_max_pool2d(x, 2, 6, _random_samples=x.new_full((2, 3, 2), 0.4)),
}


@pytest.mark.parametrize("way", ["backend", "direct", "enabled"])
@pytest.mark.parametrize("name", POOLS)
def test_fifty_sizes_compile_at_most_four_kernels(name, way, device):
    def plain(x):
        return POOLS[name](F, x)

    ours = {
        "backend": torch.compile(plain, backend="millpond"),
        "direct": lambda x: POOLS[name](millpond, x),
        "enabled": millpond.enabled()(plain),
    }[way]
    millpond.reset_stats()
    for i in range(50):
        x = normal(2, 3, 9 + i, 70 - i).to(device).requires_grad_()
        torch.testing.assert_close(evaluate(ours, x), evaluate(plain, x))
    assert millpond.stats().launched == 100
    assert millpond.stats().compiled <= 4


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize(
    "fn",
    [
        lambda x: F.avg_pool2d(x, 3, 1, 1, True),
        lambda x: F.avg_pool2d(x, (6, 9)),
        lambda x: F.adaptive_avg_pool2d(x, (4, 5)),
        lambda x: F.adaptive_avg_pool2d(x, (2, 3)),
    ],
)
def test_a_shape_that_repeats_keeps_its_bits(fn, dtype, device):
    compiled, x = torch.compile(fn, backend="millpond", dynamic=True), normal(700, 200, 6, 9, dtype=dtype).to(device)
    first = evaluate(compiled, x.requires_grad_())
    for _ in range(6):
        assert all(map(torch.equal, evaluate(compiled, x), first))


@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
@pytest.mark.parametrize("fn", [lambda x: F.adaptive_avg_pool2d(x, 1), lambda x: F.avg_pool2d(x, 5)])
def test_sums_of_whole_planes_get_kernels_of_their_own_with_the_same_bits(target, fn, layout):
    compiled = target.compile(fn, dynamic=True)
    target.run_compiled(compiled, normal(4, 24, 50, 51).contiguous(memory_format=layout))
    for shape in [(300, 40, 5, 5), (9, 32, 33, 31)]:
        x = normal(*shape).contiguous(memory_format=layout)
        first = target.run_compiled(compiled, x)
        torch.testing.assert_close(first[0], fn(x))
        assert torch.equal(target.run_compiled(compiled, x)[0], first[0])
        assert millpond.stats().compiled == 1


@pytest.mark.parametrize("way", ["backend", "enabled"])
@pytest.mark.parametrize(
    ("fn", "bytes_per_output"),
    [
        (lambda x: F.max_pool2d(x, 3, 2, 1), 1),
        (lambda x: F.max_pool2d(x, 13, 1, 6), 1),
        (lambda x: F.adaptive_max_pool2d(x, 1), 2),
        (lambda x: F.avg_pool2d(x, 3), 0),
        (lambda x: F.adaptive_avg_pool2d(x, 7), 0),
    ],
)
def test_saved_bytes(fn, bytes_per_output, way):
    saved = []
    ours = CPU.compile(fn) if way == "backend" else millpond.enabled()(fn)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        y = ours(normal(3, 2, 40, 41, grad=True))
    assert sum(saved) == bytes_per_output * y.numel()


def variance_gate(x):
    mean, square = F.avg_pool2d(x, 3, 1, 1), F.avg_pool2d(x * x, 3, 1, 1)
    return (mean * square + 1) * (mean - square) * (mean + square + x)


@pytest.mark.parametrize(("fn", "tensors"), [(variance_gate, 3), (lambda x: F.local_response_norm(x, 5), 1)])
def test_a_chain_saves_no_more_than_its_sources(fn, tensors):
    x, saved = normal(2, 8, 20, 21, grad=True), []
    CPU.check(fn, x, rtol=1e-4, atol=1e-4)
    with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t.nbytes) or t, lambda t: t):
        CPU.compile(fn)(x)
    assert sum(saved) == tensors * x.nbytes


def test_the_backward_of_a_mask_is_fused_and_saves_one_byte():
    def peaks(x):
        return x * (F.max_pool2d(x, 3, 1, 1) == x).float()

    x = normal(2, 8, 20, 21, grad=True)
    CPU.check(peaks, x, rtol=0, atol=0)
    assert millpond.stats().fallbacks == []
    assert f"backward, from {x.numel()} saved bytes" in millpond.explain(peaks, x)


def test_the_same_bits_on_any_number_of_threads():
    x, threads, results = normal(3, 8, 200, 200, grad=True), torch.get_num_threads(), []
    for count in (1, 5, threads):
        torch.set_num_threads(count)
        results.append(evaluate(lambda x: (millpond.avg_pool2d(x, 15, 1), millpond.adaptive_avg_pool3d(x, 1)), x))
    assert all(torch.equal(a, b) for other in results[1:] for a, b in zip(results[0], other, strict=True))


def test_explain_gives_kernels_saved_bytes_and_reasons():
    def fn(x):
        return (x - F.adaptive_max_pool2d(x, 1)).sin(), F.avg_pool2d(F.max_pool2d(x, 2).transpose(2, 3).flatten(2), 2)

    text = millpond.explain(fn, normal(2, 3, 8, 8, grad=True), stages=True)
    for expected in (
        "kernel millpond_adaptive_max_pool2d",
        "saved bytes",
        "not fused: ",
        "aten.sin",
        "window max along",
    ):
        assert expected in text


def test_kernels_have_names_in_the_profiler():
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as run:
        millpond.max_pool2d(normal(1, 4, 4), 2)
    assert "millpond::max_pool2d" in {event.name for event in run.events()}


def test_unknown_options_are_refused():
    with pytest.raises(Exception, match=r"Expected a target among .* but got 'tpu'"):
        torch.compile(lambda x: x + 1, backend="millpond", options={"target": "tpu"})(normal(2))
