import os
import pickle
import socket
import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F
from targets import evaluate, normal
from torch import nn
from torch._inductor import config
from torch.autograd import forward_ad
from torch.fx.experimental.proxy_tensor import make_fx
from torch.utils.checkpoint import checkpoint

import millpond
from millpond._torch.inductor import TakePools


def network():
    torch.manual_seed(0)
    return nn.Sequential(
        nn.Conv2d(2, 4, 3), nn.MaxPool2d(3, 2, 1), nn.AvgPool2d(2, 1), nn.AdaptiveMaxPool2d(3), nn.AdaptiveAvgPool2d(1)
    )


def launches(fn, *args):
    millpond.reset_stats()
    fn(*args)
    return millpond.stats().launched


def test_switching_nests_and_restores():
    def tables():
        return [
            torch._C._dispatch_dump_table(f"aten::{name}") for name in ("max_pool2d", "avg_pool2d", "avg_pool2d.out")
        ]

    before, x = tables(), normal(1, 4, 4)
    with millpond.enabled():
        with millpond.enabled():
            assert launches(F.max_pool2d, x, 2) == 1
        assert launches(torch.ops.aten.avg_pool2d, x, [2]) == 1
    assert launches(F.max_pool2d, x, 2) == 0
    assert tables() == before
    assert config.pre_grad_custom_pass is None


def test_tracing_while_enabled_does_not_outlast_it(device):
    x = normal(1, 2, 6, 6).to(device).requires_grad_()

    def traced():
        torch._dynamo.reset()
        return evaluate(torch.compile(lambda x: F.avg_pool2d(F.max_pool2d(x, 2), 2), backend="aot_eager"), x)

    with millpond.enabled():
        inside = traced()
    assert inside[1].any()
    torch.testing.assert_close(traced(), inside)


def double_backward(model, x):
    (gradient,) = torch.autograd.grad(model(x).pow(3).sum(), x, create_graph=True)
    return torch.autograd.grad(gradient.square().sum(), x)


def autocast(model, x):
    with torch.autocast(x.device.type, torch.bfloat16):
        return model[:2](x), F.avg_pool3d(x.bfloat16(), 2)


WAYS = {
    "training": evaluate,
    "no_grad": torch.no_grad()(lambda model, x: model(x)),
    "inference": torch.inference_mode()(lambda model, x: model(x)),
    "autocast": autocast,
    "double backward": double_backward,
    "forward mode": lambda model, x: torch.func.jvp(model, (x,), (x,)),
    "vmap of grad": lambda model, x: torch.vmap(torch.func.grad(lambda x: model(x).sum()))(x),
    "checkpoint": lambda model, x: evaluate(lambda x: checkpoint(model, x, use_reentrant=False), x),
    "out": lambda _, x: torch.ops.aten.adaptive_avg_pool2d.out(x.detach(), [3, 2], out=x.new_empty(0)),
    "1-D": lambda _, x: evaluate(
        lambda x: (F.max_pool1d(x[0], 2), F.adaptive_avg_pool1d(x[0], 5), F.lp_pool1d(x[0], 2, 3)), x
    ),
}


@pytest.mark.parametrize("way", WAYS)
def test_pytorchs_features_keep_working(way, device):
    model, x = network().to(device), normal(3, 2, 14, 14).to(device).requires_grad_()
    expected = WAYS[way](model, x)
    millpond.reset_stats()
    with millpond.enabled():
        torch.testing.assert_close(WAYS[way](model, x), expected, rtol=1e-2 if way == "autocast" else 1e-3, atol=1e-3)
    assert millpond.stats().launched > 0


def test_other_tensors_go_on_as_before():
    x = normal(1, 2, 4, 4)
    with millpond.enabled():
        assert F.max_pool2d(x.to("meta"), 2).shape == (1, 2, 2, 2)
        assert F.max_pool2d(x.to_mkldnn(), 2).is_mkldnn
        assert F.max_pool2d(torch.quantize_per_tensor(x, 0.1, 0, torch.qint8), 2).is_quantized
        assert F.adaptive_avg_pool2d(x.cfloat(), 1).is_complex()


def test_export_and_pickling_are_unchanged():
    model, x = network(), normal(1, 2, 14, 14)

    def forms():
        return (
            torch.export.export(model, (x,)).graph_module.code,
            str(torch.jit.trace(model, x).inlined_graph).count("aten::"),
            pickle.dumps(model),
        )

    before = forms()
    with millpond.enabled():
        assert forms() == before


def test_under_inductor_with_a_pass_of_the_users(device):
    graphs = []
    model, x = (
        nn.Sequential(nn.Tanh(), nn.ReLU(), nn.MaxPool2d(3, 2), nn.AvgPool2d(2)),
        normal(2, 2, 14, 14).to(device).requires_grad_(),
    )
    expected = evaluate(model, x)
    millpond.reset_stats()
    with config.patch(pre_grad_custom_pass=graphs.append), millpond.enabled():
        torch.testing.assert_close(evaluate(torch.compile(model), x), expected)
    assert millpond.stats().launched == 4
    assert len(graphs) == 1


