"""The register-tile matrix product: rows of activations times one packed panel of weights."""

from __future__ import annotations

import functools
import itertools
from typing import NamedTuple

import numpy as np

from dnnops.cpu.schedule import LINE_BYTES, prefetch
from dnnops.cpu.target import Target
from dnnops.kernels.language import Number, Pointer, Variables, fma, loop, typed, when
from dnnops.planner.dtypes import DType
from dnnops.planner.layout import ceil_div, round_up
from dnnops.planner.plan import Fixed

PANEL_VECTORS = 4


class Microkernel(NamedTuple):
    """A tile is up to `rows` rows by `vectors` vectors. A panel is PANEL_VECTORS vectors wide."""

    rows: int
    vectors: int
    lanes: int

    @classmethod
    def of(cls, target: Target, dtype: DType) -> Microkernel:
        rows = 6 if target.registers >= 32 else 3
        return cls(Fixed(rows), Fixed(PANEL_VECTORS), Fixed(target.lanes(dtype)))

    @property
    def width(self) -> int:
        return PANEL_VECTORS * self.lanes

    def multiply(
        self,
        out: Rows,
        left: Rows,
        panel: Pointer,
        rows: Number,
        depth: Number,
        upcoming: Pointer,
        *,
        add: bool = False,
    ) -> None:
        """out = left @ panel, or `out +=` that, while fetching the `upcoming` panel. Each sum runs in depth order."""
        tiles = ceil_div(rows, self.rows)
        for tile in loop(tiles):
            first = tile * rows // tiles  # equal tiles: a short last one would be bound by its loads
            count = (tile + 1) * rows // tiles - first
            ahead = upcoming + tile % PANEL_VECTORS * depth * self.lanes
            for height in range(1, self.rows + 1):
                with when(count == height):
                    self._tile(out.below(first), left.below(first), panel, height, depth, ahead, add)

    def _tile(
        self, out: Rows, left: Rows, panel: Pointer, height: int, depth: Number, ahead: Pointer, add: bool
    ) -> None:
        places = [out.below(row).start + vector * self.lanes for row in range(height) for vector in range(self.vectors)]
        sums = Variables([place.load(self.lanes) if add else typed(0, out.start.dtype, self.lanes) for place in places])
        for k in loop(depth):
            if height > self.rows // 2:
                prefetch(ahead + k * self.lanes, level=2)
            factor = functools.cache(lambda row, k=k: (left.below(row).start + k).load())
            weight = functools.cache(
                lambda vector, k=k: (panel + (k * self.width + vector * self.lanes)).load(self.lanes)
            )
            # The shorter side stays in registers while the longer one streams past it.
            totals, cells = sums.get(), itertools.product(range(height), range(self.vectors))
            for row, vector in sorted(cells, key=lambda cell: cell[::-1] if self.rows < self.vectors else cell):
                at = row * self.vectors + vector
                totals[at] = fma(factor(row), weight(vector), totals[at])
            sums.set(totals)
        for place, total in zip(places, sums.get(), strict=True):
            place.store(total)


class Rows(NamedTuple):
    start: Pointer
    pitch: Number

    def below(self, rows: Number) -> Rows:
        return Rows(self.start + rows * self.pitch, self.pitch)


def pitch_for(columns: int, dtype: DType) -> int:
    """A row length of an odd number of cache lines, so that a tile's rows fall into different cache sets."""
    line = LINE_BYTES // dtype.size
    return (ceil_div(columns, line) | 1) * line


def pack_panels(matrix: np.ndarray, width: int) -> np.ndarray:
    """[groups, columns, depth] as [panels, depth, groups, width], with zero columns filling the last panel."""
    groups, columns, depth = matrix.shape
    padded = np.pad(matrix, [(0, 0), (0, round_up(columns, width) - columns), (0, 0)])
    return np.ascontiguousarray(padded.reshape(groups, ceil_div(columns, width), width, depth).transpose(1, 3, 0, 2))
