"""The kernel language: Python that runs once, inside numba's lowering, on proxies that emit code.

Arithmetic on a `Value` emits an instruction, and arithmetic on Python numbers happens at compile time. So
`for ... in range()` unrolls, a list of values is a register tile, and `loop` and `when` are run-time control flow.
"""

from __future__ import annotations

import operator
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from contextvars import ContextVar
from dataclasses import dataclass, replace
from typing import Any

from dnnops.planner.dtypes import DType, boolean

type Number = Any  # a Python number where it is known at compile time, else a Value

COMPARISONS = ("lt", "le", "gt", "ge", "eq", "ne")


def _operator(name: str, *, reflected: bool = False) -> Callable[[Value, Number], Number]:
    def method(self: Value, other: Number) -> Number:
        if isinstance(other, tuple):  # a record such as a prepared divisor has its own reflected method
            return NotImplemented
        return apply(name, other, self) if reflected else apply(name, self, other)

    return method


class Value:
    """A run-time scalar, or a vector of `lanes` of them. `//` and `%` take non-negative operands."""

    __slots__ = ("dtype", "handle", "lanes")

    def __init__(self, handle: Any, dtype: DType, lanes: int = 1) -> None:
        self.handle, self.dtype, self.lanes = handle, dtype, lanes

    __add__, __radd__ = _operator("add"), _operator("add", reflected=True)
    __sub__, __rsub__ = _operator("sub"), _operator("sub", reflected=True)
    __mul__, __rmul__ = _operator("mul"), _operator("mul", reflected=True)
    __truediv__, __rtruediv__ = _operator("truediv"), _operator("truediv", reflected=True)
    __floordiv__, __rfloordiv__ = _operator("floordiv"), _operator("floordiv", reflected=True)
    __mod__, __rmod__ = _operator("mod"), _operator("mod", reflected=True)
    __lshift__, __rlshift__ = _operator("lshift"), _operator("lshift", reflected=True)
    __rshift__ = _operator("rshift")
    __and__ = __rand__ = _operator("and")
    __or__ = __ror__ = _operator("or")
    __xor__ = __rxor__ = _operator("xor")
    __lt__, __le__, __gt__, __ge__ = map(_operator, COMPARISONS[:4])
    __eq__, __ne__ = _operator("eq"), _operator("ne")  # type: ignore[assignment]

    def __neg__(self) -> Value:
        return apply("neg", self) if self.dtype.is_float else 0 - self

    def __invert__(self) -> Value:
        return self ^ (True if self.dtype is boolean else -1)

    def __bool__(self) -> bool:
        raise TypeError("a run-time value has no truth at compile time: use `when` or `where`")

    def __getitem__(self, lane: int) -> Value:
        return shuffle([self], [lane])

    def to(self, dtype: DType) -> Value:
        return self if dtype is self.dtype else emitter().convert(self, dtype)

    def view(self, dtype: DType) -> Value:
        """The same bits as another type of the same size."""
        return self if dtype is self.dtype else emitter().reinterpret(self, dtype)


@dataclass(frozen=True, eq=False)
class Pointer:
    """An address of `dtype` elements. Loads widen to `dtype.compute`, and stores narrow again.

    `where` is a scalar or one flag per lane. Lanes that it turns off are not written, and read as `fill`.
    """

    handle: Any
    dtype: DType
    memory: Any  # what the backend needs to know about the buffer behind it

    def __add__(self, elements: Number) -> Pointer:
        if not isinstance(elements, Value) and elements == 0:
            return self
        return replace(self, handle=emitter().advance(self, elements))

    def load(self, lanes: int = 1, where: Number = True, fill: float = 0) -> Value:
        return emitter().load(self, lanes, where, fill)

    def store(self, value: Number, where: Number = True) -> None:
        emitter().store(self, value if isinstance(value, Value) else typed(value, self.dtype.compute), where)

    def gather(self, offsets: Number, where: Number = True, fill: float = 0) -> Value:
        """A stride that is compiled in as 0 leaves one offset for all the lanes of `where`."""
        (offsets,) = unify(offsets, lanes=where.lanes if isinstance(where, Value) else 1)
        return emitter().gather(self, offsets, where, fill)

    def scatter(self, offsets: Value, value: Value, where: Number = True) -> None:
        emitter().scatter(self, offsets, value, where)


