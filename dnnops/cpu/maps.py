"""Element-wise CPU kernels."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from dnnops.cpu.schedule import Machine, Nest, Task, launch_nest
from dnnops.kernels import functions
from dnnops.kernels.language import Number, Value, first_lanes, loop, minimum, positions, shuffle, typed, when
from dnnops.kernels.signature import Strided
from dnnops.planner.layout import ceil_div
from dnnops.planner.maps import MapJob
from dnnops.planner.plan import Candidates, Decline, Fixed, Plan
from dnnops.planner.tensor import Tensor

RUN = 4096  # elements of a row in one unit of work
TILE_RUN = 256  # the same, for tiles, whose rows all stay in the cache together


class Operand(NamedTuple):
    """A row is a run of pixels, each of a few channels. Usually there is one channel, and the row is the last axis."""

    pointer: Any
    access: str  # "dense", "repeated" (the same in every pixel) or "strided"
    outer: tuple[Number, ...]  # strides
    pixel: Number
    channel: Number


def candidates(machine: Machine, job: MapJob) -> Candidates:
    yield "map rows", functools.partial(_plan, machine, job, False)
    yield "map several short rows a vector", functools.partial(_plan, machine, job, True)
    yield "map transposed tiles", functools.partial(_plan_tiles, machine, job)


def _plan(machine: Machine, job: MapJob, short: bool, plan: Plan) -> None:
    tensors = (job.output, *job.inputs)
    lanes = min(machine.target.lanes(tensor.dtype) for tensor in tensors)
    *outer, length = job.output.shape[:-1] if short else job.output.shape
    channels = job.output.shape[-1] if short else Fixed(1)
    if short:
        plan.require_size(2 * channels <= lanes, "the rows fill a vector already")
        channels = min(channels, lanes)

    def operand(tensor: Tensor) -> Operand:
        *strides, pixel, channel = tensor.strides if short else (*tensor.strides, 1)
        dense = channel == 1 and pixel == (tensor.shape[-1] if short else 1)
        access = "dense" if dense else "strided" if pixel else "repeated"
        return Operand(tensor, access, tuple(strides), pixel, channel if short else Fixed(0))

    operands = tuple(map(operand, tensors))
    rows, pixels = math.prod(outer), lanes // channels
    per_vector = 1 + sum(2 * lanes if operand.access == "strided" else 0.5 for operand in operands)
    cycles = rows * (8 + ceil_div(length, pixels) * per_vector)
    counts = (*outer, ceil_div(length, RUN))
    launch_nest(
        plan, machine, map_rows, counts, job.formula, operands, length, channels, Fixed(lanes), cycles=cycles, traffic=job.traffic
    )  # fmt: skip


def map_rows(
    task: Task, nest: Nest, formula: Any, operands: tuple[Operand, ...], length: Number, channels: Number, lanes: int
) -> None:
    pixels, lane = lanes // channels, positions(range(lanes))
    used = first_lanes(pixels * channels, lanes)
    offsets = [lane // channels * operand.pixel + lane % channels * operand.channel for operand in operands]
    for *outer, run in nest.indices(task):
        rows = [
            operand.pointer + sum(index * stride for index, stride in zip(outer, operand.outer, strict=True))
            for operand in operands
        ]
        repeated = {
            place: rows[place].gather(offsets[place], used) if isinstance(channels, Value) else rows[place].load()
            for place, operand in enumerate(operands)
            if place and operand.access == "repeated"
        }

        def compute(pixel: Number, mask: Number, rows: list[Any] = rows, repeated: dict[int, Value] = repeated) -> None:
            starts = [
                row + pixel * (channels if operand.access == "dense" else operand.pixel)
                for row, operand in zip(rows, operands, strict=True)
            ]
            values = [
                repeated[place] if place in repeated
                else starts[place].load(lanes, mask) if operands[place].access == "dense"
                else starts[place].gather(offsets[place], mask)
                for place in range(1, len(operands))
            ]  # fmt: skip
            result = typed(formula(functions, *values), rows[0].dtype.compute, lanes)
            if operands[0].access == "dense":
                starts[0].store(result, mask)
            else:
                starts[0].scatter(offsets[0], result, mask)

        first = run * RUN
        last = minimum(first + RUN, length)
        whole = last - (last - first) % pixels
        for pixel in loop(first, whole, pixels):
            compute(pixel, used)
        with when(whole < last):
            compute(whole, first_lanes((last - whole) * channels, lanes))


def _plan_tiles(machine: Machine, job: MapJob, plan: Plan) -> None:
    output, (source, *others) = job.output, job.inputs or (job.output,)
    if others or output.strides[-1] != 1 or source.strides[-1] == 1 or 1 not in source.strides:
        raise Decline("it needs one input, contiguous along another axis than the output")
    down = source.strides.index(1)
    axes = [*(axis for axis in range(output.rank - 1) if axis != down), down, output.rank - 1]
    output, source = output.permute(axes), source.permute(axes)
    lanes, (*outer, rows, columns) = min(map(machine.target.lanes, (output.dtype, source.dtype))), output.shape
    counts = (*outer, ceil_div(columns, TILE_RUN), ceil_div(rows, lanes))
    cycles = math.prod(outer) * ceil_div(rows, lanes) * ceil_div(columns, lanes) * lanes * (2 + lanes.bit_length() / 2)
    arguments = job.formula, Strided.of(output), Strided.of(source), rows, columns, Fixed(lanes)
    launch_nest(plan, machine, map_tiles, counts, *arguments, cycles=cycles, traffic=job.traffic)


def map_tiles(
    task: Task, nest: Nest, formula: Any, output: Strided, source: Strided, rows: Number, columns: Number, lanes: int
) -> None:
    """The input is contiguous down the rows and the output along them, so each tile is transposed in registers."""
    half = lanes // 2
    zips = [[first + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for first in (0, half)]
    for *outer, run, band in nest.indices(task):
        top = band * lanes
        for left in loop(run * TILE_RUN, minimum(run * TILE_RUN + TILE_RUN, columns), lanes):
            # Past an edge the last line is read again; or written again, with its true values last.
            starts = [source.at(*outer, top, minimum(left + n, columns - 1)) for n in range(lanes)]
            vectors = [start.load(lanes, first_lanes(rows - top, lanes)) for start in starts]
            for _ in range(half.bit_length()):
                vectors = [shuffle([vectors[n], vectors[n + half]], order) for n in range(half) for order in zips]
            for row, vector in reversed(list(enumerate(vectors))):
                result = typed(formula(functions, vector), output.pointer.dtype.compute, lanes)
                (output.at(*outer, minimum(top + row, rows - 1)) + left).store(result, first_lanes(columns - left, lanes))
