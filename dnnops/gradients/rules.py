"""What a gradient rule is given, and the sums that most of them need."""

from __future__ import annotations

from collections.abc import Callable, Collection, Sequence
from typing import Any, NamedTuple

from dnnops.kernels.formulas import formula
from dnnops.kernels.language import Number
from dnnops.kernels.reduction import ReduceJob
from dnnops.kernels.statistics import Folded
from dnnops.ops import reductions
from dnnops.planner import maps
from dnnops.planner.dtypes import DType
from dnnops.planner.plan import Plan
from dnnops.planner.problem import Problem
from dnnops.planner.tensor import Tensor

ABSENT = -(1 << 30)  # the slot of an array that was not saved, or of a gradient that is not wanted


class Rule(NamedTuple):
    """lower(plan, problem, into, outputs, cotangents) fills the wanted gradients.

    `into` is the same problem over the gradients' memory, so each of its tensors is the matching view of a gradient.
    A cotangent is None if its output was not used.
    """

    lower: Callable[..., None]
    reads_inputs: Callable[[Any], bool]
    read_outputs: Callable[[Any], Collection[int]]
    for_training: Callable[[Any], Problem]  # may add outputs, which only `lower` sees


RULES: dict[type, Rule] = {}


def rule[Lower: Callable[..., None]](
    *kinds: type,
    reads_inputs: Callable[[Any], bool] = lambda problem: True,
    read_outputs: Callable[[Any], Collection[int]] = lambda problem: (),
    for_training: Callable[[Any], Problem] = lambda problem: problem,
) -> Callable[[Lower], Lower]:
    def register(lower: Lower) -> Lower:
        RULES.update(dict.fromkeys(kinds, Rule(lower, reads_inputs, read_outputs, for_training)))
        return lower

    return register


def never(_: Any) -> bool:
    return False


def wanted(gradient: Tensor | None) -> bool:
    return gradient is not None and gradient.slot != ABSENT and gradient.size > 0


@formula
def _one_term(xp: Any, inner: Any, *operands: Number) -> list[Number]:
    return [inner(xp, *operands)]


def add_up(plan: Plan, target: Tensor, term: Any, *operands: Tensor) -> None:
    """Set `target` to term(*operands), summed over the axes that it is broadcast along. The first operand is whole."""
    shape = operands[0].shape
    if target.size == operands[0].size:
        maps.apply(plan, term, target.broadcast(shape), *operands)
    else:
        add_up_several(plan, [target], _one_term.given(term), operands)


def add_up_several(plan: Plan, targets: Sequence[Tensor], terms: Any, operands: Sequence[Tensor]) -> None:
    shape, rank = operands[0].shape, operands[0].rank
    results = [target.permute([*[None] * (rank - target.rank), *range(target.rank)]) for target in targets]
    axes = [axis for axis, size in enumerate(results[0].shape) if size != shape[axis] or size == 1]
    statistic = Folded(("sum",) * len(targets), terms)
    dtype = max((tensor.dtype.compute for tensor in operands if tensor.dtype.is_float), key=lambda dtype: dtype.size)
    reductions.lower(plan, ReduceJob(statistic, dtype, True, tuple(operands), tuple(results)), axes)


def along_rows(
    plan: Plan,
    target: Tensor,
    axes: Collection[int],
    dtype: DType,
    statistic: Folded,
    operands: Sequence[Tensor],
    totals: Sequence[Tensor | None] = (),
) -> None:
    """Fold the terms of `operands` over `axes`, then set `target` to result(first operand, *folds, *other operands)."""
    results = (*[None] * len(statistic.folds), *totals)
    reductions.lower(
        plan, ReduceJob(statistic, dtype, True, tuple(operands), results, target, tuple(operands[1:])), axes
    )
