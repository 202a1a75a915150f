"""Operators with one weight or one filter for each channel."""

from __future__ import annotations

import functools
import itertools
import math
from dataclasses import dataclass
from typing import Any

import numpy as np

from dnnops.dispatch import call
from dnnops.kernels.formulas import Activation, Prelu, ScaleShift
from dnnops.kernels.geometry import ONE, ZERO, Axis
from dnnops.kernels.reducers import Convolution
from dnnops.kernels.window import Epilogue, Filters
from dnnops.ops import checks, references, windows
from dnnops.ops.spatial import SPATIAL_LETTERS, Format, describe_data, describe_window, window_axes
from dnnops.planner import maps
from dnnops.planner.layout import Layout
from dnnops.planner.plan import Decline, Plan
from dnnops.planner.problem import Operator, Problem
from dnnops.planner.tensor import Tensor


def depthwise(
    x: Any, weight: Any, bias: Any = None, *, mode: str = "scale_shift", data_format: str | None = None, out: Any = None
) -> Any:
    """x * weight[c] + bias[c] (`mode="scale_shift"`), or x where x >= 0 and x * weight[c] elsewhere (`"prelu"`).

    `weight` and `bias` hold one value for each channel, or one for all.
    """
    return call(DEPTHWISE, (x, weight, bias, out), (mode, data_format))


def depthwise_conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    activation: Any = None,
    data_format: str | None = None,
    weight_format: str | None = None,
    out: Any = None,
) -> Any:
    """Cross-correlate each of C channels with M filters of its own, add `bias`, and apply `activation`.

    `weight` is [C * M, 1, *kernel], or as `weight_format` says ("HWIM" for Keras's, "HWIO"). Output channel c * M + m
    comes from input channel c. `activation` is a name such as "relu", or a tuple such as ("leaky_relu", 0.2).
    """
    options = (stride, padding, dilation, activation, data_format, weight_format)
    return call(DEPTHWISE_CONV, (x, weight, bias, out), options)


def _per_channel(tensor: Tensor | None, name: str, channels: int, *, shared: bool = True) -> Tensor | None:
    """`tensor` as a vector. Axes of length 1, as in [C, 1, 1], are dropped."""
    if tensor is None:
        return None
    checks.weights(tensor, name)
    if tensor.size != max(tensor.shape, default=1) * bool(tensor.size) or tensor.size not in (
        channels,
        1 if shared else channels,
    ):
        raise ValueError(
            f"{name} must hold one value for each of {channels} channels{', or one for all' * shared}; got {tensor}"
        )
    return tensor.permute([tensor.shape.index(tensor.size) if tensor.rank else None])


def _along_channels(vector: Tensor, rank: int) -> Tensor:
    return vector.permute([None, 0, *[None] * (rank - 2)])


def _reference_weights(xp: Any, array: Any, like: Any, problem: Depthwise | DepthwiseConv) -> Any:
    return references.cast(xp, xp.astype(references.beside(xp, array, like), like.dtype), problem.x.dtype.compute)


def check_depthwise(x: Tensor, weight: Tensor | None, bias: Tensor | None, mode: Any, data_format: Any) -> Depthwise:
    checks.dtype_among(x, "x")
    form = Format.parse(data_format, x, {1: "C", 2: "NC"}, least_spatial=0)
    return Depthwise.checked(x, form, weight, bias, mode)


