"""CUDA kernels for sliding windows: pooling, LRN and depthwise convolution."""

from __future__ import annotations

import functools
import math
from collections.abc import Iterator

from dnnops.gpu.schedule import Gpu, Launch, Nest, estimate, in_aligned_runs, launch_nest
from dnnops.gpu.threads import BLOCK, Crowd, Divisor
from dnnops.gpu.tiles import RowTile, ThreadTile
from dnnops.kernels import scan
from dnnops.kernels.geometry import ONE, UNIT
from dnnops.kernels.language import Number, Pointer, Value, fold_lanes, positions, when
from dnnops.kernels.reducers import BlockedSumOfSquares
from dnnops.kernels.tile import Tiling
from dnnops.kernels.window import Site, WindowJob
from dnnops.planner.layout import ceil_div
from dnnops.planner.plan import Candidates, Decline, Fixed, Plan
from dnnops.planner.tensor import ALIGNMENT

WIDEST_STEP = 4  # past this stride or dilation, most of a row's vectors would go unused


def candidates(gpu: Gpu, job: WindowJob) -> Candidates:
    for name, shaped, tiling in _tilings(job):
        yield name, functools.partial(_plan_tiles, gpu, shaped, tiling)
    if job.inner > 1:
        yield "scan each window in vectors", functools.partial(_plan_scan, gpu, job, False, _widest(job))
    yield "scan each window", functools.partial(_plan_scan, gpu, job, False, 1)
    yield "scan whole planes in vectors", functools.partial(_plan_scan, gpu, job, True, _widest(job))
    yield "scan whole planes", functools.partial(_plan_scan, gpu, job, True, 1)


