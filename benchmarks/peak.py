"""The CPU's float32 peak: independent chains of fused multiply-adds that touch no memory."""

import numpy as np

from dnnops.cpu.backend import CpuBackend
from dnnops.cpu.schedule import Schedule
from dnnops.kernels.language import Variables, fma, loop
from dnnops.planner.dtypes import float32
from dnnops.planner.plan import Fixed, Plan
from dnnops.planner.tensor import Tensor

CHAINS, TURNS = 12, 200_000


def chains(task, data, turns, lanes):
    factor = data.load(lanes)
    totals = Variables([factor + n for n in range(CHAINS)])
    for _ in loop(turns):
        totals.set([fma(factor, factor, total) for total in totals.get()])
    (data + lanes).store(sum(totals.get()))


def runner(threads):
    """A function to time, and the FLOPs in a call."""
    backend = CpuBackend(threads)
    lanes, plan = backend.machine.target.lanes(float32), Plan("peak", backend, 1)
    data = np.random.default_rng(0).random(2 * lanes, np.float32)
    plan.launch(chains, Tensor.dense(float32, data.shape), TURNS, Fixed(lanes), schedule=Schedule(threads, 1), cost=0)
    run = backend.bind(plan)
    return lambda: run(0, data.ctypes.data, 0), 2 * lanes * CHAINS * TURNS * threads
