"""CPU kernels for sliding windows: pooling, LRN and depthwise convolution."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator
from typing import NamedTuple

from dnnops.cpu.schedule import Machine, Nest, Task, launch_nest
from dnnops.cpu.strips import WIDEST_SHUFFLE, Lookahead, PixelStrip, Roll, Strip, lane_pattern
from dnnops.cpu.target import Target
from dnnops.kernels import scan
from dnnops.kernels.geometry import ONE, UNIT
from dnnops.kernels.language import (
    Number,
    Pointer,
    Value,
    Variables,
    emitter,
    first_lanes,
    fold_lanes,
    loop,
    minimum,
    positions,
    typed,
    when,
)
from dnnops.kernels.reducers import BlockedSumOfSquares
from dnnops.kernels.tile import Tiling
from dnnops.kernels.window import Site, WindowJob
from dnnops.planner.layout import ceil_div, round_up
from dnnops.planner.plan import Candidates, Decline, Fixed, Plan

BAND_BYTES = 24 << 10  # of input in one unit of work, if its rows are short
LONG_ROW_BYTES = 4096  # longer rows are streams of their own, and a unit has about LONG_ROWS of them
LONG_ROWS = 8
RUN_BYTES = 64 << 10  # the most of one row in a unit
AHEAD_BYTES = 512
CACHED_BYTES = 1 << 20  # a smaller job gains nothing from prefetching
UNITS_PER_CORE = 2
SCAN_VECTORS = 4


class Stream(NamedTuple):
    """A unit prefetches at ahead + strip * across + row * down, so that memory is read in order."""

    ahead: Number
    across: Number
    down: Number
    down_if_wide: Number

    def at(self, origin: Pointer, strip: Number, tiling: Tiling) -> Lookahead:
        return Lookahead(
            origin + (self.ahead + strip * self.across), self.down if tiling.columns == 1 else self.down_if_wide
        )


class Walk(NamedTuple):
    """A unit of work is `rows` by `span` outputs, of all channels."""

    rows: Number
    span: Number
    inputs: Stream
    outputs: Stream
    masks_are_free: bool
    few_channels: bool  # too few to fill a vector


def candidates(machine: Machine, job: WindowJob) -> Candidates:
    lanes = machine.target.lanes(job.accumulator)
    for name, shaped, pixels in _shapes(job, lanes):
        yield name, functools.partial(_plan_strips, machine, shaped, pixels)
    for whole, name in enumerate(["scan each window", "scan whole planes"]):
        yield name, functools.partial(_plan_scan, machine, job, bool(whole), 1)
        if job.inner > 1:
            yield f"{name} in several vectors", functools.partial(_plan_scan, machine, job, bool(whole), SCAN_VECTORS)


def _shapes(job: WindowJob, lanes: int) -> Iterator[tuple[str, WindowJob, int]]:
    """Each way to fill a vector: the job as it sees it, and the pixels in a vector."""
    if isinstance(job.reducer, BlockedSumOfSquares):
        yield "strips of channel blocks", job, max(lanes, job.reducer.block)
        return
    if job.inner <= lanes // 2:
        yield "strips of pixels", job.stacked(), lanes // job.inner
    if job.inner > 1:
        rolls = job.axes[1] is UNIT and (not job.filters or job.axes[2].kernel <= 12)
        upright = job.upright() if rolls else job
        yield "strips of channels", upright, lanes if upright.inner == 1 else 1


def _tiling(target: Target, job: WindowJob, pixels: int) -> Tiling:
    """The widest strip that pays, and that fits the registers."""
    depth, height, width = job.axes
    unroll_height = height.kernel <= 32 and ceil_div(height.kernel, height.stride) <= target.registers * 3 // 4
    taps = height.kernel * width.kernel * bool(job.filters)
    is_light = taps < target.registers // 2  # then its weights stay in registers, and nothing is gained by sharing them
    if width is UNIT:
        most = 1
    elif height is UNIT:
        most = 8 if pixels == 1 else 4
    elif pixels == 1:
        most = 4 - min(width.stride, 2) if taps and is_light and depth is UNIT else 4
    else:
        most = 4 if width.kernel == 1 or not is_light else 2 if taps and depth is not UNIT else 1
    # Channel vectors whose windows barely overlap go a row at a time instead, which reads memory in order.
    rolls = height is not UNIT and (pixels > 1 or width is UNIT or height.stride < max(height.kernel - 1, 2))
    if not rolls and height is not UNIT:
        most = 4 if height.kernel > height.stride and not job.indices else 2
    lanes, unroll_width = max(target.lanes(job.accumulator), pixels), width.kernel <= (64 if height.kernel == 1 else 16)
    tiling = Tiling(1, 1, lanes, pixels, unroll_height, unroll_width, rolls)
    each = Roll.of(height, tiling).open_rows * (1 + bool(job.indices)) + 1
    return tiling._replace(columns=max(min((target.registers - 3 - taps * is_light * rolls) // each, most), 1))


def _walk(machine: Machine, job: WindowJob, tiling: Tiling, roll: Roll) -> Walk:
    (depth, height, width), size = job.axes, job.x.dtype.size
    is_long = width.size * job.inner * size >= LONG_ROW_BYTES or not tiling.rolls
    rows = LONG_ROWS // len(roll.new_taps) if is_long else BAND_BYTES // (width.size * job.inner * size * height.stride)
    rows = max(rows, 4 * (roll.open_rows - 1), 1) * roll.phases  # each band reads its neighbour's last rows again
    bands, runs = (
        max(height.out // rows, 1) if tiling.rolls else height.out,
        ceil_div(width.size * job.inner * size, RUN_BYTES),
    )
    # Few planes are cut further, so that every core has a few units: across if the rows are long, else down.
    wanted = ceil_div(UNITS_PER_CORE * machine.cores, job.outer * depth.out)
    if is_long:
        runs = min(max(runs, ceil_div(wanted, bands)), ceil_div(width.out, tiling.width))
    bands = max(bands, min(ceil_div(wanted, runs), height.out // (roll.phases * roll.open_rows)))
    rows = ceil_div(height.out, bands)
    vector = tiling.lanes if tiling.pixels == 1 else tiling.pixels * job.inner

    def stream(columns: int, row_stride: int, stride: int, reads: int, lead: int) -> Stream:
        across, pitch = vector * stride, columns * job.inner * row_stride
        if job.traffic < CACHED_BYTES:
            return Stream(0, 0, 0, 0)
        if is_long:  # further along the same row
            down = columns * job.inner * (height.dilation if reads > 1 else row_stride * roll.phases)
            return Stream(max(AHEAD_BYTES // size, tiling.width * stride * job.inner), across, down, down)
        return Stream(rows * pitch, across * (rows + lead) * reads, across, across * tiling.columns)  # the next band

    return Walk(
        rows if tiling.rolls else ONE,
        round_up(ceil_div(width.out, runs), tiling.width),
        stream(width.size, height.stride, width.stride, len(roll.new_taps), roll.open_rows - 1),
        stream(width.out, 1, 1, 1, 0),
        machine.target.has_masks,
        tiling.pixels == 1 and job.inner < tiling.lanes,
    )


def _turn_cycles(job: WindowJob, tiling: Tiling, roll: Roll) -> float:
    """For one vector of results."""
    (depth, height, width), rows = job.axes, len(roll.new_taps)
    if tiling.pixels == 1:
        loads = 1.6 * tiling.work(job._replace(axes=(UNIT, UNIT, width)))[0] / tiling.columns
    else:
        loads = 0.6 * width.kernel * (width.stride if width.stride <= WIDEST_SHUFFLE else 4 * tiling.lanes)
    merges = rows * (width.kernel - 1) + roll.taps if job.reducer.separable else roll.taps * width.kernel
    looped = 0 if tiling.unroll_width else 4 * rows * width.kernel / tiling.columns
    layers = depth.kernel * (1 if tiling.unroll_height else height.kernel)
    return 1.5 + layers * max(rows * loads, 0.5 * merges * job.reducer.effort, looped) + 8 * bool(job.epilogue.operands)


def _plan_strips(machine: Machine, job: WindowJob, pixels: int, plan: Plan) -> None:
    if job.filters and job.filters.by_channel:
        raise Decline("gathering the weights for each strip costs more than packing them once")
    tiling = _tiling(machine.target, job, pixels)
    job = tiling.specialise(job)
    (depth, height, width), roll = job.axes, Roll.of(job.axes[1], tiling)
    walk = _walk(machine, job, tiling, roll)
    groups = job.filters.groups if job.filters else ONE
    bands = ONE if type(height.out) is Fixed else ceil_div(height.out, walk.rows)
    counts = (job.outer // groups, groups, depth.out, bands, ceil_div(width.out, walk.span))
    vectors = ceil_div(width.out, pixels) * (1 if pixels > 1 else ceil_div(job.inner, tiling.lanes))
    turns = walk.rows + (roll.open_rows - 1) * roll.phases
    cycles = (
        job.outer * depth.out * bands * (10 + vectors * (10 / tiling.columns + turns * _turn_cycles(job, tiling, roll)))
    )
    launch_nest(plan, machine, window_strips, counts, job, tiling.compiled(), walk, cycles=cycles, traffic=job.traffic)


def _reach(job: WindowJob, tiling: Tiling) -> Number:
    """The input columns that a strip's loads cover."""
    width = job.axes[2]
    if tiling.pixels == 1:
        return (tiling.columns - 1) * width.stride + width.extent
    last_tap = (width.kernel - 1) * width.dilation
    offset = (tiling.width - tiling.pixels) * width.stride + (last_tap if tiling.unroll_width else 0)
    first, pattern = lane_pattern(tiling, job.inner, width, offset)
    return ceil_div(first + round_up(max(pattern) + 1, tiling.lanes), job.inner) + (
        0 if tiling.unroll_width else last_tap
    )


