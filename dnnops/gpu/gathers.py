"""The CUDA kernel for resizing, on one axis or two."""

from __future__ import annotations

import functools
import math

from dnnops.gpu.schedule import Gpu, Nest, in_aligned_runs, launch_nest
from dnnops.kernels.gather import GatherJob, Taps, add_tap, store_sum, taps_of
from dnnops.kernels.geometry import ONE
from dnnops.kernels.language import Number, Pointer, Variables, minimum, typed, where
from dnnops.planner.dtypes import DType
from dnnops.planner.layout import ceil_div
from dnnops.planner.plan import Candidates, Fixed, Plan
from dnnops.planner.tensor import ALIGNMENT

PLANES = 8  # that a thread reads with one look at the tables


def candidates(gpu: Gpu, job: GatherJob) -> Candidates:
    if job.inner > 1:
        yield "gather vectors", functools.partial(_plan, gpu, job, min(ALIGNMENT // job.x.dtype.size, 4))
    if job.inner > 1 and job.x.dtype.size == job.y.dtype.size == 2 and not job.owners:
        yield "gather longer vectors", functools.partial(_plan, gpu, job, 8)
    yield "gather cells", functools.partial(_plan, gpu, job, 1)


def _plan(gpu: Gpu, job: GatherJob, lanes: int, plan: Plan) -> None:
    plan.require_size(
        in_aligned_runs(filter(None, [job.x, job.y, job.owners]), lanes, job.inner),
        f"the data is not in aligned runs of {lanes}",
    )
    planes, taps = PLANES if job.inner == 1 else 2, math.prod(axis.taps for axis in job.axes)
    inner = ONE if job.inner == 1 else job.inner
    counts = (
        ceil_div(job.outer, planes),
        *(axis.out for axis in job.axes),
        ONE if inner == 1 else ceil_div(inner, lanes),
    )
    instructions = 10 * sum(axis.taps for axis in job.axes) + planes * (
        6 + lanes + taps * (2 + lanes * (2 if taps < 16 or lanes == 8 else 7))
    )
    arguments = (
        job.x,
        job.owners,
        job.y,
        tuple(axis.for_kernel(plan, job.sums) for axis in job.axes),
        job.outer,
        inner,
        job.sums,
    )
    traffic = job.traffic * (1 + 0.4 / (lanes * job.y.dtype.size))
    launch_nest(
        plan,
        gpu,
        gather_cells,
        counts,
        *arguments,
        Fixed(lanes),
        Fixed(planes),
        instructions=instructions,
        traffic=traffic,
    )


def gather_cells(
    _: Number,
    nest: Nest,
    x: Pointer,
    owners: Pointer | None,
    y: Pointer,
    axes: tuple[Taps, ...],
    count: Number,
    inner: Number,
    dtype: DType,
    lanes: int,
    planes: int,
) -> None:
    sizes, outs = math.prod(axis.size for axis in axes) * inner, math.prod(axis.out for axis in axes) * inner
    for group, *places, vector in nest.indices():
        starts = [minimum(group * planes + n, count - 1) * sizes + vector * lanes for n in range(planes)]
        totals, own = Variables([typed(0, dtype, lanes)] * planes), 0
        for axis, place in zip(axes, places, strict=True):
            own = own * axis.out + place
        for cell, weight in taps_of(axes, places):
            is_read = True if weight is None or not owners else weight != 0
            values = [(x + start + cell * inner).load(lanes, is_read) for start in starts]
            if owners:
                claims = [(owners + start + cell * inner).load(lanes, is_read) == own for start in starts]
                values = [where(claim, value, 0) for claim, value in zip(claims, values, strict=True)]
            totals.set(
                values
                if weight is None
                else [add_tap(*pair, weight) for pair in zip(totals.get(), values, strict=True)]
            )
        for n, total in enumerate(totals.get()):
            store_sum(
                y + ((group * planes + n) * outs + own * inner + vector * lanes), total, group * planes + n < count
            )
