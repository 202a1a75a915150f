"""Turns a call into a forward operator that keeps what its rule needs, and backward operators."""

from __future__ import annotations

import functools
import itertools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, is_dataclass, replace
from operator import is_not, itemgetter
from typing import Any

from dnnops.dispatch import as_tuple, call
from dnnops.gradients import attention, cells, lstm, products, rows, windows  # noqa: F401 (they register their rules)
from dnnops.gradients.rules import ABSENT, RULES
from dnnops.interop.arguments import described
from dnnops.ops.elementwise import Mapped
from dnnops.ops.movement import Coordinates
from dnnops.ops.reorder import Reorder
from dnnops.planner import maps
from dnnops.planner.plan import Plan
from dnnops.planner.problem import Operator, Problem
from dnnops.planner.store import CAPACITY
from dnnops.planner.tensor import Tensor

Flags = tuple[bool, ...]
Picker = Callable[[Sequence[Any]], Any]
_NONES = itertools.repeat(None)


def reverse_of(operator: Operator, options: tuple[Any, ...], inputs: Sequence[Any]) -> Reverse:
    _, tensors = described(operator, inputs)
    return _reverse(operator, options, tensors)


class Reverse:
    def __init__(self, operator: Operator, options: tuple[Any, ...], inputs: tuple[Any, ...]) -> None:
        self.operator, self.options, self.inputs = operator, options, inputs
        self.problem = operator.check(*inputs, *options)
        self.count, self.rule = len(self.problem.outputs), RULES.get(type(self.problem))
        self.is_backward = isinstance(self.problem, Backward)
        # An integer that is a comparison, a position or a rounding has no derivative to lose.
        is_stepwise = isinstance(self.problem, Mapped | Coordinates | Reorder)
        self.is_constant = is_stepwise and not self.problem.outputs[0].dtype.is_float
        self.training, self.forward = self.rule.for_training(self.problem) if self.rule else self.problem, operator
        if self.training is not self.problem:
            self.forward = Operator(operator.arrays, self._check_training)
        used = set(_slots(self.problem))  # running statistics are not, and they are written before the backward pass
        reads = bool(self.rule and self.rule.reads_inputs(self.training))
        self.saved_inputs = [
            slot
            for slot, entry in enumerate(inputs)
            if entry and reads and (slot in used or not isinstance(entry, Tensor))
        ]
        self.saved_outputs = list(self.rule.read_outputs(self.training)) if self.rule else []
        self._saved = _picker([*self.saved_inputs, *(len(inputs) + place for place in self.saved_outputs)])
        self._backwards: dict[tuple[Any, ...], tuple[Operator, Picker, Picker]] = {}

    def _check_training(self, *arguments: Any) -> Problem:
        assert self.rule
        return self.rule.for_training(self.operator.check(*arguments))

    def run(self, inputs: Sequence[Any]) -> tuple[tuple[Any, ...], tuple[Any, ...]]:
        """The caller's results, and the arrays to keep for `gradients`."""
        outputs = as_tuple(call(self.forward, (*inputs, None), self.options))
        return outputs[: self.count], self._saved((*inputs, *outputs))

    def check_differentiable(self) -> None:
        if self.is_backward:
            raise NotImplementedError("dnnops has no second derivatives")
        if not self.rule or not self.problem.outputs[0].dtype.is_float:
            raise NotImplementedError(f"dnnops has no gradient for {self.problem}")

    def gradients(self, saved: Sequence[Any], cotangents: Sequence[Any], wanted: Flags) -> tuple[Any, ...]:
        """A gradient for each input that is `wanted`, and None for the rest. A cotangent of None is zero."""
        key: tuple[Any, ...] = wanted, *map(is_not, cotangents, _NONES)
        if key not in self._backwards:
            if not (any(wanted) and any(key[1:])):
                return (None,) * len(wanted)
            self._backwards.setdefault(key, self._backward(wanted, key[1:]))
        backward, given, spread = self._backwards[key]
        return spread((None, *as_tuple(call(backward, (*given(cotangents), *saved, None), ()))))

    def _backward(self, wanted: Flags, present: Flags) -> tuple[Operator, Picker, Picker]:
        """The operator; what picks its cotangents; and what gives each input its result, or the None before those."""
        self.check_differentiable()
        backward = Operator(("a gradient",), functools.partial(self._check_backward, wanted, present))
        places = [count * flag for count, flag in zip(itertools.accumulate(wanted), wanted, strict=True)]
        return backward, _picker([place for place, flag in enumerate(present) if flag]), _picker(places)

    def _check_backward(self, wanted: Flags, present: Flags, *given: Any) -> Backward:
        remaining = iter(given)
        cotangents = [next(remaining) if flag else None for flag in present]
        for cotangent, output in zip(cotangents, self.problem.outputs, strict=True):
            if cotangent and (cotangent.shape != output.shape or not cotangent.dtype.is_float):
                raise ValueError(f"the cotangent of a {output} must be a float array of its shape, got {cotangent}")
        inputs = [
            next(remaining) if slot in self.saved_inputs else _absent(entry) for slot, entry in enumerate(self.inputs)
        ]
        outputs = [
            next(remaining) if n in self.saved_outputs else _absent(y) for n, y in enumerate(self.training.outputs)
        ]
        return Backward(
            str(self.problem),
            lambda inputs: self._check_training(*inputs, *self.options),
            tuple(inputs),
            tuple(outputs),
            tuple(cotangents),
            wanted,
        )


