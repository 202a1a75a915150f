"""Plain matrix products, through cuBLAS."""

from __future__ import annotations

import ctypes
import functools
import math
import weakref
from typing import Any, NamedTuple

from dnnops.cpu.entry import address_of
from dnnops.gpu.launches import CUBLAS_ERRORS, STREAM, NativeCall, fixed, word_of
from dnnops.gpu.schedule import CYCLES_PER_US, Gpu
from dnnops.planner import dtypes
from dnnops.planner.plan import Decline, Plan
from dnnops.planner.tensor import ALIGNMENT, Tensor

WORKSPACE_BYTES = 4 << 20
CALL_US = 8.0
LEAST_SPLIT_DEPTH = 512
SHARED_ROW_BYTES_PER_US, LEAST_ROW_BYTES = 750_000, 400  # for half results that all add one row
LARGEST_SIZE, LARGEST_BATCH = (1 << 31) - 1, (1 << 16) - 1
FLOPS_PER_CYCLE = {8: 180, 4: 220, 2: 3000}  # that a multiprocessor reaches, by the size of an element
DATA_TYPES = {dtypes.float32: 0, dtypes.float64: 1, dtypes.float16: 2, dtypes.bfloat16: 14}  # cudaDataType
COMPUTE_TYPES = {dtypes.float32: 68, dtypes.float64: 70}  # CUBLAS_COMPUTE_32F, which is not TF32, and _64F
# From cublasLt.h: the attributes of a product, of a matrix, and of the search for an algorithm.
TRANSPOSE_A, TRANSPOSE_B = 3, 4
BATCH_COUNT, BATCH_STRIDE = 5, 6
MOST_WORKSPACE, REDUCTION_SCHEMES, ALIGNMENT_OF_A = 1, 3, 5
IN_COMPUTE_TYPE, ANY_SCHEME = 2, 7  # the others keep partial sums in the result's type
FOUND_WORDS = 12  # an algorithm, and what it needs


class Product(NamedTuple):
    """A step's schedule: out [B, M, N] = left [B, M, K] @ right [B, N, K].T + addend."""

    out: Tensor
    left: Tensor
    right: Tensor
    addend: Tensor | None
    workspace: Tensor | None


def _pitch(matrix: Tensor) -> int | None:
    """From one row to the next, if cuBLAS can take the rows as they are."""
    (rows, length), (pitch, step) = matrix.shape[-2:], matrix.strides[-2:]
    pitch = pitch if rows > 1 else length
    return pitch if (step == 1 or length == 1) and pitch >= length else None


def _turned(matrices: Tensor) -> Tensor:
    return matrices.permute([0, 2, 1])


def is_matrix(matrices: Tensor) -> bool:
    return bool(_pitch(matrices) or _pitch(_turned(matrices))) and matrices.strides[0] >= 0


def can_add(gpu: Gpu, out: Tensor, addend: Tensor, depth: int) -> bool:
    """Whether `addend` is `out`, or one row that lies as out's rows do.

    Given such a row and a workspace for splitting its sums, cuBLAS can pick an algorithm that it then refuses to run.
    """
    row, across = (addend, 1) if _pitch(out) else (_turned(addend), 2)
    is_row = row.strides[2] == 1 and (not row.strides[1] or out.shape[across] == 1) and row.strides[0] >= 0
    needs_split = depth >= LEAST_SPLIT_DEPTH and out.size < gpu.grain.sums
    return addend == out or (is_row and addend.dtype is out.dtype and not needs_split)


