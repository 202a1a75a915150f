"""The two ways that a CPU kernel walks what it reduces: along one row, or down several columns."""

from __future__ import annotations

from collections.abc import Iterator, Sequence

from dnnops.cpu.schedule import LINE_BYTES, prefetch
from dnnops.kernels.language import Number, Value, first_lanes, fold_lanes, loop, shuffle
from dnnops.kernels.reduction import Cell, Operand, Row
from dnnops.kernels.statistics import Fold


class _Walk(Row):
    segments: Number
    length: Number
    ahead: Number  # elements to the part of the input that comes next
    first: Number
    passes = 0

    def fetch(self, cell: Cell) -> None:
        """The first sweep of a row waits for memory, unless the row before has fetched it during its arithmetic."""
        job, sweeps = self.job, self.job.statistic.shape.sweeps
        wanted: list[tuple[Operand, Number, bool]] = [
            (x, self.ahead, False) for x in job.inputs[:2] if x.dense and self.passes == sweeps
        ]
        if job.output and self.passes == 1:
            wanted.append((job.output, 0, True))
        for operand, ahead, write in wanted:
            start = self.at(operand, cell) + ahead
            for first in range(0, cell.lanes, LINE_BYTES // start.dtype.size):
                prefetch(start + first, write=write)


class Along(_Walk):
    """Vectors several registers wide keep independent sums in flight."""

    def cells(self) -> Iterator[Cell]:
        (wide, lanes), self.passes = self.widths, self.passes + 1
        whole = self.length - self.length % wide
        for segment in loop(self.segments):
            for start, stop, width in (0, whole, wide), (whole, self.length, lanes):
                for first in loop(start, stop, width):
                    cell = Cell(segment, first, width, width == wide or first_lanes(stop - first, lanes))
                    self.fetch(cell)
                    yield cell

    def totals(self, folds: Sequence[Fold], *parts: Sequence[Value]) -> Sequence[Value]:
        return list(map(self._total, folds, *parts))

    @staticmethod
    def _total(fold: Fold, wide: Value, total: Value) -> Value:
        for first in range(0, wide.lanes, total.lanes):
            total = fold.merge(total, shuffle([wide], range(first, first + total.lanes)))
        return fold_lanes(lambda left, right: (fold.merge(*left, *right),), (total,))[0]

    def result_cell(self) -> Cell:
        return Cell(0, 0, 1, True)


class Down(_Walk):
    def cells(self) -> Iterator[Cell]:
        self.passes += 1
        for segment in loop(self.segments):
            cell = self.result_cell()._replace(segment=segment)
            self.fetch(cell)
            yield cell

    def totals(self, folds: Sequence[Fold], *parts: Sequence[Value]) -> Sequence[Value]:
        return parts[0]

    def result_cell(self) -> Cell:
        return Cell(0, self.first, self.widths[0], first_lanes(self.length - self.first, self.widths[0]))
