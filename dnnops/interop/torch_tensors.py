"""PyTorch tensors."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from dnnops.interop import openmp
from dnnops.interop.host_memory import LEAST_RECYCLED_BYTES, recycled_bytes
from dnnops.interop.library import HOST, Device, Library
from dnnops.planner import dtypes
from dnnops.planner.dtypes import DType
from dnnops.planner.layout import Layout
from dnnops.planner.tensor import ALIGNMENT, Tensor

MOST_SIZES, MOST_GUARDS = 1024, 12
_guards: dict[int, tuple[Any, ...]] = {}  # by the number of cells


def _is_transformed(array: torch.Tensor) -> bool:
    return torch._C._functorch.is_functorch_wrapped_tensor(array) or torch._is_functional_tensor(array)


def _new_guard(array: torch.Tensor) -> tuple[Any, ...]:
    """torch.compile's check of a tensor's class, device, dtype, sizes, strides, flags and need for gradients."""
    flags = array.layout, array.is_neg(), array.is_conj(), array._is_zerotensor(), _is_transformed(array)
    name = repr((array.device, array.dtype, array.shape, array.stride(), flags))
    guard = torch._C._dynamo.guards.TensorGuards(array, dynamic_dims_sizes=None, dynamic_dims_strides=None)
    if len(_guards) >= MOST_SIZES:
        _guards.clear()
    known = guard.check, name, array.requires_grad, array.is_cuda
    _guards[array.numel()] = (*_guards.get(array.numel(), ())[1 - MOST_GUARDS :], known)
    return known


class TorchTensors(Library):
    tracker = "dnnops.gradients.torch_adapter"
    address = staticmethod(torch.Tensor.data_ptr)

    def signature(self, array: torch.Tensor) -> Any:
        """Reading a tensor's properties one by one takes longer than a small kernel. A guard compares them at once."""
        for known in () if array.is_nested else _guards.get(array.numel(), ()):  # a guard aborts on a nested tensor
            if known[0](array):
                break
        else:
            known = _new_guard(array)
        _, name, is_differentiable, is_cuda = known
        if is_differentiable and torch.is_grad_enabled():
            name = name, "tracked"
        return (name, array.data_ptr() % ALIGNMENT) if is_cuda else name

    def describe(self, array: torch.Tensor) -> Tensor:
        dtype = dtypes.named(str(array.dtype).removeprefix("torch."))
        skew = array.data_ptr() % ALIGNMENT if self.device(array).kind == "cuda" else 0
        return Tensor(dtype, tuple(array.shape), array.stride(), skew=skew)

    def device(self, array: torch.Tensor) -> Device:
        if array.is_cuda and torch.version.hip is None:
            return Device("cuda", array.get_device())
        return HOST if array.is_cpu else Device(str(array.device))

    def clean(self, array: torch.Tensor, name: str) -> torch.Tensor:
        if array.layout is not torch.strided or array.is_nested:
            raise TypeError(f"{name} must be a dense tensor, got a {'nested' if array.is_nested else array.layout} one")
        if _is_transformed(array):
            raise TypeError(f"{name} has no memory of its own inside a torch.func transform: use torch.autograd")
        if array._is_zerotensor():  # autograd makes these, and they have no memory either
            return torch.zeros(array.shape, dtype=array.dtype, device=array.device)
        return array.resolve_conj().resolve_neg()

    def tracks(self, array: torch.Tensor) -> bool:
        """On any other device PyTorch differentiates the operator's reference."""
        return array.requires_grad and torch.is_grad_enabled() and self.device(array).has_kernels

    def detached(self, array: torch.Tensor) -> torch.Tensor:
        return array.detach()

    def ones(self, dtype: DType, rank: int) -> torch.Tensor:
        return torch.ones([1] * rank, dtype=getattr(torch, dtype.name), device="cpu")

    def allocator(self, dtype: DType, shape: Sequence[int], order: Sequence[int], device: Device) -> Callable[[], Any]:
        strides, kind = Layout(tuple(order)).strides(tuple(shape)), getattr(torch, dtype.name)
        size = math.prod(shape) * dtype.size
        if device == HOST and size >= LEAST_RECYCLED_BYTES:
            empty = functools.partial(torch.empty, 0, dtype=kind, device="cpu")
            return lambda: empty().set_(torch.from_numpy(recycled_bytes(size)).untyped_storage(), 0, shape, strides)
        if device == HOST or torch.cuda.device_count() == 1:
            # torch.compile's generated code allocates with these. They skip the dispatcher, and take a third as long.
            return functools.partial(
                getattr(torch._C._dynamo.guards, f"_empty_strided_{device.kind}"), tuple(shape), strides, kind
            )
        return functools.partial(torch.empty_strided, shape, strides, dtype=kind, device=torch.device(str(device)))

    def stream(self, device: Device) -> Callable[[], int]:
        if device == HOST:
            return (openmp.thread_pool(torch._C.__file__) if torch.backends.openmp.is_available() else 0).__int__
        # Triton launches through this function too. The public one builds a Python object, at ten times the cost.
        return functools.partial(torch._C._cuda_getCurrentRawStream, device.number)

    def begin_write(self, array: torch.Tensor, name: str) -> None:
        torch.autograd.graph.increment_version(array)

    def to_numpy(self, array: torch.Tensor) -> np.ndarray:
        return (array.float() if array.dtype is torch.bfloat16 else array).numpy(force=True)

    def from_numpy(self, values: np.ndarray, like: Any) -> torch.Tensor:
        return torch.tensor(values, device="cpu").to(like.device, non_blocking=True)


class WrapperTensors(TorchTensors):
    """Subclasses that intercept PyTorch's kernels, such as fake and distributed tensors, own no memory."""

    def signature(self, array: torch.Tensor) -> Any:
        return type(array), array.dtype, array.shape, array.device, array.requires_grad and torch.is_grad_enabled()

    def device(self, array: torch.Tensor) -> Device:
        return Device(type(array).__name__)


def library_for(kind: type[torch.Tensor]) -> Library:
    return TorchTensors() if kind.__torch_dispatch__ is torch.Tensor.__torch_dispatch__ else WrapperTensors()