def multiply(plan: Plan, gpu: Gpu, *tensors: Tensor, addend: Tensor | None = None) -> None:
    """Add a `Product` of `out`, `left` and `right`, which need no batch axis."""
    out, left, right = (tensor.permute([None, 0, 1]) if tensor.rank == 2 else tensor for tensor in tensors)
    if (
        max(*out.shape, *left.shape, *left.strides[1:], *right.strides[1:]) > LARGEST_SIZE
        or out.shape[0] > LARGEST_BATCH
    ):
        raise Decline("it is too large for cuBLAS")
    if not _pitch(out):
        out, left, right, addend = _turned(out), right, left, addend and _turned(addend)
    flops = 2 * out.shape[0] * max(out.shape[1], 32) * max(out.shape[2], 32) * left.shape[2]
    traffic = sum(tensor.unbroadcast().nbytes for tensor in (out, left, right))
    compute = flops / (FLOPS_PER_CYCLE[left.dtype.size] * gpu.processors * CYCLES_PER_US)
    has_workspace = left.shape[2] >= LEAST_SPLIT_DEPTH and addend in (None, out)
    with plan.scope():  # allocating one takes a good part of a small product's time
        workspace = plan.scratch(dtypes.uint8, [WORKSPACE_BYTES]) if has_workspace else None
    memory, adding = traffic / gpu.bytes_per_us, 0.0
    if addend and addend != out and not addend.strides[1] and out.dtype.size == 2:
        memory = math.hypot(
            memory, max(out.nbytes, out.size // out.shape[2] * LEAST_ROW_BYTES) / SHARED_ROW_BYTES_PER_US
        )
    elif addend:  # its kernels wait for each tile of that
        adding = (1.5 if addend == out else 0.3) * out.nbytes / gpu.bytes_per_us
    cost = max(CALL_US, 4 + math.hypot(compute, memory) + adding)
    plan.launch(multiply, schedule=Product(out, left, right, addend, workspace), cost=cost)


@functools.cache
def _library() -> ctypes.CDLL:
    from cuda.pathfinder import load_nvidia_dynamic_lib

    return ctypes.CDLL(load_nvidia_dynamic_lib("cublasLt").abs_path)


def check(status: int) -> None:
    if status:
        raise (MemoryError if status == 3 else RuntimeError)(f"cuBLAS failed with status {status}")


def new_handle() -> int:
    """For the context that is current."""
    check(_library().cublasLtCreate(ctypes.byref(handle := ctypes.c_void_p())))
    return address_of(handle)


class _Descriptor(ctypes.c_void_p):
    """`attributes` maps each one's number to a ctypes value."""

    def __init__(self, kind: str, *arguments: Any, attributes: dict[int, Any]) -> None:
        create, set_one, destroy = (
            getattr(_library(), f"cublasLt{kind}{verb}") for verb in ("Create", "SetAttribute", "Destroy")
        )
        check(create(ctypes.byref(self), *arguments))
        weakref.finalize(self, destroy, ctypes.c_void_p(self.value)).atexit = False
        for attribute, value in attributes.items():
            check(set_one(self, attribute, ctypes.byref(value), ctypes.c_size_t(ctypes.sizeof(value))))


def _matrices(tensor: Tensor, pitch: int | None = None) -> _Descriptor:
    """cuBLAS is column-major, so it takes each of our rows as a column."""
    tensor = tensor if _pitch(tensor) or pitch == 0 else _turned(tensor)
    sizes = map(ctypes.c_int64, (tensor.shape[2], tensor.shape[1], _pitch(tensor) or 0 if pitch is None else pitch))
    batch = {BATCH_COUNT: ctypes.c_int32(tensor.shape[0]), BATCH_STRIDE: ctypes.c_int64(tensor.strides[0])}
    return _Descriptor(
        "MatrixLayout", DATA_TYPES[tensor.dtype], *sizes, attributes=batch if tensor.shape[0] > 1 else {}
    )


def _alignment(tensor: Tensor) -> ctypes.c_uint32:
    steps = [stride * tensor.dtype.size for stride in tensor.strides[:1] if tensor.shape[0] > 1]
    return ctypes.c_uint32(math.gcd(ALIGNMENT, tensor.skew + tensor.offset, *steps))


def native_call(handle: int, product: Product) -> NativeCall:
    """out.T = right @ left.T + addend.T, by an algorithm that is chosen now."""
    (out, left, right, addend, workspace), compute = product, product.out.dtype.compute
    turns = {TRANSPOSE_A: ctypes.c_int32(bool(_pitch(right))), TRANSPOSE_B: ctypes.c_int32(not _pitch(left))}
    operation = _Descriptor("MatmulDesc", COMPUTE_TYPES[compute], DATA_TYPES[compute], attributes=turns)
    tensors, room = (right, left, addend or out, out), workspace.size if workspace else 0
    layouts = [
        _matrices(right),
        _matrices(left),
        _matrices(tensors[2], None if tensors[2] == out or tensors[2].strides[1] else 0),
        _matrices(out),
    ]
    limits = {
        MOST_WORKSPACE: ctypes.c_uint64(room),
        REDUCTION_SCHEMES: ctypes.c_uint32(ANY_SCHEME if out.dtype is compute else IN_COMPUTE_TYPE),
    }
    search = _Descriptor(
        "MatmulPreference", attributes=limits | dict(enumerate(map(_alignment, tensors), ALIGNMENT_OF_A))
    )
    algorithm, count = (ctypes.c_uint64 * FOUND_WORDS)(), ctypes.c_int()
    find = _library().cublasLtMatmulAlgoGetHeuristic
    check(find(ctypes.c_void_p(handle), operation, *layouts, search, 1, algorithm, ctypes.byref(count)))
    if not count.value:
        raise RuntimeError(f"cuBLAS has no algorithm for {product}")
    alpha, beta = ((ctypes.c_double if compute.size == 8 else ctypes.c_float)(n) for n in (1, bool(addend)))
    a, b, c, d = (
        [word_of(tensor), *fixed(address_of(layout))] for tensor, layout in zip(tensors, layouts, strict=True)
    )
    words = [
        *fixed(handle, address_of(operation), ctypes.addressof(alpha)),
        *a,
        *b,
        *fixed(ctypes.addressof(beta)),
        *c,
        *d,
    ]
    words += [*fixed(ctypes.addressof(algorithm)), word_of(workspace or 0), *fixed(room), (STREAM, 0)]
    return NativeCall(
        address_of(_library().cublasLtMatmul), words, (operation, layouts, algorithm, alpha, beta), CUBLAS_ERRORS
    )
