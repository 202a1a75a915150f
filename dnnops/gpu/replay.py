"""Replays a long run of launches as one CUDA graph."""

from __future__ import annotations

import threading
import weakref
from collections.abc import Callable, Collection, Sequence
from typing import Any

from cuda.bindings import driver

from dnnops.gpu.driver import checked
from dnnops.gpu.launches import NativeCall
from dnnops.planner.plan import Runner

LEAST_LAUNCHES = 4
MOST_GRAPHS = 16


class _Graph:
    def __init__(self, launch: Runner, addresses: Sequence[int]) -> None:
        stream = checked(driver.cuStreamCreate(driver.CUstream_flags.CU_STREAM_NON_BLOCKING.value))
        checked(driver.cuStreamBeginCapture(stream, driver.CUstreamCaptureMode.CU_STREAM_CAPTURE_MODE_RELAXED))
        try:
            launch(int(stream), *addresses)
        finally:
            graph = checked(driver.cuStreamEndCapture(stream))
            checked(driver.cuStreamDestroy(stream))
        self.handle = checked(driver.cuGraphInstantiate(graph, 0))
        checked(driver.cuGraphDestroy(graph))
        weakref.finalize(self, driver.cuGraphExecDestroy, self.handle).atexit = False  # it waits for queued launches


def replayed_part(calls: Sequence[NativeCall], steady: set[Any]) -> slice:
    """The `steady` slots seldom move, unlike the caller's arrays.

    A few launches at each end stay out of the graph, if that frees it from the arguments or from the results.
    """
    moving, edge = [place for place, call in enumerate(calls) if call.slots - steady], max(len(calls) // 4, 1)
    first = max((place + 1 for place in moving if place < edge), default=0)
    stop = min((place for place in moving if place >= len(calls) - edge), default=len(calls))
    cuts_loop = any(place - call.back < cut <= place for place, call in enumerate(calls) for cut in (first, stop))
    return slice(0, len(calls)) if cuts_loop or any(first <= place < stop for place in moving) else slice(first, stop)


def replaying(
    whole: Runner, parts: Sequence[Runner | None], slots: Collection[int], current: Callable[[], Any], context: int
) -> Runner:
    """`parts` come before the graph, make it up, and follow it. `current()` makes `context` current for a block.

    A graph holds the addresses of its `slots`. Allocators hand the same few out again, so one is made for any that come
    twice.
    """
    graphs: dict[tuple[int, ...], _Graph | None] = {}
    (before, middle, after), lock = parts, threading.Lock()
    assert middle

    def run(stream: int, *addresses: int) -> Any:
        if int(driver.cuCtxGetCurrent()[1]) != context:
            with current():
                return run(stream, *addresses)
        key = tuple([addresses[slot] for slot in slots])
        with lock:
            is_captured = checked(driver.cuStreamIsCapturing(stream))  # the caller is making a graph of its own
            if is_captured or key not in graphs:
                if len(graphs) >= MOST_GRAPHS:
                    del graphs[next(iter(graphs))]
                graphs.setdefault(key, None)
                return whole(stream, *addresses)
            graph = graphs[key] = graphs.pop(key) or _Graph(middle, addresses)
            if before:
                before(stream, *addresses)
            checked(driver.cuGraphLaunch(graph.handle, stream))
            return after and after(stream, *addresses)

    return run
