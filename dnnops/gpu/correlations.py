"""The CUDA kernel for the gradient of depthwise filters."""

from __future__ import annotations

import functools
import math
import operator
from typing import Any

from dnnops.gpu.schedule import Gpu, Launch, Nest, estimate, in_aligned_runs
from dnnops.gpu.threads import BLOCK, Crowd, Divisor, unravel
from dnnops.kernels.correlation import CorrelationJob, Output
from dnnops.kernels.language import Number, Pointer, Value, below, loop, minimum
from dnnops.planner.layout import ceil_div
from dnnops.planner.plan import Candidates, Fixed, Plan


def candidates(gpu: Gpu, job: CorrelationJob) -> Candidates:
    yield "correlate", functools.partial(_plan, gpu, job)


def _plan(gpu: Gpu, job: CorrelationJob, plan: Plan) -> None:
    most = 1 if job.is_planar else 2 if job.x.dtype.size == 8 else 4
    lanes = next(
        n for n in (most, 2, 1) if n <= most and in_aligned_runs([job.x, job.dy][job.shares_x :], n, job.channels)
    )
    nest = Nest.of([*job.counts, job.channels // lanes])
    members = 32 if job.is_planar else max(BLOCK >> (job.channels // lanes - 1).bit_length(), 16)
    divisors, taps = tuple(Divisor.of(axis.out) for axis in job.axes[1:]), math.prod(job.patch)
    schedule = Launch(ceil_div(nest.total * members, BLOCK), BLOCK * taps * lanes * job.sums.dtype.size)
    cost = estimate(
        gpu, nest.total * members, job.run / members * (25 + taps * (4 + lanes)), job.x.nbytes + job.dy.nbytes
    )
    plan.launch(correlate, nest, job, divisors, members, Fixed(lanes), schedule=schedule, cost=cost)


def correlate(
    _: Number, nest: Nest, job: CorrelationJob, divisors: tuple[Any, ...], members: Value, lanes: int
) -> None:
    crowd = Crowd(nest.total, nest.divisors, members, adjacent=job.is_planar)
    sample, run, *patch, unit = crowd.indices

    def read(cell: Pointer, column: Number, inside: Number) -> Value:
        return cell.load(1 if job.shares_x else lanes, inside & below(column, job.axes[2].size))

    outputs = loop(run * job.run + crowd.member, minimum((run + 1) * job.run, job.cells), members)
    walk = (Output(flat, unravel(flat, divisors), True, read) for flat in outputs)
    totals = job.correlate(sample, patch, unit * lanes, lanes, walk)
    totals = crowd.combine(lambda left, right: tuple(map(operator.add, left, right)), totals)
    job.store(sample * nest.divisors[0].value + run, patch, unit * lanes, totals, crowd.is_first)
