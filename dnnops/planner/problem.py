"""What an operator hands to the planner."""

from __future__ import annotations

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from typing import Any, ClassVar

from dnnops.planner import maps
from dnnops.planner.dtypes import DType
from dnnops.planner.plan import Backend, Plan
from dnnops.planner.tensor import Tensor


class Problem(ABC):
    """One checked call, without its data. `str` describes it in a plan."""

    in_place: ClassVar[bool] = False  # whether its output may be the very same view as an input

    @property
    @abstractmethod
    def outputs(self) -> tuple[Tensor, ...]:
        """The shape rule: each result's type, shape and memory order."""

    @property
    def label(self) -> str:
        """Its description, up to the first array."""
        return re.split(r" of | over | \w+\[", str(self))[0]

    @property
    def input_bytes(self) -> int:
        """The size of its inputs, for an operator that may need as much scratch."""
        return 0

    @property
    def flops(self) -> float:
        """Its arithmetic, if that can take longer than moving its bytes."""
        return 0

    @abstractmethod
    def lower(self, plan: Plan, *outputs: Tensor) -> None:
        """Add the steps that fill `outputs`, which may have any strides."""

    @abstractmethod
    def reference(self, xp: Any, *arrays: Any) -> tuple[Any, ...]:
        """The results, in the array API alone. It is the specification, and serves devices with no kernel."""


class Cellwise(Problem):
    """Each result depends on one cell of each operand, so it can share a kernel with its neighbours."""

    @property
    def cells(self) -> int:
        """How many of its first inputs are read just as they are. With none, it cannot be fused after all."""
        return 1

    @property
    def slope(self) -> int | None:
        """If it is linear in its first operand, the place of the operand that multiplies that."""
        return None

    @abstractmethod
    def cellwise(self, plan: Plan) -> tuple[Any, tuple[Tensor, ...]]:
        """The formula, and its operands, which broadcast against the output."""

    def lower(self, plan: Plan, *outputs: Tensor) -> None:
        formula, operands = self.cellwise(plan)
        maps.apply(plan, formula, outputs[0], *operands)


class Producer(Problem):
    """Its kernels can finish each result with any formula."""

    @abstractmethod
    def followed_by(self, tail: Any, operands: Sequence[Tensor], dtype: DType) -> Producer:
        """The problem that stores tail(xp, result, *operands) as `dtype`."""

    def rescaled(self, plan: Plan, formula: Any, operands: Sequence[Tensor], slope: int) -> Producer | None:
        """The problem with a linear formula of its result folded into its weights, if those are all constants."""
        return None


@dataclass(frozen=True, eq=False)
class Operator:
    """`check` takes a description of each array and then the options. It raises if they do not fit together."""

    arrays: tuple[str, ...]  # their names; any further ones share the last
    check: Callable[..., Problem]
    is_serial: bool = False  # whether its CPU kernels keep to the calling thread

    def __reduce__(self) -> tuple[Any, ...]:
        return _interned, (self.arrays, self.check)

    def array_name(self, position: int) -> str:
        return self.arrays[min(position, len(self.arrays) - 1)]


@functools.cache
def _interned(arrays: tuple[str, ...], check: Callable[..., Problem]) -> Operator:
    """Plans are found by an operator's identity, so another process must unpickle it as the same one each time."""
    return Operator(arrays, check)


def make_plan(
    problem: Problem,
    backend: Backend,
    first_slot: int,
    outputs: Sequence[Tensor],
    preferred: tuple[str, ...] = (),
    *,
    aliased: bool = False,
) -> Plan:
    """With `aliased`, the first output may share memory with an input, so it is written last of all."""
    placed = [replace(output, slot=first_slot + place) for place, output in enumerate(outputs)]
    plan = Plan(str(problem), backend, first_slot + len(outputs), preferred)
    plan.scratch_limit += problem.input_bytes + sum(output.nbytes for output in outputs)
    if any(output.size for output in outputs):
        first = plan.scratch(placed[0].dtype, placed[0].shape, placed[0].layout) if aliased else placed[0]
        problem.lower(plan, first, *placed[1:])
        if aliased:
            maps.copy(plan, placed[0], first)
    return plan
