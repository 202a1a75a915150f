"""The register-tile matrix product: rows of scalars times one panel of vectors."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple

from dnnops.cpu.schedule import LINE_BYTES, prefetch
from dnnops.cpu.target import Target
from dnnops.kernels.language import (
    Number,
    Pointer,
    Value,
    Variables,
    first_lanes,
    fma,
    loop,
    minimum,
    shuffle,
    typed,
    when,
    where,
)
from dnnops.planner.dtypes import DType
from dnnops.planner.layout import ceil_div, round_up
from dnnops.planner.plan import Fixed

PANEL_VECTORS = 4
MOST_ROWS = 8  # each takes an address register
DOT_CHAINS = 8
Multiply = Callable[[Value, Value, Value], Value]


class Rows(NamedTuple):
    start: Pointer
    pitch: Number

    def below(self, rows: Number) -> Rows:
        return Rows(self.start + rows * self.pitch, self.pitch)

    def right(self, columns: Number) -> Rows:
        return Rows(self.start + columns, self.pitch)

    def starts(self, first: Number, count: int) -> list[Pointer]:
        return [self.below(first).below(row).start for row in range(count)]


class Run(NamedTuple):
    """Some terms of a tile's sums: left[row][k * step] * panel[k], for k below `depth`."""

    left: Sequence[Pointer]
    panel: Rows
    depth: Number
    step: Number = 1
    ahead: Sequence[Rows] = ()  # memory to fetch meanwhile, a row for each k
    masks: Sequence[Number] | None = None  # for each vector of a panel that is not whole
    is_grouped: bool = False  # the lanes are in groups of `depth`, and each group has its own terms on the left

    def factor(self, k: Number, lanes: int, row: int) -> Value:
        if self.is_grouped:
            return shuffle([self.left[row].load(lanes)], [lane - lane % self.depth + k for lane in range(lanes)])
        return (self.left[row] + k * self.step).load()


