"""NumPy arrays, and everything that NumPy can turn into one."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import numpy as np

from dnnops.interop.host_memory import LEAST_RECYCLED_BYTES, LINE_BYTES, data_address, recycled_bytes
from dnnops.interop.library import HOST, Device, Library
from dnnops.planner import dtypes
from dnnops.planner.dtypes import DType
from dnnops.planner.layout import Layout
from dnnops.planner.tensor import Tensor

LEAST_ALIGNED_BYTES = 64 << 10  # NumPy aligns to 16 bytes, so every vector store would touch two cache lines


def describe_strided(array: Any, skew: int = 0) -> Tensor:
    """For NumPy and CuPy, whose strides are in bytes."""
    size = max(array.itemsize, 1)
    return Tensor(dtypes.named(array.dtype.name), array.shape, tuple(step // size for step in array.strides), skew=skew)


def is_ordinary(array: Any) -> bool:
    """Whether its bytes are in this machine's order, and its strides are whole elements."""
    steps = [step for step, size in zip(array.strides, array.shape, strict=True) if size > 1]
    return array.dtype.isnative and not any(step % max(array.itemsize, 1) for step in steps)


def ordered_allocator(empty: Callable[..., Any], dtype: Any, shape: Sequence[int], order: Sequence[int]) -> Any:
    stored, axes = tuple(shape[axis] for axis in order), tuple(np.argsort(order).tolist())
    if list(order) == sorted(order):
        return functools.partial(empty, stored, dtype)
    return lambda: empty(stored, dtype).transpose(axes)


class NumpyArrays(Library):
    signature: Any = attrgetter("dtype", "shape", "strides")
    address = staticmethod(data_address)

    def describe(self, array: np.ndarray) -> Tensor:
        return describe_strided(array)

    def device(self, array: Any) -> Device:
        return HOST

    def clean(self, array: np.ndarray, name: str) -> np.ndarray:
        return array if is_ordinary(array) else array.astype(array.dtype.newbyteorder("="))

    def allocator(self, dtype: DType, shape: Sequence[int], order: Sequence[int], device: Device) -> Callable[[], Any]:
        kind, size = np.dtype(dtype.name), math.prod(shape) * dtype.size
        if size < LEAST_ALIGNED_BYTES:
            return ordered_allocator(np.empty, kind, shape, order)
        strides = [stride * dtype.size for stride in Layout(tuple(order)).strides(tuple(shape))]
        if size >= LEAST_RECYCLED_BYTES:
            return lambda: np.ndarray(shape, kind, recycled_bytes(size), 0, strides)

        def allocate_aligned() -> np.ndarray:
            buffer = np.empty(size + LINE_BYTES, np.uint8)
            return np.ndarray(shape, kind, buffer, -data_address(buffer) % LINE_BYTES, strides)

        return allocate_aligned

    def begin_write(self, array: np.ndarray, name: str) -> None:
        if not array.flags.writeable:
            raise ValueError(f"{name} must be writable, got a read-only array")

    def from_numpy(self, values: np.ndarray, like: Any) -> np.ndarray:
        return values


class ArrayLikes(NumpyArrays):
    """Lists, scalars, masked arrays and objects with `__array__`. None of them reaches a kernel as it is."""

    def signature(self, array: Any) -> Any:
        return type(array)

    def begin_write(self, array: Any, name: str) -> None:
        raise TypeError(f"{name} must be an array that can be written in place, got a {type(array).__name__}")

    def clean(self, array: Any, name: str) -> np.ndarray:
        if isinstance(array, np.ma.MaskedArray):
            raise TypeError(f"{name} is a masked array, and its mask would be lost: pass {name}.filled(value)")
        try:
            return super().clean(np.asarray(array), name)
        except ValueError as error:
            raise ValueError(f"{name} must be an array, got a {type(array).__name__}: {error}") from None
