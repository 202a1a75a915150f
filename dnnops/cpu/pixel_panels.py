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

    step = job.x.strides[4] * job.axes[2].stride if job.y.shape[4] > 1 else 1
    is_shuffled = 1 <= step <= LARGEST_SHUFFLED_STEP
    count = pixels / job.y.shape[4] * ceil_div(job.y.shape[4], kernel.lanes) + panels * bool(
        job.y.shape[4] % kernel.lanes
    )
    gathering = count * job.taps * (20 * rounds + channels * (1 + 1.5 * step if is_shuffled else 3 * kernel.lanes))
    vectors = pixels / flat.y.shape[4] * ceil_div(flat.y.shape[4], kernel.lanes)
    storing = vectors * filters * (2.5 + len(job.outputs) if flat.y.strides[4] == 1 else 4 * kernel.lanes)
    launch_nest(
        plan,
        machine,
        multiply_filters,
        (groups, blocks, bands),
        Source.of(job),
        Fixed(step) if is_shuffled else step,
        weight,
        Sink.of(flat, 4),
        (job.y.shape[1:5], flat.y.shape[1:5], filters),
        Blocking(together * kernel.width, band, chunk, taps_first),
        (*buffers, table),
        kernel,
        cycles=groups * (1.12 * kernel.cycles(filters, pixels) * (depth + 3 * rounds) + bands * gathering + storing),
        traffic=job.traffic + groups * blocks * depth * filters * dtype.size // 8,
    )


def spaced_loader(step: Number, lanes: int, flags: Callable[[Value], Number]) -> Callable[[Pointer], Value]:
    """Loads vectors of elements `step` apart, with zeros in each lane for which flags(lane) does not hold."""
    if isinstance(step, Value):
        mask = flags(positions(range(lanes)))
        return lambda start: start.gather(positions(range(lanes)) * step, mask)
    span = lanes << (step - 1).bit_length()  # masks are fast on whole vectors
    mask = flags(positions([n // step if n % step == 0 else lanes for n in range(span)]))
    return lambda start: shuffle([start.load(span, mask)], range(0, step * lanes, step))


def _gather(
    source: Source,
    step: Number,
    group: Number,
    piece: tuple[Number, ...],
    channels: Sequence[Number],
    target: Strided,
    kernel: Microkernel,
    ahead: Number,
) -> None:
    """Copy one piece's cells to a row of the panel for each channel and tap."""
    (_, count, pixel), axis, lanes = piece, source.axes[2], kernel.lanes
    used = first_lanes(count, lanes)
    for number, tap in source.taps():
        start, inside = source._replace(axes=(*source.axes[:2], axis._replace(kernel=Fixed(1)))).cell(group, pixel, tap)

        def flags(lane: Value, tap: Sequence[Number] = tap, inside: Number = inside) -> Value:
            cells = lane * axis.stride + (axis.start(pixel[3]) + tap[2] * axis.dilation)
            return (lane < where(inside, count, 0)) & (below(cells, axis.size) if slides(axis) else True)

        load = spaced_loader(step, lanes, flags)
        for channel in loop(*channels):
            cell = start + channel * source.x.strides[CHANNEL]
            prefetch(cell + ahead, level=2)
            target.at(channel - channels[0], number).store(load(cell), used)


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
    for group, block, band in nest.indices(task):
        first, top = block * blocking.pixels, band * blocking.filters
        stop, counter = minimum(first + blocking.pixels, math.prod(counts)), Variables([typed(0, int64)])
        for flat, count, pixel in pieces(flat_counts, first, stop, lanes):
            for field, value in enumerate([flat - first, count, *sink.offsets(group, pixel)]):
                (table.below(counter.get()[0]).start + field).store(value)
            counter.set([counter.get()[0] + 1])
        with when((stop - first) % width != 0):  # what lies there may be subnormal, which is slow
            for cell in loop((stop - first) % width // lanes * lanes, panels.pitch, width):
                (panels.below((stop - first) // width).start + cell).store(typed(0, panels.start.dtype, lanes))
        for channel in loop(0, source.channels, blocking.channels):
            channels = channel, minimum(channel + blocking.channels, source.channels)
            is_first, is_last = channel == 0, channels[1] == source.channels
            ahead = where(is_first & is_last, blocking.pixels * step, blocking.channels * source.x.strides[CHANNEL])
            chunk = channels[1] - channel
            pitches = (width, chunk * width) if blocking.taps_first else (source.tap_count * width, width)
            for start in loop(first, stop, width):
                for piece in pieces(counts, start, minimum(start + width, stop), lanes):
                    target = Strided(panels.below((start - first) // width).start + (piece[0] - start), pitches)
                    _gather(source, step, group, piece, channels, target, kernel, ahead)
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
