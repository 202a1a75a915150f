"""CuPy arrays."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from operator import attrgetter
from typing import Any

import cupy
import numpy as np

from dnnops.interop.library import Device, Library
from dnnops.interop.numpy_arrays import describe_strided, is_ordinary, ordered_allocator
from dnnops.planner.dtypes import DType
from dnnops.planner.tensor import ALIGNMENT, Tensor


class CupyArrays(Library):
    address: Any = attrgetter("data.ptr")

    def signature(self, array: cupy.ndarray) -> Any:
        memory = array.data
        return array.dtype, array.shape, array.strides, memory.device_id, memory.ptr % ALIGNMENT

    def describe(self, array: cupy.ndarray) -> Tensor:
        return describe_strided(array, array.data.ptr % ALIGNMENT)

    def device(self, array: cupy.ndarray) -> Device:
        return Device("rocm") if cupy.cuda.runtime.is_hip else Device("cuda", array.device.id)

    def clean(self, array: cupy.ndarray, name: str) -> cupy.ndarray:
        if is_ordinary(array) and array.data.ptr % array.itemsize == 0:
            return array
        with array.device:  # a GPU cannot load an unaligned element, so copy its bytes
            pieces = cupy.ndarray((*array.shape, array.itemsize), np.uint8, array.data, (*array.strides, 1))
            pieces = pieces if array.dtype.isnative else pieces[..., ::-1]
            return pieces.copy().view(array.dtype.newbyteorder("="))[..., 0]

    def allocator(self, dtype: DType, shape: Sequence[int], order: Sequence[int], device: Device) -> Callable[[], Any]:
        allocate = ordered_allocator(cupy.ndarray, np.dtype(dtype.name), shape, order)
        if cupy.cuda.runtime.getDeviceCount() == 1:
            return allocate

        def allocate_there() -> cupy.ndarray:
            with cupy.cuda.Device(device.number):
                return allocate()

        return allocate_there

    def stream(self, device: Device) -> Callable[[], int]:
        current, number = cupy.cuda.get_current_stream, device.number
        return lambda: current(number).ptr

    def to_numpy(self, array: cupy.ndarray) -> np.ndarray:
        return array.get()

    def from_numpy(self, values: np.ndarray, like: Any) -> cupy.ndarray:
        with like.device:
            return cupy.asarray(values)
