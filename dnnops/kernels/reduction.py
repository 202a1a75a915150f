"""The reduce skeleton's job, and the part of its kernel that both backends share."""

from __future__ import annotations

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dnnops.kernels import functions
from dnnops.kernels.language import Number, Pointer, Value, Variables, typed, where
from dnnops.kernels.signature import Strided
from dnnops.kernels.statistics import Fold
from dnnops.planner.dtypes import DType
from dnnops.planner.plan import map_leaves
from dnnops.planner.tensor import Tensor

MOST_TERMS = 1 << 11  # in one running sum, which keeps float32 accurate on rows of any length


class Operand(NamedTuple):
    """A tensor as a kernel sees it. Its last axis is contiguous if `dense`, and otherwise repeats one value."""

    rows: Strided
    dense: bool


class ReduceJob(NamedTuple):
    """Every tensor is a view of one shape, [*outer, segments, length].

    The segments are reduced, and with `along` the last axis too. `results` repeat along whatever is reduced.
    """

    statistic: Any
    dtype: DType  # of the sums
    along: bool
    inputs: tuple[Any, ...]  # x; or, if `combines`, the states of parts
    results: tuple[Any, ...]  # the finished values, each or None; or, unless `finishes`, the state
    output: Any = None  # statistic(x, *constants, *operands), for every cell
    operands: tuple[Any, ...] = ()
    combines: bool = False
    finishes: bool = True

    def mapped(self, function: Callable[[Tensor], Any]) -> ReduceJob:
        return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, self)

    @property
    def tensors(self) -> list[Tensor]:
        return [tensor for tensor in (*self.inputs, *self.results, self.output, *self.operands) if tensor]

    @property
    def traffic(self) -> int:
        return sum(tensor.unbroadcast().nbytes for tensor in (*self.inputs, self.output) if tensor)

    @property
    def rows(self) -> int:
        return math.prod(self.inputs[0].shape[:-2])

    def for_kernel(self) -> ReduceJob:
        return self.mapped(lambda tensor: Operand(Strided(tensor, tensor.strides[:-1]), bool(tensor.strides[-1])))


class Cell(NamedTuple):
    """One vector of a row."""

    segment: Number
    first: Number
    lanes: int
    mask: Number
    flat: Number = None  # its place in the whole row, if a backend has use for it


class Row(ABC):
    """Reduces one row, or with several columns in a vector, several. A backend says how it is walked."""

    widths: Sequence[int]  # the lanes of its running sums

    def __init__(self, job: ReduceJob, outer: Sequence[Number], count: Number) -> None:
        self.job, self.outer, self.count, self.has_kept = job, outer, count, False

    @abstractmethod
    def cells(self) -> Iterator[Cell]:
        """Loop over the row."""

    @abstractmethod
    def totals(self, folds: Sequence[Fold], *parts: Sequence[Value]) -> Sequence[Value]:
        """The row's result for each fold. Each of `widths` has a part, with a vector for each fold."""

    @abstractmethod
    def result_cell(self) -> Cell: ...

    def condense(self, fold: Fold, term: Value) -> Value:
        """A cell's term, with as many lanes as one of the running sums."""
        return term

    def can_keep(self) -> bool:
        """Whether a costly term can wait somewhere, so as not to be computed twice. By default that is the output."""
        return self.job.output.rows.pointer.dtype is self.job.dtype

    def keep(self, cell: Cell, term: Value) -> None:
        self.write(cell, term)

    def kept(self, cell: Cell) -> Value:
        return self.read(self.job.output, cell)

    def at(self, operand: Operand, cell: Cell) -> Pointer:
        return operand.rows.at(*self.outer, cell.segment) + (cell.first if operand.dense else 0)

    def read(self, operand: Operand, cell: Cell) -> Value:
        mask = cell.mask if operand.dense or cell.mask is True or cell.mask.lanes == 1 else True
        return self.at(operand, cell).load(cell.lanes if operand.dense else 1, mask).to(self.job.dtype)

    def write(self, cell: Cell, y: Value) -> None:
        self.at(self.job.output, cell).store(y, cell.mask)

    def sweep(
        self, folds: Sequence[Fold], terms: Callable[..., Sequence[Number]], keep: bool = False
    ) -> tuple[Value, ...]:
        job = self.job
        keep = keep and job.output is not None and self.can_keep()
        sums = {
            lanes: Variables([typed(fold.identity(job.dtype), job.dtype, lanes) for fold in folds])
            for lanes in self.widths
        }
        for cell in self.cells():
            new = [
                typed(term, job.dtype, cell.lanes) for term in terms(*(self.read(part, cell) for part in job.inputs))
            ]
            if keep:
                self.keep(cell, new[0])
            new = list(map(self.condense, folds, new))
            mask = cell.mask if job.along or cell.mask is True or cell.mask.lanes == 1 else True  # columns do not mix
            old = sums[new[0].lanes]
            old.set([where(mask, fold.merge(a, b), a) for fold, a, b in zip(folds, old.get(), new, strict=True)])
        self.has_kept = keep
        return tuple(self.totals(folds, *(variables.get() for variables in sums.values())))

    def run(self) -> None:
        job, statistic = self.job, self.job.statistic
        if job.combines:
            values = statistic.combine(functions, self.sweep)
        else:
            values = statistic.measure(functions, self.sweep, typed(self.count, job.dtype))
        values = statistic.finish(functions, *values) if job.finishes else values
        place = self.result_cell()
        for result, value in zip(job.results, values, strict=False):
            if result:
                self.at(result, place).store(typed(value, job.dtype, place.lanes), place.mask)
        if job.output:
            formula = statistic.from_kept if self.has_kept else statistic
            for cell in self.cells():
                x = self.kept(cell) if self.has_kept else self.read(job.inputs[0], cell)
                operands = [self.read(operand, cell) for operand in job.operands]
                y = formula(functions, x, *values[: statistic.shape.constants], *operands)
                self.write(cell, typed(y, job.dtype, cell.lanes))
