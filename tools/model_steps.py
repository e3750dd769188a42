"""Times a training step of whole models in each way of using millpond, and checks that no pool is left to PyTorch.

    python tools/model_steps.py [--device cuda] [--only REGEX] [--ways WAY ...] [--pretrained]

Needs timm and torchvision. `--pretrained` instead compares the logits of timm/resnet18.a1_in1k with eager's.
"""

import argparse
import contextlib
import itertools
import re

import timm
import torch
import torchvision
from torch import nn

import millpond
from millpond._commands.timing import medians


def stack(rank, widths, kernel, pool):
    convolution, norm = getattr(nn, f"Conv{rank}d"), getattr(nn, f"BatchNorm{rank}d")
    layers = []
    for inputs, outputs in itertools.pairwise(widths):
        layers += [convolution(inputs, outputs, kernel, padding="same"), norm(outputs), nn.ReLU(), pool]
    return nn.Sequential(*layers, getattr(nn, f"AdaptiveAvgPool{rank}d")(2), nn.Flatten())


MODELS = {
    "resnet18": ((3, 224, 224), torchvision.models.resnet18),
    "squeezenet1_1": ((3, 224, 224), torchvision.models.squeezenet1_1),
    "googlenet": ((3, 224, 224), lambda: torchvision.models.googlenet(aux_logits=False, init_weights=False)),
    "densenet121": ((3, 224, 224), torchvision.models.densenet121),
    "inception_v3": ((3, 299, 299), lambda: timm.create_model("inception_v3")),
    "poolformer_s12": ((3, 224, 224), lambda: timm.create_model("poolformer_s12")),
    "video_3d": ((3, 16, 56, 56), lambda: stack(3, [3, 32, 64, 128], 3, nn.MaxPool3d(3, 2, 1))),
    "audio_1d": ((1, 16000), lambda: stack(1, [1, 64, 64, 128, 256], 5, nn.MaxPool1d(4))),
}
# The backend, and whether millpond is enabled.
WAYS = {
    "eager": (None, False),
    "enabled": (None, True),
    "backend": ("millpond", False),
    "inductor": ("inductor", False),
    "inductor+enabled": ("inductor", True),
}


def runner(model, way):
    backend, is_enabled = WAYS[way]

    def forward(x):
        return model(x)

    # Dynamo would otherwise give both of Inductor's ways the same code.
    forward.__code__ = forward.__code__.replace(co_name=way)
    run = torch.compile(forward, backend=backend, dynamic=False) if backend else forward
    return run, millpond.enabled if is_enabled else contextlib.nullcontext


def training_step(name, way, device):
    shape, build = MODELS[name]
    layout = {3: torch.channels_last, 4: torch.channels_last_3d}.get(len(shape), torch.contiguous_format)
    model = build().to(device, memory_format=layout)
    x = torch.randn(128 if device == "cuda" else 4, *shape, device=device).to(memory_format=layout)
    run, context = runner(model, way)

    def step():
        with torch.autocast("cuda", torch.bfloat16, enabled=x.is_cuda):
            loss = run(x).float().square().mean()
        return torch.autograd.grad(loss, [*model.parameters()])

    millpond.reset_stats()
    with context():
        assert all(gradient.isfinite().all() for gradient in step())
    assert not [op for op in millpond.stats().fallbacks if "pool" in op]
    return step, context, millpond.stats().launched


def measure(step, context, device):
    """Milliseconds on the host's clock, and on CUDA the megabytes that the step adds at its peak."""

    def finished():
        step()
        torch.get_device_module(device).synchronize()

    with context():
        milliseconds = 1e3 * medians({"step": finished}, budget=0.4)["step"]
        if device != "cuda":
            return f"{milliseconds:.1f} ms"
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        finished()
    return f"{milliseconds:.1f} ms, {(torch.cuda.max_memory_allocated() - before) / 2**20:.0f} MB"


def compare_pretrained(ways, device):
    model = timm.create_model("resnet18.a1_in1k", pretrained=True).to(device).eval()
    x = torch.randn(4, 3, 224, 224, device=device)
    expected = model(x)
    for way in ways:
        run, context = runner(model, way)
        millpond.reset_stats()
        with context():
            logits = run(x)
        torch.testing.assert_close(logits, expected, rtol=1e-4, atol=1e-4)
        print(f"{way:17} {millpond.stats().launched} launches, logits within {(logits - expected).abs().max():.1e}")


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--device", default="cpu", choices=("cpu", "cuda"))
    parser.add_argument("--only", default="")
    parser.add_argument("--ways", nargs="+", default=[*WAYS], choices=WAYS)
    parser.add_argument("--pretrained", action="store_true")
    args = parser.parse_args()
    if args.pretrained:
        return compare_pretrained(args.ways, args.device)
    for name in (name for name in MODELS if re.search(args.only, name)):
        for way in args.ways:
            step, context, launches = training_step(name, way, args.device)
            print(f"{name:15} {way:17} {launches:3} launches, {measure(step, context, args.device)}", flush=True)


if __name__ == "__main__":
    main()
