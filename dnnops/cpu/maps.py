"""Element-wise CPU kernels."""

from __future__ import annotations

import functools
import math
from typing import Any, NamedTuple

from dnnops.cpu import transposes
from dnnops.cpu.schedule import Machine, Nest, Task, launch_nest, prefetch, vector_emitter
from dnnops.kernels import functions
from dnnops.kernels.language import (
    Number,
    Pointer,
    Value,
    first_lanes,
    loop,
    minimum,
    positions,
    shuffle,
    typed,
    when,
    where,
)
from dnnops.kernels.signature import Strided
from dnnops.planner.layout import ceil_div, round_up
from dnnops.planner.maps import Copy, MapJob
from dnnops.planner.plan import Candidates, Decline, Fixed, Plan
from dnnops.planner.tensor import Tensor

RUN = 4096  # elements of a row in one unit of work
STREAMING_BYTES = 48 << 20  # a larger job leaves nothing useful in the caches
WIDE = 2
SHORT_ROW = 128  # elements
JOINED_RUN = 1024
ROWS_AHEAD = 8


class Operand(NamedTuple):
    """A row is a run of pixels, each of a few channels. Usually there is one channel, and the row is the last axis."""

    rows: Strided
    access: str  # "dense", "repeated" (the same in every pixel) or "strided"
    pixel: Number
    channel: Number


class Rows(NamedTuple):
    count: Number  # on the last of the outer axes
    together: Number  # in one unit of work
    length: Number
    channels: Number
    lanes: int
    streams: Number  # whether to store past the caches


def candidates(machine: Machine, job: MapJob) -> Candidates:
    yield "map rows", functools.partial(_plan, machine, job, False)
    yield "map several short rows a vector", functools.partial(_plan, machine, job, True)
    yield "map rows joined end to end", functools.partial(_plan_joined, machine, job)
    yield "map transposed tiles", functools.partial(transposes.plan_tiles, machine, job)
    yield "map interleaved lines", functools.partial(transposes.plan_lines, machine, job)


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
        return Operand(Strided(tensor, tuple(strides)), access, pixel, channel if short else Fixed(0))

    operands = tuple(map(operand, tensors))
    pixels = lanes // channels
    per_vector = 1 + sum(2 * lanes if operand.access == "strided" else 0.5 for operand in operands)
    cycles = math.prod(outer) * (12 + ceil_div(length, pixels) * per_vector)
    together = ceil_div(RUN, length * channels)
    counts = (*outer[:-1], ceil_div(outer[-1], together), ceil_div(length, RUN))
    rows = Rows(outer[-1], together, length, channels, Fixed(lanes), int(job.traffic > STREAMING_BYTES))
    launch_nest(plan, machine, map_rows, counts, job.formula, operands, rows, cycles=cycles, traffic=job.traffic)


