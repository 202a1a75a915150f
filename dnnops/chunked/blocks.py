"""Builds the Dask graph for one operator."""

from __future__ import annotations

import bisect
import functools
import itertools
import math
import operator as operators
import pickle
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any

import dask.array as da
import numpy as np
from dask.base import tokenize
from dask.highlevelgraph import HighLevelGraph
from dask.task_spec import Task, TaskRef

from dnnops.calls import clean_arrays
from dnnops.chunked.axes import Cuts, Labels, cuts_of, localised
from dnnops.dispatch import call
from dnnops.interop.arguments import described, is_array
from dnnops.ops.elementwise import eltwise
from dnnops.ops.movement import Concat
from dnnops.ops.reduce import REDUCE, Reduce
from dnnops.ops.reorder import reorder
from dnnops.planner.problem import Operator, Problem
from dnnops.planner.store import CAPACITY
from dnnops.planner.tensor import Tensor

# How the results for blocks combine, in the reductions that need not see a whole axis at once.
COMBINERS = {"mean": "sum", **{name: name for name in ("sum", "mul", "max", "min", "logsumexp")}}


def runner(operator: Operator, options: tuple[Any, ...], _: Sequence[Any]) -> Callable[[tuple[Any, ...]], Any]:
    return functools.partial(_run, operator, options)


def _run(operator: Operator, options: tuple[Any, ...], arrays: tuple[Any, ...]) -> Any:
    *inputs, out = clean_arrays(operator, arrays)
    if out is not None:
        raise TypeError("Dask arrays cannot be written in place: use the returned array, and `dask.array.store`")
    _, tensors = described(operator, inputs)
    problem = operator.check(*tensors, *options)
    if any(isinstance(tensor, Tensor) and tensor.blocks for tensor in (*tensors, *problem.outputs)):
        raise TypeError("a Dask array cannot be Blocked")
    if isinstance(problem, Concat):
        return da.concatenate(
            [da.asarray(array).astype(problem.outputs[0].dtype.name) for array in inputs], problem.axis
        )
    if (
        isinstance(problem, Reduce)
        and problem.statistic[0] in COMBINERS
        and any(inputs[0].numblocks[axis] > 1 for axis in problem.axes)
    ):
        return _in_a_tree(problem, inputs[0])
    results = _in_blocks(_Work(operator, options, tensors[0]), problem, cuts_of(problem, tensors), inputs)
    return results[0] if len(results) == 1 else tuple(results)


def _in_a_tree(problem: Reduce, x: da.Array) -> Any:
    name, sums = problem.statistic[0], problem.dtype if problem.statistic[0] in ("max", "min") else problem.sums
    # An empty chunk has no maximum.
    x = x.rechunk(tuple(tuple(filter(None, sizes)) or (0,) for sizes in x.chunks))
    part = functools.partial(_reduce_block, COMBINERS[name], sums.name)
    total = da.reduction(x, part, part, problem.axes, problem.keepdims, sums.name, meta=x._meta.astype(sums.name))
    if name == "mean":
        total = eltwise(total, "linear", 1 / math.prod(x.shape[axis] for axis in problem.axes))
    return total if sums is problem.dtype else reorder(total, dtype=problem.dtype.name)


def _reduce_block(algorithm: str, sums: str, block: Any, axis: Any, keepdims: bool) -> Any:
    return call(_serial(REDUCE, None, ()), (block.astype(sums, copy=False), None), (algorithm, axis, keepdims, 2, 0))


@dataclass(frozen=True)
class _Work:
    """What each task does."""

    operator: Operator
    options: tuple[Any, ...]
    whole: Tensor  # the first input

    def __call__(self, parts: dict[int, Any], *blocks: Any) -> Any:
        margins = {label: part for label, part in parts.items() if isinstance(part, slice)}
        windows = () if margins else tuple(parts.items())
        result = call(
            _serial(self.operator, self.whole.shape if windows else None, windows), (*blocks, None), self.options
        )
        return result[tuple(margins.get(axis, slice(None)) for axis in range(result.ndim))] if margins else result


@functools.lru_cache(maxsize=CAPACITY)
def _serial(operator: Operator, shape: tuple[int, ...] | None, windows: tuple[Any, ...]) -> Operator:
    """The operator on one thread, since Dask runs a task on each core. With `windows`, for a block of `shape`."""

    def check(x: Tensor, *rest: Any) -> Problem:
        return localised(operator.check(Tensor.dense(x.dtype, shape or ()), *rest), x, dict(windows))

    return replace(operator, check=check if windows else operator.check, is_serial=True)


def _chunked(array: Any, labels: Labels) -> da.Array:
    """With its whole axes in one chunk each, and the others made smaller if that makes the blocks too large."""
    array = da.asarray(array, name=False)
    whole = {axis: -1 for axis, label in enumerate(labels) if label is None and array.numblocks[axis] > 1}
    room = max(math.prod(array.chunksize), 1) / max(
        math.prod(array.shape[axis] if axis in whole else size for axis, size in enumerate(array.chunksize)), 1
    )
    sizes = {}
    for axis, label in enumerate(labels):
        if label is not None and room < 1 / 2:
            sizes[axis] = max(int(array.chunksize[axis] * room * 2), 1)
            room *= array.chunksize[axis] / sizes[axis]
    return array.rechunk(whole | sizes) if whole else array


