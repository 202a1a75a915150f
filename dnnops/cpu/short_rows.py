"""Reductions over short rows, which fill little of a vector and end in a slow sum across its lanes.

A task transposes some rows into panels of its own, and reduces them as columns, which do neither.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import NamedTuple

from dnnops.cpu import transposes
from dnnops.cpu.gemm import Microkernel, Rows
from dnnops.cpu.panels import Panel, Starts
from dnnops.cpu.row_walks import Down
from dnnops.cpu.schedule import LINE_BYTES, Machine, Nest, Task, launch_nest, prefetch
from dnnops.kernels.language import Number, Pointer, minimum, typed
from dnnops.kernels.reduction import Cell, Operand, ReduceJob
from dnnops.kernels.signature import Strided
from dnnops.planner.layout import ceil_div, round_up
from dnnops.planner.plan import Decline, Fixed, Plan
from dnnops.planner.tensor import Tensor

MOST_LENGTH = 48


class Staging(NamedTuple):
    tensors: tuple[Strided, ...]  # those that go through a panel; an output comes last
    panels: Strided  # [seat, tensor, cell, row]
    rows: Number
    length: Number  # compiled in if the rows are a few cells that lie end to end
    kernel: Microkernel


def plan(machine: Machine, job: ReduceJob, plan: Plan) -> None:
    (*outer, rows, segments, length), shape = job.inputs[0].shape, job.statistic.shape
    staged = list(dict.fromkeys(t for t in (*job.inputs, *job.operands) if t.strides[-3] and t.strides[-1]))
    sources = len(staged)
    staged += [job.output] * bool(job.output)
    others = [tensor for tensor in job.tensors if tensor not in staged]
    if segments > 1 or job.combines or not staged or any(tensor.strides[-3] not in (0, 1) for tensor in others):
        raise Decline("it needs the rows of a matrix")
    plan.require_size(length <= MOST_LENGTH, "the rows are long")
    kernel = Microkernel.of(machine.target, job.dtype, machine.target.registers // 8)
    lanes, length = kernel.lanes, min(length, MOST_LENGTH)
    machine, (panels,) = machine.buffers(plan, job.dtype, [len(staged), round_up(length, lanes), kernel.width])

    def in_panel(place: int) -> Operand:
        """Every group of rows begins at the panel's first column."""
        strides = panels.strides[0], Fixed(-kernel.width), *[Fixed(0)] * len(outer), Fixed(kernel.width)
        return Operand(Strided(panels.pointer.select(1, place), strides), True)

    def as_columns(tensor: Tensor) -> Operand:
        if tensor in staged:
            return in_panel(staged.index(tensor))
        strides = Fixed(0), Fixed(0), *tensor.strides[:-3], tensor.strides[-1]
        return Operand(Strided(tensor, strides), bool(tensor.strides[-3]))

    is_packed = length <= transposes.MOST_LINES and all(tensor.strides[-3] == length for tensor in staged)
    moving = length * (1 + length / 2) if is_packed else ceil_div(length, lanes) * lanes * 4
    each = 10 * shape.states + length * (shape.effort + 2 * bool(job.output)) + len(staged) * moving
    tensors = tuple(Strided(tensor, tensor.strides[:-2]) for tensor in staged)
    launch_nest(
        plan,
        machine,
        reduce_short_rows,
        (*outer, ceil_div(rows, kernel.width)),
        job.mapped(as_columns)._replace(along=False, output=job.output and in_panel(sources)),
        Staging(tensors, panels, rows, Fixed(length) if is_packed else length, kernel),
        cycles=math.prod(outer) * round_up(rows, kernel.width) // lanes * each,
        traffic=job.traffic,
    )


def reduce_short_rows(task: Task, nest: Nest, job: ReduceJob, staging: Staging) -> None:
    """The job's operands are indexed by [seat, group of rows, *outer, cell, row]."""
    (tensors, panels, rows, length, kernel), width = staging, staging.kernel.width
    for *outer, group in nest.indices(task):
        panel = Panel(kernel, minimum(rows - group * width, width), job.dtype)
        pairs = [
            (Rows(tensor.at(*outer, group * width), tensor.strides[-1]), Rows(panels.at(task.seat, place), width))
            for place, tensor in enumerate(tensors)
        ]
        sources, targets = (pairs, []) if job.output is None else (pairs[:-1], pairs[-1:])
        for source, cells in sources:
            _load(panel, cells, source, length)
        columns = _Columns(job, [task.seat, group, *outer], length)
        columns.segments, columns.length, columns.first, columns.widths = length, rows, group * width, (width,)
        columns.upcoming = [source.below(width).start for source, _ in sources] + [rows.start for rows, _ in targets]
        columns.run()
        for target, cells in targets:
            _store(panel, cells, target, length)


def _starts(panel: Panel, rows: Rows) -> Starts:
    return lambda first: [rows.below(minimum(first + n, panel.count - 1)).start for n in range(panel.kernel.lanes)]


def _load(panel: Panel, cells: Rows, source: Rows, length: Number) -> None:
    if not isinstance(length, int):
        return panel.load(cells, _starts(panel, source), length)
    lanes = panel.kernel.lanes
    for column in panel.columns():
        places = transposes.packed_places(source.start + column * length, panel.count - column, length, lanes)
        vectors = transposes.regrouped([start.load(lanes, mask) for start, mask in places], joins=False)
        for start, vector in zip(cells.right(column).starts(0, length), vectors, strict=True):
            start.store(typed(vector, panel.dtype, lanes))


def _store(panel: Panel, cells: Rows, target: Rows, length: Number) -> None:
    if not isinstance(length, int):
        return panel.store(cells, _starts(panel, target), length)
    lanes = panel.kernel.lanes
    for column in panel.columns():
        places = transposes.packed_places(target.start + column * length, panel.count - column, length, lanes)
        vectors = [start.load(lanes) for start in cells.right(column).starts(0, length)]
        for (start, mask), vector in zip(places, transposes.regrouped(vectors, joins=True), strict=True):
            start.store(vector, mask)


class _Columns(Down):
    upcoming: Sequence[Pointer]  # the rows that are loaded or stored next

    def fetch(self, cell: Cell) -> None:
        for start in self.upcoming if self.passes == 1 else ():
            for first in range(0, cell.lanes, LINE_BYTES // start.dtype.size):
                prefetch(start + cell.segment * cell.lanes + first)
