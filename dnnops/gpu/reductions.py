"""The GPU's ways to reduce: where a row waits between its sweeps, and how many threads share it."""

from __future__ import annotations

import functools
from typing import NamedTuple

from dnnops.gpu.rows import BATCH, Ahead, Walk, exchange_bytes, reduce_rows
from dnnops.gpu.schedule import HELD_CELLS, Gpu, Launch, Nest, estimate, has_aligned_rows
from dnnops.gpu.threads import BLOCK, WARP, Divisor
from dnnops.kernels.geometry import ONE
from dnnops.kernels.reduction import ReduceJob
from dnnops.planner.layout import Layout, ceil_div
from dnnops.planner.plan import Candidates, Fixed, Plan
from dnnops.planner.tensor import ALIGNMENT

RESIDENT_THREADS = 1024  # on a multiprocessor
CACHED_BYTES = 270 << 10  # of rows in flight on a multiprocessor, from which a later sweep finds none of them cached
AHEAD_BYTES = 3 << 20
LINE_BYTES, SECTOR_BYTES = 128, 32
LINE_COST = 105  # bytes that memory moves while the second cache takes one line


class Way(NamedTuple):
    lanes: int
    held: int = 0  # vectors that each thread keeps in registers
    is_staged: bool = False


def candidates(gpu: Gpu, job: ReduceJob) -> Candidates:
    name, size = "reduce rows" if job.along else "reduce columns", job.inputs[0].dtype.size
    lanes = 1 if job.combines else min(ALIGNMENT // size, 8 if job.along else 4)
    holds = not job.combines and job.statistic.shape.sweeps + bool(job.output) > 1
    if lanes == 8 and [has_aligned_rows(job.tensors, n, job.inputs[0].shape[-1]) for n in (4, 8)] == [True, False]:
        lanes = 4  # as for 14 by 14 planes of a half type
    ways, cells = {}, HELD_CELLS // (1 + _holds_two(job))
    if holds:
        ways[f"{name} held in registers, in vectors"] = Way(lanes, cells // lanes)
        ways[f"{name} held in registers"] = Way(1, HELD_CELLS // 2 if job.along else cells)
    if holds and job.along and job.output:
        ways[f"{name} held in a few registers"] = Way(1, HELD_CELLS // 4)
    if job.along and job.output and len(job.inputs) == 1:  # a row that is too long for these is measured in parts
        ways[f"{name} held in shared memory, in vectors"] = Way(lanes, is_staged=True)
        ways[f"{name} held in shared memory"] = Way(1, is_staged=True)
    else:
        if lanes > 1 and (job.finishes or not holds):
            ways[f"{name} in vectors"] = Way(lanes)
        ways[name] = Way(1)
    return [(title, functools.partial(_plan, gpu, job, way)) for title, way in ways.items()]


def _holds_two(job: ReduceJob) -> bool:
    """As a gradient does, for x and dy."""
    return job.operands[:1] == job.inputs[1:2] != () and job.operands[0].unbroadcast().size == job.output.size


def _plan(gpu: Gpu, job: ReduceJob, way: Way, plan: Plan) -> None:
    x, (lanes, held, is_staged) = job.inputs[0], way
    *outer, segments, length = x.shape
    plan.require_size(has_aligned_rows(job.tensors, lanes, length), f"the data is not in aligned runs of {lanes}")
    vectors = ceil_div(length, lanes)
    nest, size = Nest.of([*outer, ONE if job.along else vectors]), segments * (vectors if job.along else 1)
    plan.require_size(not held or size <= BLOCK * held, "a row does not fit a block's registers")
    is_flat = job.along and all(tensor.strides[-2] == length for tensor in (*job.inputs, job.output) if tensor)
    is_one_run = (is_flat or segments == 1) and x.strides[-1] == 1 and x.is_aligned(ALIGNMENT)
    plan.require_size(not is_staged or lanes > 1 or is_one_run, "a row is not one run of an aligned array")
    shared_bytes = exchange_bytes(job, lanes) + is_staged * (size * lanes * x.dtype.size + ALIGNMENT)
    plan.require_size(shared_bytes <= gpu.shared_bytes, "a row does not fit shared memory")
    fewest = BLOCK if is_staged else min(ceil_div(size, held), BLOCK) if held else 1
    cost, members = min(
        (_cost(gpu, job, way, nest.total, size, 1 << n), 1 << n) for n in range(BLOCK.bit_length()) if 1 << n >= fewest
    )
    blocks, ahead = ceil_div(nest.total * members, BLOCK), None
    if (
        job.along and job.output and lanes > 1 and (held or is_staged)
    ):  # no loads are in flight while their threads compute
        cells = BLOCK // members * segments * length
        far = ceil_div(AHEAD_BYTES, max(cells, 1) * x.dtype.size)
        ahead = Ahead(far * cells, max(blocks - far - 1, 0) * x.has_layout(Layout.plain(x.rank)))
    walk = Walk(
        members,
        size,
        vectors=Divisor.of(vectors) if job.along and x.strides[-2] else None,
        is_flat=is_flat,
        count=segments * (length if job.along else 1),
        threads=nest.total * members,
        lanes=Fixed(lanes),
        steady=(False, *(not (t.strides[-2] or (job.along and t.strides[-1])) for t in job.inputs[1:] + job.operands)),
        held=Fixed(held),
        is_staged=is_staged,
        holds_two=bool(held) and _holds_two(job),
        ahead=ahead,
    )
    plan.launch(reduce_rows, nest, job.for_kernel(), walk, schedule=Launch(blocks, shared_bytes), cost=cost)


def _cost(gpu: Gpu, job: ReduceJob, way: Way, rows: int, size: int, members: int) -> float:
    x, shape, (lanes, held, is_staged) = job.inputs[0], job.statistic.shape, way
    passes, vector_bytes, (segments, length) = shape.sweeps + bool(job.output), lanes * x.dtype.size, x.shape[-2:]
    batches = ceil_div(size, members * (held or BATCH))

    meeting = 3 * members.bit_length() + 10 * (members > WARP or not job.along)
    accesses = 4 * (1 + bool(job.output) if held else passes) + (12 if segments > 1 else 5) * len(job.operands)
    each = accesses + lanes * (1.3 * shape.effort + 4 * passes)
    cells = ceil_div(size, members) * each + 1.4 * held if held else batches * BATCH * each
    instructions = 30 + shape.states * (15 + meeting * (1 if job.along else lanes)) + cells

    in_flight = min(rows * members / gpu.processors, RESIDENT_THREADS) * size / members * vector_bytes
    again = 0 if held or is_staged else (passes - 1) * min(0.15 + in_flight / CACHED_BYTES, 1)
    run = min(members if job.along else BLOCK // members, ceil_div(length, lanes)) * vector_bytes or 1  # side by side
    traffic = (job.traffic + again * x.nbytes) * (1 + 0.4 / vector_bytes + 45 / max(run, SECTOR_BYTES))
    # The second cache takes one line at a time, however little of it a warp's access covers.
    lines = x.nbytes / run * min(length * x.dtype.size / LINE_BYTES, 1) * (1 if job.output else 0.5)
    rounds = 2 if is_staged else batches * (1 if held else 0.3 + passes)
    return estimate(gpu, rows * members, instructions, max(traffic, lines * LINE_COST), rounds)
