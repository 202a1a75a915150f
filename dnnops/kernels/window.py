"""The window skeleton's job, and how one result of it is stored. `tile` and `scan` compute the results."""

from __future__ import annotations

import math
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dnnops.kernels import functions
from dnnops.kernels.formulas import Activation
from dnnops.kernels.geometry import UNIT, ZERO, Axis
from dnnops.kernels.language import Number, typed
from dnnops.kernels.reducers import State, Sum
from dnnops.planner.dtypes import DType


class Epilogue(NamedTuple):
    """Every result is stored as formula(xp, result, *operands), the operands being laid out like the output."""

    formula: Any = Activation()
    operands: tuple[Any, ...] = ()

    def __call__(self, result: Number, read: Callable[[Any], Number]) -> Number:
        return self.formula(functions, result, *map(read, self.operands))


class Filters(NamedTuple):
    """Weights [groups, taps, inner] and bias [groups, inner]. Output `outer` uses group `outer % groups`."""

    weight: Any
    bias: Any
    groups: Number
    multiplier: Number  # output `outer` reads input `outer // multiplier`
    by_channel: bool = False  # the weights are [inner, taps] instead, as callers store them
    gap: Number = ZERO  # unused elements after each tap's weights


class WindowJob(NamedTuple):
    """Dense x [outer, *sizes, inner] to y [outer, *outs, inner]. Every layout that a kernel takes folds to this."""

    x: Any
    y: Any
    indices: Any
    outer: Number
    axes: tuple[Axis, ...]  # depth, height, width; missing ones are UNIT
    inner: Number
    reducer: Sum
    epilogue: Epilogue = Epilogue()
    filters: Filters | None = None

    @property
    def accumulator(self) -> DType:
        return self.reducer.accumulator(self.x.dtype)

    @property
    def outputs(self) -> Number:
        return self.outer * math.prod(axis.out for axis in self.axes) * self.inner

    @property
    def most_taps(self) -> float:
        """The cells in a window, for an input of any size."""
        return math.prod(math.inf if axis.adaptive else axis.kernel for axis in self.axes)

    def upright(self) -> WindowJob:
        """A 1-D job with its window on the height axis. If nothing tells channels apart, they become the width."""
        if self.filters or self.indices:
            return self._replace(axes=(UNIT, self.axes[2], UNIT))
        return self._replace(axes=(UNIT, self.axes[2], UNIT._replace(size=self.inner, out=self.inner)), inner=1)

    def stacked(self) -> WindowJob:
        """A 1-D job as one plane with a row for each `outer`, so that a tile can span several."""
        if self.axes[1] is not UNIT or self.filters or self.indices:
            return self
        return self._replace(outer=1, axes=(UNIT, UNIT._replace(size=self.outer, out=self.outer), self.axes[2]))

    @property
    def traffic(self) -> int:
        """The bytes that must move."""
        return self.x.nbytes + self.y.nbytes + (self.indices.nbytes if self.indices else 0)


class Tap(NamedTuple):
    """What a reducer may ask about one cell. The functions emit code, so they are called only when needed."""

    position: Callable[[], Number]  # flat, within the input's plane
    weight: Callable[[], Number] = lambda: 1
    row: Number = 0  # within the window


@dataclass(frozen=True, eq=False)
class Site:
    """One vector of results."""

    job: WindowJob
    coordinates: tuple[Number, ...]  # on each axis of the output; the last may differ from lane to lane
    offset: Number  # in the output, from `origin`
    lanes: int
    where: Number = True
    origin: Number = 0
    bias: Number = 0

    def widen(self, state: State, lanes: int | None = None) -> list[Any]:
        """`state` with Python numbers and scalars made into vectors."""
        dtypes = (self.job.accumulator, *(part.dtype for part in state[1:]))
        return [typed(part, dtype, lanes or self.lanes) for part, dtype in zip(state, dtypes, strict=True)]

    def store(self, state: State) -> None:
        job = self.job
        result, *index = job.reducer.finish(tuple(self.widen(state)), self)
        result = job.epilogue(
            result, lambda operand: (operand + self.origin + self.offset).load(self.lanes, self.where)
        )
        (job.y + self.origin + self.offset).store(result, self.where)
        if index:
            (job.indices + self.origin + self.offset).store(index[0], self.where)
