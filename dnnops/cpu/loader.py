"""Turns cached object code into function addresses. A process that finds its kernels on disk never imports numba."""

from __future__ import annotations

import ctypes
import functools
import importlib
import itertools
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Any

import llvmlite.binding as llvm

from dnnops.cpu.target import host
from dnnops.kernels import cache
from dnnops.kernels.signature import Signature

_addresses: dict[str, list[int]] = {}
_serials = itertools.count()  # a load that Ctrl-C stopped has used up its library's name


@functools.cache
def _toolchain() -> str:
    return f"numba {version('numba')} llvm {llvm.llvm_version_info} {host()}"


def immortal(resource: Any) -> Any:
    """Workers may still be running this code while the interpreter exits, so it must never be freed."""
    ctypes.pythonapi.Py_IncRef(ctypes.py_object(resource))
    return resource


@functools.cache
def _linker() -> llvm.LLJIT:
    """The older linker maps each section apart, and aborts if they land more than 2 GB from each other."""
    return immortal(llvm.create_lljit_compiler(use_jit_link=True))


def _object_code(key: str, build: Callable[[Any], llvm.ModuleRef]) -> bytes:
    def compile_now() -> bytes:
        from dnnops.cpu import compiler

        return compiler.object_code(build(compiler), host())

    return cache.fetch(f"{_toolchain()} {key}", compile_now)


def load(key: str, names: Sequence[str], build: Callable[[Any], llvm.ModuleRef]) -> list[int]:
    """The addresses of `names` in the module that `build(compiler)` makes. An unresolved symbol raises here."""
    with cache.compiling:
        if key not in _addresses:
            library = llvm.JITLibraryBuilder().add_object_img(_object_code(key, build)).add_current_process()
            for name in names:
                library.export_symbol(name)
            linked = immortal(library.link(_linker(), f"dnnops{next(_serials)}"))
            _addresses[key] = [linked[name] for name in names]
        return _addresses[key]


def host_functions(module: str, *names: str) -> list[int]:
    """The addresses of these functions of integers, compiled. Their module is imported only if the cache misses."""

    def build(compiler: Any) -> llvm.ModuleRef:
        return compiler.compile_functions([getattr(importlib.import_module(module), name) for name in names], host())

    return load(module, names, build)


def precompile(signature: Signature) -> None:
    _object_code(signature.key, lambda compiler: compiler.compile_kernel(signature, host()))


def kernel_address(signature: Signature) -> int:
    return load(signature.key, ["kernel"], lambda compiler: compiler.compile_kernel(signature, host()))[0]
