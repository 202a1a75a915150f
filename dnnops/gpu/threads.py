"""What a CUDA thread knows of the others, and how it talks to them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from dnnops.gpu.emitter import GLOBAL, SHARED, Place, ThreadEmitter
from dnnops.kernels.language import Number, Pointer, Value, Variables, emitter, lane_sum, loop, typed, when
from dnnops.planner.dtypes import DType, int32, uint32, uint64
from dnnops.planner.plan import Fixed

BLOCK, WARP = 256, 32  # threads


def thread_emitter() -> ThreadEmitter:
    return cast(ThreadEmitter, emitter())


def ptx(opcode: str, *operands: Any, results: Sequence[DType] = (), **options: Any) -> list[Value]:
    return thread_emitter().instruction(opcode, results, *operands, **options)


def _special(name: str) -> Value:
    return ptx("mov.u32", f"%{name}.x", results=[uint32], pure=True)[0]


def thread_index() -> Value:
    return (_special("tid") & BLOCK - 1).to(emitter().index)  # the mask tells the compiler its range


def block_index() -> Value:
    return _special("ctaid").to(emitter().index)


def synchronize() -> None:
    ptx("bar.sync", 0)


def spin(is_done: Callable[[], Value]) -> None:
    thread_emitter().generator.spin(lambda: is_done().handle[0])


def shared(dtype: DType, byte_offset: Number = 0) -> Pointer:
    return Pointer(
        Place(Value((thread_emitter().generator.shared_memory(),), int32) + _narrow(byte_offset)), dtype, SHARED
    )


def _narrow(number: Number) -> Number:
    return number.to(int32) if isinstance(number, Value) else number


def written(pointer: Pointer) -> Pointer:
    """Loads assume that a kernel does not write what it reads, unless they go through this."""
    return replace(pointer, memory=GLOBAL)


def from_lane(word: Value, lane: Number) -> Value:
    """A value from another lane of the warp. Every lane must take part."""
    if word.dtype.size == 8:
        low, high = (from_lane((word.view(uint64) >> shift).to(uint32), lane).to(uint64) for shift in (0, 32))
        return (high << 32 | low).view(word.dtype)
    return ptx("shfl.sync.idx.b32", word.view(uint32), _narrow(lane), WARP - 1, -1, results=[uint32])[0].view(
        word.dtype
    )


def warp_sum(value: Value) -> Value:
    for distance in (16, 8, 4, 2, 1):
        value += from_lane(value, thread_index() % WARP ^ distance)
    return value


def block_sum(value: Value) -> Value:
    """The same total in every thread. It uses one element of shared memory for each warp."""
    sums = shared(value.dtype)
    (sums + thread_index() // WARP).store(warp_sum(value), thread_index() % WARP == 0)
    synchronize()
    totals = sums.load(BLOCK // WARP)
    synchronize()
    return lane_sum(totals)


class GridBarrier(NamedTuple):
    """For a cooperative launch. `counter` must start at zero."""

    counter: Any
    blocks: Number

    def wait(self, earlier_waits: Number) -> None:
        synchronize()
        with when(thread_index() == 0):
            ptx("red.release.gpu.global.add.u32", self.counter, 1)
            goal = _narrow((earlier_waits + 1) * self.blocks)
            spin(lambda: ptx("ld.acquire.gpu.global.b32", self.counter, results=[int32])[0] - goal >= 0)
        synchronize()


def combine(merge: Callable[[Any, Any], Any], state: Sequence[Value], spacing: Number, members: Number) -> list[Value]:
    """Merge the states of `members` threads, `spacing` apart, into the first one's. The whole block must call this."""
    thread, slots, offset = thread_index(), [], 0
    for part in state:
        slots.append(shared(part.dtype, offset) + thread * part.lanes)
        offset += BLOCK * part.lanes * part.dtype.size
    carried, distance = Variables(state), Variables([typed(members >> 1, emitter().index)])
    member = thread // spacing % members
    for _ in loop(0, _logarithm(members)):
        (half,) = distance.get()
        for slot, part in zip(slots, carried.get(), strict=True):
            slot.store(part, (member >= half) & (member < 2 * half))
        synchronize()
        with when(member < half):
            theirs = tuple(
                (slot + half * spacing * part.lanes).load(part.lanes) for slot, part in zip(slots, state, strict=True)
            )
            carried.set(merge(tuple(carried.get()), theirs))
        distance.set([half >> 1])
    return carried.get()


def _logarithm(power_of_two: Number) -> Number:
    if not isinstance(power_of_two, Value):
        return power_of_two.bit_length() - 1
    return ptx("popc.b32", (power_of_two - 1).to(uint32), results=[uint32], pure=True)[0]


class Divisor(NamedTuple):
    """A run-time divisor with its reciprocal, since a GPU has no integer division."""

    value: Number
    magic: Number
    shift: Number

    @staticmethod
    def of(value: int) -> Any:
        if type(value) is Fixed:
            return value
        shift = (value - 1).bit_length()
        return Divisor(value, np.uint32((((1 << shift) - value << 32) // value + 1) % (1 << 32)), np.uint32(shift))

    def __rfloordiv__(self, dividend: Value) -> Value:
        if dividend.dtype.size == 8:
            return dividend // self.value
        word = dividend.to(uint32)
        high = thread_emitter().each_lane("mul.hi.u32", uint32, word, typed(self.magic, uint32, word.lanes))
        return ((high + word) >> self.shift).to(dividend.dtype)

    def __rmod__(self, dividend: Value) -> Value:
        return dividend - dividend // self * self.value


def unravel(flat: Value, divisors: Sequence[Any]) -> list[Number]:
    """The indices of `flat` in a nest whose later counts are `divisors`."""
    indices: list[Number] = []
    for divisor in reversed(divisors):
        indices.insert(0, 0 if type(divisor) is Fixed and divisor == 1 else flat % divisor)
        flat = flat // divisor
    return [flat, *indices]
