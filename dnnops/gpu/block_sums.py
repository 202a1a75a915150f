"""A block's tile of sums: how a thread adds to its share without tensor cores, and how they reach y's order."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

from dnnops.gpu import tensor_cores
from dnnops.gpu.threads import BLOCK, thread_index
from dnnops.kernels.language import Number, Pointer, Value, fma, loop, shuffle

GAP = 4  # after each line of a tile in shared memory, so that lines start in different banks


class Side(NamedTuple):
    """One operand of a thread's sums: fours of adjacent lines, from `first` on and `spacing` apart."""

    tile: Pointer  # [term, line]
    pitch: int
    first: Number
    spacing: int
    lines: int

    def load(self, term: int) -> list[Value]:
        vectors = [
            (self.tile + self.first + (term * self.pitch + n * self.spacing)).load(4) for n in range(self.lines // 4)
        ]
        return [vector[lane] for vector in vectors for lane in range(4)]


def outer_products(sums: list[Value], left: Side, right: Side, depth: int) -> list[Value]:
    rows = [
        shuffle(sums[first : first + right.lines], range(right.lines)) for first in range(0, len(sums), right.lines)
    ]
    for term in range(depth):
        factors, weights = left.load(term), shuffle(right.load(term), range(right.lines))
        rows = [fma(factor, weights, row) for factor, row in zip(factors, rows, strict=True)]
    return [row[lane] for row in rows for lane in range(right.lines)]


class Results(NamedTuple):
    """A block's sums in shared memory, in y's order, so that adjacent threads store adjacent results."""

    start: Pointer
    rows: int
    columns: int
    by_columns: bool  # whether the columns are the contiguous axis

    def offset(self, row: Number, column: Number) -> Number:
        return row * (self.columns + GAP) + column if self.by_columns else column * (self.rows + GAP) + row

    def put_squares(self, sums: Sequence[Value], left: Side, right: Side) -> None:
        start = self.start + self.offset(left.first, right.first)
        for row in range(0, left.lines, 1 if self.by_columns else 4):
            for column in range(0, right.lines, 4 if self.by_columns else 1):
                vector = sums[row * right.lines + column :: 1 if self.by_columns else right.lines][:4]
                place = row // 4 * left.spacing + row % 4, column // 4 * right.spacing + column % 4
                (start + self.offset(*place)).store(shuffle(vector, range(4)))

    def put_fragments(self, sums: Sequence[Value]) -> None:
        start, lanes = self.start + self.offset(*tensor_cores.own_cells()), 2 if self.by_columns else 1
        for place in range(0, len(sums), lanes):
            band, within = divmod(place, self.columns // 2)
            offset = self.offset(128 * band + within // 2 % 2 * 8, within // 4 * 8 + within % 2)
            (start + offset).store(shuffle(sums[place : place + lanes], range(lanes)))

    def cells(self, lanes: int, begin: Callable[[Number], Any]) -> Iterator[tuple[Number, Number, Any]]:
        """Loop over this thread's vectors: the row, the column, and `begin(row)`, which is not called again in vain."""
        length, lines = (self.columns, self.rows) if self.by_columns else (self.rows, self.columns)
        sharers = length // lanes
        along = thread_index() % sharers * lanes
        begun = None if self.by_columns else begin(along)
        for line in loop(thread_index() // sharers, lines, BLOCK // sharers):
            yield (line, along, begin(line)) if self.by_columns else (along, line, begun)
