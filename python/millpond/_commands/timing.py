import statistics
import time
from collections.abc import Callable, Mapping
from typing import Any

Step = Callable[[], Any]
MIN_ROUNDS, MAX_ROUNDS = 5, 50


def wall_seconds(step: Step) -> float:
    step()  # Brings back into the caches what the step before it pushed out.
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def gpu_seconds(step: Step) -> float:
    import torch

    repeats = 3
    start, end = torch.cuda.Event(enable_timing=True), torch.cuda.Event(enable_timing=True)
    torch.cuda._sleep(10_000_000)  # The host gets ahead, so that its time is not counted.
    start.record()
    for _ in range(repeats):
        step()
    end.record()
    end.synchronize()
    return start.elapsed_time(end) / 1e3 / repeats


def medians(steps: Mapping[str, Step], device: str = "cpu", budget: float = 0.5) -> dict[str, float]:
    """The steps take turns, so that a change in the machine's speed meets them all."""
    for step in steps.values():
        step()
    seconds = gpu_seconds if device == "cuda" else wall_seconds
    rounds: list[dict[str, float]] = []
    end = time.perf_counter() + budget
    while len(rounds) < MIN_ROUNDS or (len(rounds) < MAX_ROUNDS and time.perf_counter() < end):
        rounds.append({name: seconds(step) for name, step in steps.items()})
    return {name: statistics.median(times[name] for times in rounds) for name in steps}