class Emitter(ABC):
    """What a backend implements. Operands arrive as values of one type and lane count."""

    index: DType  # of sizes and loop counters
    lane_index: DType  # of vectors of positions: 32 bits unless an array is huge

    @abstractmethod
    def constant(self, numbers: Sequence[float], dtype: DType) -> Value: ...
    @abstractmethod
    def apply(self, name: str, operands: Sequence[Value], result: DType) -> Value: ...
    @abstractmethod
    def select(self, condition: Value, chosen: Value, otherwise: Value) -> Value: ...
    @abstractmethod
    def convert(self, value: Value, dtype: DType) -> Value: ...
    @abstractmethod
    def reinterpret(self, value: Value, dtype: DType) -> Value: ...
    @abstractmethod
    def shuffle(self, sources: Sequence[Value], lanes: Sequence[int]) -> Value: ...
    @abstractmethod
    def advance(self, pointer: Pointer, elements: Number) -> Any: ...
    @abstractmethod
    def choose(self, condition: Value, chosen: Pointer, otherwise: Pointer) -> Pointer: ...
    @abstractmethod
    def load(self, pointer: Pointer, lanes: int, where: Number, fill: float) -> Value: ...
    @abstractmethod
    def store(self, pointer: Pointer, value: Value, where: Number) -> None: ...
    @abstractmethod
    def gather(self, pointer: Pointer, offsets: Value, where: Number, fill: float) -> Value: ...
    @abstractmethod
    def scatter(self, pointer: Pointer, offsets: Value, value: Value, where: Number) -> None: ...
    @abstractmethod
    def variable(self, like: Value) -> tuple[Callable[[], Value], Callable[[Value], None]]: ...
    @abstractmethod
    def loop(self, start: Value, stop: Value, step: Value, unroll: bool) -> AbstractContextManager[Value]: ...
    @abstractmethod
    def branch(self, condition: Value) -> AbstractContextManager[None]: ...

    def native(self, name: str, *operands: Value) -> Value | None:
        """The hardware's own version of a function in `kernels.functions`, if it has one."""
        return None

    @contextmanager
    def active(self) -> Iterator[None]:
        token = _emitter.set(self)
        try:
            yield
        finally:
            _emitter.reset(token)


_emitter: ContextVar[Emitter] = ContextVar("emitter")
emitter = _emitter.get


def typed(number: Number, dtype: DType, lanes: int = 1) -> Value:
    """`number` as a value of this type, spread over `lanes` if it is a scalar."""
    if not isinstance(number, Value):
        return emitter().constant([number] * lanes, dtype)
    value = number.to(dtype)
    return shuffle([value], [0] * lanes) if value.lanes < lanes else value


def unify(*operands: Number, lanes: int = 1) -> list[Value]:
    """Floats beat integers, a vector of positions beats a scalar, then the wider type wins. Python numbers adapt."""
    values = [operand for operand in operands if isinstance(operand, Value)]
    lanes = max([lanes, *(value.lanes for value in values)])
    if not values:
        return [typed(operand, emitter().lane_index if lanes > 1 else emitter().index, lanes) for operand in operands]
    leader = max(values, key=lambda v: (v.dtype.is_float, not v.dtype.is_float and v.lanes > 1, v.dtype.size))
    return [typed(operand, leader.dtype, lanes) for operand in operands]


_IDENTITIES = {"add": 0, "sub": 0, "mul": 1, "truediv": 1, "floordiv": 1, "lshift": 0, "rshift": 0}


def apply(name: str, *operands: Number) -> Number:
    """Emit one operation, unless a Python operand settles it already."""
    if len(operands) == 2:
        value, known = operands
        if name in ("add", "mul", "and", "or") and not isinstance(value, Value):
            value, known = known, value
        if not isinstance(known, Value):
            if known == _IDENTITIES.get(name):
                return value
            if name in ("and", "or") and isinstance(known, bool):
                return value if known == (name == "and") else known
            if name == "mul" and known == 0 and not value.dtype.is_float:
                return 0
    values = unify(*operands)
    return emitter().apply(name, values, boolean if name in (*COMPARISONS, "below") else values[0].dtype)


def where(condition: Number, chosen: Number, otherwise: Number) -> Number:
    if not isinstance(condition, Value):
        return chosen if condition else otherwise
    first, second = unify(chosen, otherwise, lanes=condition.lanes)
    return emitter().select(condition, first, second)


def choose(condition: Number, chosen: Pointer, otherwise: Pointer) -> Pointer:
    """`where` for pointers."""
    if not isinstance(condition, Value):
        return chosen if condition else otherwise
    return emitter().choose(condition, chosen, otherwise)


