"""Contraction with vectors of filters, for channels-last data.

The weights are packed into panels. A tile's rows are pixels, which are read where they lie through a table of
addresses: one for each pixel and tap, with a row of zeros standing for the padding.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from dnnops.cpu.gemm import Microkernel, Rows, Run
from dnnops.cpu.schedule import Blocks, Machine, Nest, Task, blocks_of, launch_nest, pieces, prefetch, vector_emitter
from dnnops.kernels.contraction import CHANNEL, CHANNELS_LAST, PIXELS, ContractJob, Sink, Source, weight_panels
from dnnops.kernels.geometry import Axis
from dnnops.kernels.language import (
    Number,
    Pointer,
    first_lanes,
    loop,
    minimum,
    positions,
    transposed,
    typed,
    when,
    where,
)
from dnnops.kernels.signature import Strided
from dnnops.planner import maps
from dnnops.planner.dtypes import DType, int64
from dnnops.planner.layout import ceil_div, round_up
from dnnops.planner.plan import Decline, Plan
from dnnops.planner.tensor import Tensor

PANEL_BYTES = 160 << 10  # of weights that every tile of a task reads in turn
BLOCK_BYTES = 384 << 10  # of x that every panel reads in turn
MOST_PIXELS, LEAST_PIXELS = 192, 48
LEAST_PREFETCHED = 32  # channels
MOST_ADDRESSES = 1 << 15


class Zeros(NamedTuple):
    size: int

    def pack(self, _: None) -> np.ndarray:
        return np.zeros(self.size, np.uint8)


def zeros(plan: Plan, dtype: DType, count: int) -> Tensor:
    return plan.constant(Zeros(count * dtype.size), dtype, count)


class Blocking(NamedTuple):
    pixels: Nest  # cut into each task's run
    panels: Number  # in a task
    taps: Number  # and channels, in one round of a task's sums
    channels: Number
    prefetches: bool
    order: Blocks


def channels_last(plan: Plan, job: ContractJob, dtype: DType) -> ContractJob:
    is_ready = job.x.dtype is dtype and (job.x.strides[CHANNEL] == 1 or job.x.shape[CHANNEL] == 1)
    return job if is_ready else job.with_x(plan, CHANNELS_LAST, dtype)


def with_whole_vectors(plan: Plan, job: ContractJob, build: Any, *, or_planar: bool = False) -> None:
    """Call `build` with a y whose channels are contiguous, or perhaps its pixels."""
    if job.y.strides[CHANNEL] == 1 or job.y.shape[CHANNEL] == 1 or (or_planar and job.y.strides[4] == 1):
        build(job)
    else:
        job.through(plan, CHANNELS_LAST, build)


def plan(machine: Machine, job: ContractJob, plan: Plan) -> None:
    # Without padding, a tile can step through channels that lie apart, if its rows share their cache lines.
    is_readable = not job.is_padded and job.x.dtype is job.accumulator and (job.x.strides[4] == 1 and job.taps > 1)
    job = job if is_readable and job.x.shape[4] == job.y.shape[4] else channels_last(plan, job, job.accumulator)
    _with_panels(machine, plan, job, job.weight)


def plan_joined(machine: Machine, job: ContractJob, plan: Plan) -> None:
    _with_panels(machine, plan, joined(plan, job), job.weight)


def _with_panels(machine: Machine, plan: Plan, job: ContractJob, weight: Tensor) -> None:
    kernel = Microkernel.fitting(machine.target, job.accumulator, job.sizes[2])
    panels = weight_panels(plan, weight, kernel.width, job.accumulator)
    with_whole_vectors(plan, job, functools.partial(_launch, machine, plan, kernel, panels), or_planar=True)


def joined(plan: Plan, job: ContractJob) -> ContractJob:
    """Few channels make short runs. Once x holds its padding, the taps of a row are one run of memory."""
    (groups, *_, channels), width = job.x.shape, job.axes[2]
    if width.kernel == 1 or width.dilation > 1 or groups > 1:
        raise Decline("it needs one group, and adjacent taps along the width")
    job = job.zero_padded(plan, CHANNELS_LAST, job.accumulator)
    x = job.x.narrow(4, 0, job.x.shape[4] - width.kernel + 1).every(4, width.stride)
    return job._replace(
        x=x.view([*x.shape[:CHANNEL], width.kernel * channels], [*x.strides[:CHANNEL], 1]),
        weight=job.weight.narrow(4, 0, 1),
        axes=(*job.axes[:2], Axis(width.out, width.out)),
    ).simplified()


def _launch(machine: Machine, plan: Plan, kernel: Microkernel, panels: Tensor, job: ContractJob) -> None:
    (groups, pixels, filters, depth), channels, dtype = job.sizes, job.x.shape[CHANNEL], job.accumulator
    room = PANEL_BYTES // (kernel.width * dtype.size)
    taps, chunk = blocks_of(job.taps, room // channels)[0], blocks_of(channels, room, kernel.lanes)[0]
    most = min(
        max(BLOCK_BYTES // (channels * dtype.size), 2 * LEAST_PIXELS),
        MOST_PIXELS,
        MOST_ADDRESSES // (job.taps if job.is_padded else 1),
    )
    shares = machine.cores if pixels >= machine.cores * LEAST_PIXELS else 1
    run, runs = blocks_of(pixels, most, least_count=shares)
    order = Blocks(int(panels.nbytes > 2 * job.x.nbytes and panels.shape[1] >= 2 * machine.cores))
    share = min(groups * runs / 4, 1 / 2 if order.by_weights else math.inf) / machine.cores
    section, sections = blocks_of(panels.shape[1], int(panels.shape[1] * share))
    is_planar = job.y.strides[CHANNEL] != 1 and job.y.shape[CHANNEL] > 1
    stored = job.with_outputs(maps.merged_axes(job.outputs, PIXELS, ordered=True)) if is_planar else job
    machine, (sums,) = machine.buffers(plan, dtype, [run + kernel.lanes, kernel.width])
    machine, tables = machine.buffers(
        plan,
        int64,
        [job.taps, run + kernel.lanes] if job.is_padded else [1, run + kernel.lanes + job.taps],
        [len(job.outputs), run + kernel.lanes + kernel.rows],
    )
    stores = ceil_div(filters, kernel.lanes) * (1.5 + len(job.outputs) / 2)
    if is_planar:
        stores *= 1.5 * round_up(stored.y.shape[4], kernel.lanes) / stored.y.shape[4]
    each_pixel = (
        sections * (1 + 0.5 * job.taps * job.is_padded) * (1 + 8 / job.y.shape[4])
        + stores
        + panels.shape[1] * (job.taps * 2 + 4)
    )
    launch_nest(
        plan,
        machine,
        multiply_pixels,
        order.counts(groups, runs, sections),
        Source.of(job)._replace(x=Strided.along(job.x, CHANNEL)),
        zeros(plan, dtype, channels) if job.is_padded else None,
        Strided.of(panels),
        Sink.of(stored, 4 if is_planar else CHANNEL),
        (*stored.y.shape[1:5], filters),
        Blocking(Nest(job.y.shape[1:5], run), section, taps, chunk, channels >= LEAST_PREFETCHED, order),
        (sums, *tables),
        kernel,
        cycles=groups * (runs * kernel.cycles(run, filters) * depth + pixels * each_pixel),
        traffic=job.traffic + groups * runs * depth * filters * dtype.size // 8,
    )


def multiply_pixels(
    task: Task,
    nest: Nest,
    source: Source,
    padding: Pointer | None,
    weights: Strided,
    sink: Sink,
    stored: tuple[Number, ...],
    blocking: Blocking,
    buffers: tuple[Strided, ...],
    kernel: Microkernel,
) -> None:
    sums, addresses, offsets = (Rows(buffer.at(task.seat), buffer.strides[1]) for buffer in buffers)
    emitter, taps, channels, (counts, run) = vector_emitter(), source.tap_count, source.channels, blocking.pixels
    lane = typed(positions(range(kernel.lanes * sums.start.dtype.size // 8)), int64)
    dtype, step, shifts = sums.start.dtype, source.x.strides[CHANNEL], addresses.start + (run + kernel.lanes)
    for number, tap in () if padding else source.taps():  # then every pixel's taps lie alike
        (shifts + number).store(
            typed(source.x.offset(0, 0, *(n * axis.dilation for n, axis in zip(tap, source.axes, strict=True))), int64)
        )
    filters, is_planar = stored[-1], sink.along != CHANNEL
    for group, block, section in blocking.order.indices(nest, task):
        top, stop = block * run, minimum(block * run + run, math.prod(counts))
        for flat, _, (*outer, column) in pieces(counts, top, stop, lane.lanes):
            for number, tap in source.taps() if padding else [(0, (0, 0, 0))]:
                cells, inside = source.offset(group, [*outer, column + lane], tap)
                cells = emitter.address(source.x.pointer) + cells * dtype.size
                cells = where(inside, cells, emitter.address(padding)) if padding else cells
                (addresses.below(number).start + (flat - top)).store(cells)
            for place, offset in enumerate([] if is_planar else sink.offsets(group, [*outer, column + lane])):
                (offsets.below(place).start + (flat - top)).store(typed(offset, int64, lane.lanes))
        span = blocking.panels * kernel.width
        for left in loop(section * span, minimum(section * span + span, filters), kernel.width):
            columns = minimum(filters - left, kernel.width)
            for first_tap, last_tap, first_channel, last_channel in _rounds(taps, channels, blocking):
                panel = Rows(weights.at(group, left // kernel.width), kernel.width).below(first_channel)
                is_first, is_last = first_tap + first_channel == 0, (last_tap == taps) & (last_channel == channels)
                depth = last_channel - first_channel
                size = (last_tap - first_tap) * depth
                for first, count in kernel.tiles(stop - top):

                    def runs(height: int) -> Iterator[Run]:
                        # The first few tiles each fetch a part of the next weights.
                        part = (first + kernel.rows - 1) // kernel.rows % kernel.vectors * size
                        upcoming = Rows(panel.below(first_tap * channels + size).start, kernel.lanes).below(part)
                        for tap in loop(first_tap, last_tap):
                            table = addresses.below(tap if padding else 0).start + first
                            shift = first_channel * step + (0 if padding else (shifts + tap).load())
                            rows = [emitter.pointer_at((table + n).load(), dtype) + shift for n in range(height + 1)]
                            ahead = upcoming.below((tap - first_tap) * channels), Rows(rows.pop(), kernel.rows)
                            yield Run(rows, panel.below(tap * channels), depth, step, ahead[: 2 * blocking.prefetches])

                    # The same few lines serve every tile, if nothing is carried.
                    out = sums.below(first if is_planar else where(is_first & is_last, 0, first))
                    kernel.tile(out, count, runs, add=~is_first, columns=columns)
                    if not is_planar:
                        with when(is_last):
                            store_rows(sink, out, offsets.right(first), count, left, columns, kernel.lanes)
            if is_planar:
                store_planes(sink, sums, group, (stored[:4], top, stop), left, columns, kernel.lanes)


def store_planes(
    sink: Sink, sums: Rows, group: Number, run: tuple[Any, Number, Number], left: Number, columns: Number, lanes: int
) -> None:
    """Finish a `run` of pixels for a planar y. Each square of sums is transposed into the rows after the run."""
    for column in loop(0, columns, lanes):
        for flat, count, pixel in pieces(*run, lanes):
            square, spare, offsets = (
                sums.below(flat - run[1]).right(column),
                sums.below(run[2] - run[1]),
                sink.offsets(group, pixel),
            )
            for start, vector in zip(
                spare.starts(0, lanes), transposed([at.load(lanes) for at in square.starts(0, lanes)]), strict=True
            ):
                start.store(vector)
            for line in loop(minimum(columns - column, lanes)):
                y, channel = sink.tensors[0], left + column + line
                prefetch(y.pointer + offsets[0] + channel * y.strides[CHANNEL] + 2 * lanes, write=True)
                sink.store(spare.below(line).start.load(lanes), offsets, channel, first_lanes(count, lanes))


def store_rows(sink: Sink, sums: Rows, offsets: Rows, count: Number, left: Number, columns: Number, lanes: int) -> None:
    """Finish some pixels' sums for the filters from `left` on. `offsets` has a row for each of the sink's tensors."""
    for column in loop(0, columns, lanes):
        mask = first_lanes(columns - column, lanes)
        for row in loop(count):
            places = [(start + row).load() for start in offsets.starts(0, len(sink.tensors))]
            prefetch(sink.tensors[0].pointer + (offsets.start + row + count).load() + left + column, write=True)
            sink.store((sums.below(row).start + column).load(lanes), places, left + column, mask)


def _rounds(taps: Number, channels: Number, blocking: Blocking) -> Iterator[tuple[Number, ...]]:
    """Loop over the parts of a panel that fit the cache: a range of taps, and a range of channels."""
    for tap in loop(0, taps, blocking.taps):
        for channel in loop(0, channels, blocking.channels):
            yield tap, minimum(tap + blocking.taps, taps), channel, minimum(channel + blocking.channels, channels)
