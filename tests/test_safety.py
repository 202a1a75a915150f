"""dnnops under strain: odd processes, interrupts, a hostile cache directory, and too little memory."""

import os
import shutil
import signal
import stat
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.test_process import POOL, ROOT, python

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="uses Linux's limits and signals")
RESIDENT = "def resident(): return int(open('/proc/self/statm').read().split()[1]) * 4096\n"


@pytest.mark.parametrize(("side", "offset"), [("start", -4), ("end", 4)])
def test_a_kernel_that_strays_by_one_cell_hits_the_guard(side, offset):
    script = f"""
import ctypes, numpy as np, dnnops
from tests.guards import guarded_bytes
cells = guarded_bytes(400, "{side}")
print(dnnops.eltwise(cells.view("int32"), "abs").sum(), flush=True)
dnnops.eltwise(np.frombuffer((ctypes.c_int * 100).from_address(cells.ctypes.data + {offset}), "int32"), "abs")
"""
    done = subprocess.run([sys.executable, "-c", script], cwd=ROOT, capture_output=True, text=True, check=False)
    assert (done.stdout, done.returncode) == ("100\n", -signal.SIGSEGV)


def test_more_threads_than_cores():
    python("-c", "import os; os.sched_setaffinity(0, [min(os.sched_getaffinity(0))])" + POOL, DNNOPS_NUM_THREADS="32")


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_data_loader_workers(method, tmp_path):
    script = f"""{POOL}
import torch
def collate(rows):
    return dnnops.pool(torch.stack(rows), 2)
if __name__ == "__main__":
    rows = torch.from_numpy(x)
    collate(list(rows))
    loader = torch.utils.data.DataLoader(rows, collate_fn=collate, num_workers=2, multiprocessing_context="{method}")
    assert (torch.cat(list(loader)) == rows[..., 1::2, 1::2]).all()
"""
    (path := tmp_path / "load.py").write_text(script)
    python(path, PYTHONPATH=str(ROOT))


def test_interrupts_leave_it_usable():
    script = """
import signal
signal.signal(signal.SIGALRM, signal.default_int_handler)
for delay in range(1, 300):
    try:
        signal.setitimer(signal.ITIMER_REAL, delay * 1e-5)
        for width in range(4000):
            dnnops.pool(x[..., : 128 - (delay + width) % 40, :], 2)
    except KeyboardInterrupt:
        check()
"""
    # The first process fills the disk cache, so that the second is stopped in dnnops's code and not in numba's.
    python("-c", POOL + "for height in range(89, 129): dnnops.pool(x[..., :height, :], 2)")
    python("-c", POOL + script)


@pytest.mark.parametrize("home", ["/proc/self", "/proc/missing"], ids=["read-only", "missing"])
def test_a_home_that_cannot_hold_the_cache(home):
    python("-c", POOL + "assert 'numba' in sys.modules", HOME=home, XDG_CACHE_HOME="", DNNOPS_CACHE_DIR="")


def test_an_upgrade_another_processor_or_another_user_only_recompiles(tmp_path):
    def compiles(before="", **environment):
        script = before + POOL + "print('numba' in sys.modules)"
        return python("-c", script, DNNOPS_CACHE_DIR=str(tmp_path / "cache"), **environment) == "True"

    copy = shutil.copytree(ROOT / "dnnops", tmp_path / "newer" / "dnnops")
    with (copy / "kernels" / "reducers.py").open("a") as source:
        source.write("# changed\n")
    assert compiles()
    assert compiles(f"import sys; sys.path.insert(0, {str(copy.parent)!r})")
    assert compiles("import importlib.metadata as m; m.version = lambda name: '99'")
    assert compiles(NUMBA_CPU_NAME="generic")
    assert not compiles()
    assert compiles("import os; os.geteuid = lambda: os.getuid() + 1")


def test_it_exits_cleanly_with_calls_under_way():
    script = """
import atexit, threading
def call_forever():
    while True:
        dnnops.pool(x, 2)
atexit.register(check)
for _ in range(3):
    threading.Thread(target=call_forever, daemon=True).start()
"""
    environment = os.environ | {"DNNOPS_NUM_THREADS": "3"}
    for _ in range(5):
        done = subprocess.run(
            [sys.executable, "-c", POOL + script], capture_output=True, env=environment, timeout=60, check=True
        )
        assert not done.stderr


def test_eight_processes_start_cold_together_on_a_private_cache(tmp_path):
    cache = tmp_path / "cache"
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda _: python("-c", POOL, DNNOPS_CACHE_DIR=str(cache)), range(8)))
    python("-c", POOL + "assert 'numba' not in sys.modules", DNNOPS_CACHE_DIR=str(cache))
    assert not any(stat.S_IMODE(path.stat().st_mode) & 0o077 for path in (cache, *cache.iterdir()))


def test_absurd_sizes_are_refused_quickly_and_leave_it_usable():
    script = """
import resource, pytest
resource.setrlimit(resource.RLIMIT_AS, (8 << 30, 8 << 30))
resource.setrlimit(resource.RLIMIT_CPU, (60, 60))
wide = np.broadcast_to(np.float32(1), (10**6, 10**6))
for call in [
    lambda: dnnops.resize(x, (10**7, 10**7)),
    lambda: dnnops.adaptive_pool(x, 10**7),
    lambda: dnnops.pool(x, 2, padding=10**9),
    lambda: dnnops.conv(x, np.ones((4, 8, 3, 3)), padding=10**7),
    lambda: dnnops.conv_transpose(x, np.ones((8, 4, 3, 3)), stride=10**6),
    lambda: dnnops.matmul(wide[:, :1], wide[:1]),
    lambda: dnnops.softmax(wide),
    lambda: dnnops.compile(lambda x: x + 1)(wide),
]:
    with pytest.raises((MemoryError, ValueError)):
        call()
    check()
"""
    python("-c", POOL + script)


def test_memory_stays_flat():
    script = """
def churn(first):
    for _ in range(500_000):
        dnnops.pool(small, 2)
    for size in range(first, first + 5000):
        dnnops.eltwise(flat[:size], "relu")
    return resident()
small, flat = x[:1, :1, :4, :4].copy(), x.reshape(-1)
before = churn(100)
assert churn(5100) - before < 4 << 20
"""
    python("-c", POOL + RESIDENT + script)
