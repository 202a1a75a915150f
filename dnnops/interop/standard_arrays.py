"""Arrays of any other array-API library. Those in host memory are read through DLPack."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from array_api_compat import array_namespace

from dnnops.interop.host_memory import data_address
from dnnops.interop.library import HOST, Device, Library
from dnnops.interop.numpy_arrays import NumpyArrays
from dnnops.planner import dtypes
from dnnops.planner.dtypes import DType
from dnnops.planner.tensor import Tensor

DLPACK_CPU = 1
_numpy = NumpyArrays()


def _view(array: Any) -> np.ndarray:
    return np.from_dlpack(array, copy=False)


class StandardArrays(Library):
    def __init__(self, example: Any) -> None:
        self.xp = array_namespace(example)
        self.export = getattr(self.xp, "from_dlpack", None)
        self._default_device = self.xp.empty(0).device

    def signature(self, array: Any) -> Any:
        place = self.device(array)
        return type(array), _numpy.signature(_view(array)) if place is HOST else (place, self.describe(array))

    def describe(self, array: Any) -> Tensor:
        if self.device(array) == HOST:
            return _numpy.describe(_view(array))
        if not all(isinstance(size, int) for size in array.shape):
            raise ValueError(f"every size of an array must be known, got shape {array.shape}")
        return Tensor.dense(dtypes.named(str(array.dtype).rpartition(".")[2]), array.shape)

    def device(self, array: Any) -> Device:
        in_host_memory = hasattr(array, "__dlpack_device__") and array.__dlpack_device__()[0] == DLPACK_CPU
        # Results come back on the library's default device, so kernels serve that one alone.
        if in_host_memory and array.device == self._default_device:
            return HOST
        return Device(f"{self.xp.__name__} device {array.device}")

    def ones(self, dtype: DType, rank: int) -> Any:
        return self.xp.ones((1,) * rank, dtype=getattr(self.xp, dtype.name))

    def address(self, array: Any) -> int:
        return data_address(_view(array))

    def allocator(self, dtype: DType, shape: Sequence[int], order: Sequence[int], device: Device) -> Callable[[], Any]:
        return _numpy.allocator(dtype, shape, order, HOST)

    def allocated_address(self) -> Callable[[Any], int]:
        return data_address

    def begin_write(self, array: Any, name: str) -> None:
        _numpy.begin_write(_view(array), name)

    def to_numpy(self, array: Any) -> np.ndarray:
        return np.from_dlpack(array, device="cpu") if hasattr(array, "__dlpack__") else np.asarray(array)

    def from_numpy(self, values: np.ndarray, like: Any) -> Any:
        return self.xp.asarray(values, device=like.device)
