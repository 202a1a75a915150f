"""Lowers a statistic over any axes to `ReduceJob`s: in one kernel if its rows allow, else in parts."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Sequence
from typing import Any

from dnnops.kernels.reduction import MOST_TERMS, ReduceJob
from dnnops.ops import references
from dnnops.planner import maps
from dnnops.planner.dtypes import DType
from dnnops.planner.layout import Layout
from dnnops.planner.plan import Decline, Plan

LEAST_PART = 1 << 12  # cells


def kept_shape(shape: Sequence[int], axes: Collection[int]) -> list[int]:
    return [1 if axis in axes else size for axis, size in enumerate(shape)]


def lower(plan: Plan, job: ReduceJob, axes: Collection[int]) -> None:
    """Reduce `axes` of the job's first input. Its other tensors broadcast against that."""
    (x, *others), output = job.inputs, job.output
    layout = Layout(x.layout.order)
    steps = [abs(stride) for size, stride in zip(x.shape, x.strides, strict=True) if size > 1]
    with plan.scope():
        if x.blocks or (steps and (min(steps) != 1 or -1 in x.strides or steps.count(1) > 1)):
            x = maps.converted(plan, x, layout)
        targets = [tensor and maps.staged(plan, tensor, layout) for tensor in (output, *job.results)]
        ranked = functools.cache(lambda tensor: maps.converted(plan, tensor.broadcast(x.shape).unbroadcast(), layout))
        inputs, operands = (x, *map(ranked, others)), tuple(map(ranked, job.operands))
        _choose(
            plan, job._replace(inputs=inputs, output=targets[0], results=tuple(targets[1:]), operands=operands), axes
        )
        for tensor, target in zip((output, *job.results), targets, strict=True):
            if tensor:
                maps.deliver(plan, tensor, target)


def _arranged(job: ReduceJob, axes: Collection[int]) -> tuple[ReduceJob, list[int]]:
    """The job with its axes merged and in memory order, and which of those are reduced."""
    shape = job.inputs[0].shape
    job = job.mapped(lambda tensor: tensor.broadcast(shape))
    views, sources = maps.merged(job.tensors, axes)
    remaining = iter(views)
    return job.mapped(lambda _: next(remaining)), [place for place, axis in enumerate(sources) if axis in axes]


def _choose(plan: Plan, job: ReduceJob, axes: Collection[int]) -> None:
    job, axes = _arranged(job, axes)
    ways = {
        "in one kernel": functools.partial(_in_one_kernel, job, axes),
        "in parts along the rows": functools.partial(_in_parts, job, axes, True),
        "in parts down the columns": functools.partial(_in_parts, job, axes, False),
    }
    try:
        if job.combines:
            plan.choose([("combine the parts", ways["in one kernel"])])
        else:
            plan.choose(ways.items(), standby=True)
    except Decline:  # parts always work, however small
        _in_parts(job, axes, job.inputs[0].rank - 1 in axes, plan, is_needed=True)


def _in_one_kernel(job: ReduceJob, axes: Collection[int], plan: Plan) -> None:
    if any(tensor.strides[-1] not in (0, 1) for tensor in job.tensors):  # the contiguous axis has one cell
        rank = job.inputs[0].rank
        job, axes = job.mapped(lambda tensor: tensor.permute([*range(rank), None])), [*axes, rank]
    shape = job.inputs[0].shape
    last, segments = len(shape) - 1, [axis for axis in axes if axis != len(shape) - 1]
    if len(segments) > 1:
        raise Decline("the reduced axes are too scattered")
    longest = plan.backend.grain.longest_row if last in axes else MOST_TERMS
    is_short = math.prod(shape[axis] for axis in axes) <= longest and all(
        shape[axis] <= MOST_TERMS for axis in segments
    )
    plan.require_size(is_short, "one running sum would be too long to stay accurate")
    outer = [axis for axis in range(last) if axis not in axes]
    order = [*[None] * (2 - len(outer)), *outer, segments[0] if segments else None, last]
    plan.solve(job._replace(along=last in axes).mapped(lambda tensor: tensor.permute(order)))


