import argparse
import importlib
import importlib.util
from pathlib import Path


def main() -> None:
    parser = argparse.ArgumentParser("python -m millpond", description="Without a command, runs the demo.")
    commands = parser.add_subparsers(dest="command")
    commands.add_parser("info", help="show versions, targets and the cache")
    bench = commands.add_parser("bench", help="time millpond beside eager PyTorch, Inductor and a copy")
    bench.add_argument("--device", choices=("cpu", "cuda"), help="default: cuda if there is one")
    bench.add_argument("--only", default="", metavar="REGEX", help="time only the rows whose name matches")
    bench.add_argument("--no-inductor", action="store_true", help="leave out Inductor, which compiles slowly")
    bench.add_argument("--json", type=Path, default=Path("millpond-bench.json"), metavar="FILE")
    bench.add_argument("--chart", type=Path, default=Path("millpond-bench.svg"), metavar="FILE")
    settings = vars(parser.parse_args())
    command = settings.pop("command") or ("demo" if importlib.util.find_spec("torch") else "numpy_demo")
    if command == "bench" and not all(map(importlib.util.find_spec, ("torch", "tqdm", "matplotlib"))):
        parser.error('bench needs torch, tqdm and matplotlib: pip install "millpond[bench]"')
    importlib.import_module(f"millpond._commands.{command}").main(**settings)


if __name__ == "__main__":
    main()
