"""The LSTM recurrence for any size and option: a cuBLAS product and a cell kernel for each step."""

from __future__ import annotations

import functools
from collections.abc import Iterator
from typing import Any

from dnnops.gpu import cublas
from dnnops.gpu.lstm_chunk import Chunk, UnitMajor
from dnnops.gpu.schedule import Gpu, Launch, Nest, estimate, launch_nest, repeated
from dnnops.gpu.threads import BLOCK, block_index, combine, shared, synchronize, thread_index, unravel
from dnnops.kernels import functions
from dnnops.kernels.geometry import ONE
from dnnops.kernels.language import Number, Value, loop, typed, where
from dnnops.kernels.signature import Strided
from dnnops.kernels.recurrence import GATES, RecurrenceJob, Units, advance_row
from dnnops.planner import maps
from dnnops.planner.layout import ceil_div
from dnnops.planner.plan import Plan


def plan_steps(plan: Plan, gpu: Gpu, job: RecurrenceJob, chunk: Chunk) -> None:
    _, batch, _, directions, outputs, hidden = job.sizes
    dtype, h = job.x.dtype, job.final[0]
    products = plan.scratch(dtype.compute, [directions, batch, 4 * hidden])
    unprojected = plan.scratch(dtype, [directions, batch, hidden]) if job.cell.has_projection else None

    def multiply(out: Any, left: Any, matrix: str) -> None:
        shape = out.shape[2], left.shape[2]
        for direction, weights in enumerate(job.packed(plan, UnitMajor(dtype, matrix), shape[0] * shape[1])[:directions]):
            cublas.multiply(plan, gpu, out.select(0, direction), left.select(0, direction), weights.split(0, shape))

    if not chunk.first:
        maps.copy_or_zero(plan, h, job.initial and job.initial[0])
    with repeated(plan, chunk.count):
        multiply(products, h, "w_hh")
        # Layer norm needs a whole row in one block.
        nest = Nest.of([directions, batch, ONE if job.cell.has_layer_norm else ceil_div(hidden, BLOCK)])
        cost = estimate(gpu, nest.total * BLOCK, 150, 3 * products.nbytes, 5 if job.cell.has_layer_norm else 2)
        arguments = nest, chunk, Strided.of(products), unprojected and Strided.of(unprojected)
        plan.launch(cell_step, *arguments, schedule=Launch(nest.total, BLOCK * dtype.compute.size), cost=cost)
        if unprojected:
            projected = plan.scratch(dtype.compute, h.shape)
            multiply(projected, unprojected, "projection")
            launch_nest(plan, gpu, finish_step, h.shape, chunk, Strided.of(projected), instructions=30, traffic=3 * h.nbytes)


def _block_sum(value: Value) -> Value:
    (total,) = combine(lambda left, right: (left[0] + right[0],), [value], 1, BLOCK)
    shared(value.dtype).store(total, thread_index() == 0)
    synchronize()
    total = shared(value.dtype).load()
    synchronize()
    return total


def _publish(chunk: Chunk, turn: Number, h: Value, live: Number, direction: Number, sequence: Number, unit: Number) -> None:
    chunk.h.at(direction, sequence, unit).store(h, live)
    (chunk.y.at(chunk.frame(turn, direction), sequence, direction) + unit).store(where(live, h, 0))


def cell_step(turn: Number, nest: Nest, chunk: Chunk, products: Strided, unprojected: Strided | None) -> None:
    direction, sequence, part = unravel(block_index(), nest.divisors)
    table, live = chunk.table(direction), chunk.clock.is_live(chunk.frame(turn, direction), sequence)
    stop = chunk.hidden if chunk.cell.has_layer_norm else functions.minimum(part * BLOCK + BLOCK, chunk.hidden)

    def entry(unit: Number, row: int) -> Value:
        return (table + (row * chunk.hidden + unit)).load()

    def units() -> Iterator[Units]:
        for unit in loop(part * BLOCK + thread_index(), stop, BLOCK):
            sums = chunk.input_sums(turn, direction, sequence, unit).load(4)
            sums += (products.at(direction, sequence) + 4 * unit).load(4)
            state = chunk.state(1, chunk.first + turn == 0, True, direction, sequence, unit)
            yield Units(unit, True, [sums[gate] for gate in GATES], state, functools.partial(entry, unit))

    for unit, c, h in advance_row(chunk.cell, chunk.hidden, units, _block_sum, typed(0, products.pointer.dtype)):
        chunk.keep_cell(where(live, c, unit.state), True, direction, sequence, unit.first)
        if unprojected:
            unprojected.at(direction, sequence, unit.first).store(h)
        else:
            _publish(chunk, turn, h, live, direction, sequence, unit.first)


def finish_step(turn: Number, nest: Nest, chunk: Chunk, projected: Strided) -> None:
    for direction, sequence, unit in nest.indices():
        bias = (chunk.table(direction) + (12 * chunk.hidden + unit)).load()
        h = chunk.cell.projected(functions, projected.at(direction, sequence, unit).load(), bias)
        _publish(chunk, turn, h, chunk.clock.is_live(chunk.frame(turn, direction), sequence), direction, sequence, unit)
