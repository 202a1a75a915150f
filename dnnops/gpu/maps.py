"""Element-wise CUDA kernels."""

from __future__ import annotations

import functools
from typing import Any, NamedTuple

from dnnops.gpu.schedule import Gpu, Launch, Nest, estimate, has_aligned_rows, launch_nest
from dnnops.gpu.threads import BLOCK, Divisor, block_index, shared, synchronize, thread_index, unravel
from dnnops.kernels import functions
from dnnops.kernels.language import Number, positions, typed, when
from dnnops.kernels.signature import Strided
from dnnops.planner.layout import Layout, ceil_div
from dnnops.planner.maps import MapJob
from dnnops.planner.plan import Candidates, Decline, Fixed, Plan
from dnnops.planner.tensor import ALIGNMENT, Tensor

TILE = 64


class Operand(NamedTuple):
    cells: Strided
    access: str  # "vector"; "repeated" along the last axis; or "strided", one element at a time


def candidates(gpu: Gpu, job: MapJob) -> Candidates:
    yield "map aligned vectors within rows", functools.partial(_plan_rows, gpu, job, _lanes(job.output, *job.inputs))
    whole = [tensor for tensor in job.inputs if tensor.unbroadcast().size == job.output.size]
    if (lanes := _lanes(job.output, *whole)) > _lanes(job.output, *job.inputs):  # halves, with float32 weights
        yield "map longer vectors within rows", functools.partial(_plan_rows, gpu, job, lanes)
    yield "map across rows", functools.partial(_plan_flat, gpu, job)
    yield "map transposed tiles", functools.partial(_plan_tiles, gpu, job)


def _lanes(*tensors: Tensor) -> int:
    return min(ALIGNMENT // max(tensor.dtype.size for tensor in tensors), 8)


def _plan_rows(gpu: Gpu, job: MapJob, lanes: int, plan: Plan) -> None:
    tensors, (*outer, length) = (job.output, *job.inputs), job.output.shape
    if job.output.strides[-1] != 1 or any(tensor.strides[-1] not in (0, 1) for tensor in job.inputs):
        raise Decline("the rows are not contiguous")
    plan.require_size(has_aligned_rows(tensors, lanes, length), "the rows are not whole aligned vectors")
    operands = tuple(Operand(Strided(t, t.strides[:-1]), "vector" if t.strides[-1] else "repeated") for t in tensors)
    counts, instructions = (*outer, ceil_div(length, lanes)), 6 * len(tensors) + 4 * lanes
    launch_nest(
        plan, gpu, map_rows, counts, job.formula, operands, Fixed(lanes), instructions=instructions, traffic=job.traffic
    )


def map_rows(_: Number, nest: Nest, formula: Any, operands: tuple[Operand, ...], lanes: int) -> None:
    for *outer, vector in nest.indices():
        target, *sources = (
            operand.cells.at(*outer) + (vector * lanes if operand.access == "vector" else 0) for operand in operands
        )
        widths = [lanes if operand.access == "vector" else 1 for operand in operands[1:]]
        values = [source.load(width) for source, width in zip(sources, widths, strict=True)]
        target.store(typed(formula(functions, *values), target.dtype.compute, lanes))


def _plan_flat(gpu: Gpu, job: MapJob, plan: Plan) -> None:
    lanes, shape = _lanes(job.output, *job.inputs), job.output.shape

    def is_dense(tensor: Tensor) -> bool:
        return tensor.has_layout(Layout.plain(tensor.rank)) and tensor.is_aligned(lanes)

    lanes = lanes if is_dense(job.output) else 1
    tensors = (job.output, *job.inputs)
    operands = tuple(Operand(Strided.of(t), "vector" if lanes > 1 and is_dense(t) else "strided") for t in tensors)
    strided = [tensor for tensor, operand in zip(tensors, operands, strict=True) if operand.access == "strided"]
    instructions = 10 + lanes * (4 + len(shape) * (4 * bool(strided) + 2 * len(strided)))
    scattered = sum(tensor.nbytes for tensor in strided if abs(tensor.strides[-1]) > 1)
    arguments = job.formula, operands, job.output.size, tuple(map(Divisor.of, shape[1:])), Fixed(lanes)
    counts = [ceil_div(job.output.size, lanes)]
    launch_nest(plan, gpu, map_flat, counts, *arguments, instructions=instructions, traffic=job.traffic + 3 * scattered)


def map_flat(
    _: Number,
    nest: Nest,
    formula: Any,
    operands: tuple[Operand, ...],
    size: Number,
    divisors: tuple[Any, ...],
    lanes: int,
) -> None:
    def compute(first: Number, mask: Number) -> None:
        indices, (output, *inputs) = unravel(first + positions(range(lanes)), divisors), operands
        values = [
            (operand.cells.pointer + first).load(lanes, mask)
            if operand.access == "vector"
            else operand.cells.pointer.gather(operand.cells.offset(*indices), mask)
            for operand in inputs
        ]
        result = typed(formula(functions, *values), output.cells.pointer.dtype.compute, lanes)
        (output.cells.pointer + first if output.access == "vector" else output.cells.at(*indices)).store(result, mask)

    for (vector,) in nest.indices():
        first = vector * lanes
        with when(first + lanes <= size):
            compute(first, True)
        if lanes > 1:
            with when(first + lanes > size):
                compute(first, first + positions(range(lanes)) < size)


def _plan_tiles(gpu: Gpu, job: MapJob, plan: Plan) -> None:
    output, source = job.transposition()
    *outer, rows, columns = output.shape
    nest = Nest.of([*outer, ceil_div(rows, TILE), ceil_div(columns, TILE)])
    schedule = Launch(nest.total, TILE * (TILE + 1) * source.dtype.compute.size)
    cost = estimate(gpu, nest.total * BLOCK, 60 + 14 * TILE * TILE // BLOCK, job.traffic * 1.1)
    plan.launch(
        map_tiles,
        nest,
        job.formula,
        Strided.of(output),
        Strided.of(source),
        rows,
        columns,
        schedule=schedule,
        cost=cost,
    )


def map_tiles(
    _: Number, nest: Nest, formula: Any, output: Strided, source: Strided, rows: Number, columns: Number
) -> None:
    """A block reads a tile down the rows and writes it along them, through shared memory."""
    *outer, band, run = unravel(block_index(), nest.divisors)
    top, left, along, across = band * TILE, run * TILE, thread_index() % TILE, thread_index() // TILE
    tile, pitch, lines = (
        shared(source.pointer.dtype.compute),
        TILE + 1,
        range(0, TILE, BLOCK // TILE),
    )  # odd, for the banks
    start, target = source.at(*outer, top + along, left + across), output.at(*outer, top + across, left + along)
    values = [
        (start + n * source.strides[-1]).load(1, (top + along < rows) & (left + across + n < columns)) for n in lines
    ]
    for n, value in zip(lines, values, strict=True):
        (tile + (along * pitch + across) + n).store(value)
    synchronize()
    for n in lines:
        result = typed(
            formula(functions, (tile + (across * pitch + along) + n * pitch).load()), output.pointer.dtype.compute
        )
        (target + n * output.strides[-2]).store(result, (top + across + n < rows) & (left + along < columns))
