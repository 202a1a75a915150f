"""The native side of `entry`, which numba compiles."""

from __future__ import annotations

from dnnops.cpu.entry import PYTHON_API
from dnnops.cpu.primitives import call, get, put

ITEMS = object.__basicsize__
FUNCTION, PROGRAM, ROOM, ON_STATUS, ALLOCATE, FREE, NO_MEMORY, AS_WORD, AS_INT, LEAVE, RETURN, CALL, DROP = range(
    0, 8 * (4 + len(PYTHON_API)), 8
)


def enter(owner: int, arguments: int, count: int) -> int:
    header = get(owner + ITEMS)
    words = call(get(header + ALLOCATE), 8 * count + get(header + ROOM))
    if not words:
        return call(get(header + NO_MEMORY))
    for place in range(0, 8 * count, 8):
        put(words + place, call(get(header + AS_WORD), get(arguments + place)))
    thread = call(get(header + LEAVE))
    status = call(get(header + FUNCTION), get(header + PROGRAM), words)
    call(get(header + RETURN), thread)
    call(get(header + FREE), words)
    number = call(get(header + AS_INT), status)
    if not status or not number:
        return number
    result = call(get(header + CALL), get(header + ON_STATUS), number)
    call(get(header + DROP), number)
    return result
