"""Convolution: dense, grouped and depthwise."""

from __future__ import annotations

import functools
import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Any

import numpy as np

from dnnops.dispatch import call
from dnnops.kernels.contraction import Biased
from dnnops.kernels.formulas import Activation, ScaleShift, Typed
from dnnops.kernels.geometry import Axis
from dnnops.ops import checks, references, windows
from dnnops.ops.arithmetic import PARAMETERS, Arithmetic, Quantization, weight_kinds, with_quantization
from dnnops.ops.conv_depthwise import lower_depthwise
from dnnops.ops.spatial import SPATIAL_LETTERS, Format, describe_data, describe_window, window_axes
from dnnops.planner import maps
from dnnops.planner.dtypes import DType
from dnnops.planner.layout import Layout
from dnnops.planner.plan import Plan
from dnnops.planner.problem import Operator, Producer
from dnnops.planner.tensor import Tensor


def conv(
    x: Any,
    weight: Any,
    bias: Any = None,
    *,
    stride: Any = 1,
    padding: Any = 0,
    dilation: Any = 1,
    groups: int = 1,
    activation: Any = None,
    quantization: Quantization | None = None,
    data_format: str | None = None,
    weight_format: str | None = None,
    out: Any = None,
) -> Any:
    """y[n, o, i] = activation(bias[o] + the sum of x[n, c, i * stride + t * dilation - padding] * weight[o, c, t])

    `weight` is [O, I / groups, *kernel], or as `weight_format` says, such as Keras's "HWIO". `activation` is a name
    such as "relu", or a tuple such as ("leaky_relu", 0.2). `x` may be complex; or int8 or uint8, with `quantization`.

    `x` is [N, I, *spatial], or as `data_format` says, `bias` is [O], and y is [N, O, *spatial]. `padding` is as in
    `pool`. An axis of n cells gives (n + before + after - dilation * (kernel - 1) - 1) // stride + 1.

    >>> dnnops.conv(np.array([1.0, 2, 4, 8]), [[[-1, 1]]], data_format="W")
    array([1., 2., 4.])
    """
    arrays, numbers = with_quantization((x, weight, bias), quantization, out)
    return call(CONV, arrays, (stride, padding, dilation, groups, activation, data_format, weight_format, numbers))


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
    """`conv` with a group for each of C channels, which has M filters of its own.

    `weight` is [C * M, 1, *kernel], or as `weight_format` says ("HWIM" for Keras's, "HWIO"). Output channel c * M + m
    comes from input channel c, so [N, C, *spatial] gives [N, C * M, *spatial].

    >>> dnnops.depthwise_conv(np.ones((1, 8, 9, 9)), np.ones((16, 1, 3, 3)), stride=2).shape
    (1, 16, 4, 4)
    """
    options = (stride, padding, dilation, None, activation, data_format, weight_format, None)
    return call(CONV, (x, weight, bias, out), options)


def check_conv(x: Tensor, weight: Tensor | None, bias: Tensor | None, *rest: Any) -> Conv:
    """`groups` is None for as many as there are channels."""
    *arrays, stride, padding, dilation, groups, activation, data_format, weight_format, quantization = rest
    form = Format.parse(data_format, x, {})
    _, channels, *sizes = form.canonical(x).shape
    filters, weight_axes = checked_filters(weight, weight_format, len(sizes), channels, groups, "OI")
    axes = window_axes(sizes, filters.shape[3:], stride, padding, dilation)
    if any(axis.out and not axis.size for axis in axes):
        raise ValueError(f"x has nothing to convolve on a spatial axis: it is {x}")
    arithmetic = checked_arithmetic(x, form, filters, bias, activation, quantization, arrays)
    return Conv(x, form, filters, weight_axes, axes, arithmetic)


