"""Lowers a sliding window over [N, C, ...] to `WindowJob`s: which layout to run in, and in how many passes."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from dnnops.kernels.geometry import UNIT, Axis
from dnnops.kernels.reducers import Mean, Sum
from dnnops.kernels.window import WindowJob
from dnnops.planner import maps
from dnnops.planner.layout import Layout, ceil_div
from dnnops.planner.plan import Decline, Plan
from dnnops.planner.tensor import Tensor

PASS_BYTES = 8 << 20  # the most scratch that a pass takes, unless one plane needs more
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


def fold(layout: Layout, x: Tensor, y: Tensor, windows: Mapping[int, Axis], reducer: Sum, **extras: Any) -> WindowJob:
    """The job for dense `x` and `y`, where `windows` gives the window on some of their logical axes."""
    places = sorted(layout.order.index(axis) for axis in windows)
    if any(layout.block(axis) > 1 for axis in windows):
        raise Decline("an axis that the window slides along is blocked")
    if places[-1] - places[0] != len(places) - 1:
        raise Decline("the axes that the window slides along are not adjacent in memory")
    order = [layout.order[place] for place in places]
    if extras.get("indices") and order != sorted(order):
        raise Decline("indices need the spatial axes in their own order")
    storage = layout.storage_shape(x.shape)
    outer, inner = math.prod(storage[: places[0]]), math.prod(storage[places[-1] + 1 :])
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
    dtype = job.accumulator if job.x.dtype.is_float else job.x.dtype
    cells = max(math.prod(sizes) for sizes in _stages(job)) * job.inner
    planes = min(job.outer, max(PASS_BYTES // (cells * dtype.size), 1))
    plan.require_size(cells * dtype.size <= job.y.nbytes + PASS_BYTES, "a plane would need too much scratch")
    planes = ceil_div(job.outer, ceil_div(job.outer, planes))
    sliding = [place for place, axis in enumerate(job.axes) if not axis.is_pointwise]
    with plan.scope():
        buffers = [plan.scratch(dtype, [planes * cells]) for _ in sliding[1:]]
        for first in range(0, job.outer, planes):
            count, sizes = min(planes, job.outer - first), [axis.size for axis in job.axes]
            part = functools.partial(_planes, job.outer, first, count)
            source, reducer = part(job.x), job.reducer
            for place, target in zip(sliding, [*buffers, None], strict=True):
                outer, inner = count * math.prod(sizes[:place]), math.prod(sizes[place + 1 :]) * job.inner
                sizes[place] = job.axes[place].out
                epilogue = job.epilogue._replace(operands=tuple(map(part, job.epilogue.operands)))
                result = target.narrow(0, 0, outer * sizes[place] * inner) if target else part(job.y)
                single = WindowJob(source, result, None, outer, (UNIT, UNIT, job.axes[place]), inner, reducer)
                plan.solve(single if target else single._replace(epilogue=epilogue))
                source, reducer = result, reducer.for_partial_results()


def _stages(job: WindowJob) -> Iterator[list[int]]:
    """The sizes of a plane between one pass and the next."""
    for done in (1, 2):
        if any(not axis.is_pointwise for axis in job.axes[:done]):
            yield [axis.out if place < done else axis.size for place, axis in enumerate(job.axes)]


def _planes(total: int, first: int, count: int, tensor: Tensor) -> Tensor:
    cells = tensor.nbytes // tensor.dtype.size // total
    return replace(tensor, blocks=()).view([count * cells], [1], first * cells)


def regular(axis: Axis) -> Axis:
    """An adaptive axis whose windows are small and all alike, as an ordinary one."""
    if axis.adaptive and axis.out > 1 and axis.size % axis.out == 0 and 0 < axis.size // axis.out <= 4:
        return Axis(axis.size, axis.out, axis.size // axis.out, axis.size // axis.out)
    return axis
