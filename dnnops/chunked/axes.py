"""Which axes of a problem can be cut into blocks, and which input cells a block of a spatial axis needs."""

from __future__ import annotations

import functools
from collections.abc import Mapping, Sequence
from dataclasses import replace
from types import MappingProxyType
from typing import Any, NamedTuple

from dnnops.kernels.geometry import Axis
from dnnops.kernels.reducers import IndexedMaximum
from dnnops.kernels.sampling import Excerpt
from dnnops.ops.attention import Attention
from dnnops.ops.conv import Conv
from dnnops.ops.conv_transpose import ConvTranspose
from dnnops.ops.depthwise import Depthwise
from dnnops.ops.elementwise import Mapped
from dnnops.ops.lrn import Lrn
from dnnops.ops.lstm import Lstm
from dnnops.ops.matmul import Matmul
from dnnops.ops.movement import Coordinates, Shuffle
from dnnops.ops.norms import Rescale
from dnnops.ops.pool import Pool
from dnnops.ops.quantize import Convert
from dnnops.ops.reduce import Normalise, Reduce
from dnnops.ops.reorder import Reorder
from dnnops.ops.resize import Resize
from dnnops.planner.layout import ceil_div
from dnnops.planner.problem import Problem
from dnnops.planner.tensor import Tensor

Labels = Sequence[int | None]  # for each axis. Axes with one label are cut alike, and None stays whole
Windows = Mapping[int, Any]
NO_WINDOWS: Windows = MappingProxyType({})


class Cuts(NamedTuple):
    """`inputs` is by slot, and an input that is not there stays whole. `windows` has the labels that need a halo."""

    inputs: Mapping[int, Labels]
    outputs: Sequence[Labels]
    windows: Windows = NO_WINDOWS


def _all_but(rank: int, whole: Sequence[int | None] = ()) -> list[int | None]:
    return [None if axis in whole else axis for axis in range(rank)]


def _aligned(labels: Labels, tensor: Tensor) -> Labels:
    """For a tensor that broadcasts against one with these labels."""
    return [
        None if size == 1 else label
        for label, size in zip(labels[len(labels) - tensor.rank :], tensor.shape, strict=True)
    ]


def _varying(tensors: Sequence[Tensor]) -> list[int]:
    return [axis for tensor in tensors for axis, size in enumerate(tensor.shape) if size > 1]


def _like_x(problem: Any, whole: Sequence[int | None] = (), windows: Windows = NO_WINDOWS) -> Cuts:
    labels = _all_but(problem.x.rank, whole)
    return Cuts({0: labels}, [labels] * len(problem.outputs), windows)


@functools.singledispatch
def cuts_of(problem: Problem, inputs: Sequence[Any]) -> Cuts:
    raise NotImplementedError(f"dnnops cannot run {problem} on Dask arrays")


@cuts_of.register
def _(problem: Mapped, inputs: Sequence[Any]) -> Cuts:
    labels = range(len(problem.shape))
    return Cuts(
        {tensor.slot: _aligned(labels, tensor) for tensor in problem.inputs}, [_aligned(labels, problem.outputs[0])]
    )


@cuts_of.register
def _(problem: Reorder, inputs: Sequence[Any]) -> Cuts:
    return _like_x(problem)


@cuts_of.register
def _(problem: Shuffle | Coordinates, inputs: Sequence[Any]) -> Cuts:
    return _like_x(problem, [problem.axis])


@cuts_of.register
def _(problem: Depthwise, inputs: Sequence[Any]) -> Cuts:
    return _like_x(problem, [problem.form.axes[1]])


@cuts_of.register
def _(problem: Rescale, inputs: Sequence[Any]) -> Cuts:
    return _like_x(problem, _varying(problem.stats))


@cuts_of.register
def _(problem: Convert, inputs: Sequence[Any]) -> Cuts:
    if problem.group is None:
        return _like_x(problem, _varying(problem.parameters))
    labels = _all_but(problem.x.rank, [problem.axis])
    return Cuts({tensor.slot: labels for tensor in (problem.x, *problem.parameters) if tensor.size > 1}, [labels])


@cuts_of.register
def _(problem: Reduce, inputs: Sequence[Any]) -> Cuts:
    labels = _all_but(problem.x.rank, problem.axes)
    return Cuts({0: labels}, [labels if problem.keepdims else [label for label in labels if label is not None]])


@cuts_of.register
def _(problem: Normalise, inputs: Sequence[Any]) -> Cuts:
    """A kept axis that has weights, or that was split into groups, stays whole too."""
    split = problem.split
    rows = _all_but(problem.rows.rank, [*problem.axes, *_varying(problem.operands), split])
    labels = [label for axis, label in enumerate(rows) if split is None or axis != split + 1]
    kept = [label for axis, label in enumerate(rows) if axis not in problem.axes]
    return Cuts({0: labels}, [labels, kept, kept][: len(problem.outputs)])


def _spatial(problem: Any, windows: Sequence[Any], *, mixes_channels: bool) -> Cuts:
    places = problem.form.axes[2:]
    whole = [place for place, window in zip(places, windows, strict=True) if window is None]
    sliding = {place: window for place, window in zip(places, windows, strict=True) if window is not None}
    return _like_x(problem, whole + [problem.form.axes[1]] * mixes_channels, sliding)


