"""Winograd convolution on the CPU. A task transforms a block of tiles, and takes it through panels of filters."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from dnnops.cpu import filter_panels
from dnnops.cpu.gemm import Microkernel, Rows, Run, pitch_for
from dnnops.cpu.schedule import Blocks, Machine, Nest, Task, blocks_of, launch_nest
from dnnops.kernels import winograd
from dnnops.kernels.contraction import CHANNEL, ContractJob, Sink, Source, weight_panels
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
)
from dnnops.kernels.signature import Strided
from dnnops.planner.dtypes import int64
from dnnops.planner.layout import ceil_div, round_up
from dnnops.planner.plan import Decline, Fixed, Plan
from dnnops.planner.tensor import Tensor

BLOCK_BYTES = 400 << 10  # of transformed tiles and their products
LEAST_TILES, MOST_TILES = 24, 96
MOST_DEPTH = 4096
WEIGHT_BYTES = 2 << 20  # transformed at once for each core, so that they are still in a cache when they are used
LEAST_FILTERS = 64


class Filters(NamedTuple):
    plain: Strided  # [G, panel, *taps, C, width]
    transformed: Strided  # [G, panel, point, outer tap, C, width]
    count: Number
    outer_taps: Number  # on the axes that are not transformed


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
                piece = job.narrow(CHANNEL, first, min(length, filters - first))
                with plan.preparing(job.weight):
                    weights = _transformed(machine, plan, kernel, rank, piece)
                _launch(machine, plan, kernel, weights, rank, piece)

    filter_panels.with_whole_vectors(plan, job, build)


def _transformed(machine: Machine, plan: Plan, kernel: Microkernel, rank: int, job: ContractJob) -> Filters:
    dtype, (groups, _, filters, _) = job.accumulator, job.sizes
    outer, channels = job.taps // 3**rank, job.x.shape[CHANNEL]
    plain = weight_panels(plan, job.weight, kernel.width, dtype)
    transformed = plan.scratch(dtype, [groups, plain.shape[1], 4**rank, outer, channels, kernel.width])
    sources = plain.view(
        [groups * plain.shape[1], outer, 3**rank],
        [math.prod(plain.shape[2:]), *(channels * kernel.width * n for n in (3**rank, 1))],
    )
    targets = transformed.view([groups * plain.shape[1], outer, 4**rank], [transformed.strides[n] for n in (1, 3, 2)])
    arguments = Strided.of(sources), Strided.of(targets), channels * kernel.width, Fixed(rank), kernel.lanes
    cycles, traffic = (
        transformed.size / kernel.lanes * 2,
        3 * (plain.nbytes + transformed.nbytes) // 2,
    )  # some of it moves between cores
    launch_nest(plan, machine, transform_weights, sources.shape[:2], *arguments, cycles=cycles, traffic=traffic)
    return Filters(Strided.of(plain), Strided.of(transformed), filters, outer)


def _launch(machine: Machine, plan: Plan, kernel: Microkernel, filters: Filters, rank: int, job: ContractJob) -> None:
    transformed: Tensor = filters.transformed.pointer
    (groups, panels, points, outer, channels, _), dtype = transformed.shape, job.accumulator
    counts, pitch = winograd.tile_counts(job, rank), pitch_for(outer * channels + kernel.lanes - 1, dtype)
    tiles, most = math.prod(counts), BLOCK_BYTES // (points * (pitch + kernel.width) * dtype.size)
    shares = machine.cores if tiles >= machine.cores * LEAST_TILES else 1
    run, runs = blocks_of(tiles, min(max(most, LEAST_TILES), MOST_TILES), kernel.rows, least_count=shares)
    order = Blocks(int(transformed.nbytes > 2 * job.x.nbytes and panels >= machine.cores))
    most = ceil_div(panels, machine.cores) if order.by_weights else panels * groups * runs // (2 * machine.cores)
    section, sections = blocks_of(panels, most)
    shapes = [[points, pitch_for(run * length, dtype)] for length in (pitch, kernel.width)]
    machine, buffers = machine.buffers(plan, dtype, *shapes, [2**rank, kernel.width])
    transforms = (
        sections * outer * (3 + 3.5 * ceil_div(channels, kernel.lanes))
        + round_up(filters.count, kernel.width) / kernel.lanes * 3.5
    )
    launch_nest(
        plan,
        machine,
        multiply_tiles,
        order.counts(groups, runs, sections),
        Source.of(job),
        filter_panels.zeros(plan, job.x.dtype, channels),
        filters,
        Sink.of(job, CHANNEL),
        (Nest(counts, run), section, pitch, order),
        buffers,
        kernel,
        Fixed(rank),
        cycles=groups * points * (kernel.cycles(tiles, filters.count) * (outer * channels + 4) + tiles * transforms),
        traffic=job.traffic + (runs + 2) * transformed.nbytes // 4,
    )


def transform_weights(
    task: Task, nest: Nest, source: Strided, target: Strided, length: Number, rank: int, lanes: int
) -> None:
    for indices in nest.indices(task):
        for cell in loop(0, length, lanes):
            taps = [(source.at(*indices, tap) + cell).load(lanes) for tap in range(3**rank)]
            for point, value in enumerate(winograd.transformed(winograd.of_weights, taps, rank)):
                (target.at(*indices, point) + cell).store(value)


def multiply_tiles(
    task: Task,
    nest: Nest,
    source: Source,
    padding: Pointer,
    filters: Filters,
    sink: Sink,
    blocking: tuple[Nest, Number, Number, Blocks],
    buffers: tuple[Strided, ...],
    kernel: Microkernel,
    rank: int,
) -> None:
    cells, products, results = (Rows(buffer.at(task.seat), buffer.strides[1]) for buffer in buffers)
    (tiles, section_length, pitch, order), lanes, width = blocking, kernel.lanes, kernel.width
    depth = filters.outer_taps * source.channels
    outer = source._replace(
        axes=tuple(axis._replace(kernel=Fixed(1)) if n >= 3 - rank else axis for n, axis in enumerate(source.axes))
    )
    for group, block, section in order.indices(nest, task):

        def each_tile() -> Iterator[tuple[Number, list[Number]]]:
            counter = Variables([typed(0, int64)])
            for tile in tiles.indices(task._replace(number=block)):
                yield counter.get()[0], winograd.first_pixel(tile, rank)
                counter.set([counter.get()[0] + 1])

        def start(pixel: Sequence[Number], tap: Sequence[Number], place: Sequence[int]) -> Pointer:
            cell, inside = source.cell(group, pixel, winograd.moved(tap, place))
            return choose(inside, cell, padding)

        for row, pixel in each_tile():
            for number, tap in outer.taps():
                starts = [start(pixel, tap, place) for place in winograd.square(4, rank)]
                for channel in loop(0, source.channels, lanes):
                    mask = first_lanes(source.channels - channel, lanes)
                    values = [(pointer + channel).load(lanes, mask) for pointer in starts]
                    for point, value in enumerate(winograd.transformed(winograd.of_cells, values, rank)):
                        (cells.below(point).start + (row * pitch + number * source.channels + channel)).store(value)
        count = minimum(tiles.run, math.prod(tiles.counts) - block * tiles.run)
        for panel in loop(
            section * section_length, minimum(section * section_length + section_length, ceil_div(filters.count, width))
        ):
            columns = minimum(filters.count - panel * width, width)
            for point in loop(4**rank):
                out, left = Rows(products.below(point).start, width), Rows(cells.below(point).start, pitch)
                weights = filters.transformed.at(group, panel, point)
                kernel.multiply(out, left, weights, count, depth, weights + depth * width, columns=columns)
            for row, pixel in each_tile():
                probe = Variables([typed(0, cells.start.dtype, lanes)])
                for column in loop(0, columns, lanes):
                    values = [
                        (products.below(point).start + (row * width + column)).load(lanes) for point in range(4**rank)
                    ]
                    values = winograd.transformed(winograd.of_products, values, rank)
                    for place, value in enumerate(values):
                        (results.below(place).start + column).store(value)
                    probe.set([probe.get()[0] + sum(values)])

                def directly(_: int) -> Iterator[Run]:
                    for number, tap in source.taps():
                        weights = Rows(filters.plain.at(group, panel), width).below(number * source.channels)
                        yield Run(
                            [start(pixel, tap, place) for place in winograd.square(2, rank)], weights, source.channels
                        )

                with when(winograd.is_spoilt(lane_sum(probe.get()[0]))):
                    kernel.tile(results, 2**rank, directly)
                for place in loop(2**rank):
                    at = [*pixel[:2], pixel[2] + (place >> 1), pixel[3] + (place & 1)]
                    with when((at[2] < source.axes[1].out) & (at[3] < source.axes[2].out)):
                        offsets = sink.offsets(group, at)
                        for column in loop(0, columns, lanes):
                            total = (results.below(place).start + column).load(lanes)
                            sink.store(total, offsets, panel * width + column, first_lanes(columns - column, lanes))
