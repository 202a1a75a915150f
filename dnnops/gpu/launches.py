"""A plan's calls to the driver and to cuBLAS, as a table that native code runs through."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from dnnops.cpu import entry, loader
from dnnops.gpu.schedule import Launch
from dnnops.gpu.threads import BLOCK
from dnnops.kernels.signature import Signature, word
from dnnops.planner.plan import Runner
from dnnops.planner.tensor import Tensor

# What a word can count from, besides a slot's address. OWN is the address of the call's own first word.
STREAM, ZERO, TURN, OWN = -1, -2, -3, -4
ARGUMENTS = 16  # the first so many words are the function's arguments
CAPTURED, CUBLAS_ERRORS = -1, 1 << 20  # statuses
DRIVER_FUNCTIONS = ("cuCtxGetCurrent", "cuCtxPushCurrent", "cuCtxPopCurrent", "cuStreamIsCapturing", "cuLaunchKernelEx")
BUFFER, BUFFER_SIZE, END = 1, 2, 0  # CU_LAUNCH_PARAM_*
COOPERATIVE, CLUSTER_DIMENSION = 2, 4  # CU_LAUNCH_ATTRIBUTE_*
Word = tuple[int, int]  # a slot or one of the above, and what is added to it


class NativeCall(NamedTuple):
    function: int
    words: Sequence[Word]
    kept: object = None  # owns what the words point to
    errors: int = 0  # added to a status of failure
    back: int = 0  # this call and so many before it are a loop of `turns`
    turns: int = 1
    is_cooperative: bool = False

    @property
    def slots(self) -> set[int]:
        return {slot for slot, _ in self.words if slot >= 0}


def fixed(*numbers: int) -> list[Word]:
    return [(ZERO, number) for number in numbers]


def word_of(value: Any) -> Word:
    return (value.slot, value.offset) if isinstance(value, Tensor) else (ZERO, word(value))


def kernel_launch(launch_kernel: int, function: int, launch: Launch, signature: Signature) -> NativeCall:
    """cuLaunchKernelEx's arguments, then the structures that they point to."""
    parameters = [(TURN, 0), *map(word_of, signature.values)]
    config, extra, size, attribute, buffer = ((OWN, 8 * first) for first in (4, 11, 16, 17, 26))
    kind = CLUSTER_DIMENSION if launch.cluster else COOPERATIVE * launch.cooperative
    # A cooperative launch cannot be captured with its parameters in one buffer, so it gets a pointer to each.
    pointers = [(OWN, buffer[1] + 8 * place) for place in range(len(parameters) * launch.cooperative)]
    passing = [(OWN, buffer[1] + 8 * len(parameters)), *fixed(0)] if pointers else [*fixed(0), extra]
    words = [config, *fixed(function), *passing]
    # Each pair of 32-bit fields is one word: the grid's sizes, the block's, and the shared memory.
    words += [*fixed(launch.blocks | 1 << 32, 1 | BLOCK << 32, 1 | 1 << 32, launch.shared_bytes), (STREAM, 0)]
    words += [attribute, *fixed(bool(kind))]
    words += [*fixed(BUFFER), buffer, *fixed(BUFFER_SIZE), size, *fixed(END, 8 * len(parameters))]
    words += fixed(kind, *((launch.cluster | 1 << 32, 1) if launch.cluster else (1, 0)), *[0] * 6)
    return NativeCall(launch_kernel, words + parameters + pointers, is_cooperative=launch.cooperative)


@functools.cache
def _loop() -> int:
    return loader.host_functions("dnnops.gpu.launch_loop", "launch_all")[0]


def runner(
    calls: Sequence[NativeCall],
    slots: int,
    context: int,
    driver: Sequence[int],
    on_status: Callable[[int], None],
    *,
    reports_capture: bool,
) -> Runner:
    """`driver` has the address of each of DRIVER_FUNCTIONS. `launch_loop` describes the program."""

    def place(source: int) -> int:
        """In bytes, among the runner's arguments and then ZERO, TURN and OWN."""
        return 8 * (source + 1 if source >= STREAM else slots - source - 1)

    table = [context, *driver[:4], reports_capture, place(ZERO), 0]
    starts = np.cumsum([0, *(8 * (5 + 2 * len(call.words)) for call in calls)]).tolist()
    for number, call in enumerate(calls):
        table += [call.function, len(call.words), call.errors, call.turns, starts[number] - starts[number - call.back]]
        table += [part for source, added in call.words for part in (place(source), added)]
    table[7] = 8 * len(table)  # where the calls end
    program, room = np.array(table, np.int64), 8 * (4 + max([ARGUMENTS, *(len(call.words) for call in calls)]))
    return entry.builtin(_loop(), program.ctypes.data, room, on_status, (program, [call.kept for call in calls]))