@cuts_of.register
def _(problem: Pool, inputs: Sequence[Any]) -> Cuts:
    is_whole = isinstance(problem.reducer, IndexedMaximum)  # indices count from the start of a plane
    return _spatial(
        problem, [None if is_whole or axis.adaptive else Sliding(axis) for axis in problem.axes], mixes_channels=False
    )


@cuts_of.register
def _(problem: Conv, inputs: Sequence[Any]) -> Cuts:
    kind = Spreading if isinstance(problem, ConvTranspose) else Sliding
    return _spatial(problem, list(map(kind, problem.axes)), mixes_channels=True)


@cuts_of.register
def _(problem: Resize, inputs: Sequence[Any]) -> Cuts:
    return _spatial(problem, list(map(Sampled, problem.axes.values())), mixes_channels=False)


@cuts_of.register
def _(problem: Lrn, inputs: Sequence[Any]) -> Cuts:
    return _like_x(problem, (), {problem.form.axes[place]: Margin(axis) for place, axis in problem.axes.items()})  # type: ignore[misc]


@cuts_of.register
def _(problem: Matmul, inputs: Sequence[Any]) -> Cuts:
    (a, b, bias, *quantization), (*batch, rows, last) = inputs, range(len(problem.matrices))
    columns = None if any(quantization) else last
    sides = [*batch, rows, None], [*batch, None, columns]
    sides = [[*side[:-2], *side[-2:][:: -1 if flip else 1]] for side, flip in zip(sides, problem.flips, strict=True)]  # type: ignore[assignment]
    labels = _aligned([*batch, *[rows] * (a.rank > 1), *[columns] * (b.rank > 1)], problem.outputs[0])
    operands = {x.slot: _aligned(side, x) for x, side in zip((a, b), sides, strict=True) if x.rank > 1}
    return Cuts(operands | ({2: _aligned(labels, bias)} if bias else {}), [labels])


@cuts_of.register
def _(problem: Attention, inputs: Sequence[Any]) -> Cuts:
    rank = len(problem.batch)
    heads = _all_but(rank, [rank - 1] * (problem.sharers > 1))
    labels = _aligned([*heads, rank if problem.scoring.lead is None else None, None], problem.outputs[0])
    sides = labels, [*heads, None, None], [*heads, None, None], labels
    return Cuts({x.slot: _aligned(side, x) for x, side in zip(inputs, sides, strict=True) if x}, [labels])


@cuts_of.register
def _(problem: Lstm, inputs: Sequence[Any]) -> Cuts:
    x, state = (
        [0 if axis == axes[1] else None for axis in range(3 - axes.count(None))]
        for axes in (problem.axes, problem.state_axes)
    )
    return Cuts({0: x, 1: state, 2: state, 3: [0] * (problem.axes[1] is not None)}, [x, state, state])


class Sliding(NamedTuple):
    """Each kind of window says where a block of outputs begins, which inputs it needs, and its own part of the axis."""

    axis: Axis

    def output_at(self, cell: int) -> int:
        output = ceil_div(cell + self.axis.before, self.axis.stride)
        return output if self.axis.start(output) < self.axis.size else 0  # a block needs some cell of its own

    def excerpt(self, low: int, high: int) -> tuple[int, int, Any]:
        axis, first = self.axis, max(self.axis.start(low), 0)
        stop = min(max(axis.start(high - 1) + axis.extent, first + 1), axis.size)
        after = axis.after if stop == axis.size else 0
        return (
            first,
            stop,
            axis._replace(size=stop - first, out=high - low, before=first - axis.start(low), after=after),
        )


class Spreading(NamedTuple):
    axis: Axis

    def output_at(self, cell: int) -> int:
        return self.axis.start(cell)

    def excerpt(self, low: int, high: int) -> tuple[int, int, Any]:
        axis = self.axis
        first = min(max(ceil_div(low + axis.before - axis.extent + 1, axis.stride), 0), axis.out - 1)
        stop = min(max((high - 1 + axis.before) // axis.stride, first) + 1, axis.out)
        return first, stop, axis._replace(size=high - low, out=stop - first, before=low - axis.start(first))


class Sampled(NamedTuple):
    axis: Any

    def output_at(self, cell: int) -> int:
        return cell * self.axis.out // self.axis.size

    def excerpt(self, low: int, high: int) -> tuple[int, int, Any]:
        part = Excerpt(self.axis, low, high)
        return part.first, part.first + part.size, part


class Margin(NamedTuple):
    """The operator runs on the block with its halo, and the halo's results are dropped."""

    axis: Axis

    def output_at(self, cell: int) -> int:
        return cell

    def excerpt(self, low: int, high: int) -> tuple[int, int, Any]:
        first = max(low - self.axis.before, 0)
        return first, min(high + self.axis.after, self.axis.size), slice(low - first, high - first)


def localised(problem: Any, x: Tensor, parts: Windows) -> Problem:
    """The whole array's problem, for the block `x` and the `parts` of its windows."""
    places = problem.form.axes
    if isinstance(problem.axes, dict):
        return replace(
            problem, x=x, axes={place: parts.get(places[place], axis) for place, axis in problem.axes.items()}
        )
    return replace(
        problem, x=x, axes=tuple(parts.get(place, axis) for place, axis in zip(places[2:], problem.axes, strict=True))
    )
