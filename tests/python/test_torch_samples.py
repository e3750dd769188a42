"""The pooling samples that the installed PyTorch tests itself with. They load in a process of their own, since
importing them freezes PyTorch's flags."""

import os
import sys
import types
import unittest

import processes
import pytest
import torch
from targets import CPU, evaluate

import millpond

EVERY = 1 if os.environ.get("MILLPOND_ALL_SAMPLES") else 40
PARTS = 2


def _check(fn, x, *args):
    CPU.check(fn, x, *args, rtol=1e-5, atol=5e-5)
    with millpond.enabled():
        got = evaluate(fn, x, *args)
    torch.testing.assert_close(got, evaluate(fn, x, *args), equal_nan=True, rtol=1e-5, atol=5e-5)


def check_ops(part):
    from torch.testing._internal.common_methods_invocations import op_db

    # Eager's unpooling has no order among duplicates, which only the samples for gradients avoid.
    pools = [
        i
        for i in op_db
        if "functional" in i.name and "pool" in i.name and ("unpool" not in i.name or i.variant_test_name)
    ]
    for info in pools[part::PARTS]:
        op = getattr(torch.nn.functional, info.name.split(".")[-1])
        for sample in [*info.sample_inputs("cpu", torch.float32, requires_grad=True)][::EVERY]:
            if "fractional" not in info.name or "_random_samples" in sample.kwargs:
                _check(lambda x, *args, op=op, sample=sample: op(x, *args, **sample.kwargs), sample.input, *sample.args)
        for error in info.error_inputs("cpu") if info.error_inputs_func else ():
            sample = error.sample_input
            with millpond.enabled(), pytest.raises(error.error_type):
                op(sample.input, *sample.args, **sample.kwargs)


def check_modules(part):
    from torch.testing._internal.common_modules import module_db

    for info in [info for info in module_db if "Pool" in info.name][part::PARTS]:
        for case in info.module_inputs_func(info, "cpu", torch.float32, requires_grad=True, training=False)[::EVERY]:
            module = info.module_cls(*case.constructor_input.args, **case.constructor_input.kwargs).float()
            _check(module, *case.forward_input.args)


def main(kind, part):
    sys.modules["expecttest"] = types.SimpleNamespace(TestCase=unittest.TestCase)
    globals()[f"check_{kind}"](part)
    print("checked")


@pytest.mark.parametrize("part", range(PARTS))
@pytest.mark.parametrize("kind", ["ops", "modules"])
def test_samples(kind, part):
    assert processes.run(f"import test_torch_samples as t; t.main({kind!r}, {part})") == "checked"
