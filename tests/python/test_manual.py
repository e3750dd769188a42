"""What the manual shows, run as a user would."""

import json
import os
import re
import subprocess
import sys
from pathlib import Path

import processes
import pytest

ROOT = Path(__file__).parents[2]
PAGES = [page for page in [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))] if "```python" in page.read_text()]


def command(*words, **settings):
    return subprocess.run([*map(str, words)], check=True, text=True, stdout=subprocess.PIPE, **settings).stdout


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_python_examples(page):
    blocks = re.findall(r"```python\n(.*?)```", page.read_text(), re.DOTALL)
    assert processes.run("\n".join([*blocks, "print('ran')"])).endswith("ran")


@pytest.mark.skipif("MILLPOND_PREFIX" not in os.environ, reason="make test installs the C++ library")
def test_the_cpp_example_builds_against_the_installed_package(tmp_path):
    command(
        "cmake", "-S", ROOT / "examples/cpp", "-B", tmp_path, f"-DCMAKE_PREFIX_PATH={os.environ['MILLPOND_PREFIX']}"
    )
    command("cmake", "--build", tmp_path)
    assert command(tmp_path / "example").splitlines() == ["5 7 13 15", "5 9 21 25", "9 13 17 21"]


def test_info():
    assert re.search(r"^opencl +0: ", command(sys.executable, "-m", "millpond", "info"), re.MULTILINE)


def test_the_demo_without_pytorch():
    code = "import sys, runpy; sys.modules['torch'] = None; runpy.run_module('millpond', run_name='__main__')"
    assert "match NumPy's" in processes.run(code)


def test_bench(tmp_path):
    command(
        sys.executable, "-m", "millpond", "bench", "--only", "global avg/nchw.*forward", "--no-inductor", cwd=tmp_path
    )
    (row,) = json.loads((tmp_path / "millpond-bench.json").read_text())["seconds"].values()
    assert set(row) == {"eager", "millpond", "copy"}
    assert "<svg" in (tmp_path / "millpond-bench.svg").read_text()


def test_a_build_without_llvm_says_what_to_install(tmp_path):
    configure = ["cmake", "-S", ROOT, "-B", tmp_path, "-DCMAKE_DISABLE_FIND_PACKAGE_LLVM=ON"]
    result = subprocess.run(configure, text=True, capture_output=True, check=False)
    assert result.returncode != 0
    assert re.search(r"needs LLVM 19.*sudo apt-get install .*llvm-19-dev", result.stderr, re.DOTALL)


def test_nvrtc_is_found_without_pytorch():
    code = """
        from millpond import _arrays, _core
        _arrays._load_nvrtc()
        print(_core.compile_cuda('extern "C" __global__ void nothing() {}', 80)[1:4].decode())
    """
    assert processes.run(code) == "ELF"
