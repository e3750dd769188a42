"""millpond's own functions, on tensors and on arrays."""

from math import inf

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from targets import evaluate, normal

import millpond

EQUIVALENTS = {
    "same": (
        lambda x: millpond.max_pool2d(x, 4, 2, "same"),
        lambda x: F.max_pool2d(F.pad(x, (1, 2, 1, 1), value=-inf), 4, 2),
    ),
    "two sides": (
        lambda x: millpond.avg_pool2d(x, 3, 1, ((0, 2), 1)),
        lambda x: F.avg_pool2d(F.pad(x, (1, 1, 0, 2)), 3, 1),
    ),
    "half the dilated window": (
        lambda x: millpond.max_pool2d(x, 3, 1, 2, 2),
        lambda x: F.max_pool2d(F.pad(x, (2,) * 4, value=-inf), 3, 1, 0, 2),
    ),
    "dilated average": (
        lambda x: millpond.avg_pool2d(x, 3, 2, dilation=2),
        lambda x: F.conv2d(x, x.new_full((3, 1, 3, 3), 1 / 9), None, 2, 0, 2, 3),
    ),
    "dilated lp": (
        lambda x: millpond.lp_pool2d(x, 2, 2, 1, dilation=3),
        lambda x: F.conv2d(x * x, x.new_ones(3, 1, 2, 2), None, 1, 0, 3, 3).sqrt(),
    ),
    "min": (lambda x: millpond.min_pool2d(x, 3, 2, 1), lambda x: -F.max_pool2d(-x, 3, 2, 1)),
    "sum": (lambda x: millpond.sum_pool2d(x, 3, 2, 1), lambda x: F.avg_pool2d(x, 3, 2, 1, divisor_override=1)),
    "axes": (
        lambda x: millpond.max_pool2d(x, 2, axes=(1, 2)),
        lambda x: F.max_pool2d(x.movedim(3, 1), 2).movedim(1, 3),
    ),
    "whole plane": (lambda x: millpond.avg_pool2d(x, x.shape[2:]), lambda x: x.mean((2, 3), True)),
    "unpool": (
        lambda x: millpond.max_unpool2d(*millpond.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape),
        lambda x: F.max_unpool2d(*F.max_pool2d(x, 2, return_indices=True), 2, output_size=x.shape),
    ),
}


@pytest.mark.parametrize("name", EQUIVALENTS)
def test_features_eagerly_and_on_arrays(name):
    ours, theirs = EQUIVALENTS[name]
    x = normal(2, 3, 10, 9, grad=True)
    expected = evaluate(theirs, x)
    torch.testing.assert_close(evaluate(ours, x), expected)
    torch.testing.assert_close(torch.from_numpy(ours(x.detach().numpy())), expected[0])


@pytest.mark.parametrize("name", EQUIVALENTS)
def test_features_when_traced(name, target):
    ours, theirs = EQUIVALENTS[name]
    x = normal(2, 3, 10, 9, grad=True)
    torch.testing.assert_close(target.run(ours, x, dynamic=target.name == "cpu"), evaluate(theirs, x))


@pytest.mark.parametrize(
    "fn",
    [
        lambda x: millpond.max_pool2d(x, 3, 2, 1) ** 2,
        lambda x: millpond.adaptive_avg_pool2d(x, 3) ** 2,
        lambda x: millpond.fractional_max_pool2d(x, 2, 3, _random_samples=torch.full((1, 2, 2), 0.3).double()) ** 2,
    ],
)
def test_derivatives_of_every_kind(fn):
    x = normal(1, 2, 5, 6, dtype=torch.float64, grad=True)
    assert torch.autograd.gradcheck(fn, x, check_forward_ad=True, fast_mode=True)
    assert torch.autograd.gradgradcheck(fn, x, check_fwd_over_rev=True, fast_mode=True)
    torch.testing.assert_close(torch.func.jacrev(fn)(x), torch.func.jacfwd(fn)(x))


def test_a_lazily_negated_view():
    x = torch.complex(normal(1, 4, 4), normal(1, 4, 4)).conj().imag
    assert torch.equal(millpond.max_pool2d(x, 2), F.max_pool2d(x, 2))


def unaligned(array):
    return np.frombuffer(b"x" + array.tobytes(), array.dtype, offset=1).reshape(array.shape)


def in_records(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


@pytest.mark.parametrize(
    "store",
    [unaligned, in_records, np.asfortranarray, lambda a: a.astype(">f4"), lambda a: a[::-1, ::-1].copy()[::-1, ::-1]],
)
def test_arrays_however_they_are_stored(store):
    image = normal(21, 35).numpy()
    result = millpond.max_pool2d(store(image), 3, 1, 1)
    assert type(result) is np.ndarray
    assert result.flags.writeable
    np.testing.assert_array_equal(result, F.max_pool2d(torch.from_numpy(image)[None], 3, 1, 1)[0])


def test_integers_and_bools():
    mask = np.array([[1, 0, 0, 0, 1, 1]], bool)
    assert millpond.max_pool1d(mask, 2).tolist() == [[True, False, True]]
    assert millpond.min_pool1d(mask, 2).tolist() == [[False, False, True]]
    assert millpond.sum_pool1d(mask, 3).tolist() == [[1, 2]]
    assert millpond.avg_pool1d(np.array([255, 254, 0, 1], np.uint8), 2).tolist() == [254, 0]


def test_any_dlpack_array():
    class Wrapped:
        def __init__(self, array):
            self.array = array

        def __dlpack__(self, **settings):
            return self.array.__dlpack__(**settings)

        def __array_namespace__(self):
            return torch

    assert torch.equal(millpond.max_pool1d(Wrapped(np.arange(4.0)), 2), torch.tensor([1.0, 3.0]).double())


@pytest.mark.parametrize("library", ["cupy", "jax.numpy"])
def test_arrays_of_other_libraries(library, monkeypatch):
    monkeypatch.setenv("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    arrays = pytest.importorskip(library)
    host = normal(3, 40, 50).numpy()
    for view in (lambda a: a, lambda a: a[:, ::-1, 1::2], lambda a: a.T):
        given = view(arrays.asarray(host))
        results = millpond.max_pool2d(given, 3, 2, 1, return_indices=True)
        for got, expected in zip(results, millpond.max_pool2d(view(host), 3, 2, 1, return_indices=True), strict=True):
            assert (type(got), got.device) == (type(given), given.device)
            assert got.tolist() == expected.tolist()


def test_cupy_arrays_on_another_stream():
    cupy = pytest.importorskip("cupy")
    with cupy.cuda.Stream(non_blocking=True):
        x = cupy.zeros((64, 1024, 1024), cupy.float32)
        for value in (200, 400):
            for _ in range(200):
                x += 1
            assert (millpond.avg_pool2d(x, 2) == value).all()


@pytest.mark.parametrize(
    ("value", "received"),
    [
        ([1.0, 2.0], "list"),
        (np.array([None, None]), "object"),
        (np.zeros(2, np.uint16), "uint16"),
        (np.ma.zeros(2), "MaskedArray"),
        (torch.zeros(2, dtype=torch.complex64), "complex64"),
        (torch.zeros(2).to_sparse(), "sparse"),
    ],
)
def test_what_it_cannot_take(value, received):
    with pytest.raises(TypeError, match=rf"\[max_pool1d\] Expected .* but got .*{received}"):
        millpond.max_pool1d(value, 2)
