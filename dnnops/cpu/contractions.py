"""The CPU's ways to run a contraction, and its kernels for products with very few rows."""

from __future__ import annotations

import functools

from dnnops.cpu import filter_panels, pixel_panels, shallow_planes, shallow_sums, winograd
from dnnops.cpu.gemm import Microkernel, Rows, Run, dots
from dnnops.cpu.schedule import Machine, Nest, Task, blocks_of, launch_nest
from dnnops.kernels.contraction import CHANNEL, CHANNELS_LAST, TAPS_FIRST, ContractJob, Sink
from dnnops.kernels.language import Number, Variables, first_lanes, loop, minimum, typed
from dnnops.kernels.signature import Strided
from dnnops.planner import maps
from dnnops.planner.dtypes import int64
from dnnops.planner.layout import ceil_div
from dnnops.planner.plan import Candidates, Decline, Fixed, Plan

DOT_PIXELS = 16  # that share one reading of the weights
BAND_BYTES = 8 << 10  # of each row of unpacked weights, in one task
STREAMS = 8  # rows of them that are read side by side


def candidates(machine: Machine, job: ContractJob) -> Candidates:
    yield "vectors of filters", functools.partial(filter_panels.plan, machine, job)
    yield "vectors of filters, over joined taps", functools.partial(filter_panels.plan_joined, machine, job)
    yield "vectors of filters, for short sums", functools.partial(shallow_sums.plan, machine, job)
    yield "vectors of small groups", functools.partial(shallow_sums.plan_grouped, machine, job)
    yield "vectors of pixels", functools.partial(pixel_panels.plan, machine, job)
    yield "vectors of pixels, for short sums", functools.partial(shallow_planes.plan, machine, job)
    yield "winograd", functools.partial(winograd.plan, machine, job)
    yield "winograd, transforming filters as it goes", functools.partial(winograd.plan_unprepared, machine, job)
    yield "dot products", functools.partial(_plan_dots, machine, job)
    yield "rows of weights, unpacked", functools.partial(_plan_unpacked, machine, job)


def _plan_dots(machine: Machine, job: ContractJob, plan: Plan) -> None:
    if not job.is_pointwise:
        raise Decline("it has a window")
    groups, pixels, filters, depth = job.sizes
    job = job if job.x.strides[CHANNEL] == 1 else job.with_x(plan, CHANNELS_LAST)
    weight = job.weight if job.weight.strides[CHANNEL] == 1 else maps.converted(plan, job.weight, TAPS_FIRST)
    lanes = machine.target.lanes(job.accumulator)
    run, runs = blocks_of(pixels, DOT_PIXELS)
    counts = groups, ceil_div(filters, lanes), runs
    cycles = groups * counts[1] * pixels * (lanes * (3 + 1.2 * ceil_div(depth, lanes)) + 30)
    arguments = (
        Strided.of(job.x),
        Strided.of(weight),
        Sink.of(job, CHANNEL),
        Nest(job.y.shape[1:5], run),
        filters,
        depth,
    )
    launch_nest(plan, machine, dot_products, counts, *arguments, Fixed(lanes), cycles=cycles, traffic=job.traffic)


def dot_products(
    task: Task,
    nest: Nest,
    x: Strided,
    weight: Strided,
    sink: Sink,
    pixels: Nest,
    filters: Number,
    depth: Number,
    lanes: int,
) -> None:
    for group, vector, block in nest.indices(task):
        first = vector * lanes
        count, rows = minimum(filters - first, lanes), Rows(weight.at(group, first), weight.strides[1])
        for pixel in pixels.indices(task._replace(number=block)):
            total = dots(x.at(group, *pixel), rows, count, depth, lanes)
            sink.store(total, sink.offsets(group, pixel), first, first_lanes(count, lanes))


def _plan_unpacked(machine: Machine, job: ContractJob, plan: Plan) -> None:
    (groups, pixels, filters, depth), dtype = job.sizes, job.accumulator
    kernel = Microkernel.fitting(machine.target, dtype, filters)
    if not job.is_pointwise or pixels > kernel.rows or job.weight.strides[1] != 1:
        raise Decline(f"it needs no window, at most {kernel.rows} pixels, and weights whose filters are adjacent")
    x = maps.converted(plan, job.x, TAPS_FIRST, dtype).view([groups, pixels, depth], [pixels * depth, depth, 1])
    band, bands = blocks_of(
        filters, BAND_BYTES // dtype.size, kernel.width, least_count=ceil_div(machine.cores, groups)
    )
    machine, (sums,) = machine.buffers(plan, dtype, [pixels, band])
    weight, nest = Strided.of(job.weight.permute([0, CHANNEL, 1])), Nest(job.y.shape[1:5], pixels)
    arguments = Strided.of(x), weight, Sink.of(job, CHANNEL), nest, (filters, depth, band), sums, kernel
    cycles = groups * kernel.cycles(pixels, filters) * depth * 1.5
    launch_nest(plan, machine, stream_weights, (groups, bands), *arguments, cycles=cycles, traffic=job.traffic)


def stream_weights(
    task: Task,
    nest: Nest,
    x: Strided,
    weight: Strided,
    sink: Sink,
    pixels: Nest,
    sizes: tuple[Number, ...],
    buffer: Strided,
    kernel: Microkernel,
) -> None:
    (filters, depth, band), lanes, sums = sizes, kernel.lanes, Rows(buffer.at(task.seat), buffer.strides[1])
    for group, block in nest.indices(task):
        first, columns = block * band, minimum(filters - block * band, band)
        for term in loop(0, depth, STREAMS):
            left = Rows(x.at(group, 0, term), depth)
            for column in loop(0, columns, kernel.width):
                panel = Rows(weight.at(group, term) + (first + column), weight.strides[1])
                masks = [first_lanes(columns - column - start, lanes) for start in range(0, kernel.width, lanes)]

                def runs(height: int) -> list[Run]:
                    return [Run(left.starts(0, height), panel, minimum(depth - term, STREAMS), masks=masks)]

                kernel.tile(sums.right(column), pixels.run, runs, add=term > 0)
        counter = Variables([typed(0, int64)])
        for pixel in pixels.between(typed(0, int64), pixels.run):
            (row,), offsets = counter.get(), sink.offsets(group, pixel)
            for column in loop(0, columns, lanes):
                total = (sums.below(row).start + column).load(lanes)
                sink.store(total, offsets, first + column, first_lanes(columns - column, lanes))
            counter.set([row + 1])
