"""Every operator under JAX's `jit`, `grad` and `vmap`: a callback into its kernels, with a custom derivative."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.custom_derivatives import SymbolicZero

from dnnops import running
from dnnops.blocked import Blocked
from dnnops.calls import Call
from dnnops.dispatch import as_tuple
from dnnops.gradients.reverse import Reverse, reverse_of
from dnnops.interop.arguments import is_array
from dnnops.interop.library import HOST, Device
from dnnops.planner.problem import Operator


def _kernels(operator: Operator, options: tuple[Any, ...], example: Sequence[Any]) -> Callable[[tuple[Any, ...]], Any]:
    """A trace does not know its device yet, so it gets a branch for each one that JAX has."""
    runners = {}
    for platform, device in {
        "cpu": HOST,
        **({"cuda": Device("cuda")} if jax.default_backend() == "gpu" else {}),
    }.items():
        checked = Call(operator, tuple(example), options)
        checked.device = device
        runners[platform] = running.runner(checked, checked.plan())
    if len(runners) == 1:
        return runners["cpu"]
    return lambda arrays: jax.lax.platform_dependent(
        **{name: functools.partial(run, arrays) for name, run in runners.items()}
    )


def runner(operator: Operator, options: tuple[Any, ...], example: Sequence[Any]) -> Callable[[tuple[Any, ...]], Any]:
    reverse, kernels = reverse_of(operator, options, example[:-1]), _kernels(operator, options, example)
    if any(isinstance(array, Blocked) for array in example) or any(y.blocks for y in reverse.problem.outputs):
        raise ValueError("blocked layouts need a CPU or CUDA array, got one on a traced function")

    def run(arrays: tuple[Any, ...]) -> Any:
        constants = [None if is_array(array) else array for array in arrays[:-1]]  # snapshots of weights

        def joined(values: Sequence[Any]) -> list[Any]:
            return [constant or value for value, constant in zip(values, constants, strict=True)]

        @jax.custom_vjp
        def function(*values: Any) -> tuple[Any, ...]:
            return as_tuple(kernels((*joined(values), None)))

        def forward(*primals: Any) -> tuple[Any, Any]:
            wanted = tuple(primal is not None and primal.perturbed for primal in primals)
            outputs, saved = reverse.run(joined([primal and primal.value for primal in primals]))
            others = [None if is_array(part) else part for part in saved]
            backward = functools.partial(_backward, reverse, wanted, others)
            return outputs, jax.tree_util.Partial(backward, [part if is_array(part) else None for part in saved])

        function.defvjp(forward, lambda backward, cotangents: backward(cotangents), symbolic_zeros=True)
        if not reverse.is_constant and not reverse.problem.outputs[0].dtype.is_float:
            function.defvjp(lambda *_: reverse.check_differentiable(), None)
        outputs = function(*(array if is_array(array) else None for array in arrays[:-1]))
        return outputs[0] if len(outputs) == 1 else outputs

    return run


def _backward(
    reverse: Reverse, wanted: tuple[bool, ...], others: list[Any], saved: list[Any], cotangents: Any
) -> tuple[Any, ...]:
    given = [None if isinstance(part, SymbolicZero) or part.dtype == jax.dtypes.float0 else part for part in cotangents]
    saved, given = jax.tree.map(jax.numpy.asarray, (saved, given))  # JAX may hand over NumPy's arrays
    return tuple(reverse.gradients([other or part for other, part in zip(others, saved, strict=True)], given, wanted))