def _widest(job: WindowJob) -> int:
    return min(ALIGNMENT // job.x.dtype.size, 8)


def _tilings(job: WindowJob) -> Iterator[tuple[str, WindowJob, Tiling]]:
    depth, height, width = job.axes
    unrolled = (
        height.kernel <= 16 and height.kernel * width.kernel <= 64,
        width.kernel <= (32 if height is UNIT else 16),
    )
    # Larger tiles share more loads, but only overlapping windows have any to share.
    overlaps, is_heavy = height.stride == 1 < height.kernel, bool(job.filters)
    if isinstance(job.reducer, BlockedSumOfSquares):
        yield "tiles of channel blocks", job, Tiling(2, 1, job.reducer.block, job.reducer.block)
    elif job.inner > 1:
        for lanes in dict.fromkeys([min(_widest(job), 4), 2, 1]):
            if height is UNIT:
                shape = 1, 4 if is_heavy or lanes > 1 else 8
            elif job.indices:
                shape = 1, 1
            elif overlaps:
                shape = (
                    4,
                    4 if is_heavy and (lanes > 1 or width.kernel > 3) and (lanes != 2 or job.x.dtype.size > 2) else 2,
                )
            else:
                shape = 2, 2
            yield f"tiles of {lanes} channel{'s' * (lanes > 1)}", job, Tiling(*shape, lanes, 1, *unrolled)
    else:
        job = job.stacked()
        rows = 1 if job.axes[1] is UNIT or job.indices else 8 if overlaps and depth is UNIT else 4 if overlaps else 2
        if unrolled[1] and max(width.stride, width.dilation) <= WIDEST_STEP:
            for lanes in dict.fromkeys([min(_widest(job), 4), 2]):
                yield f"tiles of {lanes} pixels", job, Tiling(rows, 1, lanes, lanes, *unrolled)
        shape = (1, 4) if job.axes[1] is UNIT else (4, 2) if is_heavy else (8, 1) if overlaps else (2, 2)
        yield "tiles of single pixels", job, Tiling(*shape, 1, 1, *unrolled)


def _require_vectors(plan: Plan, job: WindowJob, lanes: int, *lengths: int) -> None:
    tensors = [job.x, job.y, job.indices, *job.epilogue.operands]
    if job.filters and job.inner > 1:
        tensors += [job.filters.bias, None if job.filters.by_channel else job.filters.weight]
    aligned = in_aligned_runs(filter(None, tensors), lanes, *lengths)
    plan.require_size(aligned, f"the data is not in aligned runs of {lanes}")


def _plan_tiles(gpu: Gpu, job: WindowJob, tiling: Tiling, plan: Plan) -> None:
    job = tiling.specialise(job)
    depth, height, width = job.axes
    loads, merges = tiling.work(job)
    if tiling.pixels > 1:
        _require_vectors(plan, job, tiling.lanes, width.size, width.out)
        job = job._replace(axes=(depth, height, width._replace(before=Fixed(width.before))))
        loads *= (width.stride + 2) / width.kernel
    else:
        _require_vectors(plan, job, tiling.lanes, job.inner)
    if filters := job.filters:
        divisors = {"groups": Divisor.of(filters.groups), "multiplier": Divisor.of(filters.multiplier)}
        job = job._replace(filters=filters._replace(**divisors))
        loads += job.most_taps * (4 * tiling.lanes if filters.by_channel else 1)
    bands = ONE if type(height.out) is Fixed else ceil_div(height.out, tiling.rows)
    vectors = ONE if type(job.inner) is Fixed else ceil_div(job.inner, tiling.lanes)
    counts = (job.outer, depth.out, bands, ceil_div(width.out, tiling.width), vectors)
    merges *= tiling.lanes / (2 if job.reducer.effort == 2 else 1)  # a maximum is one instruction here
    instructions = (
        loads * (4 + tiling.lanes * (job.x.dtype.size < 4))
        + merges
        + tiling.rows * tiling.columns * (4 + 3 * tiling.lanes)
    )
    narrow = 1 + 0.4 / (tiling.lanes * job.x.dtype.size)  # narrow accesses keep too few bytes in flight
    launch_nest(
        plan, gpu, window_tiles, counts, job, tiling.compiled(), instructions=instructions, traffic=job.traffic * narrow
    )


def window_tiles(_: Number, nest: Nest, job: WindowJob, tiling: Tiling) -> None:
    for outer, z, band, column, vector in nest.indices():
        group, kind = outer % job.filters.groups if job.filters else 0, RowTile if tiling.pixels > 1 else ThreadTile
        kind(job, tiling, outer, group, z, column * tiling.width, vector * tiling.lanes).run(band * tiling.rows)


def _plan_scan(gpu: Gpu, job: WindowJob, whole: bool, lanes: int, plan: Plan) -> None:
    job = scan.specialise(plan, job, whole=whole)
    depth, height, width = job.axes
    along = job.inner == 1
    if along:
        plan.require_size(in_aligned_runs([job.x], lanes, width.size), f"a plane is not in aligned runs of {lanes}")
    else:
        _require_vectors(plan, job, lanes, job.inner)
    vectors, steps = ceil_div(job.inner, lanes), ceil_div(width.most_taps, lanes if along else 1)
    counts = (job.outer, depth.out, height.out, width.out, vectors)
    results, rows = math.prod(counts), depth.most_taps * height.most_taps
    if not results:
        raise Decline("there is nothing to do")

    def cost(members: int) -> float:
        turns, side = rows * ceil_div(steps, members), max(BLOCK // members if not along else 1, 1)
        contiguous = lanes * job.x.dtype.size * (members if along else min(side, vectors))
        instructions = 60 + 12 * rows + turns * (4 + lanes * job.reducer.effort) + 20 * (members.bit_length() - 1)
        traffic = (
            job.traffic
            * (1 + 1 / (lanes * job.x.dtype.size))
            * (max(64 / contiguous, 1) if width.is_whole or not along else 1) ** 0.5
        )
        return estimate(gpu, results * members, instructions, traffic, rows + turns / 4)

    members = min((1 << n for n in range(BLOCK.bit_length())), key=cost)
    shared_bytes = BLOCK * lanes * (job.accumulator.size + 8 * bool(job.indices))
    reach = max(axis.size * axis.out * axis.adaptive for axis in job.axes)  # only so that huge ones get 64-bit indices
    arguments = job._replace(inner=ONE) if along else job, Fixed(lanes), members, max(reach, results * members)
    schedule = Launch(ceil_div(results * members, BLOCK), shared_bytes)
    plan.launch(window_scan, Nest.of(counts), *arguments, schedule=schedule, cost=cost(members))


def window_scan(_: Number, nest: Nest, job: WindowJob, lanes: int, members: Number, __: Number) -> None:
    """`members` threads share each window's rows. Neighbouring threads read neighbouring memory."""
    along, (depth, height, width) = type(job.inner) is Fixed, job.axes
    crowd, fill = Crowd(nest.total, nest.divisors, members, adjacent=along), job.reducer.padding(job.x.dtype)
    outer, z, y, x, vector = crowd.indices
    channel = 0 if along else vector * lanes
    plane = job.x + (outer * depth.size * height.size * width.size * job.inner + channel)
    origin = (((outer * depth.out + z) * height.out + y) * width.out + x) * job.inner + channel
    site = Site(job, (z, y, x), origin, 1 if along else lanes)

    def read(cell: Pointer, left: Number) -> tuple[list[Value], Number]:
        return [cell.load(lanes, fill=fill)], positions(range(lanes)) if along else 0

    spacing = lanes if along else 1
    (state,) = scan.scan([site], plane, read, lanes, crowd.member * spacing, members * spacing)
    if along:
        state = fold_lanes(job.reducer.merge_interleaved, state)
    state = tuple(crowd.combine(job.reducer.merge_interleaved, state))
    with when(crowd.is_first):
        site.store(state)
