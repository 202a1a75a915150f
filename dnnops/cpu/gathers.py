"""CPU kernels for resizing, one axis at a time."""

from __future__ import annotations

import functools
import math

from dnnops.cpu.schedule import Machine, Nest, Task, blocks_of, launch_nest, prefetch, vector_emitter
from dnnops.kernels.gather import GatherJob, Taps, add_tap, store_sum, taps_of
from dnnops.kernels.geometry import ONE
from dnnops.kernels.language import (
    Number,
    Pointer,
    Value,
    Variables,
    below,
    first_lanes,
    fold_lanes,
    loop,
    maximum,
    minimum,
    typed,
    when,
    where,
)
from dnnops.planner import maps
from dnnops.planner.dtypes import DType, int64
from dnnops.planner.layout import ceil_div
from dnnops.planner.plan import Candidates, Decline, Fixed, Plan

RUN = 2048  # elements of a row in one unit of work
ROWS = 4  # that share one vector of the tables
BAND = 4 * ROWS


def candidates(machine: Machine, job: GatherJob) -> Candidates:
    if job.owners:
        yield "add each cell to its owner", functools.partial(_plan_owners, machine, job)
        return
    yield "blend whole rows", functools.partial(_plan_rows, machine, job)
    yield "permute within rows", functools.partial(_plan_lanes, machine, job)


def _plan_rows(machine: Machine, job: GatherJob, plan: Plan) -> None:
    lanes, together, outs = machine.target.lanes(job.sums), ceil_div(RUN, job.inner), [axis.out for axis in job.axes]
    counts = job.outer, *outs[:-1], ceil_div(outs[-1], together), ceil_div(job.inner, RUN)
    taps = math.prod(axis.taps for axis in job.axes) * (2 if job.axes[0].antialias else 1)
    cycles = job.outer * math.prod(outs) * (4 + 2 * taps + ceil_div(job.inner, lanes) * (1 + taps))
    axes = tuple(axis.for_kernel(plan, job.sums) for axis in job.axes)
    arguments = job.x, job.y, axes, job.inner, together, job.sums, Fixed(lanes)
    launch_nest(plan, machine, blend_rows, counts, *arguments, cycles=cycles, traffic=job.traffic)


