"""Lowers a sliding window over [N, C, ...] to `WindowJob`s: which layout to run in, and in how many passes."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Callable, Collection, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dnnops.kernels.gather import GatherJob
from dnnops.kernels.geometry import UNIT, Axis
from dnnops.kernels.reducers import Mean, Sum
from dnnops.kernels.window import WindowJob
from dnnops.planner import maps
from dnnops.planner.dtypes import DType
from dnnops.planner.layout import Layout, ceil_div
from dnnops.planner.plan import Decline, Plan
from dnnops.planner.tensor import Tensor

SPARE_BYTES = 14 << 20  # the most scratch between passes, unless one plane needs more
MOST_ROUNDS = 64  # of passes, while that scratch allows: each adds to the time that planning takes
SEPARABLE_TAPS = 64  # below this, a register tile shares as much as separate passes would

Build = Callable[..., None]


def choose_layout(plan: Plan, build: Build, x: Tensor, *outputs: Tensor) -> None:
    """Offer build(plan, layout, x, *outputs) in x's own layout and in the two usual ones, paying for each reorder."""

    def run_in(layout: Layout, trial: Plan) -> None:
        source = maps.converted(trial, x, layout)
        targets = [maps.staged(trial, output, layout) for output in outputs]
        build(trial, layout, source, *targets)
        for output, target in zip(outputs, targets, strict=True):
            maps.deliver(trial, output, target)

    layouts = dict.fromkeys([x.layout, Layout.plain(x.rank), Layout.channels_last(x.rank)])
    with plan.scope():
        plan.choose((f"run in {layout}", functools.partial(run_in, layout)) for layout in layouts)


def fold_axes(layout: Layout, shape: Sequence[int], axes: Collection[int]) -> tuple[int, list[int], int]:
    """Dense data as [outer, *axes, inner]: the two sizes, and between them `axes` in memory order."""
    places, storage = sorted(map(layout.order.index, axes)), layout.storage_shape(tuple(shape))
    if any(layout.block(axis) > 1 for axis in axes):
        raise Decline("an axis that the window slides along is blocked")
    if places[-1] - places[0] != len(places) - 1:
        raise Decline("the axes that the window slides along are not adjacent in memory")
    return (
        math.prod(storage[: places[0]]),
        [layout.order[place] for place in places],
        math.prod(storage[places[-1] + 1 :]),
    )


def fold(layout: Layout, x: Tensor, y: Tensor, windows: Mapping[int, Axis], reducer: Sum, **extras: Any) -> WindowJob:
    """The job for dense `x` and `y`, where `windows` gives the window on some of their logical axes."""
    outer, order, inner = fold_axes(layout, x.shape, windows)
    if extras.get("indices") and order != sorted(order):
        raise Decline("indices need the spatial axes in their own order")
    axes = (UNIT,) * (3 - len(order)) + tuple(windows[axis] for axis in order)
    return WindowJob(x, y, extras.pop("indices", None), outer, axes, inner, reducer, **extras)


def solve(plan: Plan, job: WindowJob) -> None:
    """Run `job` in one pass; or, if its window is large and its reducer allows, in one pass for each axis."""
    sliding = [axis for axis in job.axes if not axis.is_pointwise]
    exact = not isinstance(job.reducer, Mean) or job.y.dtype.is_float  # an integer mean must round only once
    if len(sliding) > 1 and job.most_taps >= SEPARABLE_TAPS and job.reducer.separable and exact and not job.indices:
        ways = {"one pass": lambda trial: trial.solve(job), "one pass an axis": lambda trial: _separate(trial, job)}
        plan.choose(ways.items(), standby=True)
    else:
        plan.solve(job)


def _separate(plan: Plan, job: WindowJob) -> None:
    sliding = [place for place, axis in enumerate(job.axes) if not axis.is_pointwise]
    before = plan.scratch_bytes
    for part in passes(plan, job, sliding, job.accumulator if job.x.dtype.is_float else job.x.dtype):
        reducer = job.reducer if part.place == sliding[0] else job.reducer.for_partial_results()
        single = WindowJob(part.x, part.y, None, part.outer, (UNIT, UNIT, job.axes[part.place]), part.inner, reducer)
        epilogue = job.epilogue._replace(operands=tuple(map(part.planes_of, job.epilogue.operands)))
        plan.require_size(plan.scratch_bytes - before <= job.y.nbytes + SPARE_BYTES, "it needs too much scratch")
        plan.solve(single._replace(epilogue=epilogue) if part.place == sliding[-1] else single)


class Pass(NamedTuple):
    """Some of a job's planes, as [outer, the axis at `place`, inner]."""

    x: Tensor
    y: Tensor
    outer: int
    place: int
    inner: int
    planes_of: Callable[[Tensor], Tensor]


def passes(plan: Plan, job: WindowJob | GatherJob, order: Sequence[int], dtype: DType) -> Iterator[Pass]:
    """The job's axes one at a time, a few planes at a time, through scratch of type `dtype`."""
    stages = [
        [axis.out if n in order[:done] else axis.size for n, axis in enumerate(job.axes)]
        for done in range(len(order) + 1)
    ]
    cells = [math.prod(sizes) * job.inner for sizes in stages[1:-1]]
    room = min(max(plan.backend.grain.pass_bytes, job.traffic // MOST_ROUNDS), SPARE_BYTES // len(cells))
    planes = ceil_div(job.outer, ceil_div(job.outer, max(room // (max(cells) * dtype.size), 1)))
    with plan.scope():
        buffers = [plan.scratch(dtype, [planes * size]) for size in cells]
        for first in range(0, job.outer, planes):
            count = min(planes, job.outer - first)
            planes_of = functools.partial(_planes, job.outer, first, count)
            between = [buffer.narrow(0, 0, count * size) for buffer, size in zip(buffers, cells, strict=True)]
            tensors = [planes_of(job.x), *between, planes_of(job.y)]
            for (x, y), place, sizes in zip(itertools.pairwise(tensors), order, stages, strict=False):
                yield Pass(
                    x, y, count * math.prod(sizes[:place]), place, math.prod(sizes[place + 1 :]) * job.inner, planes_of
                )


def _planes(total: int, first: int, count: int, tensor: Tensor) -> Tensor:
    cells = tensor.nbytes // tensor.dtype.size // total
    return replace(tensor, blocks=()).view([count * cells], [1], first * cells)


def regular(axis: Axis) -> Axis:
    """An adaptive axis whose windows are small and all alike, as an ordinary one."""
    if axis.adaptive and axis.out > 1 and axis.size % axis.out == 0 and 0 < axis.size // axis.out <= 4:
        return Axis(axis.size, axis.out, axis.size // axis.out, axis.size // axis.out)
    return axis
