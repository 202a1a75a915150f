"""Measured tuning: time every candidate, and remember the winner for this device."""

from __future__ import annotations

import json
import time

from dnnops import running
from dnnops.backends import backend_for
from dnnops.calls import Arrays, Call
from dnnops.kernels import cache
from dnnops.settings import get_tuning

ROUNDS = 5
ROUND_SECONDS = 0.002
HOPELESS = 30  # a candidate whose estimate is this many times the best one's is not timed

Choice = tuple[str, ...]


def _key(call: Call) -> str:
    return f"tuning {backend_for(call.device).identity} {call.problem!r}"


def stored_choice(call: Call) -> Choice | None:
    stored = cache.read(_key(call)) if get_tuning() != "off" and call.device.has_kernels else None
    return None if stored is None else tuple(json.loads(stored))


def tuned_choice(call: Call, arrays: Arrays) -> Choice:
    """The candidates that should win whatever their estimates."""
    winner = stored_choice(call)
    if winner is None and get_tuning() == "on" and call.device.has_kernels:
        inputs = (*arrays[:-1], None)  # timing must not write to `out`, which may be an input too
        seconds = time_candidates(Call(call.operator, inputs, call.options), inputs)
        winner = min(seconds, key=seconds.__getitem__)
        cache.write(_key(call), json.dumps(winner).encode())
    return winner or ()


def time_candidates(call: Call, arrays: Arrays) -> dict[Choice, float]:
    """The seconds a call takes with each candidate. The planner's own choice is the empty tuple."""
    own, stream = call.plan(), call.library.stream(call.device)
    plans = {choice: call.plan(choice) if choice else own for choice in own.alternatives()}
    runners = {choice: running.runner(call, plan) for choice, plan in plans.items() if plan.cost <= HOPELESS * own.cost}

    def seconds_per_call(choice: Choice, count: int) -> float:
        start = time.perf_counter()
        for _ in range(count):
            result = runners[choice](arrays)
        call.library.wait(result)
        own.backend.synchronize(stream())
        return (time.perf_counter() - start) / count

    best = {choice: min(seconds_per_call(choice, 1) for _ in range(2)) for choice in runners}
    for _ in range(ROUNDS):  # in turns, so that a drifting clock favours none
        for choice, seconds in best.items():
            best[choice] = min(seconds, seconds_per_call(choice, 1 + int(ROUND_SECONDS / seconds)))
    return best
