"""The native side of `launches`, which numba compiles.

A program is a header and then its calls. Each call has five fields, and then two for each of its words: where the
word's base lies among the run's values, and what is added to that.
"""

from __future__ import annotations

from dnnops.cpu.primitives import ask, ask_with, get, helper, put
from dnnops.gpu.launches import CAPTURED

CONTEXT, GET_CONTEXT, PUSH_CONTEXT, POP_CONTEXT, IS_CAPTURING, REPORTS_CAPTURE, SPARE, LENGTH, CALLS = range(0, 72, 8)
FUNCTION, COUNT, ERRORS, TURNS, BACK, WORDS = range(0, 48, 8)


@helper
def call_each(program: int, values: int) -> int:
    zero, call = values + get(program + SPARE), program + CALLS
    turn, own, words = zero + 8, zero + 16, zero + 24
    put(zero, 0), put(turn, 0), put(own, words)
    while call < program + get(program + LENGTH):
        for place in range(get(call + COUNT)):
            field = call + WORDS + 16 * place
            put(words + 8 * place, get(values + get(field)) + get(field + 8))
        status = ask_with(get(call + FUNCTION), words)
        if status:
            return status + get(call + ERRORS)
        if get(call + TURNS) > 1:
            put(turn, (get(turn) + 1) % get(call + TURNS))
            if get(turn):
                call -= get(call + BACK)
                continue
        call += WORDS + 16 * get(call + COUNT)
    if not get(program + REPORTS_CAPTURE):
        return 0
    return ask(get(program + IS_CAPTURING), get(values), zero) or (CAPTURED if get(zero) else 0)


def launch_all(program: int, values: int) -> int:
    """`values` holds the stream and each slot's address, and has room to spare after those."""
    answer = values + get(program + SPARE)
    status = ask(get(program + GET_CONTEXT), answer)
    if status or get(answer) == get(program + CONTEXT):
        return status or call_each(program, values)
    status = ask(get(program + PUSH_CONTEXT), get(program + CONTEXT))
    if not status:
        status = call_each(program, values)
        ask(get(program + POP_CONTEXT), answer)
    return status
