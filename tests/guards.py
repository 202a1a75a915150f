"""Host memory that lies against an inaccessible page, so that a kernel which strays past it crashes the test."""

import ctypes
import mmap

import numpy as np
import torch

import dnnops
from dnnops import running
from dnnops.cpu.backend import CpuBackend
from dnnops.interop.torch_tensors import TorchTensors
from dnnops.planner.layout import round_up
from dnnops.planner.plan import SCRATCH_ALIGNMENT

SIDES = ["start", "end"]
NO_ACCESS = 0


def guarded_bytes(size, side):
    """They start as 0xFF, which is NaN in every float type."""
    page, room = mmap.PAGESIZE, round_up(size, mmap.PAGESIZE)
    pages = np.frombuffer(mmap.mmap(-1, room + 2 * page), np.uint8)
    pages[:] = 0xFF
    for offset in 0, page + room:
        assert ctypes.CDLL(None).mprotect(ctypes.c_void_p(pages.ctypes.data + offset), page, NO_ACCESS) == 0
    return pages[page + (room - size) * (side == "end") :][:size]


def guarded_like(tensor, side):
    """Its first or last cell touches the page."""
    cells = 1 + sum((size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True))
    if not tensor.numel():
        return tensor
    flat = torch.from_numpy(guarded_bytes(cells * tensor.itemsize, side)).view(tensor.dtype)
    return flat.as_strided(tensor.shape, tensor.stride())


def guarded_copy(array, side):
    if isinstance(array, dnnops.Blocked):
        return dnnops.Blocked(guarded_copy(array.buffer, side), array.layout, array.shape)
    if not isinstance(array, torch.Tensor) or not array.numel():
        return array
    copy = guarded_like(array, side)
    whole = (copy.untyped_storage().nbytes() // copy.itemsize,), (1,)
    copy.as_strided(*whole).copy_(array.as_strided(*whole))
    return copy


def guard_allocations(monkeypatch, side):
    """Results, scratch and packed weights. The last two keep the alignment that kernels may count on."""
    allocator = TorchTensors.allocator

    def allocate(backend, size):
        buffer = guarded_bytes(round_up(size, 64), side)[:size]
        return buffer.ctypes.data, buffer

    monkeypatch.setattr(TorchTensors, "allocator", lambda *given: lambda: guarded_like(allocator(*given)(), side))
    monkeypatch.setattr(CpuBackend, "allocate", allocate)
    monkeypatch.setattr(
        running,
        "thread_scratch",
        lambda size: guarded_bytes(round_up(size - SCRATCH_ALIGNMENT, SCRATCH_ALIGNMENT), side),
    )
