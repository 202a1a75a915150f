"""The kernel language for one CUDA thread. A vector is a tuple of registers, moved up to 16 bytes at a time."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager
from typing import Any, NamedTuple

from dnnops.gpu.ptx import Address, Generator, Instruction, Register
from dnnops.kernels.functions import bfloat16_bits
from dnnops.kernels.language import Emitter, Number, Pointer, Value, shuffle, typed, where
from dnnops.kernels.signature import Parameter, Signature
from dnnops.planner.dtypes import DType, bfloat16, boolean, float16, float32, int32, int64, uint16, uint32
from dnnops.planner.tensor import ALIGNMENT

READ_ONLY, GLOBAL, SHARED = "global.nc", "global", "shared"  # PTX's state spaces
LARGEST_DISPLACEMENT = 1 << 20


class Place(NamedTuple):
    """A pointer. Offsets add up in the index type, where a step outside the buffer and back wraps harmlessly."""

    base: Value
    offset: Number = 0
    constant: int = 0


def trace(signature: Signature, generator: Generator, words: Sequence[Any], capability: int) -> None:
    """Emit a kernel. Its parameters are the turn of the loop that launches it, then the words of its arguments."""
    emitter, remaining = ThreadEmitter(generator, capability, signature.wide), iter(words)

    def word() -> Value:
        return Value((next(remaining),), int64)

    def bind(parameter: Parameter) -> Pointer | Value:
        if parameter.dtype is None:
            return word().to(emitter.index)
        if parameter.is_pointer:
            return Pointer(Place(word()), parameter.dtype, READ_ONLY)
        return word().to(parameter.dtype.bits).view(parameter.dtype)

    with emitter.active():
        signature.trace(bind, word().to(emitter.index))


class ThreadEmitter(Emitter):
    def __init__(self, generator: Generator, capability: int, wide: bool) -> None:
        self.generator, self.capability = generator, capability
        self.index = self.lane_index = int64 if wide else int32

    def instruction(
        self,
        opcode: str,
        results: Sequence[DType],
        *operands: Any,
        where: Number = True,
        default: int = 0,
        pure: bool = False,
        updates: Sequence[Value] = (),
        names_results: bool = True,
    ) -> list[Value]:
        """Emit PTX. An operand is a scalar, a list of scalars, a pointer, or literal text."""

        def lower(operand: Any) -> Any:
            if isinstance(operand, Pointer):
                return self._address(operand)
            if isinstance(operand, Value):
                return Register(operand.handle[0], operand.dtype)
            return list(map(lower, operand)) if isinstance(operand, list) else operand

        predicate = None if where is True else lower(typed(where, boolean))
        handles = self.generator.instruction(
            Instruction(
                opcode, results, lower(list(operands)), predicate, default, pure, lower(list(updates)), names_results
            )
        )
        return [Value((handle,), dtype) for handle, dtype in zip(handles, results, strict=True)]

    def each_lane(self, opcode: str, result: DType, *operands: Value) -> Value:
        """An instruction without side effects, on vectors."""
        lanes = range(operands[0].lanes)
        return joined(
            [self.instruction(opcode, [result], *(part[n] for part in operands), pure=True)[0] for n in lanes]
        )

    # Arithmetic

    def constant(self, numbers: Sequence[float], dtype: DType) -> Value:
        items = [float(dtype.scalar(number)) if dtype.is_float else int(number) for number in numbers]
        made = {
            repr(item): self.generator.constant(item, dtype)
            for item in items[:: 1 if len(set(items)) > 1 else len(items)]
        }
        return Value(tuple(made[repr(item)] for item in items), dtype, len(items))

    def _map(self, function: Callable[..., Any], result: DType, *operands: Value) -> Value:
        """Lanes with the same operands share one result, so a broadcast scalar stays scalar work."""
        lanes = max(operand.lanes for operand in operands)
        rows = list(zip(*(operand.handle * (lanes // operand.lanes) for operand in operands), strict=True))
        made = {key: function(*row) for key, row in {tuple(map(id, row)): row for row in rows}.items()}
        return Value(tuple(made[tuple(map(id, row))] for row in rows), result, lanes)

    def apply(self, name: str, operands: Sequence[Value], result: DType) -> Value:
        dtype = operands[0].dtype
        if dtype.is_float and name in ("max", "min"):
            if dtype is float32 and self.capability >= 80:
                return self.each_lane(f"{name}.NaN.f32", dtype, *operands)
            left, right = operands
            return where((left > right if name == "max" else left < right) | (left != left), left, right)
        if name in ("max", "min"):
            return where(operands[0] > operands[1] if name == "max" else operands[0] < operands[1], *operands)
        if name in ("fma", "sqrt", "rint", "abs"):
            bits = f"f{8 * dtype.size}"
            opcode = {"abs": "abs", "rint": f"cvt.rni.{bits}"}.get(name, f"{name}.rn")
            return self.each_lane(f"{opcode}.{bits}", dtype, *operands)
        return self._map(lambda *row: self.generator.apply(name, dtype, *row), result, *operands)

    def select(self, condition: Value, chosen: Value, otherwise: Value) -> Value:
        return self._map(self.generator.select, chosen.dtype, condition, chosen, otherwise)

    def convert(self, value: Value, dtype: DType) -> Value:
        if dtype is boolean:
            return value != 0
        if dtype.size == value.dtype.size and {dtype.kind, value.dtype.kind} == {"i", "u"}:
            return Value(value.handle, dtype, value.lanes)
        return self._map(lambda handle: self.generator.convert(handle, value.dtype, dtype), dtype, value)

    def reinterpret(self, value: Value, dtype: DType) -> Value:
        if dtype.is_float == value.dtype.is_float:
            return Value(value.handle, dtype, value.lanes)
        return self._map(lambda handle: self.generator.reinterpret(handle, dtype), dtype, value)

    def shuffle(self, sources: Sequence[Value], lanes: Sequence[int]) -> Value:
        handles = [handle for source in sources for handle in source.handle]
        return Value(tuple(handles[lane] for lane in lanes), sources[0].dtype, len(lanes))

    def native(self, name: str, *operands: Value) -> Value | None:
        x = operands[0]
        if name == "dot_bytes":
            return self.each_lane("dp4a.u32.s32", int32, *operands)
        if x.dtype is not float32:
            return None

        def approximate(function: str, value: Value) -> Value:
            return self.each_lane(f"{function}.approx.f32", float32, value)

        if name == "divide":
            return self.each_lane("div.full.f32", float32, *operands)
        if name == "reciprocal":
            return approximate("rcp", x)
        if name == "exp":
            return approximate("ex2", x * math.log2(math.e))
        if name == "exp2":
            return approximate("ex2", x)
        if name == "larger":
            return self.each_lane("max.f32", float32, *operands)
        if name == "small_exp2":
            return self.each_lane("ex2.approx.ftz.f32", float32, x)
        if name == "inverse_sqrt":
            return approximate("rsqrt", x)
        if name == "inverse_three_quarters":
            root = approximate("rsqrt", x)
            return root * approximate("sqrt", root)
        if name == "positive_power":
            return approximate("ex2", operands[1] * approximate("lg2", x))
        if name == "tanh":
            # The first form cancels near zero, where three terms of the series are exact.
            square, far = x * x, 1 - 2 * approximate("rcp", approximate("ex2", x * (2 * math.log2(math.e))) + 1)
            return where(square < 0.04, x + x * square * (-1 / 3 + square * (2 / 15 - 17 / 315 * square)), far)
        return None

    # Storage formats

    def unpack(self, word: Value, dtype: DType, count: int) -> list[Value]:
        """The first `count` elements in a register, widened."""
        if dtype.size >= 4:
            return [word.view(dtype)]
        if dtype is bfloat16:
            word = word.to(uint32)
            return [part.view(float32) for part in [word << 16, word & 0xFFFF0000][:count]]
        parts = [(word >> 8 * dtype.size * place).to(dtype.bits) for place in range(count)]
        if dtype is float16:
            return [self.each_lane("cvt.f32.f16", float32, part) for part in parts]
        return [part.to(dtype).to(dtype.compute) for part in parts]

    def pack(self, values: Value, dtype: DType) -> Number:
        """Elements that fit one register, narrowed."""
        values = values.to(dtype.compute)
        if dtype.size >= 4:
            return values.view(dtype.bits)
        if dtype.is_float and (self.capability >= 80 or (dtype is float16 and values.lanes == 1)):
            name = "f16" if dtype is float16 else "bf16"
            if values.lanes == 2:
                return self.each_lane(f"cvt.rn.{name}x2.f32", uint32, values[1], values[0])
            return self.each_lane(f"cvt.rn.{name}.f32", uint16, values)
        if dtype.is_float:
            values = bfloat16_bits(values) if dtype is bfloat16 else self.each_lane("cvt.rn.f16.f32", uint16, values)
        kind = uint32 if values.lanes * dtype.size == 4 else uint16
        return sum(values[place].to(dtype.bits).to(kind) << 8 * dtype.size * place for place in range(values.lanes))

    # Memory

    def advance(self, pointer: Pointer, elements: Number) -> Place:
        base, offset, constant = pointer.handle
        if not isinstance(elements, Value) and abs(constant + elements) < LARGEST_DISPLACEMENT:
            return Place(base, offset, constant + elements)
        return Place(base, offset + typed(elements, self.index), constant)

    def _address(self, pointer: Pointer) -> Address:
        base, offset, constant = pointer.handle
        start = base + (offset.to(base.dtype) if isinstance(offset, Value) else offset) * pointer.dtype.size
        return Address(Register(start.handle[0], start.dtype), constant * pointer.dtype.size)

    def choose(self, condition: Value, chosen: Pointer, otherwise: Pointer) -> Pointer:
        assert chosen.handle.constant == otherwise.handle.constant
        base, offset = (where(condition, *pair) for pair in zip(chosen.handle[:2], otherwise.handle[:2], strict=True))
        return Pointer(Place(base, offset, chosen.handle.constant), chosen.dtype, chosen.memory)

    @staticmethod
    def _accesses(dtype: DType, lanes: int, where: Number) -> Iterator[tuple[int, int, int, str, Number]]:
        """Each access's first lane, its registers, the lanes in a register, its opcode's end, and its predicate."""
        per_lane = isinstance(where, Value) and where.lanes > 1
        size = 1 if per_lane else min(lanes, ALIGNMENT // dtype.size)
        together = max(min(size, 4 // dtype.size), 1)
        suffix = (f".v{size // together}" if size > together else "") + f".b{8 * together * dtype.size}"
        for first in range(0, lanes, size):
            yield first, size // together, together, suffix, where[first] if per_lane else where

    def load(self, pointer: Pointer, lanes: int, where: Number, fill: float) -> Value:
        """A vector with a scalar `where` must be aligned."""
        dtype, values = pointer.dtype, []
        for first, count, together, suffix, mask in self._accesses(dtype, lanes, where):
            kind = {8: int64, 4: uint32}.get(together * dtype.size, uint16)
            blank = sum(dtype.bit_pattern(fill) << 8 * dtype.size * place for place in range(together))
            words = self.instruction(
                f"ld.{pointer.memory}{suffix}", [kind] * count, pointer + first, where=mask, default=blank
            )
            values += [value for word in words for value in self.unpack(word, dtype, together)]
        return joined(values)

    def store(self, pointer: Pointer, value: Value, where: Number) -> None:
        for first, count, together, suffix, mask in self._accesses(pointer.dtype, value.lanes, where):
            starts = range(first, first + count * together, together)
            words = [self.pack(shuffle([value], range(start, start + together)), pointer.dtype) for start in starts]
            self.instruction(f"st.{pointer.memory.removesuffix('.nc')}{suffix}", [], pointer + first, words, where=mask)

    def gather(self, pointer: Pointer, offsets: Value, where: Number, fill: float) -> Value:
        masks = [where if where is True else typed(where, boolean, offsets.lanes)[n] for n in range(offsets.lanes)]
        return joined([(pointer + offsets[lane]).load(1, mask, fill) for lane, mask in enumerate(masks)])

    def scatter(self, pointer: Pointer, offsets: Value, value: Value, where: Number) -> None:
        for lane in range(value.lanes):
            (pointer + offsets[lane]).store(
                value[lane], where if where is True else typed(where, boolean, value.lanes)[lane]
            )

    # Control flow

    def variable(self, like: Value) -> tuple[Callable[[], Value], Callable[[Value], None]]:
        slots = [self.generator.variable(like.dtype) for _ in range(like.lanes)]

        def write(value: Value) -> None:
            for (_, store), handle in zip(slots, value.handle, strict=True):
                store(handle)

        return lambda: Value(tuple(load() for load, _ in slots), like.dtype, like.lanes), write

    @contextmanager
    def loop(self, start: Value, stop: Value, step: Value, unroll: bool) -> Iterator[Value]:
        with self.generator.loop(start.handle[0], stop.handle[0], step.handle[0], unroll) as index:
            yield Value((index,), self.index)

    def branch(self, condition: Value) -> AbstractContextManager[None]:
        return self.generator.branch(condition.handle[0])


def joined(values: Sequence[Value]) -> Value:
    handles = tuple(handle for value in values for handle in value.handle)
    return Value(handles, values[0].dtype, len(handles))
