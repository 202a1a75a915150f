"""dnnops as a guest in a process: threads, fork, the disk cache, imports, and other processors."""

import os
import platform
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest

import dnnops
from dnnops import settings

ROOT = Path(__file__).parents[1]
POOL = """
import sys, numpy as np, dnnops
x = np.arange(2 * 8 * 128 * 128, dtype=np.float32).reshape(2, 8, 128, 128)
def check():
    assert (dnnops.pool(x, 2) == x[..., 1::2, 1::2]).all()
check()
"""


def python(*arguments, **environment):
    done = subprocess.run(
        [sys.executable, *arguments],
        cwd=ROOT,
        env=os.environ | environment,
        capture_output=True,
        text=True,
        timeout=400,
    )
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-3000:]
    return done.stdout.strip()


def workload():
    rng = np.random.default_rng(0)
    x, sequence = rng.standard_normal((3, 17, 70, 90), np.float32), rng.standard_normal((20, 7, 40), np.float32)
    cell = dnnops.LSTMWeights(rng.standard_normal((800, 40)) / 9, rng.standard_normal((800, 200)) / 9)
    return lambda: [
        dnnops.pool(x, 3, mode="avg", stride=1),
        dnnops.global_pool(x, mode="avg"),
        dnnops.lrn(x, 5),
        dnnops.lstm(sequence, cell)[0],
        dnnops.lstm(sequence[:, :1], cell)[0],
    ]


def test_the_same_bits_for_any_thread_count_and_from_many_callers(monkeypatch):
    monkeypatch.setattr(settings, "_threads", None)
    run = workload()
    dnnops.set_num_threads(1)
    expected = run()
    for count in (2, 5):
        dnnops.set_num_threads(count)
        assert dnnops.get_num_threads() == count
        with ThreadPoolExecutor(8) as callers:
            for results in [run(), *callers.map(lambda _: run(), range(24))]:
                assert all(map(np.array_equal, results, expected))


def test_fork_after_use():
    python(
        "-c",
        POOL + "import os\nchild = os.fork()\ncheck()\nos._exit(0 if not child else os.waitpid(child, 0)[1] != 0)",
        DNNOPS_NUM_THREADS="3",
    )


def test_pytorchs_threads_are_borrowed_but_not_after_a_fork():
    script = """
import os, torch
torch.set_num_threads(3)
x = torch.tensor(x).relu()
def check():
    assert (dnnops.pool(x, 2).numpy() == x.numpy()[..., 1::2, 1::2]).all() and torch.get_num_threads() == 3
check()
child = os.fork()
check()
os._exit(0 if not child else os.waitpid(child, 0)[1] != 0)
"""
    python("-c", POOL + script, DNNOPS_NUM_THREADS="2")


def test_a_warm_process_needs_no_compiler_and_a_damaged_cache_rebuilds(tmp_path):
    script, cache = POOL + "print('numba' in sys.modules, 'torch' in sys.modules)", {"DNNOPS_CACHE_DIR": str(tmp_path)}
    assert python("-c", script, **cache) == "True False"
    assert python("-c", script, **cache) == "False False"
    for path in tmp_path.iterdir():
        path.write_bytes(path.read_bytes()[:-9])
    assert python("-c", script, **cache) == "True False"


def test_importing_loads_no_compiler_or_framework():
    script = "import sys, dnnops.functional; print(sorted({'numba', 'llvmlite', 'torch', 'cuda'} & set(sys.modules)))"
    assert python("-c", script) == "[]"


@pytest.mark.skipif(platform.machine() != "x86_64", reason="these are x86 processors")
@pytest.mark.parametrize(
    ("processor", "features", "selection"),
    [
        ("haswell", "+avx2,+fma,+f16c", "cpu and not (test_sizes or other_layouts) or sum_of_millions"),
        ("generic", "", "cpu and (every_dtype and float16 or test_arm_options)"),
    ],
    ids=["avx2", "sse2"],
)
def test_narrower_vectors(processor, features, selection):
    files = [f"tests/test_{name}.py" for name in ("operators", "lstm", "known_faults", "memory_bound", "accuracy")]
    python(
        "-m",
        "pytest",
        "-qx",
        *files,
        "-k",
        selection,
        NUMBA_CPU_NAME=processor,
        NUMBA_CPU_FEATURES=features,
    )