_reverse = functools.lru_cache(maxsize=CAPACITY)(Reverse)


def _picker(places: Sequence[int]) -> Picker:
    """These items of a sequence, without a loop in Python, which would show in a small backward pass."""
    return (
        itemgetter(*places) if len(places) > 1 else itemgetter(slice(places[0], places[0] + 1) if places else slice(0))
    )


def _slots(part: Any) -> Iterator[int]:
    if isinstance(part, Tensor):
        yield part.slot
    elif isinstance(part, tuple) or is_dataclass(part):
        yield from itertools.chain(*map(_slots, part if isinstance(part, tuple) else vars(part).values()))


def _absent(entry: Any) -> Any:
    return replace(entry, slot=ABSENT) if isinstance(entry, Tensor) else entry


@dataclass(frozen=True, repr=False)
class Backward(Problem):
    name: str
    checked: Callable[[Sequence[Any]], Problem]
    inputs: tuple[Any, ...]
    results: tuple[Tensor, ...]
    cotangents: tuple[Tensor | None, ...]
    wanted: Flags

    def __str__(self) -> str:
        return f"gradient of {self.name}"

    def __repr__(self) -> str:
        return f"Backward{self.checked(self.inputs), self.results, self.cotangents, self.wanted}"

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(
            Tensor.dense(x.dtype, x.shape, x.layout) for x, flag in zip(self.inputs, self.wanted, strict=True) if flag
        )

    @property
    def input_bytes(self) -> int:
        return sum(
            tensor.nbytes for tensor in (*self.inputs, *self.results, *self.cotangents) if isinstance(tensor, Tensor)
        )

    @property
    def flops(self) -> float:
        return self.checked(self.inputs).flops * min(sum(self.wanted), 2)

    def lower(self, plan: Plan, *outputs: Tensor) -> None:
        keeps_blocks, first = isinstance(self.checked(self.inputs), Reorder), len(plan.steps)

        def plain(entry: Any) -> Any:
            if keeps_blocks or not isinstance(entry, Tensor) or not entry.blocks:
                return entry
            return (
                _absent(Tensor.dense(entry.dtype, entry.shape)) if entry.slot == ABSENT else maps.unblocked(plan, entry)
            )

        inputs, results = list(map(plain, self.inputs)), list(map(plain, self.results))
        cotangents = [
            dy and plain(dy if dy.dtype is y.dtype else maps.converted(plan, dy, dy.layout, y.dtype))
            for dy, y in zip(self.cotangents, results, strict=False)
        ]
        targets = [y if keeps_blocks else maps.staged_unblocked(plan, y) for y in outputs]
        problem, remaining = self.checked(inputs), iter(targets)
        into = self.checked(
            [next(remaining) if flag else _absent(x) for x, flag in zip(inputs, self.wanted, strict=True)]
        )
        if any(dy and dy.size for dy in cotangents):
            RULES[type(problem)].lower(plan, problem, into, results, cotangents)
        touched = {(t.slot, t.offset) for step in plan.steps[first:] for t in step.tensors}
        for output, target in zip(outputs, targets, strict=True):
            if not any(slot == target.slot and 0 <= offset - target.offset < target.nbytes for slot, offset in touched):
                maps.copy_or_zero(plan, target, None)  # no result depends on that input
            maps.deliver(plan, output, target)

    def reference(self, xp: Any, *arrays: Any) -> tuple[Any, ...]:
        raise NotImplementedError("gradients need arrays on a CPU or a CUDA device")