def _pieces(size: int, wanted: int, spread: int) -> list[tuple[int, int, int]]:
    """Cover an axis with boxes of (parts, cells in each, interleaved parts)."""
    rows, extra = divmod(size, spread)
    wanted = max(min(wanted, rows), 1)
    cells = next((n for n in range(wanted, max(wanted // 2, wanted - 512), -1) if rows % n == 0), wanted)
    boxes = [(rows // cells, cells, spread), (1, rows % cells, spread), (1, 1, extra)]
    return [box for box in boxes if math.prod(box)]


def _in_parts(job: ReduceJob, axes: Sequence[int], along: bool, plan: Plan, *, is_needed: bool = False) -> None:
    """Measure parts of each row, combine their states, and then apply the statistic's formula in a pass of its own."""
    x, shape = job.inputs[0], job.statistic.shape
    last, others = x.rank - 1, [axis for axis in axes if axis != x.rank - 1]
    if not (last in axes if along else others):
        raise Decline("the last axis is not reduced" if along else "only the last axis is reduced")
    cells = min(max(x.size // plan.backend.grain.pieces, LEAST_PART), plan.backend.grain.row_cells)
    cut = max(others, key=x.shape.__getitem__) if others and not (along and x.shape[last] > cells) else last
    run = 1 if cut == last else x.shape[last] if along else min(abs(x.strides[cut]), 128)
    # Narrow columns would waste most of a vector, so several rows lie side by side, as parts of their own.
    spread = 64 if not along and run < 16 and x.shape[cut] >= 1024 else 1
    wanted = max(cells // (run * spread), 1 + job.combines if along else 32)
    pieces = _pieces(x.shape[cut], wanted if cut == last else min(wanted, 512), spread)
    state_shape = kept_shape(x.shape, [last] * along)
    state_shape[cut] = sum(parts * interleaved for parts, _, interleaved in pieces)
    plan.require_size(
        is_needed or 4 * shape.states * math.prod(state_shape) <= max(x.size, 4096), "its parts would be tiny"
    )
    with plan.scope():
        states = [plan.scratch(job.dtype, state_shape) for _ in range(shape.states)]
        first = done = 0
        for parts, size, interleaved in pieces:
            inputs = tuple(
                t.narrow(cut, first, parts * size * interleaved).split(cut, [parts, size, interleaved])
                for t in job.inputs
            )
            results = tuple(
                t.narrow(cut, done, parts * interleaved).split(cut, [parts, 1, interleaved]) for t in states
            )
            part = ReduceJob(job.statistic, job.dtype, along, inputs, results, combines=job.combines, finishes=False)
            _in_one_kernel(*_arranged(part, {cut + 1, *[last + 2] * (along and cut != last)}), plan)
            first, done = first + parts * size * interleaved, done + parts * interleaved
        constants = plan.scratch(job.dtype, [shape.constants * bool(job.output), *kept_shape(x.shape, axes)])
        results = (*(constants.select(0, n) for n in range(constants.shape[0])), *job.results[constants.shape[0] :])
        results = tuple(tensor and tensor.view(kept_shape(x.shape, axes), tensor.strides) for tensor in results)
        _choose(plan, ReduceJob(job.statistic, job.dtype, along, tuple(states), results, combines=True), axes)
        for given, made in zip(job.results, results[: constants.shape[0]], strict=False):
            if given:
                maps.copy(plan, given.view(made.shape, given.strides), made)
        if job.output:
            if not along and last in axes:  # written out along the last axis, they let the map run on long rows
                spread_out = plan.scratch(job.dtype, [*constants.shape[:-1], x.shape[last]])
                maps.copy(plan, spread_out, constants)
                constants = spread_out
            operands = (*(constants.select(0, n) for n in range(shape.constants)), *job.operands)
            maps.apply(plan, job.statistic, job.output, x, *operands)


def reference(xp: Any, statistic: Any, dtype: DType, x: Any, axes: Collection[int]) -> tuple[Any, tuple[Any, ...]]:
    """`x` in the type of the sums, and the statistic's finished values, with the reduced axes kept."""
    x = references.cast(xp, x, dtype)

    def sweep(folds: Any, terms: Any, keep: bool = False) -> tuple[Any, ...]:
        pairs = zip(folds, terms(x), strict=True)
        return tuple(getattr(xp, fold.name)(term, axis=tuple(axes), keepdims=True) for fold, term in pairs)

    return x, statistic.finish(xp, *statistic.measure(xp, sweep, math.prod(x.shape[axis] for axis in axes)))
