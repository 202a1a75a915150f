"""Look at a call's plan without running it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dnnops.calls import Arrays, Call, clean_arrays
from dnnops.dispatch import frozen, interceptor
from dnnops.planner.plan import Plan
from dnnops.planner.problem import Operator
from dnnops.tuning import stored_choice


class _Captured(BaseException):
    """Unwinds the function under inspection. No `except Exception` in it should catch this."""


def capture(op: Callable[..., Any], *args: Any, **kwargs: Any) -> tuple[Operator, Arrays, tuple[Any, ...]]:
    """The first operator that `op` calls, with its cleaned arrays and its options."""

    def stop(operator: Operator, arrays: Arrays, options: tuple[Any, ...]) -> None:
        raise _Captured(operator, clean_arrays(operator, arrays), frozen(options))

    if not callable(op):
        raise TypeError(f"op must be a dnnops operator such as dnnops.pool, got {op!r}")
    token = interceptor.set(stop)
    try:
        op(*args, **kwargs)
    except _Captured as captured:
        return captured.args
    finally:
        interceptor.reset(token)
    raise TypeError(f"op must be a dnnops operator such as dnnops.pool, but {op!r} called none")


def explain(op: Callable[..., Any], *args: Any, **kwargs: Any) -> Plan:
    """The plan for `op(*args, **kwargs)`: the chosen kernels, and why the others lost. Nothing is compiled or run.

    >>> dnnops.explain(dnnops.softmax, np.ones((2, 3))).subject
    'softmax of float64[2, 3]'
    """
    call = Call(*capture(op, *args, **kwargs))
    return call.plan(stored_choice(call) or ())
