"""JAX arrays. They are immutable and have no current stream, so XLA owns the buffers and calls the plan."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np
from jax.experimental.buffer_callback import buffer_callback

from dnnops.interop.host_memory import data_address
from dnnops.interop.library import HOST, TRACED, Device, Library
from dnnops.planner import dtypes
from dnnops.planner.dtypes import DType
from dnnops.planner.tensor import Tensor

NARROWED = {dtypes.float64: dtypes.float32, dtypes.int64: dtypes.int32, dtypes.uint64: dtypes.uint32}


class JaxArrays(Library):
    has_strides = False
    tracker = "dnnops.gradients.jax_adapter"

    def signature(self, array: Any) -> Any:
        place = TRACED if isinstance(array, jax.core.Tracer) else array.sharding
        return array.dtype, array.shape, place, self.result_type(dtypes.int64)

    def describe(self, array: Any) -> Tensor:
        return Tensor.dense(dtypes.named(array.dtype.name), array.shape)

    def device(self, array: Any) -> Device:
        if isinstance(array, jax.core.Tracer):
            return TRACED
        place, *others = array.devices()
        if others:
            return Device(f"{1 + len(others)} {place.platform} devices")
        if place.platform == "cpu":
            return HOST
        is_cuda = "cuda" in place.client.platform_version
        return Device("cuda", place.local_hardware_id) if is_cuda else Device(str(place))

    def tracks(self, array: Any) -> bool:
        """A trace does not say which of several GPUs it is for, so there JAX traces the operator's reference."""
        if not isinstance(array, jax.core.Tracer):
            return False
        first, *others = jax.local_devices()
        return first.platform == "cpu" or (not others and "cuda" in first.client.platform_version)

    def ones(self, dtype: DType, rank: int) -> Any:
        return jax.numpy.ones([1] * rank, dtype.name)

    def wait(self, result: Any) -> None:
        jax.block_until_ready(result)

    def result_type(self, dtype: DType) -> DType:
        return dtype if jax.config.read("jax_enable_x64") else NARROWED.get(dtype, dtype)

    def begin_write(self, array: Any, name: str) -> None:
        raise TypeError(f"{name} cannot be a JAX array, since those are immutable: use the returned array")

    def from_numpy(self, values: np.ndarray, like: Any) -> Any:
        if isinstance(like, jax.core.Tracer) or len(like.devices()) > 1:
            return jax.numpy.asarray(values)
        return jax.device_put(values, *like.devices())

    def staged_call(  # type: ignore[override]
        self, device: Device, results: Sequence[tuple[DType, Sequence[int]]], run: Callable[..., None]
    ) -> Callable[..., Sequence[Any]]:
        """A function from input arrays, or None, to `results`. It has XLA call run(addresses, stream)."""

        def address(buffer: Any) -> int:
            if buffer is None:
                return 0
            return data_address(np.asarray(buffer)) if device == HOST else buffer.__cuda_array_interface__["data"][0]

        def callback(context: Any, outputs: Sequence[Any], *inputs: Any) -> None:
            run([address(buffer) for buffer in (*inputs, *outputs)], 0 if device == HOST else context.stream)

        shapes = [jax.ShapeDtypeStruct(tuple(shape), np.dtype(dtype.name)) for dtype, shape in results]
        return jax.jit(buffer_callback(callback, shapes, vmap_method="sequential"))
