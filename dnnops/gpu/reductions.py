"""CUDA kernels for reductions, softmax and the norms. A row's later sweeps find it in the caches."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from dnnops.gpu.schedule import HELD_CELLS, Gpu, Launch, Nest, estimate, has_aligned_rows
from dnnops.gpu.threads import BLOCK, WARP, Crowd, Divisor
from dnnops.kernels.geometry import ONE
from dnnops.kernels.language import Number, Pointer, Value, Variables, loop, when
from dnnops.kernels.reduction import Cell, Operand, ReduceJob, Row
from dnnops.kernels.statistics import Fold
from dnnops.planner.layout import ceil_div
from dnnops.planner.plan import Candidates, Fixed, Plan
from dnnops.planner.tensor import ALIGNMENT

BATCH = 4  # loads that a thread keeps in flight, on a row that is too long to hold
FEW_CELLS = 8
FOLDS_TOGETHER = 2  # that threads exchange at once
HELD_GROUPS = 8  # of a thread's cells; those past the end of the row are skipped
RESIDENT_THREADS = 1536  # on a multiprocessor
NEAR_BYTES, FAR_BYTES = 160 << 10, 240 << 10  # a multiprocessor's share of the first and the second cache


class Walk(NamedTuple):
    members: Number  # threads for each row
    size: Number  # of a row, in vectors
    vectors: Any  # in a segment, as a divisor; None if there is one segment
    is_flat: bool  # the input and the output run on from each segment into the next
    count: Number  # cells in a row
    threads: Number  # only so that a huge grid gets 64-bit indices
    lanes: int
    held: int  # vectors that each thread loads once and keeps; 0 if it reads them again on every sweep


def candidates(gpu: Gpu, job: ReduceJob) -> Candidates:
    name, size = "reduce rows" if job.along else "reduce columns", job.inputs[0].dtype.size
    lanes = 1 if job.combines else min(ALIGNMENT // size, 8 if job.along else 4)
    holds = not job.combines and job.statistic.shape.sweeps > 1
    if lanes == 8 and [has_aligned_rows(job.tensors, n, job.inputs[0].shape[-1]) for n in (4, 8)] == [True, False]:
        lanes = 4  # as for 14 by 14 planes of a half type
    if holds:
        yield f"{name} held in registers, in vectors", functools.partial(_plan, gpu, job, lanes, HELD_CELLS // lanes)
        yield f"{name} held in registers", functools.partial(_plan, gpu, job, 1, HELD_CELLS)
    if holds and job.along and job.output:
        yield f"{name} held in a few registers", functools.partial(_plan, gpu, job, 1, FEW_CELLS)
    if lanes > 1 and (job.finishes or not holds):
        yield f"{name} in vectors", functools.partial(_plan, gpu, job, lanes, 0)
    yield name, functools.partial(_plan, gpu, job, 1, 0)


def _plan(gpu: Gpu, job: ReduceJob, lanes: int, held: int, plan: Plan) -> None:
    (*outer, segments, length), shape, size = job.inputs[0].shape, job.statistic.shape, job.inputs[0].dtype.size
    plan.require_size(has_aligned_rows(job.tensors, lanes, length), f"the data is not in aligned runs of {lanes}")
    vectors, passes = ceil_div(length, lanes), shape.sweeps + bool(job.output)
    counts, cells = (*outer, ONE if job.along else vectors), segments * (vectors if job.along else 1)
    plan.require_size(not held or cells <= BLOCK * held, "a row does not fit a block's registers")
    rows, batch = math.prod(counts), held or BATCH

    def cost(members: int) -> float:
        batches, beside = ceil_div(cells, members * batch), members if job.along else min(BLOCK // members, vectors)
        meeting = 3 * members.bit_length() + 30 * (members > WARP or not job.along)
        each = (
            8 * (1 + bool(job.output) if held else passes)
            + (12 if held > FEW_CELLS and segments > 1 else 5) * len(job.operands)
            + lanes * (shape.effort + 2 * passes)
        )
        used = max(ceil_div(cells, members), held // 2 + 1) + held / HELD_GROUPS if held else batches * batch
        instructions = (
            40 + shape.states * (15 + meeting * (1 if job.along else lanes)) + min(used, batches * batch) * each
        )
        in_flight = (
            0 if held else min(rows * members / gpu.processors, RESIDENT_THREADS) * cells / members * lanes * size
        )
        again = (passes - 1) * (1 if in_flight > FAR_BYTES else 0.4 if in_flight > NEAR_BYTES else 0.15 * (not held))
        run = min(beside, vectors) * lanes * size  # bytes that a warp reads side by side
        poorly = 1 + 0.4 / (lanes * size) + 10 / max(run, 32) + max(16 / run - 1, 0) * min(length * size / 64, 1)
        traffic, rounds = (
            (job.traffic + again * job.inputs[0].nbytes) * poorly,
            batches * (1 if held else 0.3 + 0.7 * passes),
        )
        return estimate(gpu, rows * members, instructions, traffic, rounds)

    members = min(
        (n for n in (1 << n for n in range(BLOCK.bit_length())) if not held or n * held >= cells or n == BLOCK),
        key=cost,
    )
    is_flat = all(tensor.strides[-2] == length for tensor in (*job.inputs, job.output) if tensor)
    divisor, count = (
        Divisor.of(vectors) if job.along and job.inputs[0].strides[-2] else None,
        segments * (length if job.along else 1),
    )
    walk = Walk(members, cells, divisor, is_flat and job.along, count, rows * members, Fixed(lanes), Fixed(held))
    schedule = Launch(
        ceil_div(rows * members, BLOCK), FOLDS_TOGETHER * BLOCK * (1 if job.along else lanes) * job.dtype.size
    )
    plan.launch(reduce_rows, Nest.of(counts), job.for_kernel(), walk, schedule=schedule, cost=cost(members))


def reduce_rows(_: Number, nest: Nest, job: ReduceJob, walk: Walk) -> None:
    (_Held if walk.held else _Streamed)(
        job, walk, Crowd(nest.total, nest.divisors, walk.members, adjacent=job.along)
    ).run()


class _Streamed(Row):
    def __init__(self, job: ReduceJob, walk: Walk, crowd: Crowd) -> None:
        super().__init__(job, crowd.indices[:-1], walk.count)
        self.walk, self.crowd, self.widths = walk, crowd, (1 if job.along else walk.lanes,)

    def _cell(self, place: Number) -> Cell:
        walk, mask = self.walk, (place < self.walk.size) & self.crowd.exists
        if not self.job.along:
            return Cell(place, self.crowd.indices[-1] * walk.lanes, walk.lanes, mask)
        segment, vector = (place // walk.vectors, place % walk.vectors) if walk.vectors else (0, place)
        return Cell(segment, vector * walk.lanes, walk.lanes, mask, place * walk.lanes)

    def at(self, operand: Operand, cell: Cell) -> Pointer:
        if self.walk.is_flat and any(operand is other for other in (*self.job.inputs, self.job.output)):
            cell = cell._replace(segment=0, first=cell.flat)  # so that only the other operands need a division
        return super().at(operand, cell)

    def cells(self) -> Iterator[Cell]:
        for first in loop(self.crowd.member, self.walk.size, self.crowd.members * BATCH):
            yield from (self._cell(first + n * self.crowd.members) for n in range(BATCH))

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


class _Held(_Streamed):
    def __init__(self, job: ReduceJob, walk: Walk, crowd: Crowd) -> None:
        super().__init__(job, walk, crowd)
        self.held = [self._cell(crowd.member + n * crowd.members) for n in range(walk.held)]
        self.values = {id(cell): Variables([Row.read(self, job.inputs[0], cell)]) for cell in self.held}

    def cells(self) -> Iterator[Cell]:
        together = ceil_div(self.walk.held, HELD_GROUPS)
        for first in range(0, self.walk.held, together):
            with when(2 * first <= self.walk.held or first * self.crowd.members < self.walk.size):
                yield from self.held[first : first + together]

    def read(self, operand: Operand, cell: Cell) -> Value:
        return self.kept(cell) if operand is self.job.inputs[0] else super().read(operand, cell)

    def can_keep(self) -> bool:
        return True

    def keep(self, cell: Cell, term: Value) -> None:
        self.values[id(cell)].set([term])

    def kept(self, cell: Cell) -> Value:
        return self.values[id(cell)].get()[0]