def _across(
    job: WindowJob, wide: Tiling, start: Number, stop: Number, masked: bool
) -> Iterator[tuple[Tiling, Number, bool]]:
    """Loop over a row's strips: each one's tiling, first column, and whether it must check the edges.

    Wide strips cover the middle, and strips one vector wide the rest. With `masked`, checking costs nothing.
    """
    width, narrow = job.axes[2], wide._replace(columns=1)
    if width is UNIT or (masked and wide.columns == 1):
        for x in loop(start, stop, narrow.width):
            yield narrow, x, masked and width is not UNIT
        return
    done = Variables([typed(start, emitter().index)])
    for _ in loop(start, stop, narrow.width):
        (x,) = done.get()
        if masked:
            fits = x + wide.width - wide.pixels < stop
        else:
            fits = (width.start(x) >= 0) & (width.start(x) + _reach(job, wide) <= width.size) & (x + wide.width <= stop)
        for tiling, condition, checked in ((wide, fits, masked), (narrow, ~fits & (x < stop), True)):
            with when(condition):
                yield tiling, x, checked
                done.set([x + tiling.width])


def window_strips(task: Task, nest: Nest, job: WindowJob, wide: Tiling, walk: Walk) -> None:
    (depth, height, width), lanes = job.axes, wide.lanes
    kind, mask = PixelStrip if wide.pixels > 1 else Strip, first_lanes(job.inner, lanes) if walk.few_channels else True
    vectors = 1 if wide.pixels > 1 or walk.few_channels else ceil_div(job.inner, lanes)
    for batch, group, z, band, run in nest.indices(task):
        outer, y, start = batch * nest.counts[1] + group, band * walk.rows, run * walk.span
        stop = minimum(start + walk.span, width.out)
        for tiling, x, checked in _across(job, wide, start, stop, walk.masks_are_free):
            for vector in loop(vectors):
                # A last vector that would hang over starts early instead, and repeats some channels.
                channel = minimum(vector * lanes, job.inner - lanes) if isinstance(vectors, Value) else 0
                strip = kind(job, tiling, outer, group, z, x, channel, checked, mask)
                place = x // tiling.pixels * vectors + vector * tiling.columns
                inputs = walk.inputs.at(strip.row_start(depth.start(z), height.start(y)), place, tiling)
                outputs = walk.outputs.at(job.y + strip.row_offset(y), place, tiling)
                strip.run(y, minimum(walk.rows, height.out - y) if wide.rolls else 1, inputs, outputs)


