"""CPU kernels for reductions, softmax and the norms. A row's later sweeps find it in the cache."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence

from dnnops.cpu.schedule import LINE_BYTES, Machine, Nest, Task, launch_nest, prefetch
from dnnops.kernels.geometry import ONE
from dnnops.kernels.language import Number, Value, first_lanes, fold_lanes, loop, shuffle
from dnnops.kernels.reduction import Cell, Operand, ReduceJob, Row
from dnnops.kernels.statistics import Fold
from dnnops.planner.layout import ceil_div
from dnnops.planner.plan import Candidates, Fixed, Plan

CACHE_BYTES = 768 << 10
LEAST_AHEAD_BYTES = 2048


def candidates(machine: Machine, job: ReduceJob) -> Candidates:
    if job.along:
        yield "reduce along rows", functools.partial(_plan, machine, job, machine.target.registers // 8)
    else:
        yield "reduce a vector of columns", functools.partial(_plan, machine, job, 1)
        yield "reduce several vectors of columns", functools.partial(_plan, machine, job, machine.target.registers // 8)


def _plan(machine: Machine, job: ReduceJob, vectors: int, plan: Plan) -> None:
    (*outer, segments, length), shape = job.inputs[0].shape, job.statistic.shape
    lanes, size, passes = machine.target.lanes(job.dtype), job.inputs[0].dtype.size, shape.sweeps + bool(job.output)
    each = shape.effort + 2 * bool(job.output)
    groups: int
    if job.along:
        groups, cached = ONE, segments * length * size
        each *= 1.6 if segments > 1 and length % lanes else 1  # such segments share their cache lines with other rows
        unit = 25 * shape.sweeps * shape.states**0.5 + segments * (6 * passes + ceil_div(length, lanes) * each)
        ahead = (
            max(length, LEAST_AHEAD_BYTES // size) if segments == 1 or passes == 1 else abs(job.inputs[0].strides[-3])
        )
    else:
        groups, cached = ceil_div(length, vectors * lanes), segments * max(vectors * lanes * size, LINE_BYTES)
        unit = 10 * shape.states * vectors + segments * max(vectors * each, 4 * passes)
        ahead = vectors * lanes if groups > 1 else segments * length
    traffic = job.traffic + job.inputs[0].nbytes * (passes - 1) * (cached > CACHE_BYTES)
    traffic *= 1 if job.along or groups == 1 else 1 + 1 / vectors  # short runs read memory poorly
    arguments = job.for_kernel(), segments, length, ahead, Fixed(lanes), Fixed(vectors * lanes)
    cycles = math.prod(outer) * groups * unit
    launch_nest(plan, machine, reduce_rows, (*outer, groups), *arguments, cycles=cycles, traffic=int(traffic))


def reduce_rows(
    task: Task, nest: Nest, job: ReduceJob, segments: Number, length: Number, ahead: Number, lanes: int, wide: int
) -> None:
    for *outer, group in nest.indices(task):
        row = (_Along if job.along else _Down)(job, outer, segments * length if job.along else segments)
        row.segments, row.length, row.ahead, row.first = segments, length, ahead, group * wide
        row.widths = (wide, lanes) if job.along else (wide,)
        row.run()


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


class _Along(_Walk):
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


class _Down(_Walk):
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
