"""Graphs of kernels alone run without AOTAutograd's wrappers, and must behave as they would with them."""

import pytest
import torch
import torch.nn.functional as F
from targets import CPU, normal


def test_gradients_of_any_strides_and_missing_ones():
    def fn(x):
        return *F.max_pool2d(x, 2, return_indices=True), F.avg_pool2d(x, 3).flatten(2) * 2

    x = normal(2, 3, 6, 6, grad=True)
    ours, theirs = CPU.compile(fn)(x), fn(x)
    assert "CompiledPools" in ours[0].grad_fn.name()
    assert not ours[1].requires_grad
    for i in (0, 2):
        for gradient in (
            normal(*ours[i].shape[::-1]).permute(*reversed(range(ours[i].dim()))),
            normal(1).expand_as(ours[i]),
        ):
            got, expected = (torch.autograd.grad(y[i], x, gradient, retain_graph=True) for y in (ours, theirs))
            torch.testing.assert_close(got, expected)


def test_double_backward_is_refused():
    x = normal(1, 4, 4, grad=True)
    y = CPU.compile(lambda x: F.avg_pool2d(x * x, 2))(x)
    (gradient,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="double backward"):
        gradient.sum().backward()


def test_a_saved_input_that_changes_is_noticed():
    x = normal(1, 4, 4, grad=True).clone()
    y = CPU.compile(lambda x: F.avg_pool2d(x * x, 2))(x)
    x.add_(1)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_aliases_and_mutations_keep_their_meaning():
    x = normal(1, 4, 4)
    y, view = CPU.compile(lambda x: (F.max_pool2d(x, 2), x[0]))(x)
    assert view._base is x
    CPU.compile(lambda x: F.max_pool2d(x.mul_(2), 2))(x)
    assert torch.equal(F.max_pool2d(x, 2), 2 * y)