def checked_filters(
    weight: Tensor | None, text: Any, spatial_rank: int, channels: int, groups: Any, leading: str
) -> tuple[Tensor, tuple[int, ...]]:
    """The weights as [G, O / G, I / G, *kernel], and the order of their axes that those were split from."""
    rank, is_depthwise = spatial_rank + 2, groups is None
    if weight is None or weight.rank != rank:
        raise ValueError(f"weight must have {rank} axes for {spatial_rank}-D convolution, got {weight}")
    checks.weights(weight, "weight", "fiuc")
    groups = max(channels, 1) if is_depthwise else checks.integer(groups, "groups")
    if channels % groups:
        raise ValueError(f"groups must divide the {channels} channels of x, got {groups}")
    letters = (
        leading + SPATIAL_LETTERS[:spatial_rank] if text is None else text.upper() if isinstance(text, str) else ""
    )
    order = "IM" if "M" in letters and leading == "OI" and groups == channels else leading
    if len(letters) != rank or len(set(letters)) != rank or set(letters) - set(SPATIAL_LETTERS) != set(order):
        raise ValueError(
            f"weight_format must name {rank} axes, in the manner of 'OIHW', 'HWIO' or, with a group for each channel, "
            f"'HWIM'; got {text!r}"
        )
    axes = (*map(letters.index, order), *(place for place, letter in enumerate(letters) if letter not in order))
    filters, inputs = weight.permute(axes), channels // groups if channels or not is_depthwise else 1
    if order == "OI" and (filters.shape[0] % groups or filters.shape[1] != inputs):
        raise ValueError(
            f"weight must have {f'a multiple of {groups} outputs, and ' * (groups > 1)}{inputs} on its input axis, "
            f"since x has {channels} channels{f' in {groups} groups' * (groups > 1)}; got {weight}"
        )
    if order != "OI" and filters.shape[0] != channels:
        raise ValueError(f"weight must have {channels} channels on axis I, as x has; got {weight}")
    if 0 in filters.shape[2:]:
        raise ValueError(f"weight must have at least one tap on each spatial axis, got {weight}")
    filters = filters.split(0, [groups, filters.shape[0] // groups])
    return filters if order == "OI" else filters.permute([0, 2, 1, *range(3, rank + 1)]), axes


def checked_arithmetic(
    x: Tensor, form: Format, filters: Tensor, bias: Tensor | None, activation: Any, quantization: Any, arrays: Any
) -> Arithmetic:
    outputs = math.prod(filters.shape[:2])
    if form.axes[1] is None and outputs != 1:
        raise ValueError(f"weight makes {outputs} channels, but data_format has no C axis to put them on")

    def per_channel(tensor: Tensor, name: str) -> Tensor:
        vector = checks.per_channel(tensor, name, outputs, shared=name != "bias", kinds=weight_kinds(x))
        assert vector
        return vector.permute([0, *[None] * form.spatial_rank])

    operands, depth = {"x": x, "weight": filters}, math.prod(filters.shape[2:])
    bias = bias and per_channel(bias, "bias")
    return Arithmetic.checked(operands, depth, bias, activation, quantization, arrays, per_channel)


CONV = Operator(("x", "weight", "bias", *PARAMETERS), check_conv)


@dataclass(frozen=True)
class Conv(Producer):
    x: Tensor
    form: Format
    filters: Tensor  # [G, O / G, I / G, *kernel]
    weight_axes: tuple[int, ...]
    axes: tuple[Axis, ...]
    arithmetic: Arithmetic

    def __str__(self) -> str:
        outputs = math.prod(self.filters.shape[:2])
        return f"{self.name} {describe_window(self.axes)} of {describe_data(self.x, self.form)} to {outputs} channels"

    @property
    def name(self) -> str:
        return "depthwise_conv" if self.filters.shape[2] == 1 else "conv"

    @property
    def sizes(self) -> list[int]:
        """The result's spatial sizes."""
        return [axis.out for axis in self.axes]

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        shape = (self.form.canonical(self.x).shape[0], math.prod(self.filters.shape[:2]), *self.sizes)
        return (self.form.result(self.x, shape, self.arithmetic.result),)

    @property
    def input_bytes(self) -> int:
        return self.x.nbytes + self.filters.nbytes

    @property
    def flops(self) -> float:
        """Winograd's form saves a third on each of up to two axes."""
        fits = sum((axis.kernel, axis.stride, axis.dilation) == (3, 1, 1) for axis in self.axes[-2:])
        batch, saving = self.form.canonical(self.x).shape[0], 1.5**fits if self.filters.shape[2] > 1 else 1
        return 2 * batch * self.filters.size * math.prod(axis.out for axis in self.axes) / saving

    def followed_by(self, tail: Any, operands: Sequence[Tensor], dtype: DType) -> Conv:
        views = [self.form.canonical(tensor.broadcast(self.outputs[0].shape)).unbroadcast() for tensor in operands]
        return replace(self, arithmetic=self.arithmetic.followed_by(tail, views, dtype))

    def rescaled(self, plan: Plan, formula: Any, operands: Sequence[Tensor], slope: int) -> Conv | None:
        (groups, outputs, *_), dtype, bias = self.filters.shape, self.x.dtype, self.arithmetic.bias
        is_linear = self.arithmetic.formula == (Biased(Activation()) if bias else Activation())
        vectors = [
            self.form.canonical(tensor.broadcast(self.outputs[0].shape)).unbroadcast() for tensor in operands[1:]
        ]
        if not (is_linear and plan.is_constant(self.filters, bias, *vectors)) or any(
            v.size != v.shape[1] for v in vectors
        ):
            return None
        shape = (groups * outputs, *[1] * self.form.spatial_rank)
        vectors = [vector.select(0, 0).broadcast(shape) for vector in vectors]
        slopes = vectors[slope - 1].split(0, [groups, outputs, 1])
        filters = maps.computed(
            plan, Typed(ScaleShift(), dtype.compute, dtype), dtype, self.filters.shape, self.filters, slopes
        )
        before = maps.converted(plan, bias, bias.layout, dtype) if bias else maps.computed(plan, maps.Fill(), dtype, [])
        arithmetic = Arithmetic.plain(dtype, maps.computed(plan, formula, dtype, shape, before, *vectors))
        return replace(self, filters=filters, arithmetic=arithmetic)

    def lower(self, plan: Plan, *outputs: Tensor) -> None:
        x, y = map(self.form.canonical, (self.x, *outputs))
        _, multiplier, inputs = self.filters.shape[:3]

        def slide(trial: Plan) -> None:
            build = functools.partial(lower_depthwise, self.filters.select(2, 0), self.axes, self.arithmetic)
            windows.choose_layout(trial, build, x, y)

        if inputs != 1 or not x.dtype.is_float:
            self._contract_in_place(x, y, plan)
        elif multiplier == 1:
            slide(plan)
        else:
            plan.choose([("as windows", slide), ("as products", functools.partial(self._contract_in_place, x, y))])

    def _contract_in_place(self, x: Tensor, y: Tensor, plan: Plan) -> None:
        last = Layout.channels_last(x.rank)
        target = maps.staged(plan, y, last) if y.blocks else y
        self._contract(plan, maps.converted(plan, x, last) if x.blocks else x, target)
        maps.deliver(plan, y, target)

    def _contract(self, plan: Plan, x: Tensor, y: Tensor) -> None:
        outputs = [y, *self.arithmetic.operands(plan, y.shape)]
        groups, spare = self.filters.shape[0], [None] * (5 - x.rank)

        def grouped(tensor: Tensor) -> Tensor:
            return tensor.split(1, [groups, tensor.shape[1] // groups]).permute(
                [1, 0, *spare, *range(3, x.rank + 1), 2]
            )

        for filters, targets, axes in self._parts(outputs):
            weight = filters.permute([0, 1, *spare, *range(3, x.rank + 1), 2])
            self.arithmetic.lower(
                plan, grouped(x), weight, list(map(grouped, targets)), [Axis(1, 1) for _ in spare] + axes
            )

    def _parts(self, outputs: list[Tensor]) -> Iterator[tuple[Tensor, list[Tensor], list[Axis]]]:
        """The plain convolutions that make up the result: each one's filters, outputs and windows."""
        yield self.filters, outputs, list(self.axes)

    def _cells(self, xp: Any, x: Any, place: int, axis: Axis, tap: int) -> Any:
        """For the reference: what each output takes from x through one tap."""
        return references.read(xp, x, place, axis.start(np.arange(axis.out)) + tap * axis.dilation, 0)

    def _grouped_weights(self, xp: Any, weight: Any) -> Any:
        return xp.reshape(weight, self.filters.shape)

    def reference(self, xp: Any, *arrays: Any) -> tuple[Any, ...]:
        x, weight, zero = self.arithmetic.factors(xp, arrays)
        x, (groups, outputs, inputs, *kernel) = self.form.canonical_array(xp, x), self.filters.shape
        weight = self._grouped_weights(xp, xp.permute_dims(weight, self.weight_axes))
        if not isinstance(zero, int):
            weight = weight - xp.reshape(
                xp.broadcast_to(zero, (groups * outputs,)), (groups, outputs, *[1] * (x.ndim - 1))
            )
        total = 0
        for taps in itertools.product(*map(range, kernel)):
            cells = x
            for place, (axis, tap) in enumerate(zip(self.axes, taps, strict=True), 2):
                cells = self._cells(xp, cells, place, axis, tap)
            total = total + weight[(..., *taps)] @ xp.reshape(
                cells, (x.shape[0], groups, inputs, math.prod(self.sizes))
            )
        y = self.arithmetic.finish(xp, xp.reshape(total, (x.shape[0], groups * outputs, *self.sizes)), arrays)
        return (self.form.callers_array(xp, y),)