@dataclass(frozen=True)
class Depthwise(Problem):
    x: Tensor
    form: Format
    vectors: tuple[Tensor, ...]  # the weight, and the bias if there is one
    formula: ScaleShift | Prelu

    @classmethod
    def checked(cls, x: Tensor, form: Format, weight: Tensor | None, bias: Tensor | None, mode: Any) -> Depthwise:
        is_prelu = checks.one_of(mode, "mode", ("scale_shift", "prelu")) == "prelu"
        if weight is None:
            raise TypeError("weight must be an array, got None")
        if is_prelu and bias:
            raise ValueError(f"bias must be None with mode='prelu', got {bias}")
        channels = form.canonical(x).shape[1]
        vectors = _per_channel(weight, "weight", channels), _per_channel(bias, "bias", channels)
        return cls(x, form, tuple(filter(None, vectors)), Prelu() if is_prelu else ScaleShift())

    def __str__(self) -> str:
        mode = "prelu" if isinstance(self.formula, Prelu) else "scale_shift"
        return f"depthwise {mode} of {describe_data(self.x, self.form)}"

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return (Tensor.dense(self.x.dtype, self.x.shape, self.x.layout),)

    def lower(self, plan: Plan, *outputs: Tensor) -> None:
        x, y = map(self.form.canonical, (self.x, *outputs))
        vectors = [maps.converted(plan, vector, Layout.plain(1), x.dtype) for vector in self.vectors]
        maps.apply(plan, self.formula, y, x, *(_along_channels(vector, x.rank) for vector in vectors))

    def reference(self, xp: Any, *arrays: Any) -> tuple[Any, ...]:
        x = self.form.canonical_array(xp, arrays[0])
        shape = (-1, *[1] * (x.ndim - 2))
        vectors = [
            xp.reshape(_reference_weights(xp, array, x, self), shape) for array in arrays[1:] if array is not None
        ]
        y = self.formula(xp, references.cast(xp, x, self.x.dtype.compute), *vectors)
        return (self.form.callers_array(xp, xp.astype(y, x.dtype)),)


