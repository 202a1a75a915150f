"""Compiles with numba-cuda-mlir to a cubin. Imported only when the disk cache misses."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from numba_cuda_mlir import compiler, types
from numba_cuda_mlir._mlir import ir
from numba_cuda_mlir._mlir.dialects import arith, llvm, scf
from numba_cuda_mlir.extending import intrinsic, refresh_registries

from dnnops.gpu.emitter import trace
from dnnops.gpu.ptx import Instruction
from dnnops.gpu.schedule import Residents
from dnnops.gpu.threads import BLOCK
from dnnops.kernels.language import COMPARISONS
from dnnops.kernels.signature import Signature
from dnnops.planner.dtypes import DType, boolean, int32

FLOAT_OPERATIONS = {"add": "addf", "sub": "subf", "mul": "mulf", "truediv": "divf", "neg": "negf"}
INTEGER_OPERATIONS = {"floordiv": "divui", "mod": "remui", "lshift": "shli"}
CONSTRAINTS = {"b1": "b", "i2": "h", "i4": "r", "i8": "l", "f4": "f", "f8": "d"}


def compile_kernel(signature: Signature, capability: int) -> bytes:
    """The cubin for the current context's device."""

    def lower(builder: Any, target: Any, arguments: Sequence[Any], keywords: Any) -> None:
        trace(signature, MlirGenerator(builder), builder.load_var(arguments[0]), capability)
        builder.store_var(target, None)

    @intrinsic
    def body(_: Any, parameters: Any) -> tuple[Any, Any]:
        return types.void(parameters), lower

    def kernel(parameters: Any) -> None:
        body(parameters)

    kernel.__name__ = kernel.__qualname__ = f"dnnops_{signature.body.__name__}"
    refresh_registries(include_uninitialized_cuda=False)
    bounds = (BLOCK, *(int(argument.blocks) for argument in signature.template if isinstance(argument, Residents)))
    return bytes(
        compiler.compile_cubin(kernel, (types.UniTuple(types.int64, 1 + len(signature.values)),), launch_bounds=bounds)
    )


def _type(dtype: DType) -> ir.Type:
    if dtype.is_float:
        return ir.F32Type.get() if dtype.size == 4 else ir.F64Type.get()
    return ir.IntegerType.get_signless(1 if dtype is boolean else 8 * dtype.size)


def _constraint(dtype: DType) -> str:
    return CONSTRAINTS[f"{dtype.kind.replace('u', 'i')}{dtype.size}"]


class MlirGenerator:
    def __init__(self, builder: Any) -> None:
        self.builder, self.shared = builder, None

    def constant(self, number: float, dtype: DType) -> Any:
        if dtype.kind == "u" and number > dtype.highest // 2:
            number -= dtype.highest + 1
        return arith.ConstantOp(_type(dtype), number).result

    def apply(self, name: str, dtype: DType, *operands: Any) -> Any:
        sign = "s" if dtype.kind == "i" else "u"
        if name in COMPARISONS and dtype.is_float:
            return arith.cmpf(getattr(arith.CmpFPredicate, "UNE" if name == "ne" else f"O{name.upper()}"), *operands)
        if name in (*COMPARISONS, "below"):
            predicate = "ult" if name == "below" else name if name in ("eq", "ne") else sign + name
            return arith.cmpi(getattr(arith.CmpIPredicate, predicate), *operands)
        if dtype.is_float:
            return getattr(arith, FLOAT_OPERATIONS[name])(*operands, fastmath=arith.FastMathFlags.contract)
        return getattr(arith, f"shr{sign}i" if name == "rshift" else INTEGER_OPERATIONS.get(name, f"{name}i"))(
            *operands
        )

    def select(self, condition: Any, chosen: Any, otherwise: Any) -> Any:
        return arith.select(condition, chosen, otherwise)

    def convert(self, handle: Any, source: DType, target: DType) -> Any:
        if source.is_float and target.is_float:
            name = "extf" if target.size > source.size else "truncf"
        elif source.is_float:
            name = "fptosi" if target.kind == "i" else "fptoui"
        elif target.is_float:
            name = "sitofp" if source.kind == "i" else "uitofp"
        else:
            name = "trunci" if target.size < source.size else "extsi" if source.kind == "i" else "extui"
        return getattr(arith, name)(_type(target), handle)

    def reinterpret(self, handle: Any, target: DType) -> Any:
        return arith.bitcast(_type(target), handle)

    def instruction(self, instruction: Instruction) -> Sequence[Any]:
        (text, inputs), kinds = instruction.assembly(), list(map(_type, instruction.results))
        constraints = [f"={_constraint(dtype)}" for dtype in instruction.results]
        constraints += [_constraint(register.dtype) for register in inputs]
        constraints += map(str, range(len(instruction.updates)))
        kind = llvm.StructType.get_literal(kinds) if len(kinds) > 1 else kinds[0] if kinds else None
        handles = [register.handle for register in (*inputs, *instruction.updates)]
        result = llvm.inline_asm(kind, handles, text, ",".join(constraints), has_side_effects=not instruction.pure)
        if len(kinds) > 1:
            return [llvm.extractvalue(part, result, [place]) for place, part in enumerate(kinds)]
        return [result] * len(kinds)

    def shared_memory(self) -> Any:
        if self.shared is None:
            with ir.InsertionPoint.at_block_begin(self.builder.mlir_gpu_module.bodyRegion.blocks[0]):
                linkage = ir.Attribute.parse("#llvm.linkage<external>")
                self.shared = llvm.GlobalOp(
                    ir.Type.parse("!llvm.array<0 x i8>"), "block", linkage, addr_space=3, alignment=1024
                )
        return llvm.ptrtoint(_type(int32), llvm.mlir_addressof(llvm.PointerType.get(3), "block"))

    def variable(self, dtype: DType) -> tuple[Callable[[], Any], Callable[[Any], None]]:
        with ir.InsertionPoint.at_block_begin(self.builder.mlir_funcOp.entry_block):
            slot = llvm.alloca(llvm.PointerType.get(), self.constant(1, int32), _type(dtype))
        return lambda: llvm.load(_type(dtype), slot), lambda value: llvm.store(value, slot)

    @contextmanager
    def loop(self, start: Any, stop: Any, step: Any, unroll: bool) -> Iterator[Any]:
        operation = scf.ForOp(start, stop, step)
        with ir.InsertionPoint(operation.body):
            if not unroll:
                self.instruction(Instruction(".pragma", [], ['"nounroll"']))
            yield operation.induction_variable
            scf.YieldOp([])

    @contextmanager
    def branch(self, condition: Any) -> Iterator[None]:
        with ir.InsertionPoint(scf.IfOp(condition).then_block):
            yield
            scf.YieldOp([])

    def spin(self, is_done: Callable[[], Any]) -> None:
        operation = scf.WhileOp([], [])
        with ir.InsertionPoint(operation.before.blocks.append()):
            scf.ConditionOp(arith.xori(is_done(), self.constant(1, boolean)), [])
        with ir.InsertionPoint(operation.after.blocks.append()):
            scf.YieldOp([])
