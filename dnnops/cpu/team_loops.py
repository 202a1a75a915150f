"""The thread team's native side, which numba compiles. `team` describes the memory that it works on.

A step is a number of phases, each of `seats * share` tasks. Every thread starts on its own share, so that its
caches stay useful, and then takes what others have left. No task waits for another, so the caller can finish
a step alone, however late the workers are.
"""

from __future__ import annotations

from dnnops.cpu.primitives import add, ask, call, get, helper, pause, put, replace, swap
from dnnops.cpu.team import (
    ACQUIRE,
    ADDRESSES,
    ASLEEP,
    BUSY,
    CLAIMED,
    DONE,
    HEADER_BYTES,
    IDLE,
    LOCK,
    OFFERED,
    POOL,
    RELEASE,
    SEAT_BYTES,
    SEATS,
    SIZE,
    STATE,
    STEP,
    STEP_BYTES,
    TAKEN,
    YIELD,
)

PATIENCE = 100  # spins before taking another thread's tasks in a step of many phases
SPINS = 1000  # spins before offering the core to other threads
YIELDS = 300  # offers before an idle worker sleeps


@helper
def relax(team: int, spins: int) -> None:
    if spins > SPINS:
        call(get(team + YIELD))
    else:
        pause(0)


@helper
def serve(team: int, seat: int) -> None:
    """Take part in the team's current step."""
    step, addresses = get(team + STEP), get(team + ADDRESSES)
    kernel, words, phases, seats, share = get(step), get(step + 8), get(step + 16), get(step + 24), get(step + 32)
    phase, eager = get(team + DONE) // (seats * share), phases == 1
    while phase < phases:
        goal, first, stolen = (phase + 1) * seats * share, phase * share, False
        for turn in range(seats):
            if turn == 1 and not eager:
                for _ in range(PATIENCE):
                    if get(team + DONE) >= goal:
                        break
                    pause(0)
            if turn and get(team + DONE) >= goal:
                break
            owner = seat + turn - (seats if seat + turn >= seats else 0)
            counter, finished = team + SEATS + owner * SEAT_BYTES + CLAIMED, 0
            claimed = get(counter)
            while claimed < first + share:
                if replace(counter, claimed, claimed + 1):
                    call(kernel, words, addresses, phase, owner * share + claimed - first, seat)
                    finished += 1
                claimed = get(counter)
            if finished:
                add(team + DONE, finished)
                stolen = stolen or turn > 0
        phase, eager, spins = phase + 1, stolen, 0
        while phase < phases and get(team + DONE) < goal:
            spins += 1
            relax(team, spins)


def work(team: int, seat: int) -> None:
    """A worker's whole life."""
    mine, idle = team + SEATS + seat * SEAT_BYTES, 0
    while True:
        if get(mine + STATE) == OFFERED and replace(mine + STATE, OFFERED, TAKEN):
            serve(team, seat)
            put(mine + STATE, IDLE)
            idle = 0
        elif idle < SPINS + YIELDS:
            idle += 1
            relax(team, idle)
        else:
            swap(mine + ASLEEP, 1)
            # Whoever clears the flag settles it: the caller by releasing the lock, this thread by staying up.
            if get(mine + STATE) != OFFERED or swap(mine + ASLEEP, 0) == 0:
                call(get(team + ACQUIRE), get(mine + LOCK), 1)
            idle = 0


def visit(team: int) -> None:
    """A borrowed OpenMP thread's part in a step."""
    seat = ask(get(get(team + POOL) + 16))
    if seat < get(get(team + STEP) + 24):
        serve(team, seat)


@helper
def lead(team: int, seats: int) -> None:
    """Offer the step to our own workers, take part in it, and wait for those that joined."""
    first, last = team + SEATS + SEAT_BYTES, team + SEATS + seats * SEAT_BYTES
    for theirs in range(first, last, SEAT_BYTES):
        put(theirs + STATE, OFFERED)
    swap(team + BUSY, 1)  # a full fence: the offers must be visible before the flags are read
    for theirs in range(first, last, SEAT_BYTES):
        if get(theirs + ASLEEP) and swap(theirs + ASLEEP, 0):
            call(get(team + RELEASE), get(theirs + LOCK))
    serve(team, 0)
    for theirs in range(first, last, SEAT_BYTES):
        spins = 0
        while get(theirs + STATE) != IDLE and not replace(theirs + STATE, OFFERED, IDLE):
            spins += 1
            relax(team, spins)


def run(program: int, values: int) -> None:
    """`values` holds a pool to borrow, and then each slot's address."""
    team, pool, addresses, first = get(program), get(values), values + 8, program + HEADER_BYTES
    for step in range(first, first + get(program + 16) * STEP_BYTES, STEP_BYTES):
        seats = get(step + 24)
        if seats == 1 or seats > get(team + SIZE) or swap(team + BUSY, 1):  # a busy team leaves the caller alone
            for phase in range(get(step + 16)):
                for task in range(seats * get(step + 32)):
                    call(get(step), get(step + 8), addresses, phase, task, 0)
            continue
        put(team + STEP, step), put(team + ADDRESSES, addresses), put(team + POOL, pool), put(team + DONE, 0)
        for seat in range(seats):
            put(team + SEATS + seat * SEAT_BYTES + CLAIMED, 0)
        if pool and get(pool) and ask(get(pool + 8)) >= seats:
            call(get(pool), get(program + 8), team, 0, 0)  # all its threads, since a smaller region would end the rest
        else:
            lead(team, seats)
        put(team + BUSY, 0)
