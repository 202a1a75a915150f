"""Compiles with numba to relocatable object code. Imported only when the disk cache misses."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import llvmlite.binding as llvm
from llvmlite import ir
from numba import types
from numba.core import compiler
from numba.core.codegen import JITCodeLibrary
from numba.core.registry import cpu_target
from numba.extending import intrinsic

from dnnops.cpu.emitter import ADDRESS, I64, Extent, VectorEmitter
from dnnops.cpu.schedule import Task
from dnnops.cpu.target import Target
from dnnops.kernels.language import Pointer, Value
from dnnops.kernels.signature import Parameter, Signature
from dnnops.planner.dtypes import int64


class _Collector(JITCodeLibrary):
    """Keeps the IR that numba lowers a function to, so that it is optimised once, and for any target."""

    def __init__(self) -> None:
        super().__init__(cpu_target.target_context.codegen(), "dnnops")
        self.sources: list[str] = []

    def add_ir_module(self, module: ir.Module) -> None:
        self.sources.append(str(module))

    def add_linking_library(self, library: Any) -> None:
        self.sources.append(library.get_llvm_str())

    def finalize(self) -> None:
        pass


def compile_kernel(signature: Signature, target: Target) -> llvm.ModuleRef:
    """A module whose `kernel(words, addresses, phase, task, seat)` runs one task of a step."""

    def lower(context: Any, builder: ir.IRBuilder, _: Any, arguments: Sequence[ir.Value]) -> None:
        words, addresses, *task = arguments
        position = 0

        def read(table: ir.Value, index: ir.Value, kind: ir.Type = I64) -> ir.Value:
            return builder.load(builder.gep(builder.inttoptr(table, kind.as_pointer()), [index]))

        def next_word() -> ir.Value:
            nonlocal position
            position += 1
            return read(words, I64(position - 1))

        def bind(parameter: Parameter) -> Pointer | Value:
            if parameter.dtype is None:
                return Value(next_word(), int64)
            if not parameter.is_pointer:
                return Value(next_word(), int64).to(parameter.dtype.bits).view(parameter.dtype)
            buffer = read(addresses, next_word(), ADDRESS)
            start, low, high = (builder.gep(buffer, [next_word()]) for _ in range(3))
            return Pointer(start, parameter.dtype, Extent(builder.ptrtoint(low, I64), builder.ptrtoint(high, I64)))

        with VectorEmitter(builder, target, signature.wide).active():
            signature.trace(bind, Task(*(Value(handle, int64) for handle in task)))

    @intrinsic
    def body(_: Any, words: Any, addresses: Any, phase: Any, task: Any, seat: Any) -> tuple[Any, Any]:
        return types.void(words, addresses, phase, task, seat), lower

    def kernel(words: int, addresses: int, phase: int, task: int, seat: int) -> None:
        body(words, addresses, phase, task, seat)

    return compile_functions([kernel], target)


def compile_functions(functions: Sequence[Callable[..., Any]], target: Target) -> llvm.ModuleRef:
    """An optimised module that exports `functions`, which take 64-bit integers and return one, or 0 for None."""
    flags = compiler.Flags()
    flags.no_compile = flags.no_cpython_wrapper = flags.no_cfunc_wrapper = flags.forceinline = True
    flags.nrt, flags.error_model = False, "numpy"
    library, context, entries = _Collector(), cpu_target.target_context, ir.Module()
    for function in functions:
        arguments = (types.int64,) * function.__code__.co_argcount
        result = compiler.compile_extra(
            cpu_target.typing_context, context, function, arguments, None, flags, {}, library
        )
        entry = ir.Function(entries, ir.FunctionType(I64, [I64] * len(arguments)), function.__name__)
        builder = ir.IRBuilder(entry.append_basic_block())
        inner = context.declare_function(entries, result.fndesc)
        _, value = context.call_conv.call_function(builder, inner, result.fndesc.restype, arguments, entry.args)
        builder.ret(I64(0) if result.fndesc.restype == types.void else value)

    machine = target_machine(target)
    module, *others = (llvm.parse_assembly(source) for source in dict.fromkeys([str(entries), *library.sources]))
    for part in (module, *others):
        part.triple, part.data_layout = target.triple, str(machine.target_data)
    for part in others:
        module.link_in(part)
    exported = {function.__name__ for function in functions}
    for symbol in (*module.functions, *module.global_variables):
        if not symbol.is_declaration and symbol.name not in exported:
            symbol.linkage = "internal"
    module.verify()
    options = llvm.create_pipeline_tuning_options(speed_level=2)
    options.loop_vectorization = options.slp_vectorization = options.loop_unrolling = False  # kernels do their own
    passes = llvm.create_pass_builder(machine, options)
    passes.getModulePassManager().run(module, passes)
    return module


def target_machine(target: Target) -> llvm.TargetMachine:
    return llvm.Target.from_triple(target.triple).create_target_machine(
        cpu=target.cpu, features=target.features, opt=3, reloc="pic", codemodel="small"
    )


def object_code(module: llvm.ModuleRef, target: Target) -> bytes:
    return target_machine(target).emit_object(module)