def _in_blocks(work: _Work, problem: Problem, cuts: Cuts, inputs: list[Any]) -> list[da.Array]:
    labels = {
        slot: cuts.inputs.get(slot) or [None] * array.ndim for slot, array in enumerate(inputs) if is_array(array)
    }
    arrays = {slot: _chunked(inputs[slot], own) for slot, own in labels.items()}
    # A label is cut wherever any of its arrays is.
    ends: dict[int, set[int]] = {}
    for slot, own in labels.items():
        for label, chunks in zip(own, arrays[slot].chunks, strict=True):
            if label is not None:
                ends.setdefault(label, set()).update(itertools.accumulate(chunks))
    chunks = {label: tuple(np.diff([0, *sorted(cells - {0})]).tolist()) or (0,) for label, cells in ends.items()}
    arrays = {
        slot: arrays[slot].rechunk({axis: chunks[label] for axis, label in enumerate(own) if label is not None})
        for slot, own in labels.items()
    }
    parts = {}
    for label, window in cuts.windows.items():
        size = problem.outputs[0].shape[label]
        starts = sorted(
            {
                0,
                *(
                    output
                    for cell in ends[label]
                    if 0 < (output := window.output_at(cell)) < size and cell < max(ends[label])
                ),
            }
        )
        ranges = list(itertools.pairwise([*starts, size]))
        excerpts = [window.excerpt(*bounds) for bounds in ranges]
        arrays[0] = _with_halos(arrays[0], label, [excerpt[:2] for excerpt in excerpts])
        chunks[label], parts[label] = tuple(high - low for low, high in ranges), [excerpt[2] for excerpt in excerpts]

    snapshots = {slot: array for slot, array in enumerate(inputs) if array is not None and slot not in arrays}
    token = tokenize(pickle.dumps((work, snapshots)), *(array.name for array in arrays.values()))
    name = f"{problem.label.replace(' ', '_')}-{token}"
    names = [name] if len(problem.outputs) == 1 else [f"result{place}-{token}" for place in range(len(problem.outputs))]
    layer: dict[Any, Any] = {}
    for position in itertools.product(*(range(len(sizes)) for sizes in chunks.values())):
        at = dict(zip(chunks, position, strict=True))

        def key(name: str, own: Labels) -> tuple[Any, ...]:
            return name, *(at.get(label, 0) for label in own)  # type: ignore[arg-type]

        blocks = [
            TaskRef(key(arrays[slot].name, labels[slot])) if slot in arrays else snapshots.get(slot)
            for slot in range(len(inputs))
        ]
        own_key = key(name, cuts.outputs[0])
        layer[own_key] = Task(
            own_key, functools.partial(work, {label: own[at[label]] for label, own in parts.items()}), *blocks
        )
        for place, (output, own) in enumerate(zip(names, cuts.outputs, strict=True)) if len(names) > 1 else ():
            layer[key(output, own)] = Task(key(output, own), operators.getitem, TaskRef(own_key), place)
    results = []
    for output, own, tensor in zip(names, cuts.outputs, problem.outputs, strict=True):
        graph = HighLevelGraph.from_collections(output, layer, list(arrays.values()))
        sizes = [chunks.get(label, (size,)) for label, size in zip(own, tensor.shape, strict=True)]  # type: ignore[arg-type]
        results.append(
            da.Array(graph, output, sizes, meta=da.utils.meta_from_array(arrays[0], tensor.rank, tensor.dtype.name))
        )
    return results


def _with_halos(x: da.Array, axis: int, ranges: Sequence[tuple[int, int]]) -> da.Array:
    """`x` with a chunk for each of these `ranges` along `axis`. They may overlap, and span any number of its chunks."""
    edges = [0, *itertools.accumulate(x.chunks[axis])]
    if list(ranges) == list(itertools.pairwise(edges)):
        return x
    name, layer = f"halo-{tokenize(x.name, axis, ranges)}", {}
    for place, (first, stop) in enumerate(ranges):
        sources = range(bisect.bisect_right(edges, first) - 1, bisect.bisect_left(edges, stop))
        for index in itertools.product(
            *(range(count) if other != axis else [place] for other, count in enumerate(x.numblocks))
        ):
            pieces = []
            for source in sources:
                # A thin piece is cut in a task of its own, so that only it has to move between workers.
                cells = (*[slice(None)] * axis, slice(max(first - edges[source], 0), stop - edges[source]))
                key, block = (
                    (f"piece-{name}", source, *index),
                    TaskRef((x.name, *index[:axis], source, *index[axis + 1 :])),
                )
                layer[key] = Task(key, functools.partial(_piece, cells), block)
                pieces.append(TaskRef(key))
            layer[name, *index] = Task((name, *index), functools.partial(_joined, axis), *pieces)
    chunks = (*x.chunks[:axis], tuple(stop - first for first, stop in ranges), *x.chunks[axis + 1 :])
    return da.Array(HighLevelGraph.from_collections(name, layer, [x]), name, chunks, meta=x._meta)


def _piece(cells: tuple[slice, ...], block: Any) -> Any:
    piece = block[cells]
    return piece.copy() if 2 * piece.size < block.size else piece  # a view would keep the whole block alive


def _joined(axis: int, *pieces: Any) -> Any:
    return pieces[0] if len(pieces) == 1 else np.concatenate(pieces, axis)
