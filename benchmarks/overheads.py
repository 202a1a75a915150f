"""What a call costs besides its arithmetic: tiny calls against PyTorch's, start-up, and calls mixed with PyTorch's."""

import argparse
import os
import subprocess
import sys
import tempfile

import torch

import dnnops
from benchmarks import report, runners, ways
from benchmarks.workloads import Case, lstm, window

SHAPE = (1, 4, 8, 8)
TINY = [
    window("max", SHAPE, 2, 2, 0),
    window("avg", SHAPE, 2, 2, 0),
    Case("lrn", SHAPE, {"k": 3}),
    Case("prelu", SHAPE),
    window("conv", SHAPE, 3),
    lstm(2, 1, 8, 8),
    Case("softmax", SHAPE, {"axis": 1}),
    Case("layer_norm", SHAPE),
    Case("resize", SHAPE, {"mode": "bilinear", "x": 2}),
    Case("add", SHAPE),
]
START_UP = """
import time, numpy, {library} as xp
x = xp.ones((2, 16, 32, 32), "float32")
float(x.sum())
start = time.perf_counter()
import dnnops
imported = time.perf_counter()
{call}
print(imported - start, time.perf_counter() - imported)
"""
FIRST_CALLS = {
    "pool": "dnnops.pool(x, 3)",
    "group_norm": "dnnops.group_norm(x, 4)",
    "lstm": "dnnops.lstm(x[0], dnnops.LSTMWeights(numpy.ones((512, 32)), numpy.ones((512, 128))))",
}


def best(run, finish=lambda: None):
    return min(report.microseconds(run, 0.005, finish) for _ in range(7))


def tiny_calls(device, library):
    finish = torch.cuda.synchronize if device == "cuda" else lambda: None
    print(f"{'tiny call, us':32}{'PyTorch':>9}{'tensors':>9}{library.__name__:>9}")
    for case in TINY:
        data = runners.data(case, device)
        runs = (
            runners.with_torch(case, *data),
            ways.with_dnnops(case, *data),
            ways.with_dnnops(case, *data, ways.Way(library.__name__, "functional")),
        )
        print(f"{case!s:32}" + "".join(f"{best(run, finish):9.1f}" for run in runs))


def against_the_array_library(device, xp):
    x, finish = xp.ones(SHAPE, "float32"), torch.cuda.synchronize if device == "cuda" else lambda: None
    for name, theirs, ours in [
        ("exp", lambda: xp.exp(x), lambda: dnnops.eltwise(x, "exp")),
        ("add", lambda: x + x, lambda: dnnops.binary(x, x, "add")),
        ("sum", lambda: x.sum(1), lambda: dnnops.reduce(x, "sum", 1)),
        ("concat", lambda: xp.concatenate([x, x]), lambda: dnnops.concat([x, x])),
    ]:
        print(f"tiny {name}: {best(theirs, finish):.1f} us in {xp.__name__}, {best(ours, finish):.1f} us in dnnops")


def start_up(library):
    for name, call in FIRST_CALLS.items():
        with tempfile.TemporaryDirectory() as cache:
            command = [sys.executable, "-c", START_UP.format(library=library.__name__, call=call)]
            outputs = [subprocess.check_output(command, env=os.environ | {"DNNOPS_CACHE_DIR": cache}) for _ in range(2)]
        (_, cold), (imported, warm) = (map(float, output.split()) for output in outputs)
        print(f"{name}: import {imported:.3f} s, first call {cold:.2f} s cold and {warm:.2f} s from the cache")


def mixed_with_pytorch():
    """PyTorch's workers spin for a while after each of its operators, on the cores that ours need."""
    other = torch.randn(256, 1024)
    for case in window("max", (2, 64, 56, 56), 3), window("conv", (8, 144, 56, 56), 3), lstm(100, 1, 256, 256):
        data = runners.data(case)
        ours, theirs = ways.with_dnnops(case, *data), runners.with_torch(case, *data)
        mixed = [best(lambda run=run: (other.relu(), run())) - best(other.relu) for run in (ours, theirs)]
        print(
            f"{case}: {best(ours):.0f} us alone, {mixed[0]:.0f} us between PyTorch's calls; PyTorch {mixed[1]:.0f} us"
        )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    device = parser.parse_args().device
    library = __import__("numpy" if device == "cpu" else "cupy")
    tiny_calls(device, library)
    against_the_array_library(device, library)
    start_up(library)
    if device == "cpu":
        mixed_with_pytorch()


if __name__ == "__main__":
    with torch.no_grad():
        main()
