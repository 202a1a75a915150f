"""Contraction with vectors of pixels, for planar data.

A task gathers the windows of a few panels of pixels, a few channels at a time. A tile's rows are filters, which are
read where they lie.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import NamedTuple

from dnnops.cpu.gemm import Microkernel, Rows, Run
from dnnops.cpu.schedule import Machine, Nest, Task, blocks_of, launch_nest, pieces, prefetch
from dnnops.kernels.contraction import (
    CHANNEL,
    CHANNELS_FIRST,
    PIXELS,
    PLANAR,
    ContractJob,
    Sink,
    Source,
    slides,
    weight_matrix,
)
from dnnops.kernels.language import (
    Number,
    Pointer,
    Value,
    Variables,
    below,
    first_lanes,
    loop,
    minimum,
    positions,
    shuffle,
    typed,
    when,
    where,
)
from dnnops.kernels.signature import Strided
from dnnops.planner import maps
from dnnops.planner.dtypes import int64
from dnnops.planner.layout import ceil_div
from dnnops.planner.plan import Decline, Fixed, Plan

DEPTH = 384  # terms in one round of a task's sums
PANELS_BYTES = 288 << 10
SUMS_BYTES = 320 << 10
MOST_PANELS = 8
LEAST_RUN = 32  # channels, for weights that hold each tap's together
MOST_TAPS = 1 << 13
LARGEST_SHUFFLED_STEP = 4
Loader = Callable[[Pointer], Value]


class Blocking(NamedTuple):
    pixels: Number  # in a task
    filters: Number  # in a task
    channels: Number  # in one round of its sums
    taps_first: bool  # in the weights' memory


def plan(machine: Machine, job: ContractJob, plan: Plan) -> None:
    if not job.x.dtype.is_float or job.taps > MOST_TAPS:
        raise Decline(f"it needs floats, and at most {MOST_TAPS} taps")
    if job.x.strides[4] != 1 and job.x.strides[CHANNEL] == 1 and job.x.shape[CHANNEL] > LARGEST_SHUFFLED_STEP:
        job = job.with_x(plan, PLANAR)
    taps_first = not weight_matrix(job.weight, channels_first=True) and job.x.shape[CHANNEL] >= LEAST_RUN
    weight = weight_matrix(job.weight, channels_first=not taps_first)
    is_reused = job.sizes[1] > 4 * machine.target.vector_bytes
    if not weight or weight.dtype is not job.accumulator or (weight.strides[2] != 1 and is_reused):
        weight = weight_matrix(maps.converted(plan, job.weight, CHANNELS_FIRST, job.accumulator), channels_first=True)
        taps_first = False

    def build(job: ContractJob) -> None:
        assert weight
        _launch(machine, plan, job, Strided.along(weight, 2), taps_first)

    if job.y.strides[CHANNEL] == 1 and job.y.strides[4] != 1 and job.y.shape[CHANNEL] > 1:
        job.through(plan, PLANAR, build)
    else:
        build(job)


def _launch(machine: Machine, plan: Plan, job: ContractJob, weight: Strided, taps_first: bool) -> None:
    (groups, pixels, filters, depth), channels, dtype = job.sizes, job.x.shape[CHANNEL], job.accumulator
    kernel = Microkernel.fitting(machine.target, dtype, pixels)
    row_bytes, panels = kernel.width * dtype.size, ceil_div(pixels, kernel.width)
    chunk, rounds = blocks_of(channels, max(DEPTH // job.taps, LEAST_RUN * taps_first))
    most = min(PANELS_BYTES // (chunk * job.taps * row_bytes), MOST_PANELS, groups * panels // (2 * machine.cores))
    most = most if rounds == 1 else min(most, max(SUMS_BYTES // (filters * row_bytes), 2))
    together, blocks = blocks_of(panels, most)
    shares = machine.cores // math.gcd(machine.cores, groups * blocks) if groups * blocks < 4 * machine.cores else 1
    most = filters if rounds == 1 else SUMS_BYTES // (together * row_bytes)
    band, bands = blocks_of(filters, most, kernel.rows, least_count=shares)
    shapes = (
        [together, chunk * job.taps, kernel.width],
        [(band if rounds > 1 else 0) + kernel.rows + 1, together * kernel.width],
    )
    machine, buffers = machine.buffers(plan, dtype, *shapes)
    flat = job.with_outputs(maps.merged_axes(job.outputs, PIXELS, ordered=True))
    machine, (table,) = machine.buffers(plan, int64, [together * kernel.width, 2 + len(job.outputs)])

    vectors = pixels / flat.y.shape[4] * ceil_div(flat.y.shape[4], kernel.lanes)
    storing = vectors * filters * (2.5 + len(job.outputs) if flat.y.strides[4] == 1 else 4 * kernel.lanes)
    multiplying = 1.12 * kernel.cycles(filters, pixels) * (depth + 3 * rounds)
    weight_bytes, has_short_runs = groups * depth * filters * dtype.size, taps_first and rounds > 1
    launch_nest(
        plan,
        machine,
        multiply_filters,
        (groups, blocks, bands),
        Source.of(job),
        pixel_step(job),
        weight,
        Sink.of(flat, 4),
        (job.y.shape[1:5], flat.y.shape[1:5], filters),
        Blocking(together * kernel.width, band, chunk, taps_first),
        (*buffers, table),
        kernel,
        cycles=groups * (multiplying + bands * gathering(job, kernel, rounds) + storing),
        traffic=job.traffic + blocks * weight_bytes // 8 + 3 * has_short_runs * weight_bytes,
    )


def pixel_step(job: ContractJob) -> int:
    """Between the cells of adjacent pixels. It is compiled in if a shuffle can pick them out."""
    step = job.x.strides[4] * job.axes[2].stride if job.y.shape[4] > 1 else 1
    return Fixed(step) if 1 <= step <= LARGEST_SHUFFLED_STEP else step


def gathering(job: ContractJob, kernel: Microkernel, rounds: int) -> float:
    """The cycles to fill one group's panels."""
    pixels, length, step = job.sizes[1], job.y.shape[4], pixel_step(job)
    count = pixels / length * ceil_div(length, kernel.lanes) + ceil_div(pixels, kernel.width) * bool(
        length % kernel.lanes
    )
    each = 1 + 1.5 * step if type(step) is Fixed else 3 * kernel.lanes
    return count * job.taps * (20 * rounds + job.x.shape[CHANNEL] * each)


