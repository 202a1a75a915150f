"""Times each operator call in a block of code."""

from __future__ import annotations

import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

from dnnops import dispatch
from dnnops.calls import Arrays, Call
from dnnops.interop.arguments import is_tracked
from dnnops.interop.library import Device, Library
from dnnops.limits import floor_us
from dnnops.planner.display import table_html
from dnnops.planner.dtypes import DType
from dnnops.planner.plan import Backend, Plan
from dnnops.planner.problem import Operator
from dnnops.tuning import stored_choice

HEADER = "call", "kernel", "time, us", "floor, us", "share"


class Record(NamedTuple):
    call: str
    kernel: str  # the one that is expected to take longest
    microseconds: float
    floor: float  # the microseconds that its bytes or its arithmetic need at the device's limit

    @property
    def share(self) -> float:
        """The floor over the time, which is 1 at the device's limit."""
        return self.floor / self.microseconds if self.microseconds else 0.0

    def cells(self) -> list[str]:
        return [self.call, self.kernel, f"{self.microseconds:.1f}", f"{self.floor:.1f}", f"{self.share:.0%}"]


class Profile(list[Record]):
    def __repr__(self) -> str:
        rows = [list(HEADER), *(record.cells() for record in self)]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            "  ".join(f"{cell:{'<' if n < 2 else '>'}{widths[n]}}" for n, cell in enumerate(row)) for row in rows
        )

    def _repr_html_(self) -> str:
        return table_html(HEADER, (record.cells() for record in self), 3)


@contextmanager
def profile() -> Iterator[Profile]:
    """Lists each call that this thread makes in the block: its kernel, its time, and how near that is to the floor.

    Compiling is left out, and each call waits for the device. The first call of each kind to be profiled finds cold
    caches, and with JAX includes XLA's own compiling, so run the block twice for steady times.

    >>> with dnnops.profile() as calls:
    ...     y = dnnops.softmax(np.ones((2, 3)))
    >>> calls[0].call
    'softmax of float64[2, 3]'
    """
    records = Profile()
    token = dispatch.interceptor.set(Timer(records))
    try:
        yield records
    finally:
        dispatch.interceptor.reset(token)


class Summary(NamedTuple):
    """What timing a call needs to know of it."""

    call: str
    kernel: str
    backend: Backend
    library: Library
    device: Device
    work: tuple[int, float, DType]  # bytes, FLOPs and their type

    @classmethod
    def of(cls, call: Call, plan: Plan) -> Summary:
        tensors = [*(argument.tensor for argument in call.arguments.values()), *call.outputs[bool(call.out) :]]
        moved = sum(tensor.nbytes if tensor.blocks else tensor.unbroadcast().nbytes for tensor in tensors)
        return cls(
            plan.subject,
            plan.main_kernel,
            plan.backend,
            call.library,
            call.device,
            (moved, call.problem.flops, tensors[0].dtype),
        )


# For each runner. Planning again between calls would cool the caches and let the threads fall asleep.
_summaries: WeakKeyDictionary[Any, Summary] = WeakKeyDictionary()


@dataclass(frozen=True)
class Timer:
    """The interceptor of a profile."""

    records: Profile

    def __call__(self, operator: Operator, arrays: Arrays, options: tuple[Any, ...]) -> Any:
        arrays, options, run = dispatch.prepared(operator, arrays, options)
        if any(map(is_tracked, arrays)):
            return run(arrays)  # any calls that it makes are listed
        if run not in _summaries:
            call = Call(operator, arrays, options)
            if not call.device.has_kernels:
                return run(arrays)
            _summaries[run] = Summary.of(call, call.plan(stored_choice(call) or ()))
        return self.measure(_summaries[run], run, arrays)

    def measure(self, summary: Summary, run: Any, arrays: Arrays) -> Any:
        stream, floor = summary.library.stream(summary.device)(), floor_us(summary.backend, *summary.work)
        summary.backend.synchronize(stream)
        start = time.perf_counter()
        result = run(arrays)
        summary.library.wait(result)
        summary.backend.synchronize(stream)
        self.records.append(Record(summary.call, summary.kernel, (time.perf_counter() - start) * 1e6, floor))
        return result
