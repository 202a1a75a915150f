"""How fast a device can copy and multiply, measured once with the package's own kernels."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from dataclasses import replace

import numpy as np

from dnnops.ops.matmul import multiply
from dnnops.planner import dtypes, maps
from dnnops.planner.dtypes import DType
from dnnops.planner.plan import Backend, Plan
from dnnops.planner.tensor import Tensor

MOST_BYTES = 1 << 27


def floor_us(backend: Backend, moved: int, flops: float, dtype: DType) -> float:
    """The least time for a call. A copy of about as many bytes sets the bandwidth, since that depends on the caches."""
    size = min(1 << max(moved.bit_length() - 2, 12), MOST_BYTES)
    arithmetic = flops and flops / flops_per_us(backend, dtype if dtype.is_float else dtypes.float32)
    return max(moved / bytes_per_us(backend, size), arithmetic)


@functools.cache
def bytes_per_us(backend: Backend, size: int) -> float:
    return 2 * size / _microseconds(backend, Tensor.dense(dtypes.float32, [size // 4]), 2, maps.copy)


@functools.cache
def flops_per_us(backend: Backend, dtype: DType) -> float:
    side = 768 if backend.name == "cpu" else 4096
    return 2 * side**3 / _microseconds(backend, Tensor.dense(dtype, [side, side]), 3, multiply)


def _microseconds(backend: Backend, like: Tensor, count: int, build: Callable[..., None]) -> float:
    plan = Plan("limit", backend, count)
    plan.scratch_limit += count * like.nbytes
    build(plan, *(replace(like, slot=slot) for slot in range(count)))
    values = like.dtype.encode(np.resize(np.linspace(-1, 1, 1009), like.size))
    buffers = [*(backend.upload(values) for _ in range(count)), backend.allocate(plan.scratch_bytes)]
    buffers += [backend.upload(packing.pack(None)) for _, packing in plan.packings]
    run, times = backend.bind(plan), []
    for _ in range(6):
        start = time.perf_counter()
        run(0, *(address for address, _ in buffers))
        backend.synchronize(0)
        times.append(time.perf_counter() - start)
    return min(times) * 1e6
