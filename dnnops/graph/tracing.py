"""Records the operators that a function calls."""

from __future__ import annotations

import functools
import itertools
import traceback
import weakref
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from dnnops.calls import clean_arrays
from dnnops.interop import library_of, register
from dnnops.interop.arguments import Argument, is_array, storage
from dnnops.interop.library import TRACED, Device, Library
from dnnops.ops.views import View
from dnnops.planner.problem import Operator, Problem
from dnnops.planner.tensor import Tensor
from dnnops.planner.weights import Snapshot

_depths = itertools.count()
LIBRARIES = (Path(__file__).parents[1], Path(np.__file__).parent.parent)  # whose frames are not the user's


class TracingError(TypeError):
    """Something that a traced function cannot do. The message names the user's line."""

    def __init__(self, problem: str) -> None:
        frames = [
            frame for frame in traceback.extract_stack() if not any(map(Path(frame.filename).is_relative_to, LIBRARIES))
        ]
        place = f"{frames[-1].filename}, line {frames[-1].lineno}: " if frames else ""
        super().__init__(f"{place}{problem}{f'{chr(10)}    {frames[-1].line}' if frames and frames[-1].line else ''}")


@dataclass(eq=False)
class Var:
    """An array in a graph. `tensor` is how the plain function would lay it out."""

    tensor: Tensor
    constant: Any = None  # an array that the function closes over, or a value of an outer trace


class Node(NamedTuple):
    operator: Operator
    options: tuple[Any, ...]
    inputs: tuple[Any, ...]  # each a Var, a Snapshot or None
    outputs: tuple[Var, ...]
    problem: Problem

    @property
    def variables(self) -> list[Var]:
        return [source for source in self.inputs if isinstance(source, Var)]

    def checked(self, describe: Callable[[Any], Any]) -> Problem:
        """The problem again, for inputs that `describe` places."""
        return self.operator.check(*(source and describe(source) for source in self.inputs), *self.options)


class Symbol:
    """Stands for an array while a function is traced. A write gives it a new `Var`."""

    def __init__(self, graph: Graph, var: Var, base: Symbol | None = None) -> None:
        self.graph, self._var = graph, var
        # The symbols that would share memory, by identity, since comparing them makes arrays.
        self.family: weakref.WeakValueDictionary[int, Symbol] = (
            weakref.WeakValueDictionary() if base is None else base.family
        )
        self.family[id(self)] = self
        self.is_argument: bool = base is not None and base.is_argument

    @property
    def var(self) -> Var:
        if not self.graph.is_open:
            raise TracingError("this value was kept from a function that has been traced, and holds no data")
        if id(self) not in self.family:
            raise TracingError("this value shares memory with one that has been written since: do not write in place")
        return self._var

    def overwrite(self, var: Var) -> None:
        self.family.clear()
        self.family[id(self)], self._var = self, var