def check_depthwise_conv(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    activation: Any,
    data_format: Any,
    weight_format: Any,
) -> DepthwiseConv:
    checks.dtype_among(x, "x")
    form = Format.parse(data_format, x, {})
    _, channels, *sizes = form.canonical(x).shape
    if weight is None or weight.rank != len(sizes) + 2:
        raise ValueError(f"weight must have {len(sizes) + 2} axes for {len(sizes)}-D convolution, got {weight}")
    checks.weights(weight, "weight")
    weight_axes, by_input = _weight_axes(weight_format, weight.rank)
    filters = weight.permute(weight_axes)
    if not by_input and filters.shape[1] == 1 and filters.shape[0] % max(channels, 1) == 0:
        filters = filters.select(1, 0).split(0, [channels, filters.shape[0] // max(channels, 1)])
    elif not by_input or filters.shape[0] != channels:
        expected = f"{channels} channels on axis I" if by_input else f"a multiple of {channels} outputs, and 1 input"
        raise ValueError(f"weight must have {expected}, since x has {channels} channels; got {weight}")
    if 0 in filters.shape[2:]:
        raise ValueError(f"weight must have at least one tap on each spatial axis, got {weight}")
    axes = window_axes(sizes, filters.shape[2:], stride, padding, dilation)
    if any(axis.out and not axis.size for axis in axes):
        raise ValueError(f"x has nothing to convolve on a spatial axis: it is {x}")
    bias = _per_channel(bias, "bias", channels * filters.shape[1], shared=False)
    formula = checks.bind_activation(checks.activation(activation), x.dtype)
    return DepthwiseConv(x, form, filters, weight_axes, bias, axes, formula)


def _weight_axes(text: Any, rank: int) -> tuple[tuple[int, ...], bool]:
    """The axes in the order O, I, spatial; or, if the second result is true, I, M, spatial."""
    if text is None:
        return tuple(range(rank)), False
    letters = text.upper() if isinstance(text, str) else ""
    leading = "IM" if "M" in letters else "OI"
    if len(letters) != rank or len(set(letters)) != rank or set(letters) - set(SPATIAL_LETTERS) != set(leading):
        raise ValueError(
            f"weight_format must name {rank} axes, in the manner of 'OIHW', 'HWIO' or 'HWIM'; got {text!r}"
        )
    spatial = [place for place, letter in enumerate(letters) if letter not in leading]
    return (*map(letters.index, leading), *spatial), leading == "IM"


DEPTHWISE = Operator(("x", "weight", "bias"), check_depthwise)
DEPTHWISE_CONV = Operator(("x", "weight", "bias"), check_depthwise_conv)


@dataclass(frozen=True)
class DepthwiseConv(Problem):
    x: Tensor
    form: Format
    filters: Tensor  # [C, M, *kernel]
    weight_axes: tuple[int, ...]
    bias: Tensor | None
    axes: tuple[Axis, ...]
    activation: Activation

    def __str__(self) -> str:
        return f"depthwise_conv {describe_window(self.axes)} of {describe_data(self.x, self.form)}"

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        batch = self.form.canonical(self.x).shape[0]
        shape = (batch, math.prod(self.filters.shape[:2]), *(axis.out for axis in self.axes))
        if self.form.axes[1] is None and shape[1] != 1:
            raise ValueError(f"weight makes {shape[1]} channels, but data_format has no C axis to put them on")
        return (self.form.result(self.x, shape),)

    def lower(self, plan: Plan, *outputs: Tensor) -> None:
        windows.choose_layout(plan, self._build, *map(self.form.canonical, (self.x, *outputs)))

    def _build(self, plan: Plan, layout: Layout, x: Tensor, y: Tensor) -> None:
        if layout.order[0] or layout.block(0) > 1:
            raise Decline("the batch is not the outermost axis")
        multiplier, planar = self.filters.shape[1], layout.order[1] == 1 and not layout.blocks
        if multiplier > 1 and not planar:
            x, multiplier = self._repeated(plan, x, layout, multiplier), 1
        # As one sample in the data's layout, the weights line up with the data's channels.
        weight = _joined(plan, self.filters).permute([None, *range(x.rank - 1)])
        bias = self.bias and maps.converted(plan, _along_channels(self.bias, x.rank), layout, x.dtype)
        job = windows.fold(layout, x, y, dict(enumerate(self.axes, 2)), Convolution())
        counts = job.outer // x.shape[0] * multiplier, ONE if multiplier == 1 else multiplier

        is_last = layout == Layout.channels_last(x.rank) and job.inner > 1
        # At a pitch like this, all of a channel's taps would fall into the same few cache sets.
        gap = 32 if is_last and job.inner % 128 == 0 and job.most_taps > 9 else ZERO

        def solve(by_channel: bool, trial: Plan) -> None:
            if gap and not by_channel:
                packed = trial.scratch(x.dtype, (1, job.inner + gap, *weight.shape[2:]), layout).narrow(1, 0, job.inner)
                maps.copy(trial, packed, weight)
            else:
                packed = maps.converted(trial, weight, Layout.plain(x.rank) if by_channel else layout, x.dtype)
            filters = Filters(packed, bias, *counts, by_channel, ZERO if by_channel else gap)
            trial.solve(job._replace(outer=job.outer * multiplier, filters=filters, epilogue=Epilogue(self.activation)))

        if is_last:
            ways = {"pack the weights": False, "read the weights as they are": True}
            plan.choose(((name, functools.partial(solve, way)) for name, way in ways.items()), standby=True)
        else:
            solve(False, plan)

    @staticmethod
    def _repeated(plan: Plan, x: Tensor, layout: Layout, times: int) -> Tensor:
        """`x` with each channel repeated, so that the lanes of the input match those of the output."""
        if layout.blocks:
            raise Decline("a channel multiplier needs unblocked channels")
        batch, channels, *sizes = x.shape
        result = plan.scratch(x.dtype, (batch, channels * times, *sizes), layout)
        maps.copy(plan, result.split(1, [channels, times]), x.permute([0, 1, None, *range(2, x.rank)]))
        return result

    def reference(self, xp: Any, *arrays: Any) -> tuple[Any, ...]:
        x, (channels, multiplier, *kernel) = self.form.canonical_array(xp, arrays[0]), self.filters.shape
        weight = xp.permute_dims(_reference_weights(xp, arrays[1], x, self), self.weight_axes)
        weight, shape = xp.reshape(weight, (channels * multiplier, *kernel)), (-1, *[1] * len(kernel))
        source = references.read(
            xp, references.cast(xp, x, self.x.dtype.compute), 1, np.arange(channels).repeat(multiplier), 0
        )
        total = 0 if self.bias is None else xp.reshape(_reference_weights(xp, arrays[2], x, self), shape)
        for taps in itertools.product(*map(range, kernel)):
            cells = source
            for place, (axis, tap) in enumerate(zip(self.axes, taps, strict=True), 2):
                cells = references.read(xp, cells, place, axis.start(np.arange(axis.out)) + tap * axis.dilation, 0)
            total = total + cells * xp.reshape(weight[(..., *taps)], shape)
        return (self.form.callers_array(xp, xp.astype(self.activation(xp, total), x.dtype)),)


def _joined(plan: Plan, filters: Tensor) -> Tensor:
    """[C, M, ...] as [C * M, ...]."""
    channels, multiplier, *kernel = filters.shape
    if min(channels, multiplier) > 1 and filters.strides[0] != multiplier * filters.strides[1]:
        filters = maps.converted(plan, filters, Layout.plain(filters.rank))
    return filters.view([channels * multiplier, *kernel], [filters.strides[multiplier > 1], *filters.strides[2:]])
