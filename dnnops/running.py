"""From a planned call to the function that runs it: the allocation of results, and the launch."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from dnnops.blocked import Blocked
from dnnops.calls import Arrays, Call
from dnnops.interop.arguments import is_array, storage
from dnnops.interop.host_memory import data_address, thread_scratch
from dnnops.interop.library import HOST
from dnnops.planner import dtypes
from dnnops.planner.layout import Layout
from dnnops.planner.plan import OWN, SCRATCH_ALIGNMENT, Plan
from dnnops.planner.tensor import Tensor
from dnnops.planner.weights import Snapshot

Run = Callable[[Arrays], Any]


def runner(call: Call, plan: Plan) -> Run:
    run = (_staged if call.library.staged_call else _guarded if call.out else _direct)(call, plan)
    run.held_bytes = plan.constant_bytes  # type: ignore[attr-defined]
    return run


def _bound(plan: Plan) -> tuple[Callable[..., Any], Snapshot]:
    """The plan's launch, and the owner of its tables."""
    tables = Snapshot(None, None)
    return plan.backend.bind(replace(plan, owners=(*plan.owners, tables)) if plan.constant_bytes else plan), tables


def _direct(call: Call, plan: Plan) -> Run:
    """Allocate with the caller's library, and pass the kernels its addresses and stream.

    A small call spends most of its time here, so the function is written out for this plan, with no loops.
    Only our own numbers go into its text.
    """
    fresh, library, (launch, tables) = call.outputs[bool(call.out) :], call.library, _bound(plan)
    scratch, on_host = Tensor.dense(dtypes.uint8, [plan.scratch_bytes + SCRATCH_ALIGNMENT]), call.device == HOST
    names: dict[str, Any] = {
        "launch": launch,
        "stream": library.stream(call.device),
        "address": library.allocated_address(),
        "backend": plan.backend,
        "tables": tables,
        "finish": _finisher(call, fresh),
        "workspace": functools.partial(thread_scratch, scratch.size) if on_host else _allocator(call, scratch),
        "scratch_address": data_address if on_host else library.allocated_address(),
        **{f"address{slot}": _address_getter(call, slot) for slot in call.arguments},
        **{f"allocate{place}": _allocator(call, output) for place, output in enumerate(fresh)},
        **{f"packing{place}": packing for place, (_, packing) in enumerate(plan.packings)},
    }
    results = [f"result{place}" for place in range(len(fresh))]
    addresses = [
        f"address{slot}(arrays[{slot}])" if slot in call.arguments else "0" for slot in range(call.out_slot + 1)
    ]
    addresses += [f"address({result})" for result in results]
    addresses.append(f"-(-scratch_address(scratch) & -{SCRATCH_ALIGNMENT})" if plan.scratch_bytes else "0")
    addresses += [
        str(tables.address(plan.backend, packing))
        if slot == OWN
        else f"arrays[{slot}].address(backend, packing{place})"
        for place, (slot, packing) in enumerate(plan.packings)
    ]
    lines = [f"{result} = allocate{place}()" for place, result in enumerate(results)]
    lines += ["scratch = workspace()"] * bool(plan.scratch_bytes)
    lines.append(f"launch(stream(), {', '.join(addresses)})")
    if library.export or any(_is_blocked(call, output) for output in fresh):
        lines.append(f"[{', '.join(results)}] = finish([{', '.join(results)}])")
    lines.append(f"return {', '.join(['arrays[-1]'] * bool(call.out) + results) or ()}")
    exec("\n    ".join(["def run(arrays):", *lines]), names)
    return names.pop("run")


