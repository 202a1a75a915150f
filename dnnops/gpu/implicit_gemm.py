"""Contraction as a matrix product whose left side is gathered from x's windows on its way to shared memory."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dnnops.gpu import staging, tensor_cores
from dnnops.gpu.block_sums import GAP, Results, Side, outer_products
from dnnops.gpu.schedule import CYCLES_PER_US, LAUNCH_US, Gpu, Launch, Nest, Residents, in_aligned_runs
from dnnops.gpu.threads import BLOCK, WARP, Divisor, block_index, shared, synchronize, thread_index, unravel
from dnnops.kernels.contraction import (
    CHANNEL,
    CHANNELS_LAST,
    GROUP,
    PIXELS,
    TAPS_FIRST,
    ContractJob,
    Sink,
    Source,
    slides,
    weight_matrix,
)
from dnnops.kernels.language import Number, Pointer, Value, Variables, below, loop, minimum, typed, when, where
from dnnops.kernels.signature import Strided
from dnnops.planner import maps
from dnnops.planner.dtypes import DType, int32
from dnnops.planner.layout import ceil_div, round_up
from dnnops.planner.plan import Decline, Fixed, Plan
from dnnops.planner.tensor import ALIGNMENT

MOST_FLAGS = 30  # one bit for each tap on each axis; the next marks the terms past the end
SCALAR_DEPTH = 16


class Tiling(NamedTuple):
    """A block's sums are `rows` pixels by `columns` filters. `each` is a thread's share, or None on tensor cores."""

    rows: int
    columns: int
    each: tuple[int, int] | None
    stages: int = Fixed(3)

    @classmethod
    def of(cls, rows: int, columns: int, each: tuple[int, int] | None = None, stages: int = 3) -> Tiling:
        return cls(Fixed(rows), Fixed(columns), each and (Fixed(each[0]), Fixed(each[1])), Fixed(stages))

    def __str__(self) -> str:
        return f"{self.rows} by {self.columns}{'' if self.each else ' on tensor cores'}"

    @property
    def depth(self) -> int:
        return SCALAR_DEPTH if self.each else tensor_cores.ROW

    @property
    def stage_cells(self) -> int:
        return (self.rows + self.columns + 2 * GAP * bool(self.each)) * self.depth

    def shared_bytes(self, dtype: DType) -> int:
        stages = self.stages * self.stage_cells * (dtype.compute if self.each else dtype).size
        return max(stages, (self.rows + GAP) * (self.columns + GAP) * dtype.compute.size)


SCALAR_TILINGS = [
    Tiling.of(128, 128, (8, 8)),
    Tiling.of(256, 64, (8, 8)),
    Tiling.of(128, 64, (8, 4)),
    Tiling.of(256, 32, (8, 4)),
    Tiling.of(64, 64, (4, 4), 4),
    Tiling.of(256, 16, (4, 4)),
]
TENSOR_TILINGS = [
    Tiling.of(256, 128, None, 4),
    Tiling.of(128, 128),
    Tiling.of(128, 64, None, 4),
    Tiling.of(128, 32, None, 4),
]


class Terms(NamedTuple):
    """The order of a sum's terms, and how threads share the copying of them."""

    count: Number
    divisors: tuple[Any, ...]
    channels_first: bool
    run: int  # elements in one copy
    by_rows: tuple[bool, bool]  # whether adjacent threads take adjacent rows: of x, and of the weights
    checked: bool  # whether a tap may lie outside x
    is_cached: bool  # whether the copies pass through the first cache


