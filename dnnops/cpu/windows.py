"""CPU kernels for sliding windows: pooling, LRN and depthwise convolution."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from dnnops.cpu.schedule import Machine, Nest, Task, launch_nest, prefetch
from dnnops.kernels import scan
from dnnops.kernels.geometry import ONE, UNIT, Axis
from dnnops.kernels.language import (
    Number, Pointer, Value, below, first_lanes, fold_lanes, loop, minimum, positions, shuffle, when,
)  # fmt: skip
from dnnops.kernels.reducers import BlockedSumOfSquares
from dnnops.kernels.tile import Tile, Tiling, reads
from dnnops.kernels.window import Site, WindowJob
from dnnops.planner.layout import ceil_div, round_up
from dnnops.planner.plan import Candidates, Fixed, Plan

RUN = 4096  # about this many elements of a row make one unit of work
WIDEST_SHUFFLE = 8  # larger strides gather
SCAN_VECTORS = 4


def candidates(machine: Machine, job: WindowJob) -> Candidates:
    for name, tiling in _tilings(machine, job):
        yield name, functools.partial(_plan_tiles, machine, job, tiling)
    yield "scan each window", functools.partial(_plan_scan, machine, job, False)
    yield "scan whole planes", functools.partial(_plan_scan, machine, job, True)


def _tilings(machine: Machine, job: WindowJob) -> Iterator[tuple[str, Tiling]]:
    _, height, width = job.axes
    lanes, budget = machine.target.lanes(job.accumulator), machine.target.registers // 4
    if job.indices:
        budget //= 2
    if isinstance(job.reducer, BlockedSumOfSquares):
        lanes = max(lanes, job.reducer.block)
        yield "tiles of channel blocks", Tiling(4, 1, lanes, lanes)
        return
    unroll_height = height.kernel <= 16
    unroll_width = width.kernel <= (16 if job.reducer.separable else 4 if height.kernel > 1 else 8)
    if job.inner <= lanes // 2:
        rows = 1 if height is UNIT else budget if height.stride == 1 else budget // 2
        columns = 1 if rows > 1 or unroll_width else 4
        yield "tiles of pixels", Tiling(rows, columns, lanes, lanes // job.inner, unroll_height, unroll_width)
    if job.inner > 1:
        rows = 1 if height is UNIT else 2
        yield "tiles of channels", Tiling(rows, budget // rows, lanes, 1, unroll_height, width.kernel <= 16)


def _plan_tiles(machine: Machine, job: WindowJob, tiling: Tiling, plan: Plan) -> None:
    job = tiling.specialise(job)
    depth, height, width = job.axes
    if tiling.pixels > 1:
        span, channels, vectors = max(RUN // (tiling.width * job.inner), 1) * tiling.width, ONE, 1
    else:
        span = max(RUN // (tiling.width * job.inner), 1) * tiling.width
        channels, vectors = ceil_div(job.inner, RUN), ceil_div(job.inner, tiling.lanes)
    bands = ONE if type(height.out) is Fixed else ceil_div(height.out, tiling.rows)
    counts = (job.outer, depth.out, bands, ceil_div(width.out, span), channels)
    loads, merges = tiling.work(job)
    if tiling.pixels > 1:
        loads *= width.stride if width.stride <= WIDEST_SHUFFLE else 2 * tiling.lanes
    tiles = job.outer * depth.out * bands * ceil_div(width.out, tiling.width) * vectors
    cycles = tiles * (10 + loads * 0.7 + merges * 0.4 + tiling.rows * tiling.columns * 2)
    launch_nest(plan, machine, window_tiles, counts, job, tiling.compiled(), span, cycles=cycles, traffic=job.traffic)


class PixelTile(Tile):
    """Vectors run along a row. With a stride, they are shuffled together from adjacent loads."""

    def read_row(self, row: Pointer, valid: Number, left: Number, offsets: list[int]) -> list[Value]:
        lanes, inner, width = self.tiling.lanes, self.job.inner, self.job.axes[2]
        start, lane = row + left * inner, positions(range(lanes))

        def mask(distance: Number) -> Number:
            return valid & below(left * inner + distance, width.size * inner) if self.check_columns else valid

        @functools.cache
        def chunk(first: int) -> Value:
            return (start + first).load(lanes, mask(lane + first), self.fill)

        vectors = []
        for offset in offsets:
            first, pattern = _pattern(self.tiling, inner, width, offset)
            if width.stride > WIDEST_SHUFFLE:
                distances = positions([first + element for element in pattern])
                vectors.append(start.gather(distances, mask(distances), self.fill))
            else:
                vectors.append(shuffle([chunk(first + n) for n in range(0, max(pattern) + 1, lanes)], pattern))
        return vectors

    def column_mask(self, column: Number) -> Number:
        pixels = self.tiling.pixels
        if self.check_columns:
            pixels = minimum(self.job.axes[2].out - column, pixels)
        return first_lanes(pixels * self.job.inner, self.tiling.lanes)


def _pattern(tiling: Tiling, inner: int, width: Axis, offset: int) -> tuple[int, list[int]]:
    """The element that the loads for pixel `offset` start at, and where each lane lies from there."""
    phase = offset % width.stride
    pattern = [(phase + lane // inner * width.stride) * inner + lane % inner for lane in range(tiling.pixels * inner)]
    return (offset - phase) * inner, pattern + list(range(len(pattern), tiling.lanes))


def window_tiles(task: Task, nest: Nest, job: WindowJob, tiling: Tiling, span: Number) -> None:
    depth, height, width = job.axes
    if tiling.pixels > 1:
        last_tap = width.kernel - 1
        last = max(reads(width, tiling.columns, tiling.pixels, range(width.kernel if tiling.unroll_width else 1)))
        first, pattern = _pattern(tiling, job.inner, width, last)
        reach = ceil_div(first + round_up(max(pattern) + 1, tiling.lanes), job.inner)
        reach += 0 if tiling.unroll_width else last_tap * width.dilation
    else:
        reach = (tiling.columns - 1) * width.stride + width.extent

    def inside(axis: Axis, index: Number, outputs: int, cells: Number) -> Number:
        return (axis.start(index) >= 0) & (axis.start(index) + cells <= axis.size) & (index + outputs <= axis.out)

    for outer, z, band, run, channel_run in nest.indices(task):
        y = band * tiling.rows
        rows_inside = inside(depth, z, 1, depth.extent) & inside(
            height, y, tiling.rows, (tiling.rows - 1) * height.stride + height.extent
        )
        for x in loop(run * span, minimum(run * span + span, width.out), tiling.width):
            interior = rows_inside & inside(width, x, tiling.width, reach)
            if tiling.pixels > 1:
                with when(interior):
                    PixelTile(job, tiling, outer, (z, y, x), checked=(False, False)).run()
                with when(~interior):
                    PixelTile(job, tiling, outer, (z, y, x)).run()
                continue
            for channel in loop(channel_run * RUN, minimum(channel_run * RUN + RUN, job.inner), tiling.lanes):
                full = interior & (channel + tiling.lanes <= job.inner)
                with when(full):
                    Tile(job, tiling, outer, (z, y, x), channel, checked=(False, False)).run()
                with when(~full):
                    mask = first_lanes(job.inner - channel, tiling.lanes)
                    Tile(job, tiling, outer, (z, y, x), channel, lane_mask=mask).run()


def _plan_scan(machine: Machine, job: WindowJob, whole: bool, plan: Plan) -> None:
    job = scan.specialise(plan, job, whole=whole)
    depth, height, width = job.axes
    lanes = machine.target.lanes(job.accumulator)
    along = job.inner == 1 and width.dilation == 1
    vectors = 1 if job.inner <= lanes else SCAN_VECTORS
    groups = ONE if along else ceil_div(job.inner, lanes * vectors)
    counts = (job.outer, depth.out, height.out, width.out, groups)
    steps = ceil_div(width.most_taps, lanes) if along else width.most_taps
    per_row = 6 + steps * max(2, vectors * job.reducer.effort * 0.7)
    cycles = math.prod(counts) * (12 + along * 6 * job.reducer.effort + depth.most_taps * height.most_taps * per_row)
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
