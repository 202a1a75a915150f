"""`compile`: one plan for a whole function."""

from __future__ import annotations

import enum
import functools
import inspect
import sys
import threading
import types
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

from dnnops import dispatch, running
from dnnops.calls import Call
from dnnops.graph import trees
from dnnops.graph.constants import Watch, settled
from dnnops.graph.fusion import fused
from dnnops.graph.network import Network
from dnnops.graph.traced import Traced
from dnnops.graph.tracing import Graph, Symbol, TracingError, Var, is_traceable, live_nodes, snapshots_in
from dnnops.interop import library_of, signatures
from dnnops.interop.arguments import Argument, cleaned, common_device, is_tracked, storage
from dnnops.interop.autocast import autocast_state
from dnnops.kernels import progress
from dnnops.ops.lstm_weights import LSTMWeights
from dnnops.ops.reorder import REORDER
from dnnops.ops.views import VIEW
from dnnops.planner import store
from dnnops.planner.problem import Operator
from dnnops.profiling import Summary, Timer

MOST_SIGNATURES = 32  # each holds its own packed weights
UNCHANGING = (type, types.FunctionType, types.BuiltinFunctionType, types.ModuleType, enum.Enum, LSTMWeights, type(None))


def compile(fn: Callable[..., Any]) -> Compiled:
    """`fn`, planned as a whole: with fused kernels, layouts chosen together, weights packed once and buffers reused.

    It is traced once for each signature, which is its arrays' shapes, strides, types and devices, and the values of
    its other arguments. The arrays that it closes over are constants, which are read at that time only.

    >>> layer = dnnops.compile(lambda x: dnnops.eltwise(x @ np.eye(2) - 1, "relu"))
    >>> layer(np.array([0.0, 3]))
    array([0., 2.])
    """
    if not callable(fn):
        raise TypeError(f"fn must be a function, got {fn!r:.60}")
    return Compiled(fn)


class _Program(NamedTuple):
    """A traced signature. `leaves` holds the result's other values, and for each array its place among the outputs."""

    operator: Operator
    snapshots: tuple[Any, ...]
    leaves: list[Any]
    places: list[tuple[int, int]]
    structure: trees.Structure

    def result(self, outputs: Any) -> Any:
        if self.structure is None and self.places:
            return outputs
        leaves, outputs = list(self.leaves), dispatch.as_tuple(outputs)
        for place, output in self.places:
            leaves[place] = outputs[output]
        return trees.unflatten(self.structure, leaves)


