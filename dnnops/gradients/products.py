"""Gradients of convolution and matmul. Each is another contraction."""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dnnops.gradients.cells import is_clamp
from dnnops.gradients.rules import add_up, rule, wanted
from dnnops.kernels.contraction import Biased, ContractJob
from dnnops.kernels.correlation import CorrelationJob
from dnnops.kernels.formulas import Activation, Partial
from dnnops.kernels.geometry import Axis
from dnnops.kernels.window import Epilogue
from dnnops.ops import contractions
from dnnops.ops.arithmetic import Arithmetic
from dnnops.ops.conv import Conv
from dnnops.ops.conv_transpose import ConvTranspose
from dnnops.ops.matmul import Matmul, multiply, swapped
from dnnops.ops.spatial import Format
from dnnops.planner import maps
from dnnops.planner.layout import Layout
from dnnops.planner.plan import Decline, Fixed, Plan
from dnnops.planner.tensor import Tensor

Tensors = Sequence[Tensor]
LEAST_PART_TERMS = 256
FEW_CHANNELS = 4  # as an image has; side by side they would fill little of a vector


def _activation(problem: Conv | Matmul) -> Any:
    return problem.arithmetic.formula.formula if problem.arithmetic.bias else problem.arithmetic.formula


def _read_outputs(problem: Conv | Matmul) -> list[int]:
    return [0] * is_clamp(_activation(problem))


def _before_activation(plan: Plan, problem: Conv | Matmul, y: Tensor, dy: Tensor) -> Tensor:
    activation, arithmetic = _activation(problem), problem.arithmetic
    if activation == Activation():
        return dy
    result = plan.scratch(dy.dtype, dy.shape, y.layout)
    if not is_clamp(activation):  # its operand was never stored
        linear = replace(arithmetic, formula=Biased(Activation()) if arithmetic.bias else Activation())
        with plan.scope():
            replace(problem, arithmetic=linear).lower(plan, y := result)
    maps.apply(plan, Partial(activation, Fixed(0)), result, dy, y)
    return result


@rule(Matmul, read_outputs=_read_outputs)
def _matmul(plan: Plan, problem: Matmul, into: Matmul, outputs: Tensors, cotangents: Tensors) -> None:
    dy = _before_activation(plan, problem, outputs[0], cotangents[0])
    if into.arithmetic.bias and wanted(into.arithmetic.bias):
        add_up(plan, into.arithmetic.bias, maps.Copy(), dy)
    dy = dy.reshaped(problem.matrices)
    if 0 in (stride for stride, size in zip(dy.strides, dy.shape, strict=True) if size > 1):  # as `sum` leaves it
        dy = maps.converted(plan, dy, Layout.plain(dy.rank))
    for target, left, right in (into.left, dy, swapped(problem.right)), (into.right, swapped(problem.left), dy):
        if wanted(target):
            with plan.scope():
                _summed_product(plan, target, left, right, problem.matrices[:-2])


def _summed_product(plan: Plan, target: Tensor, left: Tensor, right: Tensor, batch: Sequence[int]) -> None:
    """target = left @ right, where the batch axes that it is broadcast along become part of each sum."""
    target = target.permute([*[None] * (len(batch) + 2 - target.rank), *range(target.rank)])
    summed = [axis for axis, size in enumerate(batch) if size != target.shape[axis]]
    kept, rank = [axis for axis in range(len(batch)) if axis not in summed], target.rank

    def with_terms_last(side: Tensor) -> Tensor:
        side = side.broadcast([*batch, *side.shape[-2:]]).permute([*kept, rank - 2, *summed, rank - 1])
        terms = range(len(kept) + 1, rank)
        (merged,) = maps.merged_axes([side], terms, ordered=True)
        if math.prod(merged.shape[terms.start : -1]) > 1:
            (merged,) = maps.merged_axes([maps.converted(plan, side, Layout.plain(rank))], terms, ordered=True)
        return merged.permute([*range(terms.start), rank - 1])

    multiply(
        plan,
        target.permute([*kept, rank - 2, rank - 1]),
        with_terms_last(left),
        swapped(with_terms_last(swapped(right))),
    )


@rule(Conv, ConvTranspose, read_outputs=_read_outputs)
def _conv(plan: Plan, problem: Conv, into: Conv, outputs: Tensors, cotangents: Tensors) -> None:
    dy = _before_activation(plan, problem, outputs[0], cotangents[0])
    dy = problem.form.canonical(maps.converted(plan, dy, problem.outputs[0].layout))
    x, is_transposed = problem.form.canonical(problem.x), isinstance(problem, ConvTranspose)
    if into.arithmetic.bias and wanted(into.arithmetic.bias):
        add_up(plan, into.arithmetic.bias, maps.Copy(), dy)

    def turned(filters: Tensor) -> Tensor:
        return filters.permute([0, 2, 1, *range(3, filters.rank)])

    if wanted(into.x):
        kind, plain = Conv if is_transposed else ConvTranspose, Arithmetic.plain(x.dtype)
        with plan.scope():
            kind(dy, Format(tuple(range(x.rank))), turned(problem.filters), (), problem.axes, plain).lower(
                plan, problem.form.canonical(into.x)
            )
    if wanted(into.filters):
        sides = (turned(into.filters), dy, x) if is_transposed else (into.filters, x, dy)
        ways = {"filters as products": _filters, "filters as correlations": _correlated_filters}
        plan.choose((name, functools.partial(way, *sides, problem.axes)) for name, way in ways.items())


