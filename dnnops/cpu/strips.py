"""A strip of sliding windows on the CPU: a few vectors wide, rolling down the rows.

Each input row is loaded once, and merged into all the output rows that are still open. The masks and the weights
stay in registers from top to bottom, so even a tiny plane spends its time on arithmetic.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import NamedTuple

from dnnops.cpu.schedule import LINE_BYTES, prefetch
from dnnops.kernels.geometry import Axis
from dnnops.kernels.language import (
    Number,
    Pointer,
    Value,
    below,
    first_lanes,
    loop,
    maximum,
    minimum,
    positions,
    shuffle,
    typed,
    when,
)
from dnnops.kernels.reducers import Convolution
from dnnops.kernels.tile import Carried, InputRow, Tile, Tiling, Users, Weights, tap_groups
from dnnops.kernels.window import Tap
from dnnops.planner.layout import ceil_div

WIDEST_SHUFFLE = 8  # larger strides gather
MOST_LOADS = 4  # in a row, for each vector; a wider window shifts its vectors out of fewer loads
MOST_RESIDENT_TAPS = 15  # more weights would be spilled, and are better loaded where they are used


class Roll(NamedTuple):
    """How windows overlap down the rows. With dilation, every `phases`-th output row reads the same input rows."""

    taps: int
    step: int  # from one such window to the next, in taps
    phases: int

    @classmethod
    def of(cls, height: Axis, tiling: Tiling) -> Roll:
        taps, shared = height.kernel if tiling.unroll_height else 1, math.gcd(height.stride, height.dilation)
        if tiling.rolls and tiling.unroll_height:
            return cls(taps, height.stride // shared, height.dilation // shared)
        return cls(taps, taps, 1)

    @property
    def open_rows(self) -> int:
        return ceil_div(self.taps, self.step)

    @property
    def new_taps(self) -> range:
        """Those that the window above has not read."""
        return range(max(self.taps - self.step, 0), self.taps)


class Lookahead(NamedTuple):
    """Where to prefetch while working on a strip's n-th row: at start + n * step."""

    start: Pointer
    step: Number

    def at(self, turn: Number) -> Pointer:
        return self.start + turn * self.step


