"""Times millpond beside eager, Inductor and a copy of the bytes that each row must move."""

import itertools
import json
import re
import statistics
from pathlib import Path

import torch
from matplotlib.figure import Figure
from tqdm import tqdm

from .. import _core
from .timing import medians
from .workloads import WORKLOADS, Workload, step_of

Times = dict[str, float]
VARIANTS = {"nchw/float32": (torch.float32, False), "nhwc/bfloat16": (torch.bfloat16, True)}
COLOURS = {"eager": "#b8b8b8", "inductor": "#6f7b88", "millpond": "#1f77b4"}


def _measure(workload: Workload, x: torch.Tensor, backends: list[str]) -> Times:
    torch._dynamo.reset()
    gradient = torch.randn_like(workload.function(x))
    functions = {"eager": workload.function} | {
        name: torch.compile(workload.function, backend=name, dynamic=False) for name in backends
    }
    steps = {name: step_of(function, x, gradient) for name, function in functions.items()}
    torch.testing.assert_close(steps["millpond"]()[0], steps["eager"]()[0], rtol=0.02, atol=0.02)
    source = torch.zeros((x.nbytes + gradient.nbytes) * (1 + x.requires_grad) // 8, device=x.device)
    target = torch.empty_like(source)
    # An elementwise op, since copy_ may take a DMA engine or streaming stores.
    return medians(steps | {"copy": lambda: torch.neg(source, out=target)}, x.device.type)


def speedup(times: Times) -> float:
    return min(seconds for name, seconds in times.items() if name not in ("millpond", "copy")) / times["millpond"]


def draw(rows: dict[str, Times], title: str, path: Path) -> None:
    figure = Figure(figsize=(8, 1.2 + 0.36 * len(rows)), layout="constrained")
    axes = figure.subplots()
    names = [name for name in COLOURS if name in next(iter(rows.values()))]
    for i, name in enumerate(names):
        shares = [100 * times["copy"] / times[name] for times in rows.values()]
        axes.barh([row + 0.27 * i for row in range(len(rows))], shares, 0.27, label=name, color=COLOURS[name])
    axes.set_yticks([row + 0.135 * (len(names) - 1) for row in range(len(rows))], [*rows])
    axes.set(xlabel="speed, as % of a memory copy's", title=title, ylim=(len(rows), -0.5))
    axes.spines[["top", "right"]].set_visible(False)
    figure.legend(loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(path, metadata={"Date": None} if path.suffix == ".svg" else None)


def _print_table(rows: dict[str, Times]) -> None:
    print(f"{'microseconds':44}", *(f"{name:>9}" for name in next(iter(rows.values()))), "  speedup")
    for name, times in rows.items():
        print(f"{name:44}", *(f"{seconds * 1e6:9.0f}" for seconds in times.values()), f"{speedup(times):8.1f}x")
    share = statistics.geometric_mean(times["copy"] / times["millpond"] for times in rows.values())
    lead = statistics.geometric_mean(map(speedup, rows.values()))
    print(f"Geometric mean: {lead:.1f}x the fastest peer, {share:.0%} of a copy's speed.")


def main(device: str | None, only: str, no_inductor: bool, **files: Path) -> None:
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    plan = [
        row for row in itertools.product(WORKLOADS, VARIANTS, ("forward", "train")) if re.search(only, "/".join(row))
    ]
    if not plan:
        raise SystemExit(f"No row matches {only!r}. Rows are named like 'max 9x9/nchw/float32/train'.")
    rows = {}
    for name, variant, mode in tqdm(plan, unit="row"):
        x = WORKLOADS[name].input(device, *VARIANTS[variant]).requires_grad_(mode == "train")
        rows[f"{name}/{variant}/{mode}"] = _measure(WORKLOADS[name], x, ["inductor"] * (not no_inductor) + ["millpond"])
    hardware = (
        torch.cuda.get_device_name()
        if device == "cuda"
        else f"{torch.get_num_threads()} threads of {_core.cpu_device().description}"
    )
    _print_table(rows)
    files["json"].write_text(json.dumps({"hardware": hardware, "torch": torch.__version__, "seconds": rows}, indent=1))
    draw(rows, hardware, files["chart"])
    print(f"Wrote {files['json']} and {files['chart']}.")
