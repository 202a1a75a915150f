"""Another library's OpenMP threads, lent to CPU kernels.

Those threads spin for milliseconds after each of that library's operators, on the cores that our own team would need.
"""

from __future__ import annotations

import ctypes
import functools
import os

_FUNCTIONS = ("GOMP_parallel", "omp_get_max_threads", "omp_get_thread_num")  # GNU's, LLVM's and Intel's all have these
_IMPORTED_BY = os.getpid()
_Table = ctypes.c_void_p * len(_FUNCTIONS)


@functools.cache
def _table(path: str) -> ctypes.Array[ctypes.c_void_p]:
    library = ctypes.CDLL(path)
    table = _Table(*(ctypes.cast(getattr(library, name), ctypes.c_void_p) for name in _FUNCTIONS))
    os.register_at_fork(after_in_child=lambda: table.__setitem__(0, None))  # GNU's runtime hangs in a forked child
    return table


def thread_pool(path: str) -> int:
    """The CPU's "stream" for the OpenMP runtime that the shared library at `path` links."""
    return ctypes.addressof(_table(path)) if os.getpid() == _IMPORTED_BY else 0
