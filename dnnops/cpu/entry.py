"""Makes a native program a Python builtin. ctypes takes longer over its arguments than a small kernel does to run."""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Callable
from typing import Any

from dnnops.cpu import loader

FASTCALL = 0x80  # METH_FASTCALL
# What `entry_loop` calls. The header of a builtin holds its function, its program, the room it needs, and then these.
PYTHON_API = (
    "PyMem_RawMalloc",
    "PyMem_RawFree",
    "PyErr_NoMemory",
    "PyLong_AsUnsignedLongLongMask",
    "PyLong_FromLongLong",
    "PyEval_SaveThread",
    "PyEval_RestoreThread",
    "PyObject_CallOneArg",
    "Py_DecRef",
)
_new_function = ctypes.PYFUNCTYPE(ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p)(
    ("PyCFunction_NewEx", ctypes.pythonapi)
)


def address_of(function: Any) -> int:
    return ctypes.cast(function, ctypes.c_void_p).value or 0


class _Header(ctypes.c_int64 * (4 + len(PYTHON_API))):  # type: ignore[misc]
    """The builtin's `self`. Like any ctypes array, it starts with a pointer to its items."""

    kept: object


@functools.cache
def _definition() -> tuple[int, list[int]]:
    """The address of a PyMethodDef, and those of PYTHON_API."""
    (enter,) = loader.host_functions("dnnops.cpu.entry_loop", "enter")
    name = loader.immortal(ctypes.create_string_buffer(b"launch"))
    definition = loader.immortal((ctypes.c_int64 * 4)(ctypes.addressof(name), enter, FASTCALL, 0))
    return ctypes.addressof(definition), [address_of(getattr(ctypes.pythonapi, name)) for name in PYTHON_API]


def builtin(function: int, program: int, room: int, on_status: Callable[[int], None] | None, kept: object) -> Any:
    """A function of integers that calls function(program, words) without the GIL.

    `words` holds those integers and then so many bytes of `room`. Any result but zero is passed to `on_status`.
    """
    definition, python_api = _definition()
    header = _Header(function, program, room, id(on_status), *python_api)
    header.kept = on_status, kept
    return _new_function(definition, header, None)
