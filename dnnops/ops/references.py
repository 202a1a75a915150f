"""Pieces that the operators' array-API references share."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any

import numpy as np

from dnnops.kernels.formulas import widened
from dnnops.kernels.geometry import Axis
from dnnops.planner.dtypes import DType


def beside(xp: Any, values: Any, like: Any) -> Any:
    from array_api_compat import device

    return xp.asarray(values, device=device(like))


def cast(xp: Any, array: Any, dtype: DType) -> Any:
    return widened(xp, array, dtype)


def weights(xp: Any, array: Any, like: Any, dtype: DType) -> Any:
    """`array` as kernels see weights: beside `like`, rounded to its type `dtype`, and widened."""
    return cast(xp, xp.astype(beside(xp, array, like), like.dtype), dtype.compute)


def along(xp: Any, values: np.ndarray, like: Any, place: int) -> Any:
    """A host vector as an array that broadcasts along axis `place` of `like`."""
    return beside(xp, values.reshape([-1 if axis == place else 1 for axis in range(like.ndim)]), like)


def read(xp: Any, x: Any, place: int, cells: np.ndarray, fill: Any) -> Any:
    """`x` at these `cells` of axis `place`. One outside the axis reads as `fill`."""
    size = x.shape[place]
    inside = (cells >= 0) & (cells < size)
    return xp.where(along(xp, inside, x, place), xp.take(x, beside(xp, cells * inside, x), axis=place), fill)


def real_taps(axis: Axis) -> Iterator[np.ndarray]:
    """Each window's first real cell, then each window's second, and so on. A window with no more gives -1."""
    first, count = np.array([axis.span(index) for index in range(axis.out)], np.int64).reshape(-1, 2).T
    for tap in range(count.max(initial=1)):
        yield np.where(tap < count, first + tap * axis.dilation, -1)


def window_sum(xp: Any, x: Any, place: int, axis: Axis) -> Any:
    return sum(read(xp, x, place, cells, 0) for cells in real_taps(axis))