def _plan_joined(machine: Machine, job: MapJob, plan: Plan) -> None:
    """Short rows cost more to begin than to compute. They make one long row, once each row's weights are repeated."""
    (*outer, count, length), inputs = job.output.shape, list(job.inputs)
    shared = [place for place, tensor in enumerate(inputs) if tensor.strides[-2:] == (0, 1)]
    dense = [tensor for place, tensor in enumerate([*inputs, job.output]) if place not in shared]
    if not shared or any(tensor.strides[-2:] != (length, 1) for tensor in dense):
        raise Decline("it needs dense rows that share a row of weights")
    lanes = machine.target.lanes(job.output.dtype)
    together = min(round_up(ceil_div(JOINED_RUN, length), lanes // math.gcd(lanes, length)), count)
    with plan.scope():
        for place in shared:
            source = inputs[place]
            shape = [
                *(size if stride else 1 for size, stride in zip(outer, source.strides, strict=False)),
                together,
                length,
            ]
            repeated = plan.scratch(source.dtype, shape)
            plan.require_size(8 * repeated.size <= job.output.size and repeated.nbytes < 1 << 20, "there are few rows")
            _plan(machine, MapJob(Copy(), repeated, (source.view(shape, source.strides),)), False, plan)
            inputs[place] = repeated.broadcast([*outer, together, length])
        for first, groups, rows in (0, count // together, together), (count - count % together, 1, count % together):
            output, *sources = (
                tensor.view(
                    [*outer, groups, rows * length],
                    [*tensor.strides[:-2], 0 if place in shared else together * length, 1],
                    0 if place in shared else first * length,
                )
                for place, tensor in enumerate([job.output, *inputs], -1)
            )
            if rows:
                _plan(machine, MapJob(job.formula, output, tuple(sources)), False, plan)


def map_rows(task: Task, nest: Nest, formula: Any, operands: tuple[Operand, ...], rows: Rows) -> None:
    is_short = rows.length <= SHORT_ROW if type(rows.channels) is Fixed else False
    for *outer, band, run in nest.indices(task):
        first, stop = band * rows.together, minimum((band + 1) * rows.together, rows.count)
        for row in loop(first, where(is_short, stop, first)) if is_short is not False else ():
            _Row(formula, operands, rows, [*outer, row]).run_short()
        for row in loop(where(is_short, stop, first), stop):
            _Row(formula, operands, rows, [*outer, row]).run(run * RUN, minimum(run * RUN + RUN, rows.length))
    with when(rows.streams != 0):
        vector_emitter().fence()


class _Row:
    def __init__(self, formula: Any, operands: tuple[Operand, ...], rows: Rows, outer: list[Number]) -> None:
        self.formula, self.operands, self.rows = formula, operands, rows
        lane, channels = positions(range(rows.lanes)), rows.channels
        self.pixels = rows.lanes // channels
        self.used = first_lanes(self.pixels * channels, rows.lanes)
        self.offsets = [lane // channels * operand.pixel + lane % channels * operand.channel for operand in operands]
        self.starts = [operand.rows.at(*outer) for operand in operands]
        self.repeated = {
            place: start.gather(self.offsets[place], self.used) if isinstance(channels, Value) else start.load()
            for place, start in enumerate(self.starts)
            if place and operands[place].access == "repeated"
        }

    def _at(self, place: int, pixel: Number) -> Pointer:
        operand = self.operands[place]
        return self.starts[place] + pixel * (self.rows.channels if operand.access == "dense" else operand.pixel)

    def _read(self, place: int, pixel: Number, mask: Number, lanes: int) -> Value:
        if place in self.repeated:
            return self.repeated[place]
        if self.operands[place].access == "dense":
            return self._at(place, pixel).load(lanes, mask)
        return self._at(place, pixel).gather(self.offsets[place], mask)

    def _result(self, pixel: Number, mask: Number, vectors: int = 1) -> Value:
        values = [self._read(place, pixel, mask, vectors * self.rows.lanes) for place in range(1, len(self.operands))]
        return typed(self.formula(functions, *values), self.starts[0].dtype.compute, vectors * self.rows.lanes)

    def _store(self, pixel: Number, mask: Number) -> None:
        if self.operands[0].access == "dense":
            self._at(0, pixel).store(self._result(pixel, mask), mask)
        else:
            self._at(0, pixel).scatter(self.offsets[0], self._result(pixel, mask), mask)

    def run_short(self) -> None:
        """Finding a boundary for the stores would cost more than it saves."""
        for pixel in loop(0, self.rows.length, self.pixels):
            # The processor is poor at fetching ahead of masked loads, and of rows that lie apart.
            for place, operand in enumerate(self.operands):
                if operand.access == "dense" and isinstance(cell := self._at(place, pixel), Pointer):
                    prefetch(cell + ROWS_AHEAD * operand.rows.strides[-1], write=place == 0)
            self._store(pixel, first_lanes(self.rows.length - pixel, self.rows.lanes))

    def run(self, first: Number, last: Number) -> None:
        lanes, start, done = self.rows.lanes, first, first
        is_plain = self.used is True and all(operand.access != "strided" for operand in self.operands)
        if is_plain and self.operands[0].access == "dense":
            # Whole vectors begin on a boundary, so that no store touches two cache lines. Several at once hide the
            # latency of a long formula.
            size, wide = self.starts[0].dtype.size, WIDE * lanes
            gap = -vector_emitter().address(self._at(0, first)) & lanes * size - 1
            start = minimum(first + where(last - first < wide, 0, gap // size), last)
            streams, done = (self.rows.streams != 0) & ((start - first) * size == gap), last - (last - start) % wide
            for pixel in loop(start, done, wide):
                result = self._result(pixel, True, WIDE)
                with when(streams):
                    for part in range(0, wide, lanes):
                        vector_emitter().stream(self._at(0, pixel) + part, shuffle([result], range(part, part + lanes)))
                with when(~streams):
                    self._at(0, pixel).store(result)
        whole = last - (last - start) % self.pixels
        for pixel in loop(done, whole, self.pixels):
            self._store(pixel, self.used)
        for end in loop(where(start > first, 0, 1), where(whole < last, 2, 1)):
            pixel, count = where(end == 0, first, whole), where(end == 0, start - first, last - whole)
            with when(count > 0):
                self._store(pixel, first_lanes(count * self.rows.channels, lanes))
