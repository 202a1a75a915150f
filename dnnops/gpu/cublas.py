"""Plain matrix products, through cuBLAS."""

from __future__ import annotations

import ctypes
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dnnops.gpu.schedule import CYCLES_PER_US, Gpu
from dnnops.planner import dtypes
from dnnops.planner.plan import Plan
from dnnops.planner.tensor import Tensor

WORKSPACE_BYTES = 1 << 20
CALL_US = 11.0
FLOPS_PER_CYCLE = {8: 180, 4: 190, 2: 2800}  # that a multiprocessor reaches, by the size of an element
DATA_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}  # cudaDataType
COMPUTE_TYPES = {dtypes.float32: 68, dtypes.float64: 70}  # CUBLAS_COMPUTE_32F, which is not TF32, and _64F
PLAIN, TRANSPOSED, DEFAULT_ALGORITHM = 0, 1, -1


class Product(NamedTuple):
    """A step's schedule: out [M, N] = left [M, K] @ right [N, K].T, each with contiguous rows."""

    out: Tensor
    left: Tensor
    right: Tensor
    workspace: Tensor


def multiply(plan: Plan, gpu: Gpu, out: Tensor, left: Tensor, right: Tensor) -> None:
    with plan.scope():
        product = Product(out, left, right, plan.scratch(dtypes.uint8, [WORKSPACE_BYTES]))
    flops = 2 * max(out.shape[0], 32) * right.size
    compute = flops / (FLOPS_PER_CYCLE[left.dtype.size] * gpu.processors * CYCLES_PER_US)
    plan.launch(multiply, schedule=product, cost=max(CALL_US, 4 + compute + out.nbytes / gpu.bytes_per_us))


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublas").abs_path)


def _check(status: int) -> None:
    if status:
        raise (MemoryError if status == 3 else RuntimeError)(f"cuBLAS failed with status {status}")


class Handle:
    """cuBLAS for the context that is current when this is made. Its lock makes a call's settings stay its own."""

    def __init__(self) -> None:
        self.pointer, self.lock, self.setting = ctypes.c_void_p(), threading.Lock(), (-1, -1)
        _check(_library().cublasCreate_v2(ctypes.byref(self.pointer)))

    def bind(self, product: Product) -> Callable[[Sequence[int], int], None]:
        out, left, right, workspace = product
        library, pointer, integer = _library(), ctypes.c_void_p, ctypes.c_int64
        one, zero = (ctypes.pointer((ctypes.c_double if out.dtype.size == 8 else ctypes.c_float)(n)) for n in (1, 0))
        matrices = [(pointer(), tensor) for tensor in (right, left, out)]
        # cuBLAS is column-major, so it computes out.T = right @ left.T.
        a, b, c = (
            (address, DATA_TYPES[tensor.dtype], integer(tensor.strides[0] if tensor.shape[0] > 1 else tensor.shape[1]))
            for address, tensor in matrices
        )
        sizes = map(integer, (*out.shape[::-1], left.shape[1]))
        arguments: tuple[Any, ...] = (self.pointer, TRANSPOSED, PLAIN, *sizes, one, *a, *b, zero, *c)
        gemm = functools.partial(library.cublasGemmEx_64, *arguments, COMPUTE_TYPES[out.dtype], DEFAULT_ALGORITHM)

        def run(addresses: Sequence[int], stream: int) -> None:
            setting = stream, addresses[workspace.slot] + workspace.offset
            with self.lock:
                if setting != self.setting:
                    _check(library.cublasSetStream_v2(self.pointer, pointer(stream)))
                    _check(library.cublasSetWorkspace_v2(self.pointer, pointer(setting[1]), integer(WORKSPACE_BYTES)))
                    self.setting = setting
                for address, tensor in matrices:
                    address.value = addresses[tensor.slot] + tensor.offset
                _check(gemm())

        return run
