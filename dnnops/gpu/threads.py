"""What a CUDA thread knows of the others, and how it talks to them."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, cast

import numpy as np

from dnnops.gpu.emitter import GLOBAL, SHARED, Place, ThreadEmitter, joined
from dnnops.kernels.language import Number, Pointer, Value, Variables, emitter, loop, maximum, minimum, typed, when
from dnnops.planner.dtypes import DType, boolean, int32, uint32, uint64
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


def from_lane(word: Value, lane: Number, mode: str = "idx") -> Value:
    """A value from another lane of the warp; in "bfly" mode, from this lane ^ `lane`. Every lane must take part."""
    if word.dtype.size == 8:
        low, high = (from_lane((word.view(uint64) >> shift).to(uint32), lane, mode).to(uint64) for shift in (0, 32))
        return (high << 32 | low).view(word.dtype)
    (bits,) = ptx(f"shfl.sync.{mode}.b32", word.view(uint32), _narrow(lane), WARP - 1, -1, results=[uint32])
    return bits.view(word.dtype)


def _from_partner(value: Value, distance: int) -> Value:
    return joined([from_lane(value[lane], distance, "bfly") for lane in range(value.lanes)])


def across_lanes(merge: Callable[[Value, Value], Value], value: Value, members: int = WARP) -> Value:
    """`combine` for one value of a fixed number of adjacent threads in a warp."""
    for power in range(members.bit_length() - 1):
        value = merge(value, _from_partner(value, 1 << power))
    return value


def any_in_block(flag: Value) -> Value:
    return ptx("bar.red.or.pred", 0, flag, results=[boolean])[0]


def block_sum(value: Value) -> Value:
    return combine(lambda left, right: (left[0] + right[0],), [value], 1, BLOCK)[0]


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
    """Merge the states of `members` threads that lie `spacing` apart, and give each of them the result.

    Both are powers of two. The whole block must call this, with shared memory for one state in each thread.
    """
    thread, carried, span = thread_index(), Variables(state), spacing * members

    def within_warp(takes_part: Callable[[int], Number]) -> None:
        for distance in (1, 2, 4, 8, 16):
            with when(takes_part(distance)):
                mine = carried.get()
                carried.set(merge(tuple(mine), tuple(_from_partner(part, distance) for part in mine)))

    if isinstance(spacing, Value) or not isinstance(span, Value):
        within_warp(lambda distance: (spacing <= distance) & (span > distance))
    else:  # a whole warp is the usual case, and its steps cost less than their tests would
        with when(span >= WARP):
            within_warp(lambda distance: spacing <= distance)
        with when(span < WARP):
            within_warp(lambda distance: (spacing <= distance) & (span > distance))
    with when((span > WARP) & (members > 1)):
        sizes = [BLOCK * part.lanes * part.dtype.size for part in state]
        slots = [shared(part.dtype, sum(sizes[:place])) for place, part in enumerate(state)]

        def read(source: Number) -> tuple[Value, ...]:
            return tuple((slot + source * part.lanes).load(part.lanes) for slot, part in zip(slots, state, strict=True))

        for slot, part in zip(slots, carried.get(), strict=True):
            (slot + thread * part.lanes).store(part)
        synchronize()
        step = maximum(spacing, WARP)
        first = thread & -span | thread & step - 1
        carried.set(read(first))
        for other in loop(step, span, step):
            carried.set(merge(tuple(carried.get()), read(first + other)))
        synchronize()
    return carried.get()


class Crowd:
    """The `members` threads that share one iteration of a nest. They are `adjacent`, or else a block's rows apart."""

    def __init__(self, total: Number, divisors: Sequence[Any], members: Value, *, adjacent: bool) -> None:
        thread = thread_index()
        self.shift = ptx("popc.b32", (members - 1).to(uint32), results=[uint32], pure=True)[0].to(thread.dtype)
        crowds = typed(BLOCK, thread.dtype) >> self.shift
        if adjacent:
            self.member, place = thread & members - 1, thread >> self.shift
        else:
            self.member, place = thread * members // BLOCK, thread & crowds - 1
        flat = block_index() * crowds + place
        self.members, self.spacing, self.exists = members, 1 if adjacent else crowds, flat < total
        self.indices = unravel(minimum(flat, total - 1), divisors)  # those past the end still reach every barrier
        self.is_first = self.exists & (self.member == 0)

    def combine(self, merge: Callable[[Any, Any], Any], state: Sequence[Value]) -> list[Value]:
        return combine(merge, state, self.spacing, self.members)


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
