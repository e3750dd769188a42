"""The rules of docs/ops.md, on every target."""

from math import inf, nan

import pytest
import torch
import torch.nn.functional as F
from targets import CPU, evaluate, normal, same_bits

import millpond

aten = torch.ops.aten


def test_ties_nans_zeros_and_padding(target):
    rows = [[1, 1, 1, 1], [-0.0, 0.0, 0.0, -0.0], [nan, 1, nan, inf], [-inf] * 4, [-5, -2, -7, -9]]
    x = torch.tensor(rows).view(5, 1, 4).repeat(1, 3, 1).requires_grad_()
    for return_indices in (True, False):
        fn = lambda x, indices=return_indices: F.max_pool2d(x, 3, 1, 1, return_indices=indices)  # noqa: E731
        given = x if return_indices else x.detach()
        assert all(map(same_bits, target.run(fn, given), evaluate(fn, given)))


def test_a_kernel_that_meets_nan_late_still_handles_it(device):
    x = normal(4, 8, 40, 40).to(device)
    for value in (0, nan, 0):
        x[3, 7, 39, 38] = value
        assert all(
            map(
                same_bits,
                millpond.max_pool2d(x, 5, 2, 2, return_indices=True),
                F.max_pool2d(x, 5, 2, 2, return_indices=True),
            )
        )


def test_a_window_of_only_padding_has_no_gradient(target):
    x = normal(1, 2, 2, grad=True)
    values, indices, gradient = target.run(lambda x: F.max_pool2d(x, 2, 1, 1, 3, return_indices=True), x)
    assert (values.item(), indices.item()) == (-inf, 6)
    assert not gradient.any()


def test_max_backward_drops_indices_outside_the_plane(target):
    indices = torch.tensor([[[-1, 3], [16, 1 << 40]]])
    fn = lambda g, x, i: aten.max_pool2d_with_indices_backward(g, x, [2], [2], [0], [1], False, i)  # noqa: E731
    assert target.run(fn, torch.ones(1, 2, 2), torch.ones(1, 4, 4), indices)[0].flatten().nonzero().tolist() == [[3]]


@pytest.mark.parametrize(
    "settings", [{"ceil_mode": True}, {"ceil_mode": True, "count_include_pad": False}, {"divisor_override": -3}]
)
def test_average_divisors(target, settings):
    target.check(lambda x: F.avg_pool2d(x, (3, 4), 2, 1, **settings), normal(2, 3, 8, 11, grad=True))


def test_nan_and_infinity_stay_in_their_own_windows(target):
    x = normal(1, 30, 30)
    x[0, 3, 3], x[0, 20, 25] = nan, inf
    target.check(lambda x: F.avg_pool2d(x, 9, 1, 4), x)


def test_a_sum_of_negative_zeros_is_positive(target):
    assert not target.run(lambda x: F.avg_pool2d(x, 2), torch.full((1, 4, 4), -0.0))[0].signbit().any()


def test_integer_averages_divide_toward_zero_exactly(target):
    x = torch.tensor([[[-1, -2, 2**60, 1], [-3, -1, 2**60, 3]]])
    assert target.run(lambda x: F.avg_pool2d(x, 2), x)[0].flatten().tolist() == [-1, 2**59 + 1]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_halves_sum_in_float32(target, dtype):
    ones = torch.ones(1, 1, 32, 16, 16, dtype=dtype)
    assert target.run(lambda x: F.adaptive_avg_pool3d(x, (2, 1, 1)), ones)[0].eq(1).all()
    x = torch.ones(1, 1, 1, dtype=dtype)
    fn = lambda g, x, i: aten.adaptive_max_pool2d_backward(g, x, i)  # noqa: E731
    assert target.run(fn, x.new_ones(1, 64, 64), x, torch.zeros(1, 64, 64, dtype=torch.long))[0].item() == 4096


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("rank", [2, 3])
def test_fractional_windows_are_eagers(target, rank, dtype):
    x, samples = normal(2, 3, *(13, 17, 9)[:rank], dtype=dtype), normal(2, 3, rank).sigmoid().to(dtype)
    pool = getattr(F, f"fractional_max_pool{rank}d")
    fn = lambda x, u: pool(x, (3, 2, 2)[:rank], (7, 11, 4)[:rank], None, True, u)  # noqa: E731
    target.check(fn, x.requires_grad_(dtype == torch.float32), samples)


def test_a_scatter_with_symbolic_sizes(target):
    fn = lambda x, u: F.fractional_max_pool2d(x, (3, 2), (6, 7), _random_samples=u)  # noqa: E731
    target.check(fn, normal(3, 13, 10, grad=True), normal(1, 3, 2).sigmoid(), dynamic=True)


def test_fractional_starts_stay_inside(target):
    x, samples = normal(1, 1, 195, 195, dtype=torch.bfloat16), torch.full((1, 1, 2), 0.546875).bfloat16()
    values, indices = target.run(lambda x, u: F.fractional_max_pool2d(x, 2, 193, None, True, u), x, samples)
    assert torch.equal(x.flatten()[indices], values)


