"""The tile of sliding windows that one CUDA thread computes."""

from __future__ import annotations

from collections.abc import Callable

from dnnops.gpu.emitter import joined
from dnnops.kernels.language import Number, Pointer, Value, below, loop
from dnnops.kernels.reducers import State
from dnnops.kernels.tile import Carried, InputRow, Tile, reads, tap_groups


class ThreadTile(Tile):
    """Its rows are unrolled, so that all of its loads are in flight together."""

    def run(self, y: Number) -> None:
        tiling, (depth, height, width) = self.tiling, self.job.axes
        sites = [self.sites(y, row, y + row < height.out if row else True) for row in range(tiling.rows)]
        states = [list(map(self.job.reducer.start, row)) for row in sites]
        if isinstance(depth.kernel, Value) or not (tiling.unroll_height and tiling.unroll_width):
            carried = Carried(sites, states)
            for layer in loop(depth.kernel):
                for first_row, row_taps in tap_groups(height, tiling.unroll_height):
                    for first_column, column_taps in tap_groups(width, tiling.unroll_width):
                        with carried.updated() as states:
                            self._merge(states, y, (layer, first_row, first_column), row_taps, column_taps)
            states = carried.get()
        else:
            self._merge(states, y, (0, 0, 0), range(height.kernel), range(width.kernel))
        for row in zip(sites, states, strict=True):
            for site, state in zip(*row, strict=True):
                site.store(state)

    def _merge(
        self, states: list[list[State]], y: Number, first: tuple[Number, ...], rows: range, columns: range
    ) -> None:
        depth, height, width = self.job.axes
        z, top = depth.start(self.z) + first[0] * depth.dilation, height.start(y) + first[1] * height.dilation
        start, weights = self.row_start(z, top), self.weights(first)
        for offset, users in reads(height, self.tiling.rows, 1, rows).items():
            valid = below(z, depth.size) & below(top + offset, height.size)
            row = InputRow(start + offset * (width.size * self.job.inner), z, top + offset, valid, first[2])
            self.merge_row(states, users, row, columns, weights)


class RowTile(ThreadTile):
    """Vectors run along a row. They are picked out of aligned loads, which the left padding's size settles."""

    def reader(self, row: Pointer, valid: Number, left: Number, offsets: list[int]) -> Callable[[int], Value]:
        lanes, width = self.tiling.lanes, self.job.axes[2]
        origin = left + width.before
        vectors = {offset: [offset - width.before + lane * width.stride for lane in range(lanes)] for offset in offsets}
        needed = sorted({cell for vector in vectors.values() for cell in vector})
        cells: dict[int, Value] = {}
        for chunk in sorted({cell // lanes for cell in needed}):
            mine = [cell for cell in needed if cell // lanes == chunk]
            size = next(size for size in (1 << n for n in range(lanes)) if mine[0] // size == mine[-1] // size)
            first = mine[0] // size * size
            values = (row + origin + first).load(size, valid & below(origin + chunk * lanes, width.size), self.fill)
            cells |= {cell: values[cell - first] for cell in mine}
        return lambda offset: joined([cells[cell] for cell in vectors[offset]])
