import signal
import textwrap
from concurrent.futures import ThreadPoolExecutor

import processes
import pytest
import torch
import torch.nn.functional as F
from targets import normal

import millpond

POOL_AND_COUNT = """
    import numpy as np, millpond
    x = np.arange(64.0).reshape(8, 8)
    assert [millpond.max_pool2d(x, k)[0, 0] for k in (2, 3, 4)] == [9, 18, 27]
    print(millpond.stats().compiled)
"""


def test_eight_threads_compile_and_run_at_once():
    x = normal(4, 8, 50, 51)

    def work(i):
        return all(torch.equal(millpond.max_pool2d(x, k, 1), F.max_pool2d(x, k, 1)) for k in (2 + i, 3 + i, 2 + i))

    with ThreadPoolExecutor(8) as threads:
        assert all(threads.map(work, range(8)))


def pool_in_worker(batch):
    return millpond.avg_pool2d(millpond.max_pool2d(batch[0], 2), 5, 2)


def test_a_forked_loader_keeps_working():
    x = normal(8, 200, 200)
    millpond.max_pool2d(x, 2)
    loader = torch.utils.data.DataLoader(
        [x, x], num_workers=1, collate_fn=pool_in_worker, multiprocessing_context="fork", timeout=60
    )
    for y in loader:
        torch.testing.assert_close(y, F.avg_pool2d(F.max_pool2d(x, 2), 5, 2))


def test_a_forked_numpy_process_keeps_working():
    code = """
        import multiprocessing, numpy as np, millpond
        def total(k): return int(millpond.max_pool2d(np.ones((2000, 2000), np.float32), k).sum())
        total(2)
        with multiprocessing.get_context("fork").Pool(1) as pool: print(pool.map_async(total, [2, 4]).get(60))
    """
    assert processes.run(code) == "[1000000, 250000]"


def test_processes_share_a_cache_and_survive_damage_to_it(tmp_path):
    cache = {"MILLPOND_CACHE_DIR": str(tmp_path)}
    racers = [processes.start(POOL_AND_COUNT, **cache) for _ in range(8)]
    assert sum(int(processes.output_of(racer)) for racer in racers) >= 3
    assert processes.run(POOL_AND_COUNT, **cache) == "0"
    first, second, _ = (path for path in tmp_path.rglob("*") if path.is_file())
    first.write_bytes(first.read_bytes()[:100])
    second.write_bytes(second.read_bytes()[:-1] + b"\1")
    assert processes.run(POOL_AND_COUNT, **cache) == "2"


def test_a_process_killed_while_it_writes_leaves_a_sound_cache(tmp_path):
    # Past its limit on the size of a file, a process gets a signal, in the middle of an entry.
    dies = """
    import resource, signal
    signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))"""
    victim = processes.start(dies + POOL_AND_COUNT, MILLPOND_CACHE_DIR=str(tmp_path))
    assert victim.wait() == -signal.SIGXFSZ
    assert [path.stat().st_size for path in tmp_path.rglob("*") if path.is_file()] == [64]
    assert [processes.run(POOL_AND_COUNT, MILLPOND_CACHE_DIR=str(tmp_path)) for _ in range(2)] == ["3", "0"]


def test_kernels_of_another_instruction_set_are_not_reused(tmp_path):
    assert [
        processes.run(POOL_AND_COUNT, MILLPOND_CACHE_DIR=str(tmp_path), MILLPOND_CPU=cpu) for cpu in ("sse4", "avx2")
    ] == ["3", "3"]


def test_a_cache_that_cannot_be_written(tmp_path):
    (tmp_path / "file").touch()
    assert processes.run(POOL_AND_COUNT, MILLPOND_CACHE_DIR=str(tmp_path / "file" / "cache")) == "3"
    full = "\n    import resource; resource.setrlimit(resource.RLIMIT_FSIZE, (64, 64))"
    assert processes.run(full + POOL_AND_COUNT, MILLPOND_CACHE_DIR=str(tmp_path)) == "3"


def test_running_out_of_memory_is_an_exception(device):
    x = normal(1, 4, 4).to(device)
    # At least the second of these meets a symbolic plan.
    for size in (1 << 23, 1 << 22):
        with pytest.raises((RuntimeError, MemoryError), match="llocate"):
            millpond.adaptive_avg_pool2d(x, size)
    torch.testing.assert_close(millpond.adaptive_avg_pool2d(x, 3), F.adaptive_avg_pool2d(x, 3))


@pytest.mark.parametrize("other", ["import triton", "import numba; assert numba.njit(lambda: 7)() == 7"])
@pytest.mark.parametrize("order", ["{other}\n{ours}", "{ours}\n{other}\nmillpond.max_pool2d(x, 5)"])
def test_beside_another_llvm(other, order, tmp_path):
    code = order.format(other=other, ours=textwrap.dedent(POOL_AND_COUNT))
    assert processes.run(code, MILLPOND_CACHE_DIR=str(tmp_path)) == "3"


def test_importing_leaves_pytorch_and_numpy_alone():
    assert processes.run("import sys, millpond; print({'torch', 'numpy'} & set(sys.modules))") == "set()"


def test_memory_levels_off():
    code = """
        import resource, numpy as np, millpond
        image, peaks = np.zeros((60, 60), np.float32), []
        for turn in range(50):
            for i in range(2000): millpond.max_pool2d(image[: 3 + i % 50, : 3 + i // 50].copy(), 3)
            peaks.append(resource.getrusage(resource.RUSAGE_SELF).ru_maxrss)
        print(peaks[-1] - peaks[1])
    """
    assert int(processes.run(code)) < 2000