def shares_its_relu(x):
    y = x + 1
    row = y[0]
    return F.max_pool2d(y.relu_(), 2), row * 2


@pytest.mark.parametrize(
    ("fn", "relus_left"),
    [
        (lambda x: F.max_pool2d(F.relu(x - 1, inplace=True), 3, 2, 1), 0),
        (lambda x: F.max_pool2d(torch.relu(x - 1), 6), 0),
        (lambda x: F.max_pool2d(torch.relu(x - 1), 2, return_indices=True), 1),
        (shares_its_relu, 1),
    ],
)
def test_a_max_pool_takes_a_relu_that_nothing_else_sees(fn, relus_left):
    def with_the_pass_alone(module, _):
        TakePools(None)(module.graph)
        module.recompile()
        assert sum("relu" in node.name for node in module.graph.nodes) == relus_left
        return module

    x = normal(2, 2, 6, 6, grad=True)
    torch.testing.assert_close(evaluate(torch.compile(fn, backend=with_the_pass_alone), x), evaluate(fn, x))


def test_onnx_export_is_unchanged():
    def exported():
        program = torch.onnx.export(network()[:3].eval(), (normal(1, 2, 14, 14),), optimize=False, verbose=False)
        return [(node.op_type, str(node.attributes)) for node in program.model.graph]

    before = exported()
    with millpond.enabled():
        assert exported() == before


def test_remembered_calls_still_notice_what_watches_them():
    x = normal(2, 6, 6)
    with millpond.enabled():
        for pool in (F.avg_pool2d, millpond.avg_pool2d):
            expected = pool(x, 2)
            assert pool(x.clone().requires_grad_(), 2).requires_grad
            assert "pool" in make_fx(lambda x, pool: pool(x, 2))(x, pool).code
            assert torch.equal(torch.vmap(pool, in_dims=(0, None))(x[None], 2)[0], expected)
            with forward_ad.dual_level():
                assert torch.equal(forward_ad.unpack_dual(pool(forward_ad.make_dual(x, x), 2)).tangent, expected)
            assert torch.equal(pool(torch._neg_view(x), 2), -expected)
            assert pool(x.to("meta"), 2).is_meta


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA device")
def test_deterministic_training_streams_and_graphs_on_cuda():
    x = normal(2, 3, 9, 9, 9).cuda().requires_grad_()

    def step():
        return torch.autograd.grad(F.adaptive_avg_pool3d(F.max_pool3d(x, 3, 2), 3).square().sum(), x)[0]

    image = torch.randn(4, 300, 300, device="cuda")

    def unpooled():
        return F.max_unpool2d(*F.max_pool2d(image, 3, return_indices=True), 3)

    expected = step()
    with millpond.enabled():
        torch.use_deterministic_algorithms(True)
        try:
            results = []
            for stream in (torch.cuda.Stream(), torch.cuda.Stream()):
                stream.wait_stream(torch.cuda.current_stream())
                with torch.cuda.stream(stream):
                    results.append(step())
        finally:
            torch.use_deterministic_algorithms(False)
        torch.cuda.synchronize()
        for _ in range(3):
            unpooled()
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = unpooled()
        graph.replay()
    torch.testing.assert_close(results, [expected] * 2)
    torch.testing.assert_close(captured, unpooled())


def train_distributed():
    import torch.distributed as dist
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor, init_device_mesh

    dist.init_process_group("gloo")
    rank = dist.get_rank()
    mesh, x, plain = init_device_mesh("cpu", (2,)), normal(4, 2, 14, 14), network()
    plain(x).sum().backward()
    pooled = F.max_pool2d(x, 2)
    millpond.enable()
    for wrap in (nn.parallel.DistributedDataParallel, lambda model: fully_shard(model, mesh=mesh)):
        model = network()
        wrapped = wrap(model)
        wrapped(x.chunk(2)[rank]).sum().backward()
        gradient = model[0].weight.grad
        torch.testing.assert_close(2 * getattr(gradient, "full_tensor", gradient.clone)(), plain[0].weight.grad)
    millpond.reset_stats()
    # Older versions cannot shard a max pool, with or without millpond.
    for axis in (0, 1) if torch.__version__ >= "2.14" else ():
        torch.testing.assert_close(F.max_pool2d(distribute_tensor(x, mesh, [Shard(axis)]), 2).full_tensor(), pooled)
    print(millpond.stats().launched)
    dist.destroy_process_group()


def test_two_processes_under_torchrun_share_a_cold_cache(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = ["-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={port}"]
    environment = os.environ | {"MILLPOND_CACHE_DIR": str(tmp_path / "cache"), "GLOO_SOCKET_IFNAME": "lo"}
    printed = subprocess.check_output([sys.executable, *torchrun, __file__], env=environment, text=True)
    assert "".join(printed.split()) == ("22" if torch.__version__ >= "2.14" else "00")


if __name__ == "__main__":
    train_distributed()
