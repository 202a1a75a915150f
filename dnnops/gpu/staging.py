"""Copies from global to shared memory that run behind a kernel's arithmetic, on GPUs that can do that."""

from __future__ import annotations

from dnnops.gpu.threads import ptx, synchronize, thread_emitter
from dnnops.kernels.language import Number, Pointer, typed
from dnnops.planner.dtypes import boolean
from dnnops.planner.tensor import ALIGNMENT


def _is_asynchronous() -> bool:
    return thread_emitter().capability >= 80


def fetch(target: Pointer, source: Pointer, lanes: int, where: Number = True, *, is_cached: bool = False) -> None:
    """Begin to copy an aligned vector, or zeros unless `where`.

    Passing the first cache by is faster only for whole lines that the block reads once.
    """
    size = lanes * source.dtype.size
    if _is_asynchronous() and source.dtype is target.dtype:
        ignored = [] if where is True else [~typed(where, boolean)]
        ptx(f"cp.async.{'ca' if is_cached or size < ALIGNMENT else 'cg'}.shared.global", target, source, size, *ignored)
    else:
        target.store(source.load(lanes, where))


def end_batch() -> None:
    if _is_asynchronous():
        ptx("cp.async.commit_group")


def await_batches(pending: int = 0, *, for_tensor_cores: bool = False) -> None:
    """Wait until the whole block's copies have landed, except for the `pending` latest batches."""
    if _is_asynchronous():
        ptx("cp.async.wait_group", pending)
    if for_tensor_cores and thread_emitter().capability == 90:
        ptx("fence.proxy.async.shared::cta")
    synchronize()
