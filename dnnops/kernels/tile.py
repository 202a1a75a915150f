"""A register tile of sliding windows, which loads each input once for all the windows that share it."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import NamedTuple

from dnnops.kernels.geometry import UNIT, Axis
from dnnops.kernels.language import Number, Pointer, Value, Variables, below, first_lanes, loop, positions, shuffle
from dnnops.kernels.reducers import State
from dnnops.kernels.window import Site, Tap, WindowJob
from dnnops.planner.plan import Decline, Fixed

LARGEST_STEP = 1 << 12  # strides and dilations are compiled in, and multiply into 32-bit offsets

Users = list[tuple[int, Number]]  # (an output of the tile, the tap of its window)


class Tiling(NamedTuple):
    """A tile is `rows` by `columns` vectors. A vector holds channels of one pixel, or `pixels` whole pixels."""

    rows: int
    columns: int
    lanes: int
    pixels: int = 1
    unroll_height: bool = True
    unroll_width: bool = True

    @property
    def width(self) -> int:
        return self.columns * self.pixels

    def compiled(self) -> Tiling:
        return Tiling(Fixed(self.rows), Fixed(self.columns), Fixed(self.lanes), Fixed(self.pixels), *self[4:])

    def specialise(self, job: WindowJob) -> WindowJob:
        """`job` with the window parameters that this tiling unrolls on marked as compile-time."""
        if any(axis.adaptive for axis in job.axes):
            raise Decline("adaptive windows differ in size")
        if any(map(has_long_steps, job.axes)):
            raise Decline(f"a stride or dilation is over {LARGEST_STEP}")
        axes = tuple(
            axis._replace(
                kernel=Fixed(axis.kernel) if unrolled or axis is UNIT else int(axis.kernel),
                stride=Fixed(axis.stride),
                dilation=Fixed(axis.dilation),
            )
            for axis, unrolled in zip(job.axes, (False, self.unroll_height, self.unroll_width), strict=True)
        )
        return job._replace(axes=axes, inner=Fixed(job.inner) if self.pixels > 1 or job.inner == 1 else job.inner)

    def work(self, job: WindowJob) -> tuple[float, float]:
        """The vector loads and the merges in one tile."""
        depth, height, width = job.axes
        rows = _distinct_reads(height, self.rows, 1, self.unroll_height)
        columns = _distinct_reads(width, self.columns, self.pixels, self.unroll_width)
        if job.reducer.separable:
            merges = self.columns * (rows * width.kernel + self.rows * height.kernel)
        else:
            merges = self.columns * self.rows * height.kernel * width.kernel
        return depth.kernel * rows * columns, depth.kernel * merges * job.reducer.effort


def has_long_steps(axis: Axis) -> bool:
    return max(axis.stride, axis.dilation) > LARGEST_STEP


def _distinct_reads(axis: Axis, count: int, spacing: int, unrolled: bool) -> int:
    return len(reads(axis, count, spacing, range(axis.kernel))) if unrolled else count * axis.kernel


def reads(axis: Axis, count: int, spacing: int, taps: range) -> dict[int, Users]:
    """For `count` windows, `spacing` outputs apart: each input offset that they read, and who reads it."""
    users: dict[int, Users] = {}
    for tap in taps:
        for output in range(count):
            users.setdefault(output * spacing * axis.stride + tap * axis.dilation, []).append((output, tap))
    return dict(sorted(users.items()))


class Tile:
    """Computes and stores the tile whose first output is at `corner`. Subclasses say how a row is read.

    This class reads vectors of channels. Bounds are tested only on the axes that `checked` names.
    """

    def __init__(
        self,
        job: WindowJob,
        tiling: Tiling,
        outer: Number,
        corner: tuple[Number, Number, Number],
        channel: Number = 0,
        *,
        lane_mask: Number = True,
        checked: tuple[bool, bool] = (True, True),
    ) -> None:
        self.job, self.tiling, self.corner, self.channel, self.lane_mask = job, tiling, corner, channel, lane_mask
        self.outer, (self.check_rows, self.check_columns) = outer, checked
        self.group = outer % job.filters.groups if job.filters else 0
        self.fill = job.reducer.padding(job.x.dtype)
        self.pixel_lanes = tiling.lanes if tiling.pixels == 1 else job.inner
        self.lane_pixel = positions([min(lane // self.pixel_lanes, tiling.pixels - 1) for lane in range(tiling.lanes)])

    def read_row(self, row: Pointer, valid: Number, left: Number, offsets: list[int]) -> list[Value]:
        """The vectors that start at pixels `left + offset` of `row`."""
        inner, size, start = self.job.inner, self.job.axes[2].size, row + (left * self.job.inner + self.channel)
        return [
            (start + offset * inner).load(
                self.tiling.lanes,
                (valid & below(left + offset, size) if self.check_columns else valid) & self.lane_mask,
                self.fill,
            )
            for offset in offsets
        ]

    def column_mask(self, column: Number) -> Number:
        """Which lanes of the result vector that starts at `column` exist."""
        return (column < self.job.axes[2].out if self.check_columns else True) & self.lane_mask

    def run(self) -> None:
        job, tiling = self.job, self.tiling
        depth, height, width = job.axes
        sites = self._sites()
        states = [job.reducer.start(site) for site in sites]
        if isinstance(depth.kernel, Value) or not (tiling.unroll_height and tiling.unroll_width):
            carried = [Variables(site.widen(state)) for site, state in zip(sites, states, strict=True)]
            for layer in loop(depth.kernel):
                for first_row, row_taps in _tap_groups(height, tiling.unroll_height):
                    for first_column, column_taps in _tap_groups(width, tiling.unroll_width):
                        states = [tuple(variables.get()) for variables in carried]
                        self._accumulate(states, (layer, first_row, first_column), row_taps, column_taps)
                        for variables, state in zip(carried, states, strict=True):
                            variables.set(state)
            states = [tuple(variables.get()) for variables in carried]
        else:
            self._accumulate(states, (0, 0, 0), range(height.kernel), range(width.kernel))
        for site, state in zip(sites, states, strict=True):
            self.store(site, state)

    def store(self, site: Site, state: State) -> None:
        site.store(state)

    def _sites(self) -> list[Site]:
        job, tiling, (z, y, x) = self.job, self.tiling, self.corner
        depth, height, width = job.axes
        origin = (((self.outer * depth.out + z) * height.out + y) * width.out + x) * job.inner + self.channel
        filters, interior = job.filters, not (self.check_rows or self.check_columns)
        bias = 0 if filters is None or filters.bias is None else self._per_channel(filters.bias, self.group)
        masks = [self.column_mask(x + column * tiling.pixels) for column in range(tiling.columns)]
        return [
            Site(
                job,
                (z, y + row, x + column * tiling.pixels + self.lane_pixel),
                (row * width.out + column * tiling.pixels) * job.inner,
                tiling.lanes,
                (y + row < height.out if row and self.check_rows else True) & masks[column],
                origin,
                interior,
                lambda: bias,
            )
            for row in range(tiling.rows)
            for column in range(tiling.columns)
        ]

    def _per_channel(self, table: Pointer, entry: Number) -> Value:
        """Row `entry` of a [..., inner] table, lined up with the lanes."""
        tiling, start = self.tiling, table + (entry * self.job.inner + self.channel)
        if tiling.pixels == 1:
            return start.load(tiling.lanes, self.lane_mask)
        if self.pixel_lanes == 1:
            return start.load()
        pixel = start.load(tiling.lanes, first_lanes(self.pixel_lanes, tiling.lanes))
        return shuffle([pixel], [lane % self.pixel_lanes for lane in range(tiling.lanes)])

    def _accumulate(self, states: list[State], first: tuple[Number, ...], row_taps: range, column_taps: range) -> None:
        """Merge into `states` the taps at `first` plus each of `row_taps` and `column_taps`."""
        job, tiling, reducer = self.job, self.tiling, self.job.reducer
        depth, height, width = job.axes
        z, top, left = (
            axis.start(at) + tap * axis.dilation for axis, at, tap in zip(job.axes, self.corner, first, strict=True)
        )
        source = self.outer // job.filters.multiplier if job.filters else self.outer
        pitch = width.size * job.inner
        plane = job.x + ((source * depth.size + z) * height.size + top) * pitch
        columns = reads(width, tiling.columns, tiling.pixels, column_taps)

        @functools.cache
        def weight(row_tap: int, column_tap: int) -> Value:
            assert job.filters
            entry = ((self.group * depth.kernel + first[0]) * height.kernel + first[1]) * width.kernel + first[2]
            return self._per_channel(job.filters.weight + entry * job.inner, row_tap * width.kernel + column_tap)

        def position(row: int, offset: int) -> Number:
            return (z * height.size + top + row) * width.size + left + offset + self.lane_pixel * width.stride

        for row, row_users in reads(height, tiling.rows, 1, row_taps).items():
            valid = below(z, depth.size) & below(top + row, height.size) if self.check_rows else True
            vectors = self.read_row(plane + row * pitch, valid, left, list(columns))
            shared: dict[int, State] = {}
            for vector, (offset, column_users) in zip(vectors, columns.items(), strict=True):
                value, place = vector.to(job.accumulator), functools.partial(position, row, offset)
                if reducer.separable:
                    entered = reducer.enter(value, Tap(place))
                    for column, _ in column_users:
                        shared[column] = reducer.merge(shared[column], entered) if column in shared else entered
                    continue
                for column, column_tap in column_users:
                    for output, row_tap in row_users:
                        tap = Tap(place, functools.partial(weight, row_tap, column_tap), row_tap)
                        at = output * tiling.columns + column
                        states[at] = reducer.merge(states[at], reducer.enter(value, tap))
            for column, partial in shared.items():
                for output, _ in row_users:
                    at = output * tiling.columns + column
                    states[at] = reducer.merge(states[at], partial)


def _tap_groups(axis: Axis, unrolled: bool) -> Iterator[tuple[Number, range]]:
    """All the taps at once, or one on each turn of a run-time loop."""
    if unrolled:
        yield 0, range(axis.kernel)
    else:
        for tap in loop(axis.kernel):
            yield tap, range(1)
