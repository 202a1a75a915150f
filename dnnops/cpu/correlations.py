"""The CPU kernel for the gradient of depthwise filters."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any

from dnnops.cpu.pixel_panels import LARGEST_SHUFFLED_STEP, spaced_loader
from dnnops.cpu.schedule import Machine, Nest, Task, launch_nest, pieces, prefetch
from dnnops.kernels.correlation import CorrelationJob, Output
from dnnops.kernels.language import Number, Pointer, Value, below, first_lanes, lane_sum, loop, maximum, minimum, where
from dnnops.planner.layout import ceil_div
from dnnops.planner.plan import Candidates, Fixed, Plan

MOST_FETCHES = 4  # of x, for each output


def candidates(machine: Machine, job: CorrelationJob) -> Candidates:
    yield "correlate", functools.partial(_plan, machine, job)


def _plan(machine: Machine, job: CorrelationJob, plan: Plan) -> None:
    lanes, stride = machine.target.lanes(job.sums.dtype), job.axes[2].stride
    batch, runs, *patches = job.counts
    counts = batch, runs, job.channels if job.is_planar else ceil_div(job.channels, lanes), *patches
    cycles = job.dy.size / lanes * math.prod(patches) * (4 + 2 * math.prod(job.patch))
    step = Fixed(stride) if stride <= LARGEST_SHUFFLED_STEP else stride
    launch_nest(
        plan, machine, correlate, counts, job, step, Fixed(lanes), cycles=cycles, traffic=job.x.nbytes + job.dy.nbytes
    )


def correlate(task: Task, nest: Nest, job: CorrelationJob, step: Number, lanes: int) -> None:
    for sample, run, unit, *patch in nest.indices(task):
        bounds = (1, *(axis.out for axis in job.axes)), run * job.run, minimum((run + 1) * job.run, job.cells)
        part = sample * nest.counts[1] + run
        if job.is_planar:
            totals = job.correlate(sample, patch, unit, lanes, _along_rows(job, bounds, step, lanes))
            job.store(part, patch, unit, list(map(lane_sum, totals)), True)
        else:
            real = first_lanes(job.channels - unit * lanes, lanes)
            walk = _fetching(job, sample, (run + 1) * job.run, unit, lanes, _by_pixel(job, bounds, real, lanes))
            totals = job.correlate(sample, patch, unit * lanes, lanes, walk)
            job.store(part, patch, unit * lanes, totals, real)


def _fetching(
    job: CorrelationJob, sample: Number, stop: Number, unit: Number, lanes: int, walk: Iterator[Output]
) -> Iterator[Output]:
    """A walk skips from pixel to pixel, which the hardware cannot follow. So it fetches its share of the next run."""
    _, height, width = job.axes
    spread, cells = height.stride * width.stride, math.prod(axis.size for axis in job.axes)
    share = stop * job.channels + (unit * job.run + job.run - stop) * lanes
    dy = job.dy + sample * job.cells * job.channels + share
    x = job.x + (sample * cells + (height.extent - height.stride) * width.size) * job.channels + share * spread
    for output in walk:
        prefetch(dy + output.flat * lanes, level=2)
        for vector in loop(0 if job.shares_x else minimum(spread, MOST_FETCHES)):
            prefetch(x + (output.flat * spread + vector) * lanes, level=2)
        yield output


def _along_rows(job: CorrelationJob, bounds: tuple[Any, Number, Number], step: Number, lanes: int) -> Iterator[Output]:
    for flat, count, pixel in pieces(*bounds, lanes):

        def read(cell: Pointer, column: Number, inside: Number) -> Value:
            size = where(inside, job.axes[2].size, 0)
            prefetch(cell + 4 * job.axes[2].size)
            return spaced_loader(step, lanes, lambda lane: (lane < count) & below(column + lane * step, size))(cell)

        yield Output(flat, pixel[1:], first_lanes(count, lanes), read)


def _by_pixel(job: CorrelationJob, bounds: tuple[Any, Number, Number], real: Number, lanes: int) -> Iterator[Output]:
    """Most of a row's windows lie inside x, and need no test of their columns."""
    width = job.axes[2]
    reach = (ceil_div(width.kernel, job.patch[1]) * job.patch[1] - 1) * width.dilation
    inner_first = ceil_div(maximum(width.before, 0), width.stride)
    inner_stop = ceil_div(maximum(width.size + width.before - reach, 0), width.stride)
    for flat, count, (_, *row, first) in pieces(*bounds, width.out):
        stop = first + count
        left = minimum(maximum(inner_first, first), stop)
        right = minimum(maximum(inner_stop, left), stop)
        for start, end, is_inner in (first, left, False), (left, right, True), (right, stop, False):

            def read(cell: Pointer, column: Number, inside: Number) -> Value:
                inside &= is_inner or below(column, width.size)
                return cell.load(1, inside) if job.shares_x else cell.load(lanes, real & inside)

            for column in loop(start, end):
                yield Output(flat - first + column, (*row, column), real, read)
