"""The CUDA kernel for reductions, softmax and the norms. Its threads hold a row, or read it again on every sweep."""

from __future__ import annotations

import functools
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dnnops.gpu import staging
from dnnops.gpu.schedule import Nest
from dnnops.gpu.threads import BLOCK, Crowd, block_index, ptx, shared
from dnnops.kernels.language import Number, Pointer, Value, Variables, loop, maximum, minimum, when
from dnnops.kernels.reduction import Cell, Operand, ReduceJob, Row
from dnnops.kernels.signature import Strided
from dnnops.kernels.statistics import Fold
from dnnops.planner.tensor import ALIGNMENT

BATCH = 4  # loads that a thread keeps in flight, on a row that is not in registers
FOLDS_TOGETHER = 2  # that threads exchange at once


class Ahead(NamedTuple):
    """The first `blocks` each ask the cache for the rows that lie `cells` further on, for a block that runs later."""

    cells: Number
    blocks: Number


class Walk(NamedTuple):
    members: Number  # threads for each row
    size: Number  # of a row, in vectors
    vectors: Any  # in a segment, as a divisor; None if there is one segment
    is_flat: bool  # the inputs and the output run on from each segment into the next
    count: Number  # cells in a row
    threads: Number  # only so that a huge grid gets 64-bit indices
    lanes: int
    steady: tuple[bool, ...]  # for each input and operand, whether all of a thread's cells have one value of it
    held: int  # vectors of an input that each thread keeps in registers
    is_staged: bool  # the block has one row, and keeps it in shared memory
    holds_two: bool  # the second input is held too, and is also the first operand
    ahead: Ahead | None


def exchange_bytes(job: ReduceJob, lanes: int) -> int:
    return FOLDS_TOGETHER * BLOCK * (1 if job.along else lanes) * job.dtype.size


def reduce_rows(_: Number, nest: Nest, job: ReduceJob, walk: Walk) -> None:
    kind = _Held if walk.held else _Staged if walk.is_staged else _Streamed
    row = kind(job, walk, Crowd(nest.total, nest.divisors, walk.members, adjacent=job.along))
    if walk.ahead:
        with when(block_index() < walk.ahead.blocks):
            for cell in row.cells():
                ptx("prefetch.global.L2", row.at(job.inputs[0], cell) + walk.ahead.cells, where=cell.mask)
    if walk.is_staged:
        staging.await_batches()
    row.run()


