"""How a CPU kernel's work is cut into tasks, and what that is expected to cost."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterator, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, cast

from dnnops.cpu.target import Target
from dnnops.kernels.language import Number, Pointer, Value, Variables, emitter, loop, maximum, minimum, typed, where
from dnnops.kernels.signature import Strided
from dnnops.planner.dtypes import DType
from dnnops.planner.layout import ceil_div, round_up
from dnnops.planner.plan import SPARE_BYTES, Plan

if TYPE_CHECKING:
    from dnnops.cpu.emitter import VectorEmitter

LINE_BYTES = 64
CYCLES_PER_US = 3500
BYTES_PER_US = 40_000  # one core's share of memory
STEP_US = 0.1
TEAM_US = 1.0  # to hand a step to the team and collect it
LEAST_US_PER_THREAD = 3.0
TASKS_PER_THREAD = 16  # at most; a slow or late thread loses its remaining tasks to the others
LEAST_US_PER_TASK = 4.0


class Machine(NamedTuple):
    target: Target
    threads: int
    cores: int

    def buffers(self, plan: Plan, dtype: DType, *shapes: Sequence[int]) -> tuple[Machine, tuple[Strided, ...]]:
        """Scratch of these shapes for each thread, and this machine with no more threads than there is room for."""
        size = sum(map(math.prod, shapes)) * dtype.size
        seats = max(min(self.cores, (plan.scratch_limit - SPARE_BYTES) // 4 // size + SPARE_BYTES // 2 // size), 1)
        buffers = tuple(Strided.of(plan.scratch(dtype, [seats, *shape])) for shape in shapes)
        return self._replace(threads=min(self.threads, seats), cores=seats), buffers


class Schedule(NamedTuple):
    seats: int  # threads
    share: int  # tasks for each seat, in each phase
    phases: int = 1


class Task(NamedTuple):
    """Every CPU kernel's first argument."""

    phase: Number
    number: Number
    seat: Number


class Nest(NamedTuple):
    """A loop nest, flattened and cut into equal runs."""

    counts: tuple[Number, ...]
    run: Number

    def indices(self, task: Task) -> Iterator[list[Number]]:
        """Loop over the task's run."""
        return self.between(task.number * self.run, (task.number + 1) * self.run)

    def between(self, first: Number, stop: Number) -> Iterator[list[Number]]:
        """The indices are counted up, so that no iteration divides."""
        varying = [count for count in self.counts if isinstance(count, Value)]
        strides = [math.prod(varying[place + 1 :]) for place in range(len(varying))]
        counters = Variables([first // stride % count for stride, count in zip(strides, varying, strict=True)])
        for _ in loop(first, minimum(stop, math.prod(varying))):
            current = counters.get()
            remaining = iter(current)
            yield [next(remaining) if isinstance(count, Value) else 0 for count in self.counts]
            carry: Number = 1
            for place in reversed(range(len(varying))):
                following = current[place] + carry
                wraps = following == varying[place]
                current[place], carry = where(wraps, 0, following), typed(wraps, emitter().index)
            counters.set(current)


def pieces(counts: Sequence[Number], first: Number, stop: Number, lanes: int) -> Iterator[tuple[Any, ...]]:
    """Loop over a range of a nest of four counts, in vectors that stay in one row: flat index, length and indices."""
    length, row = counts[3], first // counts[3]
    for indices in Nest(tuple(counts[:3]), 0).between(row, (stop - 1) // length + 1):
        start = ((indices[0] * counts[1] + indices[1]) * counts[2] + indices[2]) * length
        last = minimum(start + length, stop)
        for flat in loop(maximum(start, first), last, lanes):
            yield flat, minimum(last - flat, lanes), (*indices, flat - start)


def launch_nest(
    plan: Plan,
    machine: Machine,
    body: Callable[..., None],
    counts: Sequence[int],
    *arguments: Any,
    cycles: float,
    traffic: int,
) -> None:
    """Add a step that calls body(task, nest, *arguments). A count of `Fixed(1)` is left out of the nest."""
    compute, memory, units = cycles / CYCLES_PER_US, traffic / BYTES_PER_US, math.prod(counts)
    serial = math.hypot(compute, memory)  # the two overlap, but never perfectly
    seats = max(1, min(machine.threads, units, int(serial / LEAST_US_PER_THREAD)))
    share = 1 if seats == 1 else max(1, min(TASKS_PER_THREAD, units // seats, int(serial / seats / LEAST_US_PER_TASK)))
    nest = Nest(tuple(counts), ceil_div(units, seats * share))
    # Kernels round differently, so the estimate that picks one ignores the thread count that was asked for.
    sharers = max(1, min(machine.cores, units, int(serial / LEAST_US_PER_THREAD)))
    cost = STEP_US + serial * ceil_div(units, sharers) / units + (TEAM_US if sharers > 1 else 0)
    plan.launch(body, nest, *arguments, schedule=Schedule(seats, share), cost=cost)


def blocks_of(size: int, most: int, unit: int = 1, *, least_count: int = 1) -> tuple[int, int]:
    """Cut `size` into near-equal blocks of whole units, of about `most` at the longest: their length and count."""
    length = round_up(ceil_div(size, round_up(ceil_div(size, max(most, 1)), least_count)), unit)
    return length, ceil_div(size, length)


class Blocks(NamedTuple):
    """A product's tasks: each group's runs of pixels, by its sections of weights.

    A thread gets a range of the outer one. If that is the weights, it reads only those that it has just packed.
    """

    by_weights: Number

    def counts(self, groups: int, runs: int, sections: int) -> tuple[int, ...]:
        return (groups, sections, runs) if self.by_weights else (groups, runs, sections)

    def indices(self, nest: Nest, task: Task) -> Iterator[tuple[Number, Number, Number]]:
        for group, outer, inner in nest.indices(task):
            yield group, where(self.by_weights != 0, inner, outer), where(self.by_weights != 0, outer, inner)


def vector_emitter() -> VectorEmitter:
    return cast("VectorEmitter", emitter())


def prefetch(pointer: Pointer, *, write: bool = False, level: int = 1) -> None:
    """Ask for the cache line at `pointer`. This never faults, so the address may lie outside the buffer."""
    vector_emitter().prefetch(pointer, write, level)