def _plan_scan(machine: Machine, job: WindowJob, whole: bool, vectors: int, plan: Plan) -> None:
    job = scan.specialise(plan, job, whole=whole)
    depth, height, width = job.axes
    lanes = machine.target.lanes(job.accumulator)
    along = job.inner == 1 and width.dilation == 1
    groups = ONE if along else ceil_div(job.inner, lanes * vectors)
    counts = (job.outer, depth.out, height.out, width.out, groups)
    steps = ceil_div(width.most_taps, lanes) if along else width.most_taps
    per_row = (2 if whole else 5) + steps * max(1.5, vectors * job.reducer.effort * 0.7)
    cycles = math.prod(counts) * (5 + along * 4 * job.reducer.effort + depth.most_taps * height.most_taps * per_row)
    job = job._replace(inner=ONE) if along else job
    launch_nest(
        plan, machine, window_scan, counts, job, along, Fixed(lanes), Fixed(vectors), cycles=cycles, traffic=job.traffic
    )


def window_scan(task: Task, nest: Nest, job: WindowJob, along: bool, lanes: int, vectors: int) -> None:
    """One window at a time. Its vectors lie along the window's rows if `along`, else across the channels."""
    fill, (depth, height, width) = job.reducer.padding(job.x.dtype), job.axes
    for outer, z, y, x, group in nest.indices(task):
        channel = group * lanes * vectors
        plane = job.x + (outer * depth.size * height.size * width.size * job.inner + channel)
        origin = (((outer * depth.out + z) * height.out + y) * width.out + x) * job.inner + channel
        if along:
            site = Site(job, (z, y, x), origin, 1)

            def read_along(cell: Pointer, left: Number) -> tuple[list[Value], Number]:
                return [cell.load(lanes, first_lanes(left, lanes), fill)], positions(range(lanes))

            (state,) = scan.scan([site], plane, read_along, lanes, step=lanes)
            site.store(fold_lanes(job.reducer.merge_interleaved, state))
            continue
        masks = [first_lanes(job.inner - channel - n * lanes, lanes) for n in range(vectors)]
        sites = [Site(job, (z, y, x), n * lanes, lanes, mask, origin) for n, mask in enumerate(masks)]

        def read_across(cell: Pointer, left: Number, sites: list[Site] = sites) -> tuple[list[Value], Number]:
            return [(cell + site.offset).load(lanes, site.where, fill) for site in sites], 0

        for site, state in zip(sites, scan.scan(sites, plane, read_across, lanes), strict=True):
            site.store(state)
