"""The one way through: every operator calls `call`, which finds or makes the plan and runs it."""

from __future__ import annotations

import functools
import importlib
import sys
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any

from dnnops import running
from dnnops.calls import Arrays, Call, clean_arrays
from dnnops.interop import library_of, signatures
from dnnops.interop.arguments import is_tracked, storage
from dnnops.kernels import progress
from dnnops.planner.problem import Operator
from dnnops.planner.store import remember, runners
from dnnops.tuning import tuned_choice

# While this is set, it receives each call in place of the kernels. `explain` uses it, and so can a tracer.
interceptor: ContextVar[Callable[[Operator, Arrays, Any], Any] | None] = ContextVar("interceptor", default=None)
_intercepting, _modules = interceptor.get, sys.modules


def call(operator: Operator, arrays: Arrays, options: tuple[Any, ...]) -> Any:
    """Run `operator`. `arrays` holds its inputs, which may be None or a `Snapshot`, and then `out` or None."""
    torch = _modules.get("torch")
    if torch is not None and torch.compiler.is_dynamo_compiling():  # it cannot see into kernels, so it must step over
        return torch.compiler.disable(call)(operator, arrays, options)
    intercept = _intercepting()
    if intercept is not None:
        return intercept(operator, arrays, options)
    try:
        if len(arrays) == 2 and arrays[1] is None:  # the commonest case, without the loop's cost
            run = runners[operator, options, signatures[type(arrays[0])](arrays[0]), None]
        else:
            key = [operator, options]
            for array in arrays:
                key.append(array if array is None else signatures[type(array)](array))  # noqa: PERF401
            run = runners[tuple(key)]
    except (KeyError, TypeError, RuntimeError):  # a new signature, an option that is a list, or a sparse tensor
        run = None
    if run is None:
        arrays, _, run = prepared(operator, arrays, options)
    return run(arrays)


def prepared(operator: Operator, arrays: Arrays, options: tuple[Any, ...]) -> tuple[Arrays, tuple[Any, ...], Any]:
    """The call's cleaned arrays and options, and the function that runs it, which is made if need be."""
    arrays, options = clean_arrays(operator, arrays), frozen(options)
    key = (operator, options, *(array if array is None else signatures[type(array)](array) for array in arrays))
    run = runners.get(key)
    if run is None:
        trackers = [library_of(storage(array)).tracker for array in filter(is_tracked, arrays)]
        if trackers:  # a trace of ours comes before any framework's
            tracker = min(trackers, key=lambda name: not name.startswith("dnnops.graph"))
            run = importlib.import_module(tracker).runner(operator, options, arrays)
        else:
            run = _planned(Call(operator, arrays, options), arrays)
        remember(key, run)
    return arrays, options, run


def _planned(checked: Call, arrays: Arrays) -> running.Run:
    if not checked.device.has_kernels:
        return functools.partial(running.reference, checked)
    with progress.watched():
        plan = checked.plan(tuned_choice(checked, arrays))
        plan.backend.precompile(plan)
        return running.runner(checked, plan)


def as_tuple(results: Any) -> tuple[Any, ...]:
    """A call returns a lone result as it is."""
    return results if type(results) is tuple else (results,)


def frozen(option: Any) -> Any:
    """`option` in plain immutable Python, so that a key can never go stale."""
    if hasattr(option, "tolist"):
        option = option.tolist()
    if isinstance(option, tuple | list | range):
        return tuple(map(frozen, option))
    if option is None or isinstance(option, int | float | str):
        return option
    raise TypeError(f"options must be numbers, strings, or sequences of them; got {option!r}")