class Strip(Tile):
    layers_inside_rows = True

    def run(self, y: Number, rows: Number, inputs: Lookahead, outputs: Lookahead) -> None:
        """Compute and store `rows` output rows, from `y` on."""
        job, tiling, (depth, height, width) = self.job, self.tiling, self.job.axes
        roll, resident = Roll.of(height, tiling), None
        is_static = tiling.unroll_height and tiling.unroll_width and not isinstance(depth.kernel, Value)
        is_static = is_static and tiling.rolls
        if job.filters and is_static and height.kernel * width.kernel <= MOST_RESIDENT_TAPS:
            resident = self.weights((0, 0, 0))
            for row in range(height.kernel):
                for column in range(width.kernel):
                    resident(row, column)
        for phase in loop(minimum(roll.phases, rows) if roll.phases > 1 else 1):
            top, warming = y + phase, roll.open_rows - 1
            first_row = maximum(height.start(top), 0)
            sites = [self.sites(top + (n - warming) * roll.phases) for n in range(roll.open_rows)]
            carried = Carried(sites, [list(map(job.reducer.start, row)) for row in sites])
            for turn in loop(-warming, ceil_div(rows - phase, roll.phases)):
                at = top + turn * roll.phases
                for tap in roll.new_taps:
                    ahead = inputs.at((turn + warming) * len(roll.new_taps) + tap - roll.new_taps[0])
                    users = [(n, tap - n * roll.step) for n in range(roll.open_rows) if tap >= n * roll.step]
                    self._merge(carried, users, height.start(at) + tap * height.dilation, first_row, ahead, resident)
                with carried.updated() as states:
                    with when(turn >= 0 if warming else True):
                        self._prefetch(outputs.at(turn), 1, write=True)
                        for site, state in zip(self.sites(at), states.pop(0), strict=True):
                            site.store(state)
                    states.append(list(map(job.reducer.start, self.sites(at + roll.open_rows * roll.phases))))

    def _prefetch(self, start: Pointer, stride: int, *, write: bool = False) -> None:
        elements = self.tiling.columns * self.tiling.lanes * min(stride, WIDEST_SHUFFLE)
        for first in range(0, elements, LINE_BYTES // start.dtype.size):
            prefetch(start + first, write=write)

    def _merge(
        self, carried: Carried, users: Users, y: Number, first_row: Number, ahead: Pointer, resident: Weights | None
    ) -> None:
        """Merge input row `y` of each layer. If the height is not unrolled, that is the top of a whole window."""
        tiling, (depth, height, width) = self.tiling, self.job.axes
        for layer in loop(depth.kernel):
            self._prefetch(ahead + layer * (depth.dilation * height.size * width.size * self.job.inner), width.stride)
            for tap in [0] if tiling.unroll_height else loop(height.kernel):
                z, row = depth.start(self.z) + layer * depth.dilation, y + tap * height.dilation
                valid = below(z, depth.size) & (row >= first_row) & (row < height.size)
                for first, taps in tap_groups(width, tiling.unroll_width):
                    with when(valid), carried.updated() as states:
                        source = InputRow(self.row_start(z, row), z, row, True, first)
                        self.merge_row(states, users, source, taps, resident or self.weights((layer, tap, first)))
                    if valid is not True and isinstance(self.job.reducer, Convolution):
                        with when(~valid):
                            self._merge_padding(carried, users, taps, resident or self.weights((layer, tap, first)))

    def _merge_padding(self, carried: Carried, users: Users, taps: range, weights: Weights) -> None:
        """Zeros change a sum only if a weight is infinite or NaN, but then they must, as they do at the sides."""
        reducer, zero = self.job.reducer, typed(0, self.job.accumulator)
        with carried.updated() as states:
            for output, row in users:
                terms = [reducer.enter(zero, Tap(int, functools.partial(weights, row, tap))) for tap in taps]
                states[output] = [
                    reducer.merge(state, functools.reduce(reducer.merge, terms)) for state in states[output]
                ]


class PixelStrip(Strip):
    """Vectors run along a row. With a stride, they are shuffled together from adjacent loads."""

    def reader(self, row: Pointer, valid: Number, left: Number, offsets: list[int]) -> Callable[[int], Value]:
        lanes, inner, width = self.tiling.lanes, self.job.inner, self.job.axes[2]
        start, lane = row + left * inner, positions(range(lanes))

        def mask(distance: Number) -> Number:
            return below(left * inner + distance, width.size * inner) if self.checked else True

        @functools.cache
        def chunk(first: int) -> Value:
            return (start + first).load(lanes, mask(lane + first), self.fill)

        def read(offset: int) -> Value:
            first, pattern = lane_pattern(self.tiling, inner, width, offset)
            if width.stride > WIDEST_SHUFFLE:
                distances = positions([first + element for element in pattern])
                return start.gather(distances, mask(distances), self.fill)
            return shuffle([chunk(first + n) for n in range(0, max(pattern) + 1, lanes)], pattern)

        return read

    def column_mask(self, column: Number) -> Number:
        pixels = minimum(self.job.axes[2].out - column, self.tiling.pixels) if self.checked else self.tiling.pixels
        return first_lanes(pixels * self.job.inner, self.tiling.lanes)


def lane_pattern(tiling: Tiling, inner: int, width: Axis, offset: int) -> tuple[int, list[int]]:
    """The element that the loads for pixel `offset` start at, and where each lane lies from there."""
    shifts = tiling.unroll_width and width.kernel > MOST_LOADS and width.dilation <= 2 and inner == 1
    phase = offset % (width.stride * (tiling.pixels if shifts else 1))
    pattern = [(phase + lane // inner * width.stride) * inner + lane % inner for lane in range(tiling.pixels * inner)]
    return (offset - phase) * inner, pattern + list(range(len(pattern), tiling.lanes))
