"""How time and peak memory grow when one axis grows tenfold, over how the job grows. Linear growth is 1."""

import argparse
import functools
import tracemalloc
from dataclasses import replace

import torch

from benchmarks import report, runners, ways, workloads
from dnnops.interop import host_memory

GROWTH = 10


def grown(case, axis):
    return replace(case, shape=tuple(size * GROWTH if place == axis else size for place, size in enumerate(case.shape)))


def measured(case, device):
    """Microseconds, and the peak of the bytes that a call allocates."""
    way = ways.Way("numpy" if device == "cpu" else "torch", "functional")
    run = ways.with_dnnops(case, *runners.data(case, device), way)
    finish = torch.cuda.synchronize if device == "cuda" else lambda: None
    time = min(report.microseconds(run, 0.02, finish) for _ in range(3))
    if device == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        run()
        return time, torch.cuda.max_memory_allocated() - before
    host_memory._spares.clear()
    vars(host_memory._thread).clear()
    tracemalloc.start()
    run()
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    return time, peak


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", default="cpu")
    measure = functools.partial(measured, device=parser.parse_args().device)
    # Even the smaller size is beyond the caches, which would otherwise flatter it.
    for case in workloads.suite("large", scale=4):
        small = measure(case)
        for axis in {0, 2 * (len(case.shape) == 4)}:
            time, memory = (
                large / base / GROWTH for large, base in zip(measure(grown(case, axis)), small, strict=True)
            )
            time /= GROWTH if case.op == "attention" and axis else 1  # each query meets each key
            print(f"{case!s:48}axis {axis}  time {time:5.2f}  memory {memory:5.2f}", flush=True)


if __name__ == "__main__":
    with torch.no_grad():
        main()
