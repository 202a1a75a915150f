"""The gradient of depthwise filters: each tap's sum of x times dy, over the outputs of one channel."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Sequence
from typing import Any, NamedTuple

from dnnops.kernels.geometry import ONE, UNIT, Axis
from dnnops.kernels.language import Number, Pointer, Value, Variables, below, fma, typed
from dnnops.planner.layout import ceil_div
from dnnops.planner.plan import Fixed, Plan
from dnnops.planner.tensor import Tensor

WIDEST, MOST_TAPS = 8, 16  # that are summed at once
LEAST_RUN, LONGEST_RUN = 128, 1 << 14  # outputs in one part
LONGEST_PIXEL_RUN = 320  # channels-last, so that each vector of channels finds the pixels in a cache


class Output(NamedTuple):
    """One vector of dy. read(pointer, column, whether the row is inside x) loads the cells that a tap pairs with it."""

    flat: Number
    indices: Sequence[Number]
    mask: Number
    read: Callable[[Pointer, Number, Number], Value]


class CorrelationJob(NamedTuple):
    """x and dy are dense, and planar or channels-last. A part is a `run` of one sample's outputs."""

    x: Any
    dy: Any
    sums: Any  # [part, tap, C]
    axes: tuple[Axis, ...]
    batch: Number
    channels: Number
    run: Number
    patch: tuple[int, int]  # the taps that are summed at once, down and across
    is_planar: bool
    shares_x: bool  # x has one channel, which pairs with each of dy's

    @classmethod
    def of(cls, plan: Plan, x: Tensor, dy: Tensor, axes: Sequence[Axis], is_planar: bool) -> CorrelationJob:
        (batch, channels, *_), axes = dy.shape, (*[UNIT] * (3 - len(axes)), *axes)
        cells, taps = math.prod(dy.shape[2:]), math.prod(axis.kernel for axis in axes)
        units = batch * (channels if is_planar else ceil_div(channels, 16))
        longest = LONGEST_RUN if is_planar else LONGEST_PIXEL_RUN
        wanted = max(min(cells * units // (4 * plan.backend.grain.pieces), longest), LEAST_RUN, 8 * taps)
        run = ceil_div(cells, ceil_div(cells, wanted))
        across = min(axes[2].kernel, WIDEST)
        patch = Fixed(axes[1].kernel if axes[1].kernel * across <= MOST_TAPS else 1), Fixed(across)
        sums = plan.scratch(x.dtype.compute, [batch * ceil_div(cells, run), taps, channels])
        return cls(x, dy, sums, axes, batch, channels, run, patch, is_planar, x.shape[1] < channels)

    @property
    def cells(self) -> Number:
        return math.prod(axis.out for axis in self.axes)

    @property
    def counts(self) -> tuple[Number, ...]:
        """Of samples, of runs, and of patches on each axis."""
        patches = (
            ONE if axis.kernel == size else ceil_div(axis.kernel, size)
            for axis, size in zip(self.axes, (1, *self.patch), strict=True)
        )
        return self.batch, ceil_div(self.cells, self.run), *patches

    def _taps(self, patch: Sequence[Number]) -> list[tuple[Number, ...]]:
        down, across = self.patch
        return [(patch[0], patch[1] * down + h, patch[2] * across + w) for h in range(down) for w in range(across)]

    def correlate(
        self,
        sample: Number,
        patch: Sequence[Number],
        channel: Number,
        lanes: int,
        walk: Iterable[Output],
    ) -> list[Value]:
        def first(start: Pointer, cells: Number, channels: Number, channel: Number) -> tuple[Pointer, Number]:
            """And the step from cell to cell."""
            start += sample * channels * cells
            return (start + channel * cells, 1) if self.is_planar else (start + channel, channels)

        own = self.channels, channel
        x, x_step = first(self.x, math.prod(axis.size for axis in self.axes), *((1, 0) if self.shares_x else own))
        dy, step = first(self.dy, self.cells, *own)
        taps = self._taps(patch)
        sums = Variables([typed(0, self.sums.dtype, lanes)] * len(taps))
        for flat, indices, mask, read in walk:
            factor, values = (dy + flat * step).load(lanes, mask), []
            for tap in taps:
                d, h, w = (
                    axis.start(index) + n * axis.dilation
                    for axis, index, n in zip(self.axes, indices, tap, strict=True)
                )
                cell = x + ((d * self.axes[1].size + h) * self.axes[2].size + w) * x_step
                values.append(read(cell, w, below(d, self.axes[0].size) & below(h, self.axes[1].size)))
            sums.set([fma(value, factor, total) for value, total in zip(values, sums.get(), strict=True)])
        return sums.get()

    def store(
        self, part: Number, patch: Sequence[Number], channel: Number, totals: Sequence[Value], mask: Number
    ) -> None:
        depth, height, width = (axis.kernel for axis in self.axes)
        for (d, h, w), total in zip(self._taps(patch), totals, strict=True):
            place = ((part * depth + d) * height + h) * width + w
            (self.sums + (place * self.channels + channel)).store(total, mask & (w < width))
