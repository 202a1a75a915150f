"""Transposed convolution."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from dnnops.dispatch import call
from dnnops.kernels.geometry import Axis
from dnnops.ops import checks, contractions, references, windows
from dnnops.ops.conv import Conv, checked_arithmetic, checked_filters
from dnnops.ops.conv_depthwise import lower_depthwise
from dnnops.ops.spatial import Format, transposed_axes
from dnnops.planner import dtypes, maps
from dnnops.planner.layout import Layout
from dnnops.planner.plan import Decline, Plan
from dnnops.planner.problem import Operator
from dnnops.planner.tensor import Tensor


def conv_transpose(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    output_padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: Any = None,
    data_format: str | None = None,
    weight_format: str | None = None,
    out: Any = None,
) -> Any:
    """The transpose of `conv`: x[n, c, i] * weight[c, o, t] is added to y[n, o, i * stride + t * dilation - padding].

    `weight` is [I, O / groups, *kernel], or as `weight_format` says, such as Keras's "HWOI". `padding` crops the
    result, and `output_padding` lengthens its end. With "same" padding, each axis is `stride` times as long as x's.
    Otherwise n cells give (n - 1) * stride + dilation * (kernel - 1) + 1 - before - after + output_padding.

    >>> dnnops.conv_transpose(np.array([1.0, 2]), [[[1, 10, 100]]], stride=2, data_format="W")
    array([  1.,  10., 102.,  20., 200.])
    """
    options = (stride, padding, output_padding, dilation, groups, activation, data_format, weight_format)
    return call(CONV_TRANSPOSE, (x, weight, bias, out), options)


def check_conv_transpose(x: Tensor, weight: Tensor | None, bias: Tensor | None, *options: Any) -> ConvTranspose:
    stride, padding, output_padding, dilation, groups, activation, data_format, weight_format = options
    checks.dtype_among(x, "x", (*dtypes.FLOATS, *dtypes.COMPLEX))
    form = Format.parse(data_format, x, {})
    _, channels, *sizes = form.canonical(x).shape
    filters, weight_axes = checked_filters(
        weight, weight_format, len(sizes), channels, checks.integer(groups, "groups"), "IO"
    )
    axes = transposed_axes(sizes, filters.shape[3:], stride, padding, output_padding, dilation)
    return ConvTranspose(
        x, form, filters, weight_axes, axes, checked_arithmetic(x, form, filters, bias, activation, None, [])
    )


CONV_TRANSPOSE = Operator(("x", "weight", "bias"), check_conv_transpose)


class ConvTranspose(Conv):
    """Its axes are those of the convolution that it is the transpose of, so their `size` is the result's."""

    @property
    def name(self) -> str:
        return "conv_transpose"

    @property
    def sizes(self) -> list[int]:
        return [axis.size for axis in self.axes]

    def lower(self, plan: Plan, *outputs: Tensor) -> None:
        def build(trial: Plan, layout: Layout, x: Tensor, y: Tensor) -> None:
            if layout.blocks:
                raise Decline("the channels are blocked")
            self._contract(trial, x, y)

        x, y = map(self.form.canonical, (self.x, *outputs))
        ways: list[tuple[str, Any]] = [("as products", lambda trial: windows.choose_layout(trial, build, x, y))]
        if (
            math.prod(self.filters.shape[1:3]) == 1
            and x.dtype.is_float
            and not (x.blocks or y.blocks or self.arithmetic.terms)
        ):
            ways.append(("as windows", functools.partial(self._slide, x, y)))
        plan.choose(ways)

    def _slide(self, x: Tensor, y: Tensor, plan: Plan) -> None:
        """If the phases of a row fill it, they wait side by side, so that one pass writes it whole."""
        stride, last, phases = self.axes[-1].stride, y.rank - 1, [phase for phase, _, _ in _phases(self.axes[-1])]
        parts = [(filters, target, axes) for filters, (target,), axes in self._parts([y])]
        while parts and (len(phases) < max(stride, 2) or not parts[0][0].size):
            self._slide_phase(plan, x, *parts.pop(0))
        whole, rest = divmod(y.shape[last], stride)
        for row in (parts[first : first + stride] for first in range(0, len(parts), stride)):
            start = row[phases.index(0)][1]
            with plan.scope():
                layout = Layout((last + 1, *y.layout.order))
                lines = plan.scratch(y.dtype, [*start.shape, stride], layout)
                for phase, (filters, _, (*axes, width)) in zip(phases, row, strict=True):
                    axes.append(width._replace(out=start.shape[last]))
                    self._slide_phase(plan, x, filters, lines.select(last + 1, phase), axes)
                sides = start.view(lines.shape, [*start.strides, y.strides[last]]), lines
                for first, cells, count in (0, whole, stride), (whole, 1, rest):
                    maps.copy(plan, *(side.narrow(last, first, cells).narrow(last + 1, 0, count) for side in sides))

    def _slide_phase(self, plan: Plan, x: Tensor, filters: Tensor, y: Tensor, axes: list[Axis]) -> None:
        cropped = [axis.cropped() for axis in axes]
        for place, (first, axis) in enumerate(cropped, 2):
            x = x.narrow(place, first, axis.size)
        if filters.size and x.size:
            axes = [axis for _, axis in cropped]
            windows.choose_layout(
                plan, functools.partial(lower_depthwise, filters.select(2, 0), axes, self.arithmetic), x, y
            )
        else:
            maps.apply(plan, contractions.Empty(self.arithmetic.formula, x.dtype.scalar(0)), y)

    def _parts(self, outputs: list[Tensor]) -> Iterator[tuple[Tensor, list[Tensor], list[Axis]]]:
        """Outputs that lie a stride apart take the same taps, so each such phase is a convolution with no stride."""
        phases = [list(_phases(axis)) for axis in self.axes]
        if any(len(some) < min(axis.stride, axis.size) for some, axis in zip(phases, self.axes, strict=True)):
            yield self.filters.narrow(3, 0, 0), outputs, list(self.axes)  # no tap reaches some outputs
        for combination in itertools.product(*phases):
            filters, targets = self.filters, outputs
            for place, (axis, (phase, taps, _)) in enumerate(zip(self.axes, combination, strict=True), 2):
                filters = filters.narrow(place + 1, taps[0], axis.kernel - taps[0]).every(place + 1, taps.step)
                filters = filters.flip(place + 1)
                targets = [y.narrow(place, phase, axis.size - phase).every(place, axis.stride) for y in targets]
            yield filters, targets, [window for _, _, window in combination]

    def _cells(self, xp: Any, x: Any, place: int, axis: Axis, tap: int) -> Any:
        cells, rest = np.divmod(np.arange(axis.size) + axis.before - tap * axis.dilation, axis.stride)
        return references.read(xp, x, place, np.where(rest, -1, cells), 0)

    def _grouped_weights(self, xp: Any, weight: Any) -> Any:
        groups, outputs, inputs, *kernel = self.filters.shape
        return xp.moveaxis(xp.reshape(weight, (groups, inputs, outputs, *kernel)), 1, 2)


def _phases(axis: Axis) -> Iterator[tuple[int, range, Axis]]:
    """Each first output that some taps reach, those taps, and their window over x when they are reversed."""
    common = math.gcd(axis.stride, axis.dilation)
    for first in range(min(axis.stride // common, axis.kernel)):
        taps, phase = (
            range(first, axis.kernel, axis.stride // common),
            (first * axis.dilation - axis.before) % axis.stride,
        )
        before = (taps[-1] * axis.dilation - axis.before - phase) // axis.stride
        if count := len(range(phase, axis.size, axis.stride)):
            yield phase, taps, Axis(axis.out, count, len(taps), 1, axis.dilation // common, before)
