"""Trains a small network through the backend, checks it against eager, and times a few pools."""

import copy
from typing import Any

import torch
import torch.nn.functional as F
from torch import nn

from .._stats import reset_stats, stats
from .timing import medians
from .workloads import WORKLOADS, step_of

STEPS = 20


def _stripes(count: int) -> tuple[torch.Tensor, torch.Tensor]:
    """Noisy images of stripes, and which of four directions each one's run in."""
    labels = torch.arange(count) % 4
    angle = (labels * torch.pi / 4).view(-1, 1, 1, 1)
    line = torch.arange(32.0)
    return (line * angle.cos() + line[:, None] * angle.sin()).sin() + torch.randn(count, 1, 32, 32) / 2, labels


def _train(model: Any, images: torch.Tensor, labels: torch.Tensor) -> list[float]:
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.8)
    losses = []
    for _ in range(STEPS):
        loss = F.cross_entropy(model(images), labels)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        losses.append(loss.item())
    return losses


def _compare_training(device: str) -> None:
    torch.manual_seed(0)
    images, labels = (t.to(device) for t in _stripes(64))
    model = nn.Sequential(
        *(nn.Conv2d(1, 8, 5), nn.ReLU(), nn.MaxPool2d(3, 2, 1)),
        *(nn.Conv2d(8, 16, 3), nn.ReLU(), nn.AvgPool2d(7, 1, 3), nn.AdaptiveMaxPool2d(2)),
        *(nn.Flatten(), nn.Linear(64, 4)),
    ).to(device)
    expected = _train(copy.deepcopy(model), images, labels)
    reset_stats()
    losses = _train(torch.compile(model, backend="millpond"), images, labels)
    torch.testing.assert_close(losses, expected, rtol=0.02, atol=0.002)
    print(f"Trained {STEPS} steps on {device}, with {stats().launched} kernel launches.")
    print(f"The loss went from {losses[0]:.3f} to {losses[-1]:.3f} (eager: {expected[0]:.3f} to {expected[-1]:.3f}).\n")


def _compare_times(device: str) -> None:
    print(f"{'forward and backward':24}{'eager':>11}{'millpond':>11}{'speedup':>9}")
    for name, workload in [*WORKLOADS.items()][:5]:
        x = workload.input(device).requires_grad_()
        gradient = torch.randn_like(workload.function(x))
        compiled = torch.compile(workload.function, backend="millpond", dynamic=False)
        steps = {"eager": step_of(workload.function, x, gradient), "ours": step_of(compiled, x, gradient)}
        torch.testing.assert_close(steps["ours"](), steps["eager"](), rtol=1e-4, atol=1e-4)
        eager, ours = medians(steps, device).values()
        print(f"{name:24}{eager * 1e3:9.2f}ms{ours * 1e3:9.2f}ms{eager / ours:8.1f}x")
    print("Values and gradients match eager's.\n")


def main() -> None:
    for device in ["cpu"] + ["cuda"] * torch.cuda.is_available():
        _compare_training(device)
        _compare_times(device)