class _Streamed(Row):
    """Threads past the last row read that one, and write nothing."""

    def __init__(self, job: ReduceJob, walk: Walk, crowd: Crowd) -> None:
        super().__init__(job, crowd.indices[:-1], walk.count)
        self.walk, self.crowd, self.widths = walk, crowd, (1 if job.along else walk.lanes,)
        self.steady = {
            id(operand): Row.read(self, operand, self._cell(crowd.member, crowd.member < walk.size))
            for operand, is_steady in zip((*job.inputs, *job.operands), walk.steady, strict=True)
            if is_steady
        }

    def _cell(self, place: Number, mask: Number = True) -> Cell:
        walk = self.walk
        if not self.job.along:
            return Cell(place, self.crowd.indices[-1] * walk.lanes, walk.lanes, mask)
        segment, vector = (place // walk.vectors, place % walk.vectors) if walk.vectors else (0, place)
        return Cell(segment, vector * walk.lanes, walk.lanes, mask, place * walk.lanes)

    def at(self, operand: Operand, cell: Cell) -> Pointer:
        if self.walk.is_flat and any(operand is other for other in (*self.job.inputs, self.job.output)):
            cell = cell._replace(segment=0, first=cell.flat)  # so that only the other operands need a division
        return super().at(operand, cell)

    def read(self, operand: Operand, cell: Cell) -> Value:
        return self.steady[id(operand)] if id(operand) in self.steady else super().read(operand, cell)

    def write(self, cell: Cell, y: Value) -> None:
        super().write(cell._replace(mask=self.crowd.exists & cell.mask), y)

    def cells(self) -> Iterator[Cell]:
        for first in loop(self.crowd.member, self.walk.size, self.crowd.members * BATCH):
            places = (first + n * self.crowd.members for n in range(BATCH))
            yield from (self._cell(place, place is first or place < self.walk.size) for place in places)

    def condense(self, fold: Fold, term: Value) -> Value:
        """One lane after another, so that each product joins the sum in one instruction."""
        return functools.reduce(fold.merge, [term[lane] for lane in range(term.lanes)]) if self.job.along else term

    def can_keep(self) -> bool:
        return False

    def totals(self, folds: Sequence[Fold], *parts: Sequence[Value]) -> Sequence[Value]:
        totals: list[Value] = []
        for first in range(0, len(folds), FOLDS_TOGETHER):
            some = folds[first : first + FOLDS_TOGETHER]
            totals += self.crowd.combine(
                lambda *states: tuple(fold.merge(*pair) for fold, *pair in zip(some, *states, strict=True)),
                parts[0][first : first + FOLDS_TOGETHER],
            )
        return totals

    def result_cell(self) -> Cell:
        return Cell(0, self.crowd.indices[-1] * self.widths[0], self.widths[0], self.crowd.is_first)


class _Staged(_Streamed):
    def __init__(self, job: ReduceJob, walk: Walk, crowd: Crowd) -> None:
        super().__init__(job, walk, crowd)
        self.stage = shared(job.inputs[0].rows.pointer.dtype, exchange_bytes(job, walk.lanes))
        if walk.lanes == 1:
            self._fetch_unaligned(job.inputs[0].rows)
        else:
            for cell in self._in_turn():
                staging.fetch(self.stage + cell.flat, self.at(job.inputs[0], cell), cell.lanes)
        staging.end_batch()

    def _fetch_unaligned(self, x: Strided) -> None:
        """The copy is as far off a boundary as the row is, so all but its ends can move in whole vectors."""
        lanes, member, size = ALIGNMENT // self.stage.dtype.size, self.crowd.member, self.walk.size
        start, skew = x.at(*self.outer), x.offset(*self.outer) & lanes - 1
        self.stage += skew
        head = minimum(-skew & lanes - 1, size)
        tail = size - (size - head & lanes - 1)
        for first in loop(head + member * lanes, tail, BLOCK * lanes, unroll=True):
            staging.fetch(self.stage + first, start + first, lanes)
        for cell, stop in (member, head), (tail + member, size):
            (self.stage + cell).store((start + cell).load(1, cell < stop), cell < stop)

    def _in_turn(self) -> Iterator[Cell]:
        return map(self._cell, loop(self.crowd.member, self.walk.size, BLOCK, unroll=True))

    def cells(self) -> Iterator[Cell]:
        return self._in_turn() if self.walk.lanes == 1 else super().cells()  # masks would outweigh a lone cell's work

    def read(self, operand: Operand, cell: Cell) -> Value:
        if operand is not self.job.inputs[0]:
            return super().read(operand, cell)
        return (self.stage + cell.flat).load(cell.lanes, cell.mask).to(self.job.dtype)


class _Held(_Streamed):
    """Only a thread's last cell can lie past the row's end. The others come in a group for each bit of their count.

    So a group is either all there or skipped, and its cells need no masks.
    """

    def __init__(self, job: ReduceJob, walk: Walk, crowd: Crowd) -> None:
        super().__init__(job, walk, crowd)
        whole = maximum(walk.size - 1, 0) >> crowd.shift
        last = whole * crowd.members + crowd.member
        self.groups = [(True, [self._cell(last, last < walk.size)])]
        for count in (walk.held >> n for n in range(1, walk.held.bit_length())):
            first = (whole & walk.held - 2 * count) * crowd.members + crowd.member
            self.groups.append((whole & count != 0, [self._cell(first + n * crowd.members) for n in range(count)]))
        self.values = {
            (id(x), id(cell)): Variables([Row.read(self, x, cell._replace(mask=is_there & cell.mask))])
            for is_there, cells in self.groups
            for cell in cells
            for x in job.inputs[: 1 + walk.holds_two]
        }

    def cells(self) -> Iterator[Cell]:
        for is_there, cells in self.groups:
            with when(is_there):
                yield from cells

    def read(self, operand: Operand, cell: Cell) -> Value:
        operand = self.job.inputs[1] if self.walk.holds_two and operand is self.job.operands[0] else operand
        held = self.values.get((id(operand), id(cell)))
        return held.get()[0] if held else super().read(operand, cell)

    def can_keep(self) -> bool:
        return True

    def keep(self, cell: Cell, term: Value) -> None:
        self.values[id(self.job.inputs[0]), id(cell)].set([term])

    def kept(self, cell: Cell) -> Value:
        return self.read(self.job.inputs[0], cell)