def _guarded(call: Call, plan: Plan) -> Run:
    """Check `out` on each call, since neither its flags nor its address are part of the plan's key."""
    assert call.out
    begin_write, (low, high) = call.out.library.begin_write, call.out.tensor.span
    out_address, same = _address_getter(call, call.out_slot), call.problem.in_place and call.out.tensor
    inputs = [
        (slot, _address_getter(call, slot), *argument.tensor.span, replace(argument.tensor, slot=call.out_slot) == same)
        for slot, argument in call.arguments.items()
        if slot != call.out_slot
    ]
    usual, preferred = _direct(call, plan), plan.preferred
    aliased = functools.cache(lambda: _direct(call, call.plan(preferred, aliased=True)))

    def run(arrays: Arrays) -> Any:
        begin_write(storage(arrays[-1]), "out")
        target = out_address(arrays[-1])
        for slot, address, first, last, may_coincide in inputs:
            distance = address(arrays[slot]) - target
            if low - last < distance < high - first and (distance or not may_coincide):
                return aliased()(arrays)
        return usual(arrays)

    return run


def _staged(call: Call, plan: Plan) -> Run:
    """For a library that allocates the results itself, and calls the plan when it is ready."""
    (launch, tables), finish, count = _bound(plan), _finisher(call, call.outputs), len(call.outputs)
    results = [(y.dtype, y.layout.storage_shape(y.shape) if _is_blocked(call, y) else y.shape) for y in call.outputs]
    # The host's scratch is our own, since the library's would be fresh pages on each call.
    scratch_bytes = plan.scratch_bytes + SCRATCH_ALIGNMENT
    results += [(dtypes.uint8, (scratch_bytes,))] * (plan.scratch_bytes > 0 and call.device != HOST)

    def execute(addresses: list[int], stream: int, *packed: int) -> None:
        scratch = thread_scratch(scratch_bytes) if len(results) == count else None
        start = addresses.pop() if scratch is None else data_address(scratch)
        launch(stream, *addresses, -(-start & -SCRATCH_ALIGNMENT), *packed)

    @functools.lru_cache(maxsize=8)
    def stage(*owners: Snapshot) -> Callable[..., Sequence[Any]]:
        assert call.library.staged_call
        packed = [owner.address(plan.backend, way) for owner, (_, way) in zip(owners, plan.packings, strict=True)]
        # The callback holds the weights' owners, so they live for as long as XLA can call it.
        return call.library.staged_call(call.device, results, lambda *given, kept=owners: execute(*given, *packed))

    def run(arrays: Arrays) -> Any:
        staged = stage(*(tables if slot == OWN else arrays[slot] for slot, _ in plan.packings))
        buffers = staged(*(storage(array) if is_array(array) else None for array in arrays))
        outputs = finish(buffers[:count])
        return outputs[0] if count == 1 else tuple(outputs)

    return run


def reference(call: Call, arrays: Arrays) -> Any:
    """The run on a device with no kernels."""
    from array_api_compat import array_namespace

    if call.blocked_slots or any(output.blocks for output in call.outputs):
        raise ValueError(f"blocked layouts need a CPU or CUDA array, got one on {call.device}")
    *inputs, out = arrays
    results = call.problem.reference(array_namespace(inputs[0]), *inputs)
    if call.out:
        call.out.library.begin_write(out, "out")
        out[...] = results[0]
        results = (out, *results[1:])
    return results[0] if len(results) == 1 else results


def _is_blocked(call: Call, output: Tensor) -> bool:
    return bool(output.blocks) or not (call.library.has_strides or output.has_layout(Layout.plain(output.rank)))


def _finisher(call: Call, outputs: Sequence[Tensor]) -> Callable[[Sequence[Any]], list[Any]]:
    """A function from the buffers that were made for `outputs` to what the caller gets."""
    export = call.library.export or (lambda buffer: buffer)
    wrappers = [(y.layout, y.shape) if _is_blocked(call, y) else None for y in outputs]
    return lambda buffers: [
        Blocked(export(buffer), *wrapper) if wrapper else export(buffer)
        for buffer, wrapper in zip(buffers, wrappers, strict=True)
    ]


def _allocator(call: Call, output: Tensor) -> Callable[[], Any]:
    if output.blocks:
        output = Tensor.dense(output.dtype, output.layout.storage_shape(output.shape))
    return call.library.allocator(output.dtype, output.shape, output.layout.order, call.device)


def _address_getter(call: Call, slot: int) -> Callable[[Any], int]:
    address = call.arguments[slot].library.address
    return (lambda array: address(array.buffer)) if slot in call.blocked_slots else address