class Graph:
    """`example` is an array of the library and device that the function runs on."""

    def __init__(self, example: Any, kind: type[Symbol]) -> None:
        self.example: Any = example.graph.example if isinstance(example, Symbol) else storage(example)
        self.library, self.kind, self.depth = library_of(self.example), kind, next(_depths)
        self.device = self.library.device(self.example)
        self.is_open = True
        self.arguments: list[Var] = []
        self.nodes: list[Node] = []
        self.on_constant: Callable[[Any], None] = lambda array: None
        self._constants: dict[int, Var] = {}

    def argument(self, array: Any) -> Symbol:
        self.arguments.append(Var(Argument.of(array, "an argument", 0).tensor))
        symbol = self.kind(self, self.arguments[-1])
        symbol.is_argument = True
        return symbol

    def var_of(self, array: Any, name: str) -> Var:
        if isinstance(array, Symbol) and array.graph is self:
            return array.var
        if id(array) not in self._constants or isinstance(array, Symbol):
            argument = Argument.of(array, name, 0)
            if argument.device not in (self.device, TRACED) and self.device != TRACED:
                raise ValueError(f"{name} is on {argument.device}, but the arguments are on {self.device}")
            self.on_constant(array)
            self._constants[id(array)] = Var(argument.tensor, array)
        return self._constants[id(array)]

    def record(self, operator: Operator, arrays: Sequence[Any], options: tuple[Any, ...]) -> Any:
        *given, out = arrays
        names = map(operator.array_name, range(len(given)))
        inputs = tuple(
            self.var_of(array, name) if is_array(array) else array for array, name in zip(given, names, strict=True)
        )
        described = [
            replace(source.tensor, slot=slot) if isinstance(source, Var) else source and (slot, source.spec)
            for slot, source in enumerate(inputs)
        ]
        problem = operator.check(*described, *options)
        outputs = tuple(Var(replace(y, dtype=self.library.result_type(y.dtype))) for y in problem.outputs)
        self.nodes.append(Node(operator, options, inputs, outputs, problem))
        is_alias = isinstance(problem, View) and isinstance(given[0], Symbol) and problem.of(problem.x)
        results = [self.kind(self, var, given[0] if is_alias else None) for var in outputs]
        if out is not None:
            library_of(out).begin_write(out, "out") if isinstance(out, Symbol) else refuse_write()
            if (out.var.tensor.dtype, out.shape) != (outputs[0].tensor.dtype, outputs[0].tensor.shape):
                raise ValueError(f"out must be {outputs[0].tensor}, got {out.var.tensor}")
            out.overwrite(outputs[0])
            results[0] = out
        return results[0] if len(results) == 1 else tuple(results)


def refuse_write() -> None:
    raise TracingError(
        "a traced function cannot write to its arguments, or to an array that it closes over: return the new value"
    )


class Symbols(Library):
    """Symbols as one more array library, whose operators only record themselves."""

    tracker = __name__

    def signature(self, array: Symbol) -> Any:
        return Symbol

    def describe(self, array: Symbol) -> Tensor:
        return array.var.tensor

    def device(self, array: Any) -> Device:
        return TRACED

    def tracks(self, array: Any) -> bool:
        return True

    def begin_write(self, array: Symbol, name: str) -> None:
        if array.is_argument:
            refuse_write()

    def from_numpy(self, values: np.ndarray, like: Symbol) -> Any:
        return like.graph.library.from_numpy(values, like.graph.example)


def runner(operator: Operator, options: tuple[Any, ...], _: Sequence[Any]) -> Callable[[tuple[Any, ...]], Any]:
    return functools.partial(_record, operator, options)


def _record(operator: Operator, options: tuple[Any, ...], arrays: tuple[Any, ...]) -> Any:
    graph = max((array.graph for array in arrays if isinstance(array, Symbol)), key=lambda graph: graph.depth)
    return graph.record(operator, clean_arrays(operator, arrays), options)


def is_traceable(leaf: Any) -> bool:
    """Whether an argument is an array. Numbers, NumPy's too, are part of the signature instead."""
    has_cells = isinstance(leaf, Symbol) or hasattr(leaf, "__array__") or hasattr(leaf, "__array_namespace__")
    return (
        has_cells
        and isinstance(getattr(leaf, "shape", None), tuple)
        and hasattr(leaf, "dtype")
        and not isinstance(leaf, np.generic)
    )


def live_nodes(nodes: Sequence[Node], results: Sequence[Var]) -> list[Node]:
    needed, kept = set(results), []
    for node in reversed(nodes):
        if needed.intersection(node.outputs):
            needed.update(node.variables)
            kept.append(node)
    return kept[::-1]


def snapshots_in(nodes: Sequence[Node]) -> list[Snapshot]:
    return list(dict.fromkeys(source for node in nodes for source in node.inputs if isinstance(source, Snapshot)))


register(Symbol, Symbols())