class Compiled:
    def __init__(self, fn: Callable[..., Any]) -> None:
        functools.update_wrapper(self, fn, updated=())
        self._fn, self._lock = fn, threading.RLock()
        self._runs: dict[Any, tuple[Any, ...]] = {}
        self._is_flat = True  # whether the last new call had no keywords or containers, and so needed no flattening

    def __get__(self, instance: Any, owner: Any = None) -> Compiled:
        """As a method, it is compiled for each instance, and closes over that."""
        if instance is None:
            return self
        return vars(instance).setdefault(f"_compiled_{self._fn.__qualname__}", Compiled(self._fn.__get__(instance)))

    def __reduce__(self) -> tuple[Any, ...]:
        is_decorator = getattr(inspect.getmodule(self._fn), getattr(self._fn, "__name__", ""), None) is self
        return self._fn.__qualname__ if is_decorator else (Compiled, (self._fn,))  # type: ignore[return-value]

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        torch = sys.modules.get("torch")
        if torch is not None and torch.compiler.is_dynamo_compiling():
            return torch.compiler.disable(self.__call__)(*args, **kwargs)
        leaves, structure = (args, None) if self._is_flat and not kwargs else trees.flatten((args, kwargs))
        try:
            key = [structure, store.epoch, autocast_state()]
            for leaf in leaves:
                key.append(signatures[type(leaf)](leaf))  # noqa: PERF401
            known = None if dispatch.interceptor.get() else self._runs.get(tuple(key))
        except (KeyError, TypeError, RuntimeError):  # an argument that is not an array, or of a new kind
            known = None
        if known is None:
            return self._general_call(args, kwargs)
        run, program, _ = known
        return program.result(run((*leaves, *program.snapshots, None)))

    def _general_call(self, args: Any, kwargs: Any) -> Any:
        leaves, structure = trees.flatten((args, kwargs))
        is_flat = self._is_flat = not kwargs and structure == trees.flatten(((None,) * len(args), {}))[1]
        arrays = [leaf for leaf in leaves if is_traceable(leaf)]
        if not arrays or any(
            is_tracked(array) or not library_of(array).device(array).has_kernels for array in map(storage, arrays)
        ):
            return self._fn(*args, **kwargs)  # its operators will record themselves, or run their references
        leaves = [cleaned(leaf, "an argument") if is_traceable(leaf) else leaf for leaf in leaves]
        arrays = [leaf for leaf in leaves if is_traceable(leaf)]
        parts = [signatures[type(leaf)](leaf) if is_traceable(leaf) else _static(leaf) for leaf in leaves]
        key = (None if is_flat else structure, store.epoch, autocast_state(), *parts)
        intercept = dispatch.interceptor.get()
        if intercept and not isinstance(intercept, Timer):  # `explain` plans it, and runs nothing
            program = self._trace(leaves, structure)
            return program.result(intercept(program.operator, (*arrays, *program.snapshots, None), ()))
        run, program, summary = self._runs.get(key) or self._prepare(key, arrays, leaves, structure)
        run = functools.partial(intercept.measure, summary, run) if intercept else run
        return program.result(run((*arrays, *program.snapshots, None)))

    def _prepare(self, key: Any, arrays: Sequence[Any], *call: Any) -> tuple[Any, ...]:
        with self._lock, progress.watched():
            if key not in self._runs:
                program = self._trace(*call)
                checked = Call(program.operator, (*arrays, *program.snapshots, None), ())
                plan = settled(checked.plan(), checked.out_slot, checked.library.stream(checked.device)())
                for old in list(self._runs)[: 1 - MOST_SIGNATURES]:
                    del self._runs[old]
                # The graph holds the constants that have now been copied, so only the result's shape is kept.
                summary = Summary.of(checked, plan)._replace(kernel=plan.kernel_count)
                checked.operator = checked.problem = None  # type: ignore[assignment]
                self._runs[key] = running.runner(checked, plan), program._replace(operator=VIEW), summary
            return self._runs[key]

    def _trace(self, leaves: Sequence[Any], structure: trees.Structure) -> _Program:
        arrays = [leaf for leaf in leaves if is_traceable(leaf)]
        common_device([Argument.of(array, f"array {place + 1}", place) for place, array in enumerate(arrays)])
        graph, watch = Graph(arrays[0], Traced), Watch()

        def on_constant(array: Any) -> None:
            if is_tracked(array):
                raise TracingError(
                    "a compiled function cannot close over an array that needs gradients: pass it as an argument"
                )
            watch.add(array)

        graph.on_constant = on_constant
        for array in _visible_arrays(self._fn):
            watch.add(array)
        given = trees.unflatten(structure, [graph.argument(leaf) if is_traceable(leaf) else leaf for leaf in leaves])
        token = dispatch.interceptor.set(None)  # `explain` wants the whole function, not its first operator
        try:
            returned, shape = trees.flatten(self._fn(*given[0], **given[1]))
            found = {
                place: graph.var_of(cleaned(leaf, "a result"), "a result")
                for place, leaf in enumerate(returned)
                if is_traceable(leaf)
            }
            made = {var for node in graph.nodes for var in node.outputs}
            fresh = {var: var if var in made else _copied(graph, var) for var in found.values()}
        finally:
            graph.is_open = False
            dispatch.interceptor.reset(token)
        watch.check()
        for leaf in (leaf for place, leaf in enumerate(returned) if place not in found):
            _static(leaf, "a result")
        results = list(fresh.values())
        nodes = live_nodes(graph.nodes, results)
        groups, snapshots, name = fused(nodes, results), snapshots_in(nodes), getattr(self._fn, "__name__", "function")

        def check(*described: Any) -> Network:
            return Network(name, groups, results, dict(zip([*graph.arguments, *snapshots], described, strict=True)))

        places = [(place, results.index(fresh[var])) for place, var in found.items()]
        others = [None if place in found else leaf for place, leaf in enumerate(returned)]
        return _Program(Operator(("an argument",), check), tuple(snapshots), others, places, shape)


def _copied(graph: Graph, var: Var) -> Var:
    source = Symbol(graph, var) if var.constant is None else var.constant
    if var.tensor.blocks:
        return graph.record(REORDER, (source, None), (None, None, None)).var
    return graph.record(VIEW, (source, None), ("permute", tuple(range(var.tensor.rank)))).var


def _static(value: Any, name: str = "an argument") -> Any:
    """The key of a value that is not an array. An object that could change unseen would leave a stale result."""
    if isinstance(value, LSTMWeights) and value.trainable:
        raise TypeError(
            "trainable LSTMWeights are read on each call, so build them inside the function, from its arguments"
        )
    if (
        not isinstance(value, UNCHANGING)
        and type(value).__hash__ in (None, object.__hash__)
        and "dtype" not in type(value).__name__.lower()
    ):
        raise TypeError(
            f"{name} of a compiled function is a {type(value).__name__}, which could change unseen: "
            "use arrays and immutable values, in tuples, lists and dicts"
        )
    return type(value), repr(value) if isinstance(value, float) else value


def _visible_arrays(fn: Callable[..., Any]) -> list[Any]:
    """The arrays that `fn` itself names."""
    variables = inspect.getclosurevars(fn) if inspect.isfunction(fn) else None
    return [
        leaf for leaf in trees.flatten(tuple(map(dict, variables[:2])) if variables else ())[0] if is_traceable(leaf)
    ]
