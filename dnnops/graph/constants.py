"""Packs a compiled function's constants once, and points its steps at the results."""

from __future__ import annotations

import copy
import zlib
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import numpy as np

from dnnops.graph.tracing import TracingError
from dnnops.interop import library_of
from dnnops.interop.arguments import storage
from dnnops.planner import dtypes, maps
from dnnops.planner.plan import FIRST_CONSTANT, Plan, Step
from dnnops.planner.tensor import ALIGNMENT, Tensor


def _relocated(steps: Sequence[Step], addresses: dict[int, int], null_slot: int) -> list[Step]:
    def moved(tensor: Tensor) -> Tensor:
        if tensor.slot > FIRST_CONSTANT:
            return tensor
        return replace(tensor, slot=null_slot, offset=addresses[tensor.slot] + tensor.offset, skew=0)

    return [step.mapped(moved) for step in steps]


def settled(plan: Plan, null_slot: int, stream: int) -> Plan:
    """The plan with its setup done. `null_slot` has the address 0.

    A borrowed array that the steps read as it is gets copied, so that changing it later has no effect.
    """
    backend, setup = plan.backend, Plan("setup", plan.backend, plan.scratch_slot)
    read = {tensor.slot for step in plan.steps for tensor in step.tensors}
    addresses, kept, owners = {}, {}, {}
    for place, (tensor, array) in enumerate(plan.buffers):
        slot, (low, high), library = FIRST_CONSTANT - place, tensor.span, library_of(storage(array))
        if array is not None and library.staged_call:
            addresses[slot], owners[slot] = backend.upload(np.ascontiguousarray(library.to_numpy(storage(array))))
        elif array is None:
            addresses[slot], owners[slot] = backend.allocate(high)
        else:
            addresses[slot] = library.address(storage(array))
            if slot in read:
                start, owners[slot] = backend.allocate(high - low + ALIGNMENT)
                start += (addresses[slot] + low) % ALIGNMENT
                whole = replace(Tensor.dense(dtypes.uint8, [high - low]), slot=null_slot)
                maps.copy(setup, replace(whole, offset=start), replace(whole, offset=addresses[slot] + low))
                kept[slot] = start - low
    setup.steps += _relocated(plan.setup, addresses, null_slot)
    backend.bind(setup)(stream, *[0] * setup.slots)
    backend.synchronize(stream)
    result = copy.copy(plan)
    result.steps = _relocated(plan.steps, addresses | kept, null_slot)
    result.setup, result.buffers, result.null_slot = (), (), null_slot
    result.owners = tuple(owner for slot, owner in owners.items() if slot in read)
    return result


class Watch:
    """Notices if arrays change while a function is traced, since its compiled form would not change them again."""

    def __init__(self) -> None:
        self.seen: dict[int, tuple[Any, int]] = {}

    @staticmethod
    def _fingerprint(array: Any) -> int:
        return zlib.crc32(library_of(array).to_numpy(array).tobytes())

    def add(self, array: Any) -> None:
        array = storage(array)
        if (
            id(array) not in self.seen
            and library_of(array).device(array).has_kernels
            and not library_of(array).staged_call
        ):
            self.seen[id(array)] = array, self._fingerprint(array)

    def check(self) -> None:
        for array, fingerprint in self.seen.values():
            if self._fingerprint(array) != fingerprint:
                what = library_of(array).describe(array)
                raise TracingError(
                    f"the function wrote to a {what} that it closes over: pass that in, and return its new value"
                )
