"""One array argument of a call, as the planner and the runner each need it."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dnnops.blocked import Blocked
from dnnops.interop import library_of
from dnnops.interop.library import HOST, TRACED, Device, Library
from dnnops.planner.layout import Layout
from dnnops.planner.problem import Operator
from dnnops.planner.tensor import Tensor
from dnnops.planner.weights import Snapshot


def is_array(argument: Any) -> bool:
    return argument is not None and not isinstance(argument, Snapshot)


def is_tracked(array: Any) -> bool:
    """Whether a trace, a framework's differentiation or Dask must see the calls that take it."""
    return library_of(storage(array)).tracks(storage(array))


def storage(array: Any) -> Any:
    return array.buffer if isinstance(array, Blocked) else array


def cleaned(argument: Any, name: str) -> Any:
    """`argument` itself if kernels can read it, else a copy that they can."""
    if not is_array(argument):
        return argument
    buffer = storage(argument)
    clean = library_of(buffer).clean(buffer, name)
    if clean is buffer:
        return argument
    return Blocked(clean, argument.layout, argument.shape) if isinstance(argument, Blocked) else clean


class Argument(NamedTuple):
    name: str
    library: Library
    device: Device
    tensor: Tensor

    @classmethod
    def of(cls, array: Any, name: str, slot: int) -> Argument:
        library = library_of(storage(array))
        tensor, device = library.describe(storage(array)), library.device(storage(array))
        if isinstance(array, Blocked):
            if tensor.size and not tensor.has_layout(Layout.plain(tensor.rank)):
                raise ValueError(f"{name} is a Blocked whose buffer is not C-contiguous")
            tensor = replace(Tensor.dense(tensor.dtype, array.shape, array.memory_order), skew=tensor.skew)
        return cls(name, library, device, replace(tensor, slot=slot))


def described(operator: Operator, inputs: Sequence[Any]) -> tuple[dict[int, Argument], tuple[Any, ...]]:
    """The arrays by slot, and what the check is told of each input: a `Tensor`, a snapshot's slot and spec, or None."""
    arguments = {
        slot: Argument.of(array, operator.array_name(slot), slot)
        for slot, array in enumerate(inputs)
        if is_array(array)
    }
    return arguments, tuple(
        arguments[slot].tensor if slot in arguments else array and (slot, array.spec)
        for slot, array in enumerate(inputs)
    )


def common_device(arguments: list[Argument]) -> Device:
    first = arguments[0]
    if any(argument.device == TRACED for argument in arguments):
        return TRACED
    for other in arguments[1:]:
        if other.device != first.device:
            raise ValueError(
                f"{other.name} is on {other.device} but {first.name} is on {first.device}: move them to one device"
            )
        if first.device != HOST and type(other.library) is not type(first.library):
            raise TypeError(
                f"{other.name} and {first.name} come from different libraries, which may be using different streams"
            )
    return first.device