def _extremum(name: str, fold: Callable[[Any, Any], Any], identity: str) -> Callable[[Number, Number], Number]:
    def extremum(left: Number, right: Number) -> Number:
        if not isinstance(left, Value):
            left, right = right, left
        if not isinstance(left, Value):
            return fold(left, right)
        if not isinstance(right, Value) and right == getattr(left.dtype, identity):
            return left
        return apply(name, left, right)

    return extremum


maximum, minimum = _extremum("max", max, "lowest"), _extremum("min", min, "highest")  # both propagate NaN


def fma(left: Number, right: Number, addend: Number) -> Value:
    """left * right + addend. For int32, the product is the dot product of four unsigned and four signed bytes."""
    operands = unify(left, right, addend)
    if operands[0].dtype.is_float:
        return apply("fma", *operands)
    result = emitter().native("dot_bytes", *operands)
    if result is None:
        unsigned, signed, result = operands
        for shift in range(0, 32, 8):
            result += (unsigned >> shift & 0xFF) * (signed << 24 - shift >> 24)
    return result


def below(index: Number, stop: Number) -> Number:
    """0 <= index < stop, in one comparison."""
    if isinstance(index, Value) or isinstance(stop, Value):
        return apply("below", index, stop)
    return 0 <= index < stop


def positions(numbers: Sequence[int]) -> Number:
    """A vector of small constant integers; one integer if they are all equal."""
    return numbers[0] if len(set(numbers)) == 1 else emitter().constant(numbers, emitter().lane_index)


def first_lanes(count: Number, lanes: int) -> Number:
    """Flags that are set in the first `count` of `lanes` lanes."""
    if not isinstance(count, Value) and count >= lanes:
        return True
    return positions(range(lanes)) < count


def shuffle(sources: Sequence[Value], lanes: Sequence[int]) -> Value:
    """Pick `lanes` from equally wide `sources` laid end to end."""
    if list(lanes) == list(range(sources[0].lanes)):
        return sources[0]
    return emitter().shuffle(sources, lanes)


def transposed(vectors: Sequence[Value]) -> list[Value]:
    """The columns of a square of values, whose side is a power of two."""
    lanes, half = len(vectors), len(vectors) // 2
    zips = [[first + lane // 2 + lane % 2 * lanes for lane in range(lanes)] for first in (0, half)]
    for _ in range(half.bit_length()):
        vectors = [shuffle([vectors[n], vectors[n + half]], order) for n in range(half) for order in zips]
    return list(vectors)


def in_pairs(merge: Callable[[Any, Any], Any], items: Sequence[Any]) -> Any:
    """`functools.reduce` as a balanced tree, whose steps need not wait for each other."""
    half = len(items) // 2
    return merge(in_pairs(merge, items[:half]), in_pairs(merge, items[half:])) if half else items[0]


def fold_lanes(merge: Callable[[Any, Any], Any], state: tuple[Value, ...]) -> tuple[Value, ...]:
    """Merge the lanes of `state` down to one, by halves."""
    while (half := state[0].lanes // 2) > 0:
        state = merge(*(tuple(shuffle([v], range(first, first + half)) for v in state) for first in (0, half)))
    return state


def lane_sum(value: Value) -> Value:
    return fold_lanes(lambda left, right: tuple(map(operator.add, left, right)), (value,))[0]


def loop(start: Number, stop: Number | None = None, step: Number = 1, *, unroll: bool = False) -> Iterator[Number]:
    """`range` at run time, for a positive step. `unroll` lets the compiler overlap iterations."""
    if stop is None:
        start, stop = 0, start
    if not any(isinstance(bound, Value) for bound in (start, stop, step)) and stop - start <= step:
        yield from range(start, stop, step)
        return
    first, last, stride = (typed(bound, emitter().index) for bound in (start, stop, step))
    with emitter().loop(first, last, stride, unroll) as index:
        yield index


def when(condition: Number) -> AbstractContextManager[None]:
    """`if` at run time."""
    return nullcontext() if condition is True else emitter().branch(typed(condition, boolean))


class Variables:
    """Values that live across the iterations of a `loop` or the end of a `when`."""

    def __init__(self, values: Sequence[Value]) -> None:
        self._slots = [(*emitter().variable(value), value) for value in values]
        self.set(values)

    def get(self) -> list[Value]:
        return [read() for read, _, _ in self._slots]

    def set(self, values: Sequence[Number]) -> None:
        for (_, write, like), value in zip(self._slots, values, strict=True):
            write(typed(value, like.dtype, like.lanes))
