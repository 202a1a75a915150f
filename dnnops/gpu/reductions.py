"""CUDA kernels for reductions, softmax and the norms. A row's later sweeps find it in the caches."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator, Sequence
from typing import Any

from dnnops.gpu.schedule import Gpu, Launch, Nest, estimate
from dnnops.gpu.threads import BLOCK, WARP, Crowd, Divisor
from dnnops.kernels.geometry import ONE
from dnnops.kernels.language import Number, Value, fold_lanes, loop
from dnnops.kernels.reduction import Cell, ReduceJob, Row
from dnnops.kernels.statistics import Fold
from dnnops.planner.layout import ceil_div
from dnnops.planner.plan import Candidates, Fixed, Plan
from dnnops.planner.tensor import ALIGNMENT

BATCH = 4  # loads that a thread keeps in flight
RESIDENT_THREADS = 1536  # on a multiprocessor
NEAR_BYTES, FAR_BYTES = 160 << 10, 240 << 10  # a multiprocessor's share of the first and the second cache


def candidates(gpu: Gpu, job: ReduceJob) -> Candidates:
    name, widest = "reduce along rows" if job.along else "reduce down columns", ALIGNMENT // job.inputs[0].dtype.size
    if not job.combines:
        yield f"{name} in vectors", functools.partial(_plan, gpu, job, min(widest, 8 if job.along else 4))
    yield name, functools.partial(_plan, gpu, job, 1)


def _plan(gpu: Gpu, job: ReduceJob, lanes: int, plan: Plan) -> None:
    (*outer, segments, length), shape, size = job.inputs[0].shape, job.statistic.shape, job.inputs[0].dtype.size
    dense = [tensor for tensor in job.tensors if tensor.strides[-1]]
    steps = [length, *(stride for tensor in dense for stride in tensor.strides[:-1])]
    aligned = all(tensor.is_aligned(lanes) for tensor in dense) and not any(step % lanes for step in steps)
    plan.require_size(aligned, f"the data is not in aligned runs of {lanes}")
    vectors, passes = ceil_div(length, lanes), shape.sweeps + bool(job.output)
    counts, cells = (*outer, ONE if job.along else vectors), segments * (vectors if job.along else 1)
    rows = math.prod(counts)

    def cost(members: int) -> float:
        batches, beside = ceil_div(cells, members * BATCH), members if job.along else min(BLOCK // members, vectors)
        meeting = (
            (1 if job.along else lanes)
            * shape.states
            * (3 * members.bit_length() + 30 * (members > WARP or not job.along))
        )
        instructions = (
            40 + 15 * shape.states + meeting + batches * BATCH * (10 * passes + lanes * (shape.effort + 2 * passes))
        )
        held = min(rows * members / gpu.processors, RESIDENT_THREADS) * cells / members * lanes * size
        again = (passes - 1) * job.inputs[0].nbytes * (1 if held > FAR_BYTES else 0.2 if held > NEAR_BYTES else 0.02)
        scattered = max(128 / (min(beside * BATCH if job.along else beside, vectors) * lanes * size), 1) ** 0.4
        traffic = (job.traffic + again) * (1 + 0.4 / (lanes * size)) * (1 if job.along and vectors <= 32 else scattered)
        return estimate(
            gpu, rows * members, instructions, traffic * (1 + 0.3 / beside), batches * (1 + 0.3 * (passes - 1))
        )

    members = min((1 << n for n in range(BLOCK.bit_length())), key=cost)
    count = segments * (length if job.along else 1)
    arguments = (
        Nest.of(counts),
        job.for_kernel(),
        Fixed(lanes),
        members,
        cells,
        Divisor.of(vectors),
        count,
        rows * members,
    )
    schedule = Launch(ceil_div(rows * members, BLOCK), BLOCK * lanes * job.dtype.size)
    plan.launch(reduce_rows, *arguments, schedule=schedule, cost=cost(members))


def reduce_rows(
    _: Number,
    nest: Nest,
    job: ReduceJob,
    lanes: int,
    members: Number,
    cells: Number,
    vectors: Any,
    count: Number,
    __: Number,
) -> None:
    crowd = Crowd(nest.total, nest.divisors, members, adjacent=job.along)
    row = _Walk(job, crowd.indices[:-1], count)
    row.crowd, row.widths, row.size, row.vectors = crowd, (lanes,), cells, vectors
    row.run()


class _Walk(Row):
    crowd: Crowd
    size: Number  # in vectors
    vectors: Any  # in a segment

    def cells(self) -> Iterator[Cell]:
        crowd, (lanes,) = self.crowd, self.widths
        for first in loop(crowd.member, self.size, crowd.members * BATCH):
            for place in (first + n * crowd.members for n in range(BATCH)):
                where = (place // self.vectors, place % self.vectors) if self.job.along else (place, crowd.indices[-1])
                yield Cell(where[0], where[1] * lanes, lanes, (place < self.size) & crowd.exists)

    def total(self, fold: Fold, parts: Sequence[Value]) -> Value:
        def merge(left: Sequence[Value], right: Sequence[Value]) -> tuple[Value]:
            return (fold.merge(*left, *right),)

        return self.crowd.combine(merge, fold_lanes(merge, tuple(parts)) if self.job.along else parts)[0]

    def result_cell(self) -> Cell:
        lanes = 1 if self.job.along else self.widths[0]
        return Cell(0, self.crowd.indices[-1] * lanes, lanes, self.crowd.is_first)
