"""Element-wise CPU kernels whose input is contiguous along another axis than their output."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from dnnops.cpu.schedule import Machine, Nest, Task, launch_nest, prefetch
from dnnops.kernels import functions
from dnnops.kernels.language import Number, Pointer, Value, first_lanes, loop, minimum, shuffle, transposed, typed
from dnnops.kernels.signature import Strided
from dnnops.planner.layout import ceil_div
from dnnops.planner.maps import MapJob
from dnnops.planner.plan import Decline, Fixed, Plan

MOST_LINES = 4
TILE_RUN = 256  # columns in one unit of work, whose rows all stay in the cache together
CELLS_AHEAD = 512  # masked loads get little help from the processor's own prefetcher
LINE_RUN = 4096


def plan_tiles(machine: Machine, job: MapJob, plan: Plan) -> None:
    output, source = job.transposition()
    lanes, (*outer, rows, columns) = min(map(machine.target.lanes, (output.dtype, source.dtype))), output.shape
    counts = (*outer, ceil_div(columns, TILE_RUN), ceil_div(rows, lanes))
    cycles = math.prod(outer) * ceil_div(rows, lanes) * ceil_div(columns, lanes) * lanes * (2 + lanes.bit_length() / 2)
    arguments = job.formula, Strided.of(output), Strided.of(source), rows, columns, Fixed(lanes)
    launch_nest(plan, machine, map_tiles, counts, *arguments, cycles=cycles, traffic=job.traffic)


def map_tiles(
    task: Task, nest: Nest, formula: Any, output: Strided, source: Strided, rows: Number, columns: Number, lanes: int
) -> None:
    """The input is contiguous down the rows and the output along them, so each tile is transposed in registers."""
    for *outer, run, band in nest.indices(task):
        top = band * lanes
        for left in loop(run * TILE_RUN, minimum(run * TILE_RUN + TILE_RUN, columns), lanes):
            # Past an edge the last line is read again; or written again, with its true values last.
            starts = [source.at(*outer, top, minimum(left + n, columns - 1)) for n in range(lanes)]
            vectors = transposed([start.load(lanes, first_lanes(rows - top, lanes)) for start in starts])
            for row, vector in reversed(list(enumerate(vectors))):
                result = typed(formula(functions, vector), output.pointer.dtype.compute, lanes)
                (output.at(*outer, minimum(top + row, rows - 1)) + left).store(
                    result, first_lanes(columns - left, lanes)
                )


def plan_lines(machine: Machine, job: MapJob, plan: Plan) -> None:
    """A few lines, such as an image's colours, would leave most of a square tile empty."""
    output, source = job.transposition()
    *outer, rows, columns = output.shape
    joins = columns <= MOST_LINES and output.strides[-2] == columns
    if not joins and not (rows <= MOST_LINES and source.strides[-1] == rows):
        raise Decline(f"it needs at most {MOST_LINES} lines, which lie cell by cell on one side")
    if not joins:
        output, source = (
            tensor.permute([*range(len(outer)), len(outer) + 1, len(outer)]) for tensor in (output, source)
        )
    lanes, (length, lines) = min(map(machine.target.lanes, (output.dtype, source.dtype))), output.shape[-2:]
    cycles = math.prod(outer) * (10 + ceil_div(length, lanes) * lines * (2 + lines / 2))
    arguments = job.formula, Strided.of(output), Strided.of(source), length, Fixed(lines), joins, Fixed(lanes)
    launch_nest(
        plan, machine, map_lines, (*outer, ceil_div(length, LINE_RUN)), *arguments, cycles=cycles, traffic=job.traffic
    )


def map_lines(
    task: Task,
    nest: Nest,
    formula: Any,
    output: Strided,
    source: Strided,
    length: Number,
    lines: int,
    joins: bool,
    lanes: int,
) -> None:
    """Both are [*outer, cell, line]. The output is dense if it `joins` the lines, and otherwise the source is."""
    for *outer, run in nest.indices(task):
        for first in loop(run * LINE_RUN, minimum(run * LINE_RUN + LINE_RUN, length), lanes):

            def places(tensor: Strided, is_dense: bool) -> list[tuple[Pointer, Number]]:
                if is_dense:
                    return packed_places(tensor.at(*outer) + first * lines, length - first, lines, lanes)
                return [(tensor.at(*outer, 0, n) + first, first_lanes(length - first, lanes)) for n in range(lines)]

            sources = places(source, not joins)
            for start, _ in sources:
                prefetch(start + CELLS_AHEAD)
            vectors = regrouped([start.load(lanes, mask) for start, mask in sources], joins=joins)
            for (start, mask), vector in zip(places(output, joins), vectors, strict=True):
                prefetch(start + CELLS_AHEAD, write=True)
                start.store(typed(formula(functions, vector), start.dtype.compute, lanes), mask)


def packed_places(start: Pointer, cells: Number, lines: int, lanes: int) -> list[tuple[Pointer, Number]]:
    """The vectors, with their masks, that hold the first `lanes` cells of lines which lie cell by cell."""
    return [(start + n, first_lanes(cells * lines - n, lanes)) for n in range(0, lines * lanes, lanes)]


def regrouped(vectors: Sequence[Value], *, joins: bool) -> list[Value]:
    """From a vector for each line to the lines cell by cell, if it `joins` them; and otherwise back."""
    lines, lanes = len(vectors), vectors[0].lanes
    order = [n % lines * lanes + n // lines if joins else n % lanes * lines + n // lanes for n in range(lines * lanes)]
    return [shuffle(vectors, order[first : first + lanes]) for first in range(0, lines * lanes, lanes)]