def _correlated_filters(target: Tensor, x: Tensor, dy: Tensor, axes: Sequence[Axis], plan: Plan) -> None:
    """Of a depthwise convolution; or of an image's few channels in turn, which would fill little of a tile."""
    groups, filters, channels, *_ = target.shape
    if filters * channels > 1 and (groups > 1 or channels > FEW_CHANNELS):
        raise Decline("it needs one filter for each channel, or one group of few channels")
    is_planar = dy.shape[1] == 1 or dy.layout != Layout.channels_last(x.rank)
    layout = Layout.plain(x.rank) if is_planar else dy.layout
    dy = maps.converted(plan, dy, layout)
    for channel in range(channels):
        with plan.scope():
            source = x if channels == 1 else x.narrow(1, channel, 1)
            job = CorrelationJob.of(plan, maps.converted(plan, source, layout), dy, axes, is_planar)
            plan.solve(job, standby=False)
            sums = job.sums.split(1, [axis.kernel for axis in axes])
            add_up(
                plan,
                target.narrow(2, channel, 1).permute([*range(3, target.rank), int(groups == 1)]),
                maps.Copy(),
                sums,
            )


def _filters(target: Tensor, x: Tensor, dy: Tensor, axes: Sequence[Axis], plan: Plan) -> None:
    """The windows and the outputs trade places: each tap's gradient is a sum over every output of x times dy."""
    (groups, filters, channels, *kernel), batch = target.shape, x.shape[0]
    if filters * channels == 1:
        raise Decline("each product would have one column")
    if any(axis.before or axis.after > 0 or axis.overhangs for axis in axes):
        sizes = [max(axis.start(axis.out - 1) + axis.extent, axis.size) + axis.before for axis in axes]
        layout = Layout(x.layout.order) if x.shape[1] > FEW_CHANNELS else Layout.plain(x.rank)
        inside = padded = plan.scratch(x.dtype, [*x.shape[:2], *sizes], layout)
        for place, axis in enumerate(axes, 2):
            inside = inside.narrow(place, axis.before, axis.size)
        maps.copy_or_zero(plan, padded, None)
        maps.copy(plan, inside, x)
        x = padded
    # Each of these is an axis of the terms, and of the taps: its window, and its strides in x and in dy.
    spans = [_Span(Axis(batch, batch), x.strides[0], dy.strides[0])]
    spans += [_Span(axis, *steps) for axis, *steps in zip(axes, x.strides[2:], dy.strides[2:], strict=True)]
    if len(spans) > 2 and spans[-2].continues(spans[-1]):
        spans[-2:] = [
            _Span(Axis(1, 1), 0, 0),
            spans[-1]._replace(axis=Axis(*[spans[-2].axis.out * spans[-1].axis.out] * 2)),
        ]
    wanted_parts = min(plan.backend.grain.sums // target.size, dy.size // dy.shape[1] // LEAST_PART_TERMS)
    cuts = [
        (parts, place)
        for place, span in enumerate(spans[:1] if len(spans) > 3 else spans)
        for parts in range(1, wanted_parts + 1)
        if span.axis.out % parts == 0
    ]
    # Cutting an outer axis keeps the runs of terms long, so half the parts there are enough.
    cuts.sort(key=lambda cut: (min(cut[0], wanted_parts // 2), -cut[1], cut[0]))
    parts, place = cuts[-1] if cuts and groups == 1 else (1, 0)
    length = spans[place].axis.out // parts
    steps = (
        (length * spans[place].axis.stride * spans[place].x_step, length * spans[place].dy_step)
        if groups == 1
        else (channels * x.strides[1], filters * dy.strides[1])
    )
    spans[place] = spans[place]._replace(axis=spans[place].axis._replace(out=length))
    rounds = spans.pop(0) if len(spans) > 3 else _Span(Axis(1, 1), 0, 0)  # a volume leaves no axis for the batch
    *outer, last = [*[_Span(Axis(1, 1), 0, 0)] * (3 - len(spans)), *spans]
    windows = [Axis((w.out - 1) * w.stride + w.extent, w.kernel, w.out, w.dilation, w.stride) for w, _, _ in outer]
    shape = [groups * parts, last.axis.kernel, *(w.out for w in windows), channels, filters]
    # With all but the filters in the target's order, one plain transposition delivers them.
    is_channels_first = abs(target.strides[2]) > abs(target.strides[-1])
    sums = plan.scratch(x.dtype.compute, shape, Layout((0, 4, 2, 3, 1, 5) if is_channels_first else (0, 2, 3, 1, 4, 5)))
    for turn in range(rounds.axis.out):
        cells = x.view(
            [groups * parts, last.axis.kernel, *(w.size for w in windows), channels, last.axis.out],
            [
                steps[0],
                last.axis.dilation * last.x_step,
                *(span.x_step for span in outer),
                x.strides[1],
                last.axis.stride * last.x_step,
            ],
            turn * rounds.x_step,
        )
        weights = dy.view(
            [groups * parts, filters, *(w.kernel for w in windows), 1, last.axis.out],
            [steps[1], dy.strides[1], *(span.dy_step for span in outer), 0, last.dy_step],
            turn * rounds.dy_step,
        )
        epilogue = Epilogue(Biased(Activation()), (sums,)) if turn else Epilogue()
        contractions.lower(plan, ContractJob(cells, weights, sums, (*windows, Axis(channels, channels)), epilogue), [])
    by_part = sums.split(0, [parts, groups]).permute([0, 1, 6, 5, *[3, 4, 2][-len(kernel) :]])
    add_up(plan, target, maps.Copy(), by_part)


class _Span(NamedTuple):
    axis: Axis
    x_step: int
    dy_step: int

    def continues(self, inner: _Span) -> bool:
        """Whether both have one tap, and make one axis together."""
        is_plain = all((span.axis.kernel, span.axis.stride) == (1, 1) for span in (self, inner))
        return is_plain and (self.x_step, self.dy_step) == (
            inner.x_step * inner.axis.out,
            inner.dy_step * inner.axis.out,
        )