def blend_rows(
    task: Task,
    nest: Nest,
    x: Pointer,
    y: Pointer,
    axes: tuple[Taps, ...],
    inner: Number,
    together: Number,
    dtype: DType,
    lanes: int,
) -> None:
    for outer, *places, band, run in nest.indices(task):
        plane, stop = x + outer * math.prod(axis.size for axis in axes) * inner, minimum(run * RUN + RUN, inner)
        line = outer * axes[0].out + places[0] if places else outer
        for place in loop(band * together, minimum((band + 1) * together, axes[-1].out)):
            hoisted = list(taps_of(axes, [*places, place])) if type(axes[0].taps) is Fixed else None
            target = y + (line * axes[-1].out + place) * inner
            for first in loop(run * RUN, stop, lanes):
                mask, total = first_lanes(stop - first, lanes), Variables([typed(0, dtype, lanes)])
                prefetch(target + (first + RUN // 2), write=True)
                for cell, weight in hoisted or taps_of(axes, [place]):
                    source = plane + cell * inner + first
                    prefetch(source + RUN // 4)
                    value = source.load(lanes, mask)
                    total.set([value if weight is None else add_tap(total.get()[0], value, weight)])
                store_sum(target + first, total.get()[0], mask)


def _plan_lanes(machine: Machine, job: GatherJob, plan: Plan) -> None:
    dtype, (*down, axis) = job.sums, job.axes
    if down and not axis.is_nearest:
        raise Decline("it blends one axis at a time")
    rows = job.outer * math.prod(other.out for other in down)
    lanes = machine.target.lanes(dtype)
    plan.require_size(job.inner < lanes, "the rows fill a vector already")
    counts = ceil_div(rows, BAND), ceil_div(axis.out * job.inner, RUN)
    loads = axis.span(lanes) / lanes + 0.6
    cycles = ceil_div(rows, ROWS) * ceil_div(axis.out * job.inner, lanes) * axis.taps * (10 + ROWS * (1 + 1.5 * loads))
    tables = down[0].for_kernel(plan, dtype) if down else None, axis.for_kernel(plan, dtype, min(job.inner, lanes))
    arguments = job.x, job.y, *tables, rows, dtype, Fixed(lanes)
    launch_nest(plan, machine, permute_rows, counts, *arguments, cycles=cycles, traffic=job.traffic)


def permute_rows(
    task: Task,
    nest: Nest,
    x: Pointer,
    y: Pointer,
    down: Taps | None,
    axis: Taps,
    count: Number,
    dtype: DType,
    lanes: int,
) -> None:
    """A vector's cells lie close together, so a few loads and permutations pick them out faster than a gather.

    If there is a table `down` the planes too, it names the one row that each result's row is picked from.
    """

    def source(row: Number) -> Pointer:
        return x + (row // down.out * down.size + (down.cells + row % down.out).load() if down else row) * axis.size

    for band, run in nest.indices(task):
        for top in loop(band * BAND, minimum(band * BAND + BAND, count), ROWS):
            rows = [minimum(top + n, count - 1) for n in range(ROWS)]  # past the end, the last row is done again
            sources, stop = list(map(source, rows)), minimum(run * RUN + RUN, axis.out)
            for first in loop(run * RUN, stop, lanes):
                mask, totals = first_lanes(stop - first, lanes), Variables([typed(0, dtype, lanes)] * ROWS)
                for n in range(axis.taps) if type(axis.taps) is Fixed else loop(axis.taps):
                    entry = n * axis.out + first
                    cells = where(mask, (axis.cells + entry).load(lanes, mask), (axis.cells + entry).load())
                    values = _picked(sources, cells, axis.size)
                    weight = axis.weights and (axis.weights + entry).load(lanes, mask)
                    totals.set(
                        [add_tap(*pair, weight) for pair in zip(totals.get(), values, strict=True)]
                        if axis.weights
                        else values
                    )
                for row, total in zip(rows, totals.get(), strict=True):
                    prefetch(y + ((row + ROWS) * axis.out + first), write=True)
                    store_sum(y + (row * axis.out + first), total, mask)


def _picked(rows: list[Pointer], cells: Value, size: Number) -> list[Value]:
    lanes = cells.lanes
    low, high = fold_lanes(lambda a, b: (minimum(a[0], b[0]), maximum(a[1], b[1])), (cells, cells))
    values = Variables([typed(0, row.dtype.compute, lanes) for row in rows])
    for first in loop(low, high + 1, lanes):
        loaded = [(row + first).load(lanes, first_lanes(size - first, lanes)) for row in rows]
        for row in rows:
            prefetch(row + (first + ROWS * size))
        inside, permute = below(cells - first, lanes), vector_emitter().permute
        values.set(
            [where(inside, permute(new, cells - first), old) for new, old in zip(loaded, values.get(), strict=True)]
        )
    return values.get()


def _plan_owners(machine: Machine, job: GatherJob, plan: Plan) -> None:
    """A task has some channels of a plane to itself, so it can add to their results in order."""
    sizes, lanes = [tensor.size // (job.outer * job.inner) for tensor in (job.x, job.y)], machine.target.lanes(job.sums)
    y = job.y if job.y.dtype is job.sums else plan.scratch(job.sums, job.y.shape, job.y.layout)
    run, runs = blocks_of(job.inner, job.inner * job.outer // (2 * machine.cores), lanes)
    arguments = job.x, job.owners, y, *sizes, *((job.inner, run) if job.inner > 1 else (ONE, ONE)), Fixed(lanes)
    launch_nest(plan, machine, add_to_owners, (job.outer, runs), *arguments, cycles=2 * job.x.size, traffic=job.traffic)
    if y is not job.y:
        maps.copy(plan, job.y, y)


def add_to_owners(
    task: Task,
    nest: Nest,
    x: Pointer,
    owners: Pointer,
    y: Pointer,
    size: Number,
    out: Number,
    inner: Number,
    run: Number,
    lanes: int,
) -> None:
    for outer, block in nest.indices(task):
        first = block * run if isinstance(inner, Value) else 0
        plane, count = y + (outer * out * inner + first), minimum(inner - first, run)
        rows, length = (out, count) if isinstance(inner, Value) else (1, out)
        for row in loop(rows):
            for cell in loop(0, length, lanes):
                (plane + (row * inner + cell)).store(typed(0, y.dtype, lanes), first_lanes(length - cell, lanes))
        for cell in loop(size):
            for channel in loop(count):
                source = (outer * size + cell) * inner + first + channel
                owner = (owners + source).load()
                with when(owner >= 0):
                    target = plane + (typed(owner, int64) * inner + channel)
                    target.store(target.load() + (x + source).load())