class Output(NamedTuple):
    sink: Sink
    pixels: Nest
    filters: Number
    lanes: int

    @classmethod
    def of(cls, job: ContractJob) -> Output:
        job = job.with_outputs(maps.merged_axes(job.outputs, PIXELS, ordered=True))
        along = 4 if abs(job.y.strides[4]) < abs(job.y.strides[CHANNEL]) or job.y.shape[CHANNEL] == 1 else CHANNEL
        lanes = min(ALIGNMENT // job.y.dtype.size, 8)

        def is_aligned(tensor: Any) -> bool:
            steps = [step for axis, step in enumerate(tensor.strides) if axis != along and tensor.shape[axis] > 1]
            return not tensor.strides[along] or (
                tensor.strides[along] == 1 and in_aligned_runs([tensor], lanes, *steps)
            )

        lanes = lanes if job.y.shape[along] % lanes == 0 and all(map(is_aligned, job.outputs)) else 1
        counts = [size if size > 1 or axis == 3 else Fixed(1) for axis, size in enumerate(job.y.shape[1:5])]
        return cls(Sink.of(job, along), Nest.of(counts), job.y.shape[CHANNEL], Fixed(lanes))


def plan(gpu: Gpu, job: ContractJob, tiling: Tiling, plan: Plan) -> None:
    dtype, (groups, pixels, filters, _) = job.x.dtype, job.sizes
    shared_bytes, sums = tiling.shared_bytes(dtype), tiling.rows * tiling.columns // BLOCK * dtype.compute.size // 4
    if shared_bytes > gpu.shared_bytes or (tiling.each and sums > 64):
        raise Decline("the tile does not fit")
    checked = job.is_padded and sum(axis.kernel for axis in job.axes if slides(axis)) <= MOST_FLAGS
    job, run = _with_runs(plan, job, checked) if not tiling.each else (job, 1)
    if not checked and job.is_padded:
        job = job.zero_padded(plan, job.x.layout, dtype)
    channels, kernel = job.x.shape[CHANNEL], [axis.kernel for axis in job.axes]
    by_pixels = run == 1 and (channels < 8 or abs(job.x.strides[4]) < abs(job.x.strides[CHANNEL]))
    weight = by_pixels and job.taps > 1 and weight_matrix(job.weight, channels_first=True)
    channels_first = bool(weight)
    weight = weight or weight_matrix(job.weight)
    if not weight or (run > 1 and not (weight.strides[2] == 1 and in_aligned_runs([weight], run, *weight.strides[:2]))):
        weight = weight_matrix(maps.zero_extended(plan, job.weight, channels, TAPS_FIRST))
    assert weight
    order = [channels, *kernel] if channels_first else [*kernel, channels]
    by_rows = by_pixels, run == 1 and abs(weight.strides[1]) < abs(weight.strides[2])
    divisors = tuple(map(Divisor.of, order[1:]))
    # A tile that is not whole repeats its last filter, and a narrow one spends its time on x's overlapping windows.
    is_cached = run < 8 or bool(channels % tiling.depth or filters % tiling.columns) or tiling.columns < 64
    terms = Terms(weight.shape[2], divisors, channels_first, Fixed(run), by_rows, checked, is_cached)

    nest = Nest.of([groups, ceil_div(pixels, tiling.rows), ceil_div(filters, tiling.columns)])
    residents = min(2 if sums > 32 or tiling.each is None else 3 if sums > 16 else 4, gpu.shared_bytes // shared_bytes)
    output, rounds = Output.of(job), ceil_div(nest.total, gpu.processors)
    copies = (tiling.rows + tiling.columns) * tiling.depth // (run * BLOCK)
    if tiling.each:
        step = 2 * (tiling.depth * (sums * dtype.compute.size // 4 + sum(tiling.each) * 0.8) + 7 * copies + 50)
    else:
        step = max(sums * 8 * (1.15 if gpu.capability == 90 else 3), 40 * copies * run / 8) + 20 * copies + 100
    block = (
        ceil_div(terms.count, tiling.depth) * max(step, 600 / min(rounds, residents))
        + 900
        + sums * (6 + 40 / output.lanes)
    )
    busy = rounds * block * (1.15 if min(rounds, residents) == 1 else 1) + 2500
    cost = LAUNCH_US + math.hypot(busy / CYCLES_PER_US, job.traffic / gpu.bytes_per_us)
    cost += 0 if tiling.each else 0.5 * job.y.nbytes / gpu.bytes_per_us  # little else runs while a block stores
    counts = [
        size if slides(axis) or size > 1 else Fixed(1) for size, axis in zip(job.y.shape[2:5], job.axes, strict=True)
    ]
    arguments = nest, Source.of(job), Nest.of([job.y.shape[1], *counts]), Strided.of(weight), terms, output, tiling
    plan.launch(contract, *arguments, Residents(Fixed(residents)), schedule=Launch(nest.total, shared_bytes), cost=cost)


def _with_runs(plan: Plan, job: ContractJob, checked: bool) -> tuple[ContractJob, int]:
    """Tensor cores take their operands in aligned runs of channels, which zeros may fill up."""
    channels, x = job.x.shape[CHANNEL], job.x
    run = 4 if channels <= 4 or channels == 12 else 8
    padded, steps = round_up(channels, run), [x.strides[axis] for axis in (GROUP, *PIXELS) if x.shape[axis] > 1]
    if x.strides[CHANNEL] != 1 or not in_aligned_runs([x], run, channels, *steps) or (job.is_padded and not checked):
        if checked or not job.is_padded:
            job = job._replace(
                x=maps.zero_extended(plan, x.unbroadcast([GROUP]), padded, CHANNELS_LAST).broadcast(
                    [*x.shape[:CHANNEL], padded]
                )
            )
            job = job.simplified()
        else:
            job = job.zero_padded(plan, CHANNELS_LAST, x.dtype, padded)
    return job._replace(
        weight=maps.zero_extended(plan, job.weight, padded, TAPS_FIRST) if padded > channels else job.weight
    ), run


class _Copier:
    """A thread's part in filling a stage. The block is arranged as 32 rows by 8 runs."""

    def __init__(self, tiling: Tiling, terms: Terms, rows: int, by_rows: bool) -> None:
        thread, self.tiling, self.lines = thread_index(), tiling, rows
        self.row, run = (thread % WARP, thread // WARP) if by_rows else (thread // 8, thread % 8)
        self.rows = [self.row + first for first in range(0, rows, WARP)]
        self.term, self.terms, self.run = run * terms.run, range(0, tiling.depth, 8 * terms.run), terms.run
        self.is_cached = terms.is_cached

    def fetch(self, tile: Pointer, row: int, term: int, source: Pointer, is_real: Number) -> None:
        if self.tiling.each:
            target = tile + (self.term * (self.lines + GAP) + self.row) + (term * (self.lines + GAP) + row * WARP)
        else:
            target = tensor_cores.cell(tile, self.row, self.term + term) + row * WARP * tensor_cores.ROW
        with when(self.lines >= WARP or self.row < self.lines):
            staging.fetch(target, source, self.run, is_real, is_cached=self.is_cached)


class _Operands:
    def __init__(
        self,
        place: Sequence[Number],
        source: Source,
        pixels: Nest,
        weight: Strided,
        terms: Terms,
        filters: Number,
        tiling: Tiling,
    ) -> None:
        (group, top, left), self.source, self.weight, self.terms = place, source, weight, terms
        self.copiers = [
            _Copier(tiling, terms, rows, by_rows) for rows, by_rows in zip(tiling[:2], terms.by_rows, strict=True)
        ]
        self.filters = [weight.at(group, minimum(left + row, filters - 1)) for row in self.copiers[1].rows]
        indices = [unravel(minimum(top + row, pixels.total - 1), pixels.divisors) for row in self.copiers[0].rows]
        self.windows = [source.cell(group, pixel, (0, 0, 0))[0] for pixel in indices]
        outside = Variables([typed(1 << MOST_FLAGS, int32)] * len(indices))
        for number, axis, shift in self._checked_axes():
            for tap in loop(axis.kernel):
                cells = [axis.start(pixel[1 + number]) + tap * axis.dilation for pixel in indices]
                flag = typed(1 << shift + tap, int32)
                outside.set(
                    [
                        where(below(cell, axis.size), flags, flags | flag)
                        for cell, flags in zip(cells, outside.get(), strict=True)
                    ]
                )
        self.outside = outside.get()

    def _checked_axes(self) -> Iterator[tuple[int, Any, Number]]:
        """Each one's place, window, and first flag."""
        shift: Number = 0
        for place, axis in enumerate(self.source.axes):
            if slides(axis) and self.terms.checked:
                yield place, axis, shift
                shift += axis.kernel

    def fetch(self, first: Number, tiles: Sequence[Pointer]) -> None:
        (cells, weights), terms, x = self.copiers, self.terms, self.source.x
        for step in cells.terms:
            term = first + cells.term + step
            indices = unravel(term, terms.divisors)
            *taps, channel = [*indices[1:], indices[0]] if terms.channels_first else indices
            taps = [tap if slides(axis) else 0 for tap, axis in zip(taps, self.source.axes, strict=True)]
            offset = x.offset(
                0, 0, *(tap * axis.dilation for tap, axis in zip(taps, self.source.axes, strict=True)), channel
            )
            flags = sum(1 << shift + taps[place] % WARP for place, _, shift in self._checked_axes())
            flags = typed(where(term < terms.count, flags, 1 << MOST_FLAGS), int32)
            for row, (window, outside) in enumerate(zip(self.windows, self.outside, strict=True)):
                cells.fetch(tiles[0], row, step, window + offset, outside & flags == 0)
        for step in weights.terms:
            term = first + weights.term + step
            for row, start in enumerate(self.filters):
                weights.fetch(tiles[1], row, step, start + term * self.weight.strides[2], term < terms.count)
        staging.end_batch()


def contract(
    _: Number,
    nest: Nest,
    source: Source,
    pixels: Nest,
    weight: Strided,
    terms: Terms,
    output: Output,
    tiling: Tiling,
    __: Residents,
) -> None:
    group, band, panel = unravel(block_index(), nest.divisors)
    place, dtype = (group, band * tiling.rows, panel * tiling.columns), source.x.pointer.dtype
    operands = _Operands(place, source, pixels, weight, terms, output.filters, tiling)

    def tiles(step: Number) -> tuple[Pointer, Pointer]:
        start = shared(dtype.compute if tiling.each else dtype) + step % tiling.stages * tiling.stage_cells
        return start, start + (tiling.rows + GAP * bool(tiling.each)) * tiling.depth

    for step in loop(tiling.stages - 1):
        operands.fetch(step * tiling.depth, tiles(step))
    sums = Variables([typed(0, dtype.compute)] * (tiling.rows * tiling.columns // BLOCK))
    for step in loop(ceil_div(terms.count, tiling.depth)):
        staging.await_batches(tiling.stages - 2, for_tensor_cores=not tiling.each)
        ahead = step + (tiling.stages - 1)
        if tiling.each:
            operands.fetch(ahead * tiling.depth, tiles(ahead))
            sums.set(outer_products(sums.get(), *_scalar_sides(tiling, *tiles(step)), tiling.depth))
        else:
            running = _tensor_products(tiling, sums.get(), *tiles(step))
            operands.fetch(ahead * tiling.depth, tiles(ahead))
            sums.set(tensor_cores.finish(running))
    staging.await_batches()
    results = Results(shared(dtype.compute), *tiling[:2], output.sink.along == CHANNEL)
    if tiling.each:
        results.put_squares(sums.get(), *_scalar_sides(tiling, *tiles(0)))
    else:
        results.put_fragments(sums.get())
    synchronize()
    _store(results, output, *place)


def _scalar_sides(tiling: Tiling, cells: Pointer, weights: Pointer) -> tuple[Side, Side]:
    """A warp is 8 threads down by 4 across."""
    assert tiling.each
    thread, (down, across) = thread_index(), (tiling.rows // tiling.each[0], tiling.columns // tiling.each[1])
    row, column = thread // 4 % down, thread // (4 * down) * 4 + thread % 4
    return (
        Side(cells, tiling.rows + GAP, 4 * row, 4 * down, tiling.each[0]),
        Side(weights, tiling.columns + GAP, 4 * column, 4 * across, tiling.each[1]),
    )


def _tensor_products(tiling: Tiling, sums: list[Value], cells: Pointer, weights: Pointer) -> list[Value]:
    sums, size = tensor_cores.begin(sums), tiling.columns // 2
    for step in range(tiling.depth // tensor_cores.STEP):
        for band in range(tiling.rows // 128):
            part = slice(band * size, band * size + size)
            sums[part] = tensor_cores.multiply(sums[part], cells + band * 128 * tensor_cores.ROW, weights, step)
    tensor_cores.commit()
    return sums


def _store(results: Results, output: Output, group: Number, top: Number, left: Number) -> None:
    def offsets_of(row: Number) -> list[Number]:
        return output.sink.offsets(group, unravel(top + row, output.pixels.divisors))

    for row, column, offsets in results.cells(output.lanes, offsets_of):
        total = (results.start + results.offset(row, column)).load(output.lanes)
        with when((top + row < output.pixels.total) & (left + column < output.filters)):
            output.sink.store(total, offsets, left + column)
