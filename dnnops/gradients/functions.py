"""`vjp` and `grad`: reverse mode over a traced function, on any array library."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from dnnops.dispatch import as_tuple, call
from dnnops.gradients.reverse import reverse_of
from dnnops.graph import trees
from dnnops.graph.traced import Traced
from dnnops.graph.tracing import Graph, Symbol, Var, is_traceable, live_nodes
from dnnops.interop.arguments import Argument, cleaned
from dnnops.kernels.formulas import Typed, formula
from dnnops.kernels.language import Number
from dnnops.ops import checks
from dnnops.ops.elementwise import Mapped, binary
from dnnops.planner.problem import Operator
from dnnops.planner.tensor import Tensor


@formula
def _constant(xp: Any, value: float, x: Number) -> Number:
    return xp.zeros_like(x) + value


def _check_filled(x: Tensor, value: float) -> Mapped:
    return Mapped.checked("fill", Typed(_constant.given(float(value)), x.dtype.compute, x.dtype), x)


_FILLED = Operator(("x",), _check_filled)


def vjp(fn: Callable[..., Any], *args: Any) -> tuple[Any, Callable[[Any], tuple[Any, ...]]]:
    """fn(*args), and a function from that result's cotangent to a gradient for each argument.

    Arguments and results may be nested tuples, lists and dicts. What is not a float array has None as its gradient, and
    a cotangent of None is zero. The arguments must not be written before the second function has been called.

    >>> y, pullback = dnnops.vjp(lambda x: x * x, np.array([1.0, 2]))
    >>> pullback(np.ones(2))
    (array([2., 4.]),)
    """
    leaves, structure = trees.flatten(args)
    leaves = [cleaned(leaf, "an argument") if is_traceable(leaf) else leaf for leaf in leaves]
    kinds = [Argument.of(leaf, "an argument", 0).tensor.dtype.kind if is_traceable(leaf) else "" for leaf in leaves]
    if "f" not in kinds or "c" in kinds:
        raise TypeError("the arguments to differentiate must hold a float array, and no complex one")
    graph = Graph(leaves[kinds.index("f")], Traced)
    symbols = [graph.argument(leaf) if kind == "f" else leaf for leaf, kind in zip(leaves, kinds, strict=True)]
    try:
        returned, shape = trees.flatten(fn(*trees.unflatten(structure, symbols)))
        results = [leaf.var if isinstance(leaf, Symbol) and leaf.graph is graph else None for leaf in returned]
    finally:
        graph.is_open = False
    floats = [leaf for leaf, kind in zip(leaves, kinds, strict=True) if kind == "f"]
    values = dict(zip(graph.arguments, floats, strict=True))
    tape = _run(graph, values, [var for var in results if var])
    arguments = graph.arguments

    def pullback(cotangent: Any) -> tuple[Any, ...]:
        given, their_shape = trees.flatten(cotangent)
        if their_shape != shape:
            raise ValueError("the cotangent must be nested just as the result is")
        totals: dict[Var, Any] = {}

        def add(variables: Sequence[Any], parts: Sequence[Any]) -> None:
            for var, part in zip(variables, parts, strict=True):
                if var and part is not None and var.tensor.dtype.is_float:
                    totals[var] = binary(totals[var], part, "add") if var in totals else part

        add(results, given)
        for node, reverse, saved, wanted in reversed(tape):
            add(node.inputs, reverse.gradients(saved, [totals.pop(var, None) for var in node.outputs], wanted))
        found = (
            totals[var] if var in totals else call(_FILLED, (x, None), (0,))
            for var, x in zip(arguments, floats, strict=True)
        )
        return trees.unflatten(structure, [next(found) if kind == "f" else None for kind in kinds])

    return trees.unflatten(
        shape, [values[var] if var else leaf for var, leaf in zip(results, returned, strict=True)]
    ), pullback


def _run(graph: Graph, values: dict[Var, Any], results: Sequence[Var]) -> list[tuple[Any, ...]]:
    """Fill in `values` for the results, and return what each operator needs to go backwards."""
    nodes, varying, tape = live_nodes(graph.nodes, results), set(values), []
    last_read = {var: place for place, node in enumerate(nodes) for var in node.variables}
    for place, node in enumerate(nodes):
        inputs = [values.get(source, source.constant) if isinstance(source, Var) else source for source in node.inputs]
        reverse, wanted = (
            reverse_of(node.operator, node.options, inputs),
            tuple(source in varying for source in node.inputs),
        )
        if any(wanted) and not reverse.is_constant:
            reverse.check_differentiable()
            outputs, saved = reverse.run(inputs)
            varying.update(var for var in node.outputs if var.tensor.dtype.is_float)
            tape.append((node, reverse, saved, wanted))
        else:
            outputs = as_tuple(call(node.operator, (*inputs, None), node.options))
        values.update(zip(node.outputs, outputs, strict=True))
        for var in node.variables:
            if last_read[var] == place and var not in results:
                values.pop(var, None)
    return tape


def value_and_grad(fn: Callable[..., Any], argnums: Any = 0) -> Callable[..., tuple[Any, Any]]:
    """A function that returns `fn`'s result, which is one number, and its gradient for the arguments at `argnums`.

    >>> dnnops.value_and_grad(lambda x: x * x)(np.array(3.0))
    (array(9.), array(6.))
    """

    @functools.wraps(fn, updated=())
    def differentiated(*args: Any, **kwargs: Any) -> tuple[Any, Any]:
        is_several = isinstance(argnums, tuple | list)
        places = [checks.axis(place, len(args), "argnums") for place in (argnums if is_several else [argnums])]

        def of_chosen(*chosen: Any) -> Any:
            given = dict(zip(places, chosen, strict=True))
            return fn(*(given.get(place, argument) for place, argument in enumerate(args)), **kwargs)

        value, pullback = vjp(of_chosen, *(args[place] for place in places))
        tensor = Argument.of(value, "the result", 0).tensor if hasattr(value, "dtype") else None
        if not tensor or tensor.size != 1 or not tensor.dtype.is_float:
            raise TypeError(f"fn must return a float array of one cell, got {tensor or type(value).__name__}: use vjp")
        gradients = pullback(call(_FILLED, (value, None), (1,)))
        return value, gradients if is_several else gradients[0]

    return differentiated


def grad(fn: Callable[..., Any], argnums: Any = 0) -> Callable[..., Any]:
    """A function that returns the gradient of `fn`'s result, which is one number, for the arguments at `argnums`.

    >>> dnnops.grad(lambda x: dnnops.pool(x, 2).sum())(np.array([1.0, 5, 7, 2]))
    array([0., 1., 1., 0.])
    """
    both = value_and_grad(fn, argnums)
    return functools.wraps(fn, updated=())(lambda *args, **kwargs: both(*args, **kwargs)[1])
