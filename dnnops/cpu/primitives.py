"""Raw memory and C calls for the host code that numba compiles, in which every value is a 64-bit integer."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from llvmlite import ir
from numba import njit, types
from numba.extending import intrinsic

from dnnops.cpu.target import host

I64 = ir.IntType(64)

helper = njit(_nrt=False, error_model="numpy", no_cpython_wrapper=True, no_cfunc_wrapper=True, inline="never")


def _primitive(result: Any, emit: Callable[..., Any]) -> Any:
    """A function of 64-bit integers that `emit(builder, *arguments)` lowers."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, arguments: Sequence[ir.Value]) -> Any:
        return emit(builder, *(builder.extract_value(arguments[0], n) for n in range(len(arguments[0].type))))

    @intrinsic
    def primitive(_: Any, *arguments: Any) -> tuple[Any, Any]:
        return result(types.StarArgTuple.from_types([types.int64] * len(arguments))), lower

    return primitive


def _word(builder: ir.IRBuilder, address: ir.Value) -> ir.Value:
    return builder.inttoptr(address, I64.as_pointer())


def _store(builder: ir.IRBuilder, address: ir.Value, value: ir.Value) -> None:
    builder.store_atomic(value, _word(builder, address), "release", 8)


def _call(builder: ir.IRBuilder, function: ir.Value, *arguments: ir.Value) -> ir.Value:
    return builder.call(
        builder.inttoptr(function, ir.FunctionType(I64, [I64] * len(arguments)).as_pointer()), arguments
    )


def _ask(builder: ir.IRBuilder, *call: ir.Value) -> ir.Value:
    """Call a C function that returns an int, which fills only half of its register."""
    return builder.sext(builder.trunc(_call(builder, *call), ir.IntType(32)), I64)


def _ask_with(builder: ir.IRBuilder, function: ir.Value, words: ir.Value) -> ir.Value:
    """`ask` with sixteen words from memory. A C function ignores any beyond those that it takes."""
    return _ask(builder, function, *(builder.load(builder.gep(_word(builder, words), [I64(n)])) for n in range(16)))


def _pause(builder: ir.IRBuilder, _: ir.Value) -> None:
    if host().is_x86:
        builder.call(
            builder.module.declare_intrinsic("llvm.x86.sse2.pause", (), ir.FunctionType(ir.VoidType(), [])), []
        )


get = _primitive(types.int64, lambda b, at: b.load_atomic(_word(b, at), "seq_cst", 8, typ=I64))
put = _primitive(types.void, _store)
swap = _primitive(types.int64, lambda b, at, value: b.atomic_rmw("xchg", _word(b, at), value, "seq_cst"))
add = _primitive(types.int64, lambda b, at, value: b.atomic_rmw("add", _word(b, at), value, "seq_cst"))
replace = _primitive(
    types.boolean, lambda b, at, old, new: b.extract_value(b.cmpxchg(_word(b, at), old, new, "seq_cst"), 1)
)
call = _primitive(types.int64, _call)
ask = _primitive(types.int64, _ask)
ask_with = _primitive(types.int64, _ask_with)
pause = _primitive(types.void, _pause)
