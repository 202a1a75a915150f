"""How a CUDA kernel is launched, and what that is expected to cost."""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from dnnops.gpu.threads import BLOCK, WARP, Divisor, block_index, thread_index, unravel
from dnnops.kernels.language import Number, when
from dnnops.planner.layout import ceil_div
from dnnops.planner.plan import Grain, Plan
from dnnops.planner.tensor import ALIGNMENT, Tensor

LAUNCH_US = 5.0
CYCLES_PER_US = 1700
WARP_INSTRUCTIONS_PER_CYCLE = 3.0  # that a multiprocessor sustains, of its peak of 4
HELD_CELLS = 32  # of a row, that a thread keeps in registers
LATENCY_US = 0.5  # of memory


class Gpu(NamedTuple):
    name: str
    capability: int  # 90 for Hopper
    processors: int
    shared_bytes: int  # the most that one block can have
    bytes_per_us: int

    @property
    def grain(self) -> Grain:
        return Grain(16 * self.processors, BLOCK * HELD_CELLS, 12 << 20, self.processors << 14, 1 << 17, ALIGNMENT)


class Launch(NamedTuple):
    """Every block has BLOCK threads."""

    blocks: int
    shared_bytes: int = 0
    cluster: int = 0
    cooperative: bool = False  # its blocks wait for each other, so they must all be resident at once


class Residents(NamedTuple):
    """As a kernel's argument: how many blocks must fit one multiprocessor, which limits each thread's registers."""

    blocks: int


class Repeat(NamedTuple):
    """The schedule of a step that runs the `steps` before it `turns` times in all."""

    steps: int
    turns: int


@contextmanager
def repeated(plan: Plan, turns: int) -> Iterator[None]:
    """Launch the steps added in the block `turns` times. A kernel's first argument counts the turns."""
    first = len(plan.steps)
    yield
    body = plan.steps[first:]
    plan.launch(repeated, schedule=Repeat(len(body), turns), cost=(turns - 1) * sum(step.cost for step in body))  # type: ignore[arg-type]


class Nest(NamedTuple):
    """A loop nest with one thread for each iteration."""

    total: Number
    divisors: tuple[Any, ...]

    @classmethod
    def of(cls, counts: Sequence[int]) -> Nest:
        return cls(math.prod(counts), tuple(map(Divisor.of, counts[1:])))

    def indices(self) -> Iterator[list[Number]]:
        flat = block_index() * BLOCK + thread_index()
        with when(flat < self.total):
            yield unravel(flat, self.divisors)


def in_aligned_runs(tensors: Iterable[Tensor], lanes: int, *lengths: int) -> bool:
    """Whether each tensor starts on a vector's boundary, and each length is a whole number of vectors."""
    return all(tensor.is_aligned(lanes) for tensor in tensors) and not any(length % lanes for length in lengths)


def has_aligned_rows(tensors: Iterable[Tensor], lanes: int, length: int) -> bool:
    """The same for every row. A tensor that repeats one value along its rows needs no alignment."""
    return all(in_aligned_runs([t], lanes, *t.strides[:-1]) for t in tensors if t.strides[-1]) and not length % lanes


def estimate(gpu: Gpu, threads: int, instructions: float, traffic: float, rounds: float = 1) -> float:
    """The microseconds for `threads` that each run `instructions`, and wait for memory `rounds` times."""
    warps = ceil_div(threads, BLOCK * gpu.processors) * BLOCK / WARP
    compute = instructions * max(warps / WARP_INSTRUCTIONS_PER_CYCLE, 2) / CYCLES_PER_US
    waiting = rounds * LATENCY_US * max(warps / 48, 1)
    return LAUNCH_US + math.hypot(compute, traffic / gpu.bytes_per_us, waiting)


def launch_nest(
    plan: Plan,
    gpu: Gpu,
    body: Callable[..., None],
    counts: Sequence[int],
    *arguments: Any,
    instructions: float,
    traffic: float,
) -> None:
    """Add a step that calls body(turn, nest, *arguments)."""
    nest = Nest.of(counts)
    cost = estimate(gpu, nest.total, instructions + 6 * len(counts), traffic)
    plan.launch(body, nest, *arguments, schedule=Launch(ceil_div(nest.total, BLOCK)), cost=cost)