class Microkernel(NamedTuple):
    """A tile is up to `rows` rows by `vectors` vectors, which is the width of a panel."""

    rows: int
    vectors: int
    lanes: int

    @classmethod
    def of(cls, target: Target, dtype: DType, vectors: int = PANEL_VECTORS) -> Microkernel:
        rows = min(target.registers * 3 // 4 // vectors, MOST_ROWS)
        return cls(Fixed(rows), Fixed(vectors), Fixed(target.lanes(dtype)))

    @classmethod
    def choices(cls, target: Target, dtype: DType) -> list[Microkernel]:
        return [cls.of(target, dtype, vectors) for vectors in ((4, 3, 2, 1) if target.registers >= 32 else (2, 1))]

    @classmethod
    def fitting(cls, target: Target, dtype: DType, columns: int, *, in_whole_panels: bool = False) -> Microkernel:
        """The one that gets through so many columns soonest, and then pads them least."""

        def cycles_for_a_row(kernel: Microkernel) -> float:
            return (
                kernel.cycles(10 * kernel.rows, round_up(columns, kernel.width if in_whole_panels else 1)) / kernel.rows
            )

        return min(cls.choices(target, dtype), key=lambda one: (cycles_for_a_row(one), round_up(columns, one.width)))

    @property
    def width(self) -> int:
        return self.vectors * self.lanes

    def cycles(self, rows: int, columns: int) -> float:
        """For each term of the sums: two multiplies or two loads a cycle, and four cycles for a result."""
        tiles, (panels, rest) = ceil_div(rows, self.rows), divmod(ceil_div(columns, self.lanes), self.vectors)

        def each(vectors: int) -> float:
            loads = (rows / tiles + vectors) / 2
            return max(rows / tiles * vectors / 2, loads, 4) + loads / 8

        return tiles * (panels * each(self.vectors) + rest * each(1))

    def tiles(self, rows: Number) -> Iterator[tuple[Number, Number]]:
        """Loop over each tile's first row and its height. They are equal, since a short one is bound by its loads."""
        count = ceil_div(rows, self.rows)
        short, extra = rows // count, rows % count
        for tile in loop(count):
            yield tile * short + minimum(tile, extra), short + typed(tile < extra, short.dtype)

    @property
    def _heights(self) -> tuple[int, ...]:
        return self.rows, self.rows // 2, 1

    def whole_tiles(self, start: Number, stop: Number) -> Iterator[tuple[Number, int]]:
        """Loop over tiles whose heights are compiled in, so that their sums can be used where they are."""
        for height in self._heights:
            last = stop - (stop - start) % height
            for first in loop(start, last, height):
                yield first, height
            start = last

    def whole_tile_cycles(self, rows: int) -> float:
        """`cycles` for those, and one panel."""
        total = 0.0
        for height in self._heights:
            count, rows = divmod(rows, height)
            total += count * self.cycles(height, self.width)
        return total

    def tile(
        self,
        out: Rows,
        count: Number,
        runs: Callable[[int], Iterable[Run]],
        *,
        add: Number = False,
        columns: Number = None,
        multiply: Multiply = fma,
    ) -> None:
        """Set `count` rows of `out` to the sums of `runs(height)`, or `add` those to them.

        If only the first `columns` are wanted, and they leave a vector empty, they are made a vector at a time.
        """
        if columns is not None and self.vectors > 1:
            with when(columns > self.width - self.lanes):
                self.tile(out, count, runs, add=add)
            for column in loop(0, where(columns > self.width - self.lanes, 0, columns), self.lanes):

                def narrow_runs(height: int) -> Iterator[Run]:
                    for run in runs(height):
                        yield run._replace(panel=run.panel.right(column), ahead=())

                self._replace(vectors=1).tile(out.right(column), count, narrow_runs, add=add)
            return
        for height in range(1, self.rows + 1) if isinstance(count, Value) else [count]:
            with when(count == height):
                sums = self.sums(out.start.dtype, height, runs(height), multiply)
                places = [row + vector * self.lanes for row in out.starts(0, height) for vector in range(self.vectors)]
                if add is not False:
                    with when(add):
                        sums.set([total + at.load(self.lanes) for at, total in zip(places, sums.get(), strict=True)])
                for place, total in zip(places, sums.get(), strict=True):
                    place.store(total)

    def sums(self, dtype: DType, height: int, runs: Iterable[Run], multiply: Multiply = fma) -> Variables:
        """A tile in registers, row by row."""
        sums = Variables([typed(0, dtype, self.lanes)] * (height * self.vectors))
        for run in runs:
            self._accumulate(sums, run, multiply)
        return sums

    def _accumulate(self, sums: Variables, run: Run, multiply: Multiply) -> None:
        masks = run.masks or [True] * self.vectors
        for k in range(run.depth) if type(run.depth) is Fixed else loop(run.depth):
            for ahead in run.ahead if len(run.left) > self.rows // 2 and self.vectors > 1 else ():
                prefetch(ahead.below(k).start, level=2)
            factor = functools.cache(functools.partial(run.factor, k, self.lanes))
            weight = functools.cache(
                lambda vector, k=k: (run.panel.below(k).start + vector * self.lanes).load(self.lanes, masks[vector])
            )
            # The shorter side stays in registers while the longer one streams past it.
            totals, cells = sums.get(), itertools.product(range(len(run.left)), range(self.vectors))
            for row, vector in sorted(cells, key=lambda cell: cell[::-1] if self.rows < self.vectors else cell):
                at = row * self.vectors + vector
                totals[at] = multiply(factor(row), weight(vector), totals[at])
            sums.set(totals)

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
        columns: Number = None,
    ) -> None:
        """out = left @ panel, or `out +=` that, while fetching the `upcoming` panel."""
        for first, count in self.tiles(rows):
            ahead = upcoming + (first + self.rows - 1) // self.rows % self.vectors * depth * self.lanes

            def runs(height: int, first: Number = first, ahead: Pointer = ahead) -> list[Run]:
                return [
                    Run(left.starts(first, height), Rows(panel, self.width), depth, ahead=[Rows(ahead, self.lanes)])
                ]

            self.tile(out.below(first), count, runs, add=add, columns=columns)


def dots(left: Pointer, right: Rows, count: Number, depth: Number, lanes: int) -> Value:
    """A vector of the dot products of `left` with each of `count` rows. Further lanes repeat the last."""
    totals: list[Value] = []
    whole = depth - depth % lanes
    for first in range(0, lanes, DOT_CHAINS):
        rows = [right.below(minimum(row, count - 1)).start for row in range(first, min(first + DOT_CHAINS, lanes))]
        sums = Variables([typed(0, left.dtype.compute, lanes)] * len(rows))
        for start, stop, is_whole in (0, whole, True), (whole, depth, False):
            for k in loop(start, stop, lanes):
                mask = is_whole or first_lanes(depth - k, lanes)
                factor = (left + k).load(lanes, mask)
                pairs = zip(rows, sums.get(), strict=True)
                sums.set([fma(factor, (row + k).load(lanes, mask), total) for row, total in pairs])
        totals += sums.get()
    # Each round adds the halves of every sum's lanes, and packs two vectors into one.
    span = lanes
    while span > 1:
        span //= 2
        low = [lane // span * 2 * span + lane % span for lane in range(lanes)]
        high = [lane + span for lane in low]
        totals = [shuffle(totals[n : n + 2], low) + shuffle(totals[n : n + 2], high) for n in range(0, len(totals), 2)]
    return totals[0]


def pitch_for(columns: int, dtype: DType) -> int:
    """A row length of an odd number of cache lines, so that a tile's rows fall into different cache sets."""
    line = LINE_BYTES // dtype.size
    return (ceil_div(columns, line) | 1) * line
