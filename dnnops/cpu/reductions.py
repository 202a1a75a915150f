"""CPU kernels for reductions, softmax and the norms. A row's later sweeps find it in the cache."""

from __future__ import annotations

import functools
import math

from dnnops.cpu import short_rows
from dnnops.cpu.row_walks import Along, Down
from dnnops.cpu.schedule import LINE_BYTES, Machine, Nest, Task, launch_nest
from dnnops.cpu.target import Target
from dnnops.kernels.geometry import ONE
from dnnops.kernels.language import Number
from dnnops.kernels.reduction import MOST_TERMS, ReduceJob
from dnnops.planner.dtypes import float32
from dnnops.planner.layout import ceil_div
from dnnops.planner.plan import Candidates, Fixed, Plan

CACHE_BYTES = 768 << 10
LEAST_AHEAD_BYTES = 2048
AHEAD_SEGMENTS = 8


def _vectors(target: Target) -> int:
    return target.registers // 8


def longest_row(target: Target) -> int:
    """Each lane has a running sum of its own, so narrower vectors take shorter rows."""
    return MOST_TERMS * _vectors(target) * target.lanes(float32)


def candidates(machine: Machine, job: ReduceJob) -> Candidates:
    if job.along:
        yield "reduce along rows", functools.partial(_plan, machine, job, _vectors(machine.target))
        yield "reduce short rows as columns", functools.partial(short_rows.plan, machine, job)
    else:
        yield "reduce a vector of columns", functools.partial(_plan, machine, job, 1)
        yield "reduce several vectors of columns", functools.partial(_plan, machine, job, _vectors(machine.target))


def _plan(machine: Machine, job: ReduceJob, vectors: int, plan: Plan) -> None:
    (*outer, segments, length), shape = job.inputs[0].shape, job.statistic.shape
    lanes, size, passes = machine.target.lanes(job.dtype), job.inputs[0].dtype.size, shape.sweeps + bool(job.output)
    each = shape.effort + 2 * bool(job.output)
    groups: int
    if job.along:
        groups, cached = ONE, segments * length * size
        each *= 1.6 if segments > 1 and length % lanes else 1  # such segments share their cache lines with other rows
        unit = 25 * shape.sweeps * shape.states**0.5 + segments * (6 * passes + ceil_div(length, lanes) * each)
        ahead = (
            max(length, LEAST_AHEAD_BYTES // size) if segments == 1 or passes == 1 else abs(job.inputs[0].strides[-3])
        )
    else:
        groups, cached = ceil_div(length, vectors * lanes), segments * max(vectors * lanes * size, LINE_BYTES)
        unit = 10 * shape.states * vectors + segments * max(vectors * each, 4 * passes)
        ahead = vectors * lanes if groups > 1 else segments * length
        if passes == 1 and groups > 1 and segments >= 16 * AHEAD_SEGMENTS:  # a lone sweep has only itself to fetch for
            ahead = AHEAD_SEGMENTS * job.inputs[0].strides[-2]
    traffic = job.traffic + job.inputs[0].nbytes * (passes - 1) * (cached > CACHE_BYTES)
    traffic *= 1 if job.along or groups == 1 else 1 + 1 / vectors  # short runs read memory poorly
    arguments = job.for_kernel(), segments, length, ahead, Fixed(lanes), Fixed(vectors * lanes)
    cycles = math.prod(outer) * groups * unit
    launch_nest(plan, machine, reduce_rows, (*outer, groups), *arguments, cycles=cycles, traffic=int(traffic))


def reduce_rows(
    task: Task, nest: Nest, job: ReduceJob, segments: Number, length: Number, ahead: Number, lanes: int, wide: int
) -> None:
    for *outer, group in nest.indices(task):
        row = (Along if job.along else Down)(job, outer, segments * length if job.along else segments)
        row.segments, row.length, row.ahead, row.first = segments, length, ahead, group * wide
        row.widths = (wide, lanes) if job.along else (wide,)
        row.run()