def test_unpool_keeps_the_last_duplicate_and_gives_each_the_gradient(target):
    x, indices = normal(1, 2, 2, grad=True), torch.tensor([[[5, 5], [0, 5]]])
    y, gradient = target.run(lambda x, i: F.max_unpool2d(x, i, 2), x, indices)
    assert y[0, 1, 1] == x[0, 1, 1]
    assert gradient[0, 0, 0] == gradient[0, 0, 1] == gradient[0, 1, 1]


@pytest.mark.parametrize("bad", [-1, 16, 1 << 33])
def test_a_bad_index_raises_and_the_next_call_works(target, bad):
    x, indices = target.place(torch.ones(1, 2, 2)), target.place(torch.tensor([[[0, 1], [2, bad]]]))
    for fn in (lambda x, i: F.max_unpool2d(x, i, 2), lambda x, i: x.new_zeros(1, 2, 16).scatter_add(2, i, x)):
        compiled = target.compile(fn)
        with pytest.raises(RuntimeError, match=f"Expected indices from 0 to 15, but got {bad}"):
            compiled(x, indices)
        assert compiled(x, indices.clamp(0, 15)).sum() >= 3


@pytest.mark.parametrize("size", [40, 30_000])
def test_scatter_adds_in_eagers_order(target, size):
    index = torch.randint(0, 7, (64, 300), generator=torch.Generator().manual_seed(0)) * (size // 7)
    target.check(lambda v, i: v.new_zeros(64, size).scatter_add(1, i, v), normal(64, 300), index, rtol=0, atol=0)


@pytest.mark.parametrize("norm", [1, 2, 3, inf])
def test_lp(target, norm):
    x = normal(2, 2, 7, 8)
    x[0, 0, :3, :3] = 0
    target.check(
        lambda x: F.lp_pool2d(x, norm, 3, 2, ceil_mode=True), x.requires_grad_(norm != 3), rtol=1e-4, atol=1e-4
    )


def test_what_feeds_a_max_is_rounded_step_by_step(target):
    x = normal(2, 4, 20, 20, dtype=torch.bfloat16)
    target.check(lambda x: F.max_pool2d(x * 1.01 + 30, 3, return_indices=True), x, rtol=0, atol=0)


def test_transcendental_neighbours(target):
    fn = lambda x: F.avg_pool2d(F.gelu(x) + F.silu(x) * x.tanh(), 2).abs().add(1).log().pow(1.3)  # noqa: E731
    target.check(fn, normal(2, 3, 8, 34, grad=True))


@pytest.mark.parametrize(
    "activation",
    [F.hardswish, F.hardsigmoid, F.mish, F.elu, lambda x: F.elu(x.clone(), 0.7, inplace=True)],
    ids=["hardswish", "hardsigmoid", "mish", "elu", "elu in place"],
)
def test_activations(target, activation):
    x = torch.cat([torch.linspace(-8, 8, 129), torch.tensor([-200, -50, -1e-6, 1e-6, 25, 50, 1e30])]).view(1, -1)
    target.check(lambda x: F.avg_pool1d(activation(x), 1), x.requires_grad_(), rtol=1e-5, atol=1e-6)
    assert millpond.stats().fallbacks == []
    target.check(lambda x: F.avg_pool1d(activation(x), 1), torch.tensor([[nan, inf, -inf, -1e-20]]), rtol=1e-6, atol=0)


@pytest.mark.parametrize("exponent", [0.25, 0.75, -0.25, -0.75])
def test_quarter_powers(target, exponent):
    x = torch.tensor([[-inf, -2, -0.0, 0, 1e-30, 0.3, 7, 3e38, inf, nan]])
    got = target.check(lambda x: F.avg_pool1d(x, 1, 1).pow(exponent), x, rtol=1e-6, atol=0)[0]
    assert not got[~got.isnan()].signbit().any()


@pytest.mark.parametrize("dynamic", [False, True])
def test_costly_operands_are_broadcast(target, dynamic):
    def fn(x, scale):
        return F.avg_pool2d(x * F.adaptive_avg_pool2d(x, 1).sigmoid() * scale.exp(), 2)

    target.check(fn, normal(2, 5, 6, 8, grad=True), normal(dtype=torch.float32), dynamic=dynamic)


@pytest.mark.parametrize(
    ("channels", "window"),
    [(1, ((2, 101), 1, (1, 50))), (1, (7, 1, 2, 2)), (3, (9, 1, 4)), (2, (3, 1, 1, 3)), (8, (7, 1)), (10, (5, 1, 2))],
)
def test_sliding_maxima_of_few_interleaved_channels(target, channels, window):
    x = normal(2, channels, 17, 110).round().contiguous(memory_format=torch.channels_last)
    x[0, :, :9, :60], x[1, :, 5, ::13] = -inf, nan
    target.check(lambda x: F.max_pool2d(x, *window, return_indices=True), x.requires_grad_(), rtol=0, atol=0)


@pytest.mark.parametrize("name", ["max_pool", "avg_pool", "adaptive_max_pool", "adaptive_avg_pool"])
@pytest.mark.parametrize("rank", [2, 3])
def test_strides_are_eagers(name, rank):
    x = normal(2, *[6] * rank, 5).movedim(-1, 1).requires_grad_()
    theirs = evaluate(lambda x: getattr(F, f"{name}{rank}d")(x, 2), x)
    compiled = evaluate(torch.compile(lambda x: getattr(F, f"{name}{rank}d")(x, 2), backend="millpond"), x)
    direct = evaluate(lambda x: getattr(millpond, f"{name}{rank}d")(x, 2), x)
    assert theirs[0].stride() == compiled[0].stride() == direct[0].stride()
    assert compiled[1].stride() == direct[1].stride() == x.stride()


def test_offsets_past_32_bits(target):
    if target.name == "opencl":
        pytest.skip("the driver would copy all of the untouched memory")
    x = torch.empty(2**31 + 200, dtype=torch.uint8).as_strided((3, 9, 11), (2**30, 11, 1))
    x.copy_(normal(3, 9, 11).abs() * 50)
    target.check(lambda x: F.max_pool2d(x, 3, 2, 1, return_indices=True), x)


def test_an_empty_batch(target):
    target.check(lambda x: F.max_pool2d(x, 2) + F.adaptive_avg_pool2d(x, 3), normal(0, 2, 6, 6, grad=True))


def test_out_forms_honour_their_strides(target):
    def fn(x, out):
        return aten.avg_pool3d.out(x, [2], out=out)

    x, out = target.place(normal(2, 3, 4, 4, 4)), target.place(torch.empty(2, 2, 2, 2, 3).movedim(-1, 1))
    target.compile(lambda x, out: out.copy_(fn(x, x.new_empty(out.shape))))(x, out)
    torch.testing.assert_close(out, F.avg_pool3d(x, 2))
    with millpond.enabled():
        fn(x, out.zero_())
    torch.testing.assert_close(out, F.avg_pool3d(x, 2))


def test_second_derivatives(target):
    def penalty(x):
        return torch.func.grad(lambda x: F.adaptive_avg_pool2d(F.max_pool2d(x, 3, 2).pow(3), 2).square().sum())(
            x
        ).square()

    target.check(penalty, normal(2, 2, 9, 9, grad=True), rtol=1e-4, atol=1e-3)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda x: millpond.max_pool2d(x, 3, 1, 2), r"\[max_pool2d\] Expected padding from 0 to 1 .* but got 2"),
        (lambda x: millpond.max_pool2d(x, 0), r"Expected kernel_size from 1 to 2147483647, but got \[0\]"),
        (lambda x: millpond.max_pool2d(x, (1, 2, 3)), "one integer or 2 of them"),
        (lambda x: millpond.max_pool2d(x, 2.5), "to hold integers, but got 2.5"),
        (lambda x: millpond.avg_pool2d(x, 9), "fits the input of size 6"),
        (lambda x: millpond.avg_pool2d(x, 2, divisor_override=0), "other than 0"),
        (lambda x: millpond.avg_pool2d(x[..., :0], 1), "pooled axes with elements"),
        (lambda x: millpond.adaptive_avg_pool2d(x, 2.5), "64-bit integers, but got 2.5"),
        (lambda x: millpond.adaptive_avg_pool2d(x, -1), "at least 0"),
        (lambda x: millpond.adaptive_avg_pool2d(x, 1 << 40), "62 bits"),
        (lambda x: millpond.fractional_max_pool2d(x, 3, 5), "at most 4"),
        (lambda x: millpond.lp_pool2d(x, 0, 2), "other than 0"),
        (lambda x: millpond.max_unpool2d(x, x.int(), 2), "int64 indices"),
        (lambda x: millpond.max_pool1d(x.view(*[1] * 11, 6, -1), 2), "at most 12 axes"),
        (lambda x: millpond.max_pool2d(x, 2, padding="); system("), "padding to hold integers"),
    ],
)
def test_refusals(call, message):
    with pytest.raises(RuntimeError, match=message):
        call(normal(1, 2, 6, 6))


@pytest.mark.parametrize("function", [torch.exp, torch.erf, torch.tanh])
def test_transcendentals_are_within_two_ulp(function):
    sizes = torch.cat([torch.linspace(0, 10, 200_000), torch.linspace(10, 110, 50_000), torch.logspace(-45, 38, 999)])
    x = torch.cat([sizes, -sizes, torch.tensor([inf, -inf, nan])]).view(1, 1, -1)
    (got,) = CPU.run(lambda x: F.max_pool1d(function(x), 1), x)
    exact = function(x.double())
    is_plain = exact.float().isfinite() & (x != 0)
    assert same_bits(got[~is_plain], exact.float()[~is_plain])
    size = exact.float().abs()
    ulp = (size.nextafter(torch.tensor(inf)) - size).double()
    assert ((got - exact).abs() / ulp)[is_plain].max() <= 2
