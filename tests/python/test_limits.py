import numpy as np
import processes
import pytest
import torch
import torch.nn.functional as F
from targets import CPU, normal

import millpond
from millpond import _core


def test_more_than_two_billion_elements():
    x = np.zeros((3, 32768, 24576), np.uint8)
    x[2, -1, -1] = 7
    y = millpond.max_pool2d(x, 8)
    assert (y[2, -1, -1], y.sum()) == (7, 7)


def test_huge_windows():
    x = normal(1, 1_000_100)
    assert torch.equal(millpond.max_pool1d(x, 1_000_000, 50), F.max_pool1d(x, 1_000_000, 50))
    assert millpond.max_pool1d(x[:, :9], 2**31 - 1, 1, 2**30 - 1).eq(x[:, :9].max()).all()


def test_a_long_graph():
    def fn(x):
        for _ in range(100):
            x = F.avg_pool2d(x * 1.25 + 0.125, 3, 1, 1)
        return x

    CPU.check(fn, normal(1, 8, 8), rtol=1e-4, atol=1e-4)


def pooled(graph, x):
    return graph.call("max_pool1d", {"self": x, "kernel_size": 3, "stride": 1, "padding": 1})


@pytest.mark.parametrize("pools_its_sum", [False, True])
def test_kernels_grow_no_faster_than_the_graph(pools_its_sum):
    def size_of_the_kernels(nodes):
        graph = _core.Graph()
        x = total = graph.tensor([_core.FIXED])
        for _ in range(nodes // 2):
            total = graph.call("add", {"self": total, "other": pooled(graph, total if pools_its_sum else x)})
        graph.output(total)
        return _core.Program("sum", graph, None, False).explain(None, True, False, normal(2, 8)).count("\n")

    millpond.max_pool1d(normal(2, 8), 2)  # Lends PyTorch to the bindings.
    assert size_of_the_kernels(1000) < 11.5 * size_of_the_kernels(100)


@pytest.mark.parametrize("target", ["cpu", "cuda"])
@pytest.mark.parametrize("pool", [F.max_pool1d, F.avg_pool1d])
def test_the_code_of_a_huge_window_is_short(pool, target):
    def lines(size, taps):
        return millpond.explain(lambda x: pool(x, taps, 1, taps // 2), normal(1, size, grad=True), target=target).count(
            "\n"
        )

    assert lines(300, 1_000_001) < 2 * lines(300, 61)


def test_input_past_a_limit_is_refused_without_using_memory():
    code = """
        import resource, numpy as np, millpond
        from millpond import _core
        x = np.zeros((4, 4), np.float32)
        millpond.max_pool2d(x, 2)
        in_use = int(open("/proc/self/statm").read().split()[0]) * resource.getpagesize()
        resource.setrlimit(resource.RLIMIT_AS, (in_use + (200 << 20),) * 2)

        def long_graph():
            graph = _core.Graph()
            while True: graph.tensor([])

        for attempt in (
            lambda: millpond.max_pool2d(np.zeros((1,) * 13), 1),
            lambda: millpond.max_pool2d(x, 2**31, 1, 2**30),
            lambda: millpond.max_pool2d(x, 2**64),
            lambda: millpond.adaptive_avg_pool2d(x, 2**40),
            lambda: millpond.adaptive_avg_pool2d(x, 2**64),
            long_graph,
        ):
            try: attempt()
            except millpond.ArgumentError as error: print(error)
    """
    messages = processes.run(code).splitlines()
    expected = ["at most 12 axes", "to 2147483647", "64-bit", "62 bits", "64-bit", "at most 4096 nodes"]
    assert [part in message for part, message in zip(expected, messages, strict=True)] == [True] * 6, messages


def test_names_from_a_model_stay_out_of_kernels():
    model = torch.nn.Sequential()
    model.add_module("x */ marker; #error", torch.nn.MaxPool2d(2))
    assert "marker" not in millpond.explain(model, normal(1, 4, 4), target="cuda")
