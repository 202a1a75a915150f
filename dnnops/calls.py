"""From a call's arrays to its checked problem, and a plan for that."""

from __future__ import annotations

from dataclasses import replace
from typing import Any

from dnnops.backends import backend_for, cpu_backend
from dnnops.blocked import Blocked
from dnnops.interop import library_of
from dnnops.interop.arguments import Argument, cleaned, common_device, described, is_array, storage
from dnnops.interop.library import HOST, TRACED
from dnnops.planner.plan import Plan
from dnnops.planner.problem import Operator, make_plan

Arrays = tuple[Any, ...]
LARGEST_RESULT = 1 << 48  # bytes; no machine can address more


def clean_arrays(operator: Operator, arrays: Arrays) -> Arrays:
    *inputs, out = arrays
    if cleaned(out, "out") is not out:
        raise TypeError(f"out must be an ordinary array that can be written in place, got {out!r:.60}")
    if inputs[0] is None:
        raise TypeError(f"{operator.arrays[0]} must be an array, got None")
    inputs = [cleaned(array, operator.array_name(place)) for place, array in enumerate(inputs)]
    lead = storage(inputs[0])
    library = library_of(lead)
    for place, array in enumerate(inputs):
        # A library that keeps its buffers to itself can neither lend one nor borrow one, so copy across.
        other = library_of(storage(array)) if is_array(array) else library
        is_foreign = type(other) is not type(library) and (library.staged_call or other.staged_call)
        if is_foreign and other.device(storage(array)) == HOST and library.device(lead) in (HOST, TRACED):
            inputs[place] = cleaned(library.from_numpy(other.to_numpy(array), lead), operator.array_name(place))
    return (*inputs, out)


class Call:
    """A checked call. Only the description of its arrays is kept, never the arrays."""

    def __init__(self, operator: Operator, arrays: Arrays, options: tuple[Any, ...]) -> None:
        self.operator, self.options, self.out_slot = operator, options, len(arrays) - 1
        self.arguments, inputs = described(operator, arrays[:-1])
        if is_array(arrays[-1]):
            self.arguments[self.out_slot] = Argument.of(arrays[-1], "out", self.out_slot)
        self.library, self.device = self.arguments[0].library, common_device(list(self.arguments.values()))
        self.problem = operator.check(*inputs, *options)
        self.outputs = [replace(y, dtype=self.library.result_type(y.dtype)) for y in self.problem.outputs]
        if any(output.nbytes > LARGEST_RESULT for output in self.outputs):
            raise ValueError(f"the result would be {self.outputs[0]}, which no machine can hold")
        self.blocked_slots = {slot for slot, array in enumerate(arrays) if isinstance(array, Blocked)}
        self.out = self.arguments.get(self.out_slot)
        if self.out:
            self._check_out(self.out, arrays[-1])

    def _check_out(self, out: Argument, array: Any) -> None:
        expected, given = self.outputs[0], out.tensor
        if (given.dtype, given.shape) != (expected.dtype, expected.shape):
            raise (ValueError if given.dtype is expected.dtype else TypeError)(f"out must be {expected}, got {given}")
        if given.overlaps_itself:
            raise ValueError("out is a broadcast view, so its elements share memory")
        if self.library.staged_call:
            self.library.begin_write(array, "out")
        self.outputs[0] = given

    def plan(self, preferred: tuple[str, ...] = (), *, aliased: bool = False) -> Plan:
        if not self.device.has_kernels:
            raise ValueError(f"there is no plan on {self.device}: explain a call on CPU or CUDA arrays")
        first_slot = self.out_slot + (self.out is None)
        backend = cpu_backend(1) if self.operator.is_serial and self.device == HOST else backend_for(self.device)
        return make_plan(self.problem, backend, first_slot, self.outputs, preferred, aliased=aliased)
