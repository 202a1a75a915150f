"""Winograd convolution on the CPU. A task transforms a run of tiles, and takes it through panels of filters."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dnnops.cpu import filter_panels
from dnnops.cpu.gemm import Microkernel, Rows, Run, pitch_for
from dnnops.cpu.panels import own_buffers
from dnnops.cpu.schedule import Blocks, Machine, Nest, Task, blocks_of, launch_nest
from dnnops.cpu.winograd_filters import Block, Prepared, Unprepared
from dnnops.kernels import winograd
from dnnops.kernels.contraction import CHANNEL, ContractJob, Sink, Source
from dnnops.kernels.language import (
    Number,
    Pointer,
    Variables,
    choose,
    first_lanes,
    lane_sum,
    loop,
    minimum,
    typed,
    when,
    where,
)
from dnnops.kernels.signature import Strided
from dnnops.planner.dtypes import int64
from dnnops.planner.layout import ceil_div, round_up
from dnnops.planner.plan import Decline, Fixed, Plan

BLOCK_BYTES = 400 << 10  # of transformed tiles and their products
LEAST_TILES, MOST_TILES = 24, 96
MOST_DEPTH = 4096
WEIGHT_BYTES = 2 << 20  # transformed at once for each core, so that they are still in a cache when they are used
LEAST_FILTERS = 64
ROUND_TILES, ROUND_DEPTH = 112, 64  # where tasks transform their own filters, some channels at a time
MOST_ROUND_DEPTH = 512
CARRIED_BYTES = 512 << 10  # of sums between those rounds


class Blocking(NamedTuple):
    kernel: Microkernel
    rank: int
    tiles: Nest  # cut into each task's run
    panels: Number  # in a task
    channels: Number  # in one round of its sums, or None for all
    order: Blocks


def plan(machine: Machine, job: ContractJob, plan: Plan) -> None:
    rank, dtype, (groups, _, filters, depth) = winograd.rank_of(job), job.accumulator, job.sizes
    if depth // 3**rank > MOST_DEPTH:
        raise Decline("its tiles would not fit the cache")
    job = filter_panels.channels_last(plan, job, job.x.dtype)
    kernel = Microkernel.fitting(machine.target, dtype, filters)
    most = WEIGHT_BYTES * machine.cores // (groups * depth // 3**rank * 4**rank * dtype.size)
    most = filters if plan.is_constant(job.weight) else max(most, LEAST_FILTERS * machine.cores)
    length, _ = blocks_of(filters, most, kernel.width)

    def build(job: ContractJob) -> None:
        for first in range(0, filters, length):
            with plan.scope():
                _with_prepared(machine, plan, kernel, rank, job.narrow(CHANNEL, first, min(length, filters - first)))

    filter_panels.with_whole_vectors(plan, job, build)


def _with_prepared(machine: Machine, plan: Plan, kernel: Microkernel, rank: int, job: ContractJob) -> None:
    with plan.preparing(job.weight):
        filters = Prepared.of(machine, plan, kernel, rank, job)
    transformed, counts = filters.transformed.pointer, winograd.tile_counts(job, rank)
    groups, panels, points, outer, channels, _ = transformed.shape
    most = BLOCK_BYTES // (points * (outer * channels + kernel.lanes + kernel.width) * job.accumulator.size)
    shares = machine.cores if math.prod(counts) >= machine.cores * LEAST_TILES else 1
    run, runs = blocks_of(math.prod(counts), min(max(most, LEAST_TILES), MOST_TILES), kernel.rows, least_count=shares)
    order = Blocks(int(transformed.nbytes > 2 * job.x.nbytes and panels >= machine.cores))
    most = ceil_div(panels, machine.cores) if order.by_weights else panels * groups * runs // (2 * machine.cores)
    blocking = Blocking(kernel, Fixed(rank), Nest(counts, run), blocks_of(panels, most)[0], None, order)
    _launch(machine, plan, filters, blocking, job, traffic=(runs + 2) * transformed.nbytes // 4)


def plan_unprepared(machine: Machine, job: ContractJob, plan: Plan) -> None:
    """With few tiles for each filter, a pass that transforms the filters would take longer than the products."""
    rank, dtype, (groups, _, count, depth) = winograd.rank_of(job), job.accumulator, job.sizes
    kernel, counts = Microkernel.fitting(machine.target, dtype, count), winograd.tile_counts(job, rank)
    run, runs = blocks_of(math.prod(counts), ROUND_TILES)
    channels, _ = blocks_of(job.x.shape[CHANNEL], ROUND_DEPTH * 9 // job.taps, kernel.lanes)
    if job.taps // 3**rank * channels > MOST_ROUND_DEPTH:
        raise Decline("its filters would not fit the cache")
    machine, filters = Unprepared.of(machine, plan, kernel, rank, job, channels)
    most = CARRIED_BYTES // (run * 2**rank * kernel.width * dtype.size)
    shares = machine.cores // math.gcd(machine.cores, groups * runs)
    panels, _ = blocks_of(ceil_div(count, kernel.width), most, least_count=shares)
    blocking = Blocking(kernel, Fixed(rank), Nest(counts, run), panels, channels, Blocks(1))
    cycles = groups * runs * depth * ceil_div(count, kernel.lanes) * 15
    build = functools.partial(_launch, machine, plan, filters, blocking, cycles=cycles)
    filter_panels.with_whole_vectors(plan, filter_panels.channels_last(plan, job, job.x.dtype), build)


def _launch(
    machine: Machine,
    plan: Plan,
    filters: Prepared | Unprepared,
    blocking: Blocking,
    job: ContractJob,
    *,
    cycles: float = 0,
    traffic: int = 0,
) -> None:
    """`cycles` and `traffic` are what the filters add."""
    (groups, _, count, _), channels, dtype = job.sizes, job.x.shape[CHANNEL], job.accumulator
    kernel, rank, (counts, run), panels, chunk, order = blocking
    tiles, points, outer = math.prod(counts), 4**rank, job.taps // 3**rank
    sections, rounds = ceil_div(count, panels * kernel.width), ceil_div(channels, chunk or channels)
    pitch = pitch_for(outer * chunk if chunk else outer * channels + kernel.lanes - 1, dtype)
    machine, buffers = machine.buffers(
        plan,
        dtype,
        *([points, pitch_for(run * length, dtype)] for length in (pitch, kernel.width)),
        [2**rank, kernel.width],
        [panels * run if rounds > 1 else 1, 2**rank * kernel.width],
    )
    transforms = sections * outer * (3 * rounds + 3.5 * ceil_div(channels, kernel.lanes))
    transforms += rounds * round_up(count, kernel.width) / kernel.lanes * 3.5
    products = kernel.cycles(tiles, count) * (outer * channels + 4 * rounds)
    launch_nest(
        plan,
        machine,
        multiply_tiles,
        order.counts(groups, ceil_div(tiles, run), sections),
        Source.of(job),
        filter_panels.zeros(plan, job.x.dtype, channels),
        filters,
        Sink.of(job, CHANNEL),
        blocking,
        (count, pitch),
        buffers,
        cycles=cycles + groups * points * (products + tiles * transforms),
        traffic=job.traffic + traffic,
    )


def multiply_tiles(
    task: Task,
    nest: Nest,
    source: Source,
    padding: Pointer,
    filters: Prepared | Unprepared,
    sink: Sink,
    blocking: Blocking,
    sizes: tuple[Number, Number],
    buffers: tuple[Strided, ...],
) -> None:
    (kernel, rank, tiles, panels, chunk, order), (filter_count, pitch) = blocking, sizes
    (cells, products, results, carried), lanes, width = own_buffers(task, buffers), kernel.lanes, kernel.width
    outer = source._replace(
        axes=tuple(axis._replace(kernel=Fixed(1)) if n >= 3 - rank else axis for n, axis in enumerate(source.axes))
    )
    for group, run, section in order.indices(nest, task):
        count = minimum(tiles.run, math.prod(tiles.counts) - run * tiles.run)
        lowest = section * panels * width
        highest = minimum(lowest + panels * width, filter_count)

        def each_tile() -> Iterator[tuple[Number, list[Number]]]:
            counter = Variables([typed(0, int64)])
            for tile in tiles.indices(task._replace(number=run)):
                yield counter.get()[0], winograd.first_pixel(tile, rank)
                counter.set([counter.get()[0] + 1])

        for first in [0] if chunk is None else loop(0, source.channels, chunk):
            channels = source.channels if chunk is None else minimum(source.channels - first, chunk)
            depth, is_last = outer.tap_count * channels, chunk is None or first + channels == source.channels

            def starts(pixel: Sequence[Number], tap: Sequence[Number], side: int) -> list[Pointer]:
                places = (source.cell(group, pixel, winograd.moved(tap, at)) for at in winograd.square(side, rank))
                return [choose(inside, cell + first, padding) for cell, inside in places]

            for row, pixel in each_tile():
                for number, tap in outer.taps():
                    target = cells.right(row * pitch + number * channels)
                    _transform_cells(target, starts(pixel, tap, 4), channels, rank, lanes)
            for left in loop(lowest, highest, width):
                columns, wraps = minimum(highest - left, width), left + width >= highest
                weights = filters.weights(task, Block(group, left, columns, first, channels), kernel, rank)
                next_filter, next_channel = where(wraps, lowest, left + width), where(wraps, first + channels, first)
                for point in loop(4**rank):
                    before, after = (n * width // 4**rank for n in (point, point + 1))
                    filters.fetch(Block(group, next_filter + before, after - before, next_channel, channels))
                    out, terms = Rows(products.below(point).start, width), Rows(cells.below(point).start, pitch)
                    panel, upcoming = weights.transformed.starts(point, 2)
                    kernel.multiply(out, terms, panel, count, depth, upcoming, columns=columns)
                for row, pixel in each_tile():

                    def directly(_: int) -> Iterator[Run]:
                        for number, tap in source.taps():
                            panel = Rows(weights.plain.at(number), weights.plain.strides[1])
                            yield Run(starts(pixel, tap, 2), panel, channels)

                    probe = _transform_products(results, products.right(row * width), columns, rank, lanes)
                    with when(winograd.is_spoilt(probe)):
                        kernel.tile(results, 2**rank, directly)
                    if chunk is not None:
                        earlier = carried.below(
                            where(is_last & (first == 0), 0, (left - lowest) // width * count + row)
                        )
                        for cell in range(0, 2**rank * width, lanes):
                            total = (results.start + cell).load(lanes) + (earlier.start + cell).load(lanes, first > 0)
                            (choose(is_last, results.start, earlier.start) + cell).store(total)
                    with when(is_last):
                        _store_tile(sink, results, source, group, pixel, (left, columns), rank, lanes)


def _transform_cells(points: Rows, starts: Sequence[Pointer], channels: Number, rank: int, lanes: int) -> None:
    for channel in loop(0, channels, lanes):
        mask = first_lanes(channels - channel, lanes)
        values = winograd.transformed(winograd.of_cells, [(at + channel).load(lanes, mask) for at in starts], rank)
        for point, value in enumerate(values):
            (points.below(point).start + channel).store(value)


def _transform_products(results: Rows, points: Rows, columns: Number, rank: int, lanes: int) -> Number:
    """Returns the sum of the results."""
    probe = Variables([typed(0, results.start.dtype, lanes)])
    for column in loop(0, columns, lanes):
        values = [(points.below(point).start + column).load(lanes) for point in range(4**rank)]
        values = winograd.transformed(winograd.of_products, values, rank)
        for place, value in enumerate(values):
            (results.below(place).start + column).store(value)
        probe.set([probe.get()[0] + sum(values)])
    return lane_sum(probe.get()[0])


def _store_tile(
    sink: Sink,
    results: Rows,
    source: Source,
    group: Number,
    pixel: Sequence[Number],
    filters: tuple[Number, Number],
    rank: int,
    lanes: int,
) -> None:
    left, columns = filters
    for place in loop(2**rank):
        at = [*pixel[:2], pixel[2] + (place >> 1), pixel[3] + (place & 1)]
        with when((at[2] < source.axes[1].out) & (at[3] < source.axes[2].out)):
            offsets = sink.offsets(group, at)
            for column in loop(0, columns, lanes):
                total = (results.below(place).start + column).load(lanes)
                sink.store(total, offsets, left + column, first_lanes(columns - column, lanes))
