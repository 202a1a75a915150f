"""The GPU's native launch loop, on a mock of the driver."""

import ctypes

import pytest

from dnnops.cpu.entry import address_of
from dnnops.gpu import launches
from dnnops.gpu.launches import OWN, STREAM, TURN, NativeCall, fixed

CONTEXT = 77


def word_at(address):
    return ctypes.c_int64.from_address(address)


@pytest.mark.parametrize(("current", "is_capturing"), [(CONTEXT, False), (5, True)])
def test_words_loops_contexts_and_failures(current, is_capturing):
    log, kept = [], []

    def mock(count, function):
        kept.append(ctypes.CFUNCTYPE(ctypes.c_int, *[ctypes.c_int64] * count)(lambda *given: function(*given) or 0))
        return address_of(kept[-1])

    driver = [
        mock(1, lambda answer: setattr(word_at(answer), "value", current)),
        mock(1, lambda context: log.append(("push", context))),
        mock(1, lambda _: log.append("pop")),
        mock(2, lambda _, answer: setattr(word_at(answer), "value", is_capturing)),
    ]
    calls = [
        NativeCall(mock(16, lambda *words: log.append(words[-3:])), [*fixed(*range(13)), (STREAM, 0), (0, 4), (1, -1)]),
        NativeCall(mock(1, lambda turn: log.append(turn)), [(TURN, 0)]),
        NativeCall(
            mock(1, lambda at: log.append(word_at(at).value)), [(OWN, 160), *[(TURN, 10)] * 20], back=1, turns=2
        ),
        NativeCall(mock(1, lambda address: address - 100), [(0, 0)], errors=1000),
    ]
    run = launches.runner(calls, 2, CONTEXT, driver, log.append, reports_capture=True)
    for first, statuses in (100, [launches.CAPTURED] * is_capturing), (103, [1003]):
        log.clear()
        run(9, first, 1 << 40)
        made = [(9, first + 4, (1 << 40) - 1), 0, 10, 1, 11]
        assert log == (made if current == CONTEXT else [("push", CONTEXT), *made, "pop"]) + statuses
