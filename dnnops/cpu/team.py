"""One small team of threads for all CPU kernels. It is safe under concurrent callers and after `fork`."""

from __future__ import annotations

import ctypes
import functools
import os
import threading

from dnnops.cpu import loader
from dnnops.cpu.entry import address_of
from dnnops.kernels import cache
from dnnops.settings import MOST_THREADS

# Byte offsets into the team's memory. Words that different threads write lie 128 bytes apart.
SIZE, YIELD, ACQUIRE, RELEASE, BUSY, STEP, ADDRESSES, POOL, DONE, SEATS = 0, 8, 16, 24, 128, 256, 264, 272, 384, 512
STATE, ASLEEP, LOCK, CLAIMED, SEAT_BYTES = 0, 8, 16, 128, 256  # within a seat
IDLE, OFFERED, TAKEN = 0, 1, 2
# A program holds the team, `visit` and its length; then for each step: kernel, words, phases, seats and share.
HEADER_BYTES, STEP_BYTES = 24, 40

_libc = ctypes.CDLL(None)
_calloc = ctypes.CFUNCTYPE(ctypes.c_void_p, ctypes.c_size_t, ctypes.c_size_t)(("calloc", _libc))
_new_lock = ctypes.PYFUNCTYPE(ctypes.c_void_p)(("PyThread_allocate_lock", ctypes.pythonapi))
_acquire = ctypes.PYFUNCTYPE(ctypes.c_int, ctypes.c_void_p, ctypes.c_int)(("PyThread_acquire_lock", ctypes.pythonapi))

address = (_calloc(1, SEATS + MOST_THREADS * SEAT_BYTES + 128) + 127) & -128  # never freed: workers outlive Python


def _word(offset: int) -> ctypes.c_int64:
    return ctypes.c_int64.from_address(address + offset)


size = _word(SIZE)  # counts the caller


def _reset() -> None:
    ctypes.memset(address, 0, SEATS + MOST_THREADS * SEAT_BYTES)
    size.value = 1
    for offset, function in (
        (YIELD, _libc.sched_yield),
        (ACQUIRE, _acquire),
        (RELEASE, ctypes.pythonapi.PyThread_release_lock),
    ):
        _word(offset).value = address_of(function)


_reset()
os.register_at_fork(after_in_child=_reset)  # the child has no workers, and starts its own when it needs them


@functools.cache
def entry_points() -> list[int]:
    return loader.host_functions("dnnops.cpu.team_loops", "run", "work", "visit")


def grow(seats: int) -> None:
    work = ctypes.CFUNCTYPE(None, ctypes.c_int64, ctypes.c_int64)(entry_points()[1])  # it runs without the GIL
    with cache.compiling:
        for seat in range(size.value, seats):
            lock = _word(SEATS + seat * SEAT_BYTES + LOCK).value = _new_lock()
            _acquire(lock, 1)
            threading.Thread(target=work, args=(address, seat), name=f"dnnops-{seat}", daemon=True).start()
            size.value = seat + 1
