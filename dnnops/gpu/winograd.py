"""Winograd convolution in one CUDA kernel. A thread sums one of a tile's points, for 8 tiles and 16 filters."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from dnnops.gpu import staging
from dnnops.gpu.block_sums import GAP, Results, Side, outer_products
from dnnops.gpu.schedule import CYCLES_PER_US, LAUNCH_US, Gpu, Launch, Nest, launch_nest
from dnnops.gpu.threads import BLOCK, WARP, Divisor, block_index, shared, synchronize, thread_index, unravel
from dnnops.kernels import winograd
from dnnops.kernels.contraction import CHANNEL, ContractJob, Sink, Source, slides
from dnnops.kernels.language import Number, Pointer, Value, Variables, fma, loop, minimum, typed, when, where
from dnnops.kernels.signature import Strided
from dnnops.planner.dtypes import float32
from dnnops.planner.layout import ceil_div, round_up
from dnnops.planner.plan import Decline, Fixed, Plan

FILTERS, DEPTH = 64, 8  # of a block, and of one of its steps
EACH_TILES, EACH_FILTERS = 8, 16
STEP_CYCLES, BLOCK_CYCLES = 2600, 7000


class Weights(NamedTuple):
    plain: Strided
    transformed: Strided  # [G, panel, step, point, term, filter]
    filters: Number
    terms: Number  # channels times the taps on the axes that are not transformed
    divisors: tuple[Divisor, ...]  # that turn a term into those taps and a channel


def _tiles(rank: int) -> int:
    return BLOCK * EACH_TILES * EACH_FILTERS // (FILTERS * 4**rank)


def plan(gpu: Gpu, job: ContractJob, plan: Plan) -> None:
    rank, (groups, _, filters, depth) = winograd.rank_of(job), job.sizes
    shared_bytes = 4**rank * (_tiles(rank) + GAP) * (FILTERS + GAP) * float32.size
    if job.x.dtype is not float32 or shared_bytes > gpu.shared_bytes:
        raise Decline(f"it needs float32, and {shared_bytes} bytes of shared memory")
    terms, panels, counts = depth // 3**rank, ceil_div(filters, FILTERS), winograd.tile_counts(job, rank)
    with plan.preparing(job.weight):
        transformed = plan.scratch(float32, [groups, panels, ceil_div(terms, DEPTH), 4**rank, DEPTH, FILTERS])
        kernel = [axis.kernel if place < 3 - rank else Fixed(1) for place, axis in enumerate(job.axes)]
        divisors = tuple(map(Divisor.of, [*kernel[1:], job.x.shape[CHANNEL]]))
        weights = Weights(Strided.of(job.weight), Strided.of(transformed), filters, terms, divisors)
        shape = groups, panels, round_up(terms, DEPTH), Fixed(FILTERS)
        launch_nest(
            plan, gpu, transform_weights, shape, weights, Fixed(rank), instructions=120, traffic=3 * transformed.nbytes
        )
    nest = Nest.of([groups, ceil_div(math.prod(counts), _tiles(rank)), panels])
    along = 4 if abs(job.y.strides[4]) < abs(job.y.strides[CHANNEL]) else CHANNEL
    by_tiles = abs(job.x.strides[4]) < abs(job.x.strides[CHANNEL])
    cycles = ceil_div(nest.total, gpu.processors) * (ceil_div(terms, DEPTH) * STEP_CYCLES + BLOCK_CYCLES * (3 - rank))
    arguments = nest, Source.of(job), Nest.of(counts), weights, Sink.of(job, along), Fixed(rank), by_tiles
    cost = LAUNCH_US + math.hypot(cycles / CYCLES_PER_US, job.traffic / gpu.bytes_per_us)
    plan.launch(multiply_tiles, *arguments, schedule=Launch(nest.total, shared_bytes), cost=cost)


def transform_weights(_: Number, nest: Nest, weights: Weights, rank: int) -> None:
    for group, panel, term, column in nest.indices():
        (*tap, channel), number = unravel(term, weights.divisors), panel * FILTERS + column
        is_real = (term < weights.terms) & (number < weights.filters)
        taps = [
            weights.plain.at(group, number, *winograd.moved(tap, place), channel).load(1, is_real)
            for place in winograd.square(3, rank)
        ]
        for point, value in enumerate(winograd.transformed(winograd.of_weights, taps, rank)):
            weights.transformed.at(group, panel, term // DEPTH, point, term % DEPTH, column).store(value)


def multiply_tiles(
    _: Number, nest: Nest, source: Source, tiles: Nest, weights: Weights, sink: Sink, rank: int, by_tiles: bool
) -> None:
    (group, band, panel), thread = unravel(block_index(), nest.divisors), thread_index()
    points, count = 4**rank, _tiles(rank)
    cell_points, weight_points = DEPTH * (count + GAP), DEPTH * FILTERS  # from one point to the next in a stage

    def pixel_of(row: Number) -> list[Number]:
        return winograd.first_pixel(unravel(minimum(band * count + row, tiles.total - 1), tiles.divisors), rank)

    def stage(step: Number) -> tuple[Pointer, Pointer]:
        start = shared(float32) + step % 2 * (points * (cell_points + weight_points))
        return start, start + points * cell_points

    row, term = (thread % WARP, thread // WARP) if by_tiles else (thread // DEPTH, thread % DEPTH)
    pixels, steps = [pixel_of(row + first) for first in range(0, count, WARP)], ceil_div(weights.terms, DEPTH)

    def load(step: Number) -> list[list[Value]]:
        start = weights.transformed.at(group, panel, minimum(step, steps - 1)) + 4 * thread
        for first in range(0, points * weight_points, 4 * BLOCK):
            staging.fetch(stage(step)[1] + 4 * thread + first, start + first, 4)
        staging.end_batch()
        *tap, channel = unravel(step * DEPTH + term, weights.divisors)
        tap, is_real = (
            [
                n if slides(axis) and place < 3 - rank else 0
                for place, (n, axis) in enumerate(zip(tap, source.axes, strict=True))
            ],
            step * DEPTH + term < weights.terms,
        )
        squares = [
            [source.cell(group, pixel, winograd.moved(tap, place)) for place in winograd.square(4, rank)]
            for pixel in pixels
        ]
        return [
            [(cell + channel * source.x.strides[CHANNEL]).load(1, inside & is_real) for cell, inside in cells]
            for cells in squares
        ]

    def publish(step: Number, squares: list[list[Value]]) -> None:
        for place, cells in enumerate(squares):
            for point, value in enumerate(winograd.transformed(winograd.of_cells, cells, rank)):
                (stage(step)[0] + (term * (count + GAP) + row) + (point * cell_points + place * WARP)).store(value)
        staging.await_batches()

    point, member = thread // (BLOCK // points), thread % (BLOCK // points)

    def sides(step: Number) -> tuple[Side, Side]:
        return (
            Side(stage(step)[0] + point * cell_points, count + GAP, member // 4 * 4, count // 2, EACH_TILES),
            Side(stage(step)[1] + point * weight_points, FILTERS, member % 4 * 4, 16, EACH_FILTERS),
        )

    publish(0, load(0))
    sums = Variables([typed(0, float32)] * (EACH_TILES * EACH_FILTERS))
    for step in loop(steps):
        upcoming = load(step + 1)
        sums.set(outer_products(sums.get(), *sides(step), DEPTH))
        publish(step + 1, upcoming)

    results, size = Results(shared(float32), count, FILTERS, sink.along == CHANNEL), (count + GAP) * (FILTERS + GAP)
    results._replace(start=results.start + point * size).put_squares(sums.get(), *sides(0))
    synchronize()
    for line, column, pixel in results.cells(1, pixel_of):
        start, number = results.start + results.offset(line, column), panel * FILTERS + column
        values = Variables(
            winograd.transformed(winograd.of_products, [(start + n * size).load() for n in range(points)], rank)
        )
        with when((band * count + line < tiles.total) & (number < weights.filters)):
            with when(winograd.is_spoilt(sum(values.get()))):
                for place in loop(2**rank):
                    total = _directly(
                        source, weights.plain, group, winograd.moved(pixel, (0, 0, place >> 1, place & 1)), number
                    )
                    values.set([where(place == n, total, value) for n, value in enumerate(values.get())])
            for place, value in zip(winograd.square(2, rank), values.get(), strict=True):
                at = winograd.moved(pixel, (0, *place))
                with when((at[2] < source.axes[1].out) & (at[3] < source.axes[2].out)):
                    sink.store(value, sink.offsets(group, at), number)


def _directly(source: Source, weight: Strided, group: Number, pixel: Sequence[Number], number: Number) -> Value:
    total = Variables([typed(0, float32)])
    for channel in loop(source.channels):
        with when(total.get()[0] == total.get()[0]):  # nothing can change a NaN
            for _, tap in source.taps():
                cell, inside = source.cell(group, pixel, tap)
                value = (cell + channel * source.x.strides[CHANNEL]).load(1, inside)
                total.set([fma(value, weight.at(group, number, *tap, channel).load(), total.get()[0])])
    return total.get()[0]