def spaced_loader(step: Number, lanes: int, flags: Callable[[Value], Number]) -> Loader:
    """Loads vectors of elements `step` apart, with zeros in each lane for which flags(lane) does not hold."""
    if isinstance(step, Value):
        mask = flags(positions(range(lanes)))
        return lambda start: start.gather(positions(range(lanes)) * step, mask)
    owners = [n // step if n % step == 0 else lanes for n in range(step * lanes)]
    masks = {first: flags(positions(owners[first : first + lanes])) for first in range(0, step * lanes, lanes)}
    wanted = range(0, step * lanes, step)
    return lambda start: shuffle([(start + first).load(lanes, mask) for first, mask in masks.items()], wanted)


class Gatherer(NamedTuple):
    """Copies the windows of a task's pixels into its panels, with a row for each channel and tap."""

    source: Source
    step: Number
    counts: Sequence[Number]  # of y's pixels
    kernel: Microkernel
    panels: Rows
    taps_first: bool = False

    def clear_tail(self, pixels: Number) -> None:
        """What lies past the last pixel may be subnormal, which is slow."""
        lanes, width, last = self.kernel.lanes, self.kernel.width, self.panels.below(pixels // self.kernel.width).start
        for column in loop(pixels % width // lanes * lanes, where(pixels % width != 0, width, 0), lanes):
            for cell in loop(column, self.panels.pitch, width):
                (last + cell).store(typed(0, last.dtype, lanes))

    def fill(self, group: Number, pixels: Sequence[Number], channels: Sequence[Number], ahead: Number) -> None:
        """For a range of each. The cells that lie so far `ahead` are fetched meanwhile."""
        (first, stop), width = pixels, self.kernel.width
        pitches = (
            (width, (channels[1] - channels[0]) * width) if self.taps_first else (self.source.tap_count * width, width)
        )
        for start in loop(first, stop, width):
            for flat, count, pixel in pieces(self.counts, start, minimum(start + width, stop), self.kernel.lanes):
                target = Strided(self.panels.below((start - first) // width).start + (flat - start), pitches)
                self._copy(target, group, pixel, count, channels, ahead)

    def _copy(
        self,
        target: Strided,
        group: Number,
        pixel: Sequence[Number],
        count: Number,
        channels: Sequence[Number],
        ahead: Number,
    ) -> None:
        """For `count` pixels of one row. The width's taps come first, since only they change the mask."""
        (*outer, axis), lanes, used = self.source.axes, self.kernel.lanes, first_lanes(count, self.kernel.lanes)
        rows = self.source._replace(axes=(*outer, axis._replace(kernel=Fixed(1))))
        for column in loop(axis.kernel):

            def flags(lane: Value, column: Number = column) -> Value:
                cells = lane * axis.stride + (axis.start(pixel[3]) + column * axis.dilation)
                return (lane < count) & (below(cells, axis.size) if slides(axis) else True)

            load = spaced_loader(self.step, lanes, flags)
            for row, tap in rows.taps():
                start, inside = rows.cell(group, pixel, (*tap[:2], column))
                place = Rows(target.at(0, row * axis.kernel + column), target.strides[0]).below(-channels[0])
                with when(inside):
                    for channel in loop(*channels):
                        cell = start + channel * self.source.x.strides[CHANNEL]
                        prefetch(cell + ahead, level=2)
                        place.below(channel).start.store(load(cell), used)
                with when(inside is not True and ~inside):
                    for channel in loop(*channels):
                        place.below(channel).start.store(typed(0, place.start.dtype, lanes), used)


def multiply_filters(
    task: Task,
    nest: Nest,
    source: Source,
    step: Number,
    weight: Strided,
    sink: Sink,
    sizes: tuple[Number, ...],
    blocking: Blocking,
    buffers: tuple[Strided, ...],
    kernel: Microkernel,
) -> None:
    panels, sums, table = (Rows(buffer.at(task.seat), buffer.strides[1]) for buffer in buffers)
    (counts, flat_counts, filters), (_, _, lanes), width = sizes, kernel, kernel.width
    gatherer = Gatherer(source, step, counts, kernel, panels, blocking.taps_first)
    for group, block, band in nest.indices(task):
        first, top = block * blocking.pixels, band * blocking.filters
        stop, counter = minimum(first + blocking.pixels, math.prod(counts)), Variables([typed(0, int64)])
        for flat, count, pixel in pieces(flat_counts, first, stop, lanes):
            for field, value in enumerate([flat - first, count, *sink.offsets(group, pixel)]):
                (table.below(counter.get()[0]).start + field).store(value)
            counter.set([counter.get()[0] + 1])
        gatherer.clear_tail(stop - first)
        for channel in loop(0, source.channels, blocking.channels):
            channels = channel, minimum(channel + blocking.channels, source.channels)
            is_first, is_last = channel == 0, channels[1] == source.channels
            ahead = where(is_first & is_last, blocking.pixels * step, blocking.channels * source.x.strides[CHANNEL])
            chunk = channels[1] - channel
            gatherer.fill(group, (first, stop), channels, ahead)
            left, term = Rows(weight.at(group, top), weight.strides[1]), weight.strides[2]
            for row, height in kernel.tiles(minimum(blocking.filters, filters - top)):
                out = sums.below(where(is_first & is_last, 0, row))
                for start in loop(0, stop - first, width):
                    panel = Rows(panels.below(start // width).start, width)

                    def runs(height: int) -> Iterator[Run]:
                        depth = chunk if blocking.taps_first else chunk * source.tap_count
                        for tap in loop(source.tap_count if blocking.taps_first else 1):
                            terms = tap * source.channels + channel * (1 if blocking.taps_first else source.tap_count)
                            yield Run(
                                left.right(terms * term).starts(row, height), panel.below(tap * chunk), depth, term
                            )

                    kernel.tile(out.right(start), height, runs, add=~is_first, columns=stop - first - start)
                with when(is_last):
                    for piece in loop(counter.get()[0]):
                        place, count, *offsets = (
                            (table.below(piece).start + n).load() for n in range(2 + len(sink.tensors))
                        )
                        for line in loop(height):
                            total = (out.below(line).start + place).load(lanes)
                            y = sink.tensors[0]
                            prefetch(
                                y.pointer + offsets[0] + (top + row + line + height) * y.strides[CHANNEL], write=True
                            )
                            sink.store(total, offsets, top + row + line, first_lanes(count, lanes))
