"""Gradients of reductions, softmax and the norms."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from dnnops.gradients.rules import add_up, add_up_several, along_rows, rule, wanted
from dnnops.kernels.formulas import formula
from dnnops.kernels.language import Number
from dnnops.kernels.statistics import Exponentials, Folded, Moments
from dnnops.ops.reduce import Normalise, Reduce
from dnnops.ops.reductions import kept_shape
from dnnops.planner import maps
from dnnops.planner.layout import Layout
from dnnops.planner.plan import Plan
from dnnops.planner.tensor import Tensor

Tensors = Sequence[Tensor]
LEAST_UNIFORM_CELLS = 16


@formula
def _spread(xp: Any, share: Number, dy: Number) -> Number:
    return dy * share


@formula
def _by_weight(xp: Any, x: Number, y: Number, dy: Number) -> Number:
    return dy * xp.exp(x - y)


def _is_extreme(x: Number, y: Number) -> Number:
    return (x == y) | (x != x)


@formula
def _terms(xp: Any, name: str, p: Number, x: Number, y: Number, dy: Number) -> list[Number]:
    if name == "mul":
        return [xp.where(x == 0, 1.0, x), xp.where(x == 0, 1 + xp.zeros_like(x), 0.0)]
    return [xp.pow(xp.abs(x), p) if name.startswith("norm") else xp.where(_is_extreme(x, y), 1 + xp.zeros_like(x), 0.0)]


@formula
def _shares(xp: Any, name: str, p: Number, eps: Number, x: Number, total: Number, *rest: Number) -> Number:
    *zeros, y, dy = rest
    if name == "mul":  # `total` leaves the zeros out
        return dy * xp.where(x == 0, xp.where(zeros[0] == 1, total, 0.0), xp.where(zeros[0] == 0, total / x, 0.0))
    if not name.startswith("norm"):  # ties share it evenly
        return xp.where(_is_extreme(x, y), dy / total, 0.0)
    size, floor = xp.pow(xp.abs(x), p) / x, xp.clip(total, eps, None) if name.endswith("max") else total + eps
    slope = size * p if "power" in name else size * (y / floor)
    return xp.where((x == 0) | (total < floor if name.endswith("max") else False), 0.0, dy * slope)


def _is_linear(problem: Reduce) -> bool:
    return problem.statistic[0] in ("sum", "mean")


@rule(
    Reduce,
    reads_inputs=lambda problem: not _is_linear(problem),
    read_outputs=lambda problem: [0] * (not _is_linear(problem)),
)
def _reduce(plan: Plan, problem: Reduce, into: Reduce, outputs: Tensors, cotangents: Tensors) -> None:
    statistic, name = problem.statistic, problem.statistic[0]
    y, dy = (tensor.reshaped(kept_shape(problem.x.shape, problem.axes)) for tensor in (*outputs, *cotangents))
    if _is_linear(problem):
        maps.apply(
            plan, _spread.given(problem.sums.scalar(dy.size / problem.x.size if name == "mean" else 1)), into.x, dy
        )
    elif isinstance(statistic, Exponentials):
        maps.apply(plan, _by_weight, into.x, problem.x, y, dy)
    else:
        folds = ("prod", "sum") if name == "mul" else ("sum",)
        folded = Folded(folds, _terms.given(name, statistic.p), _shares.given(name, statistic.p, statistic.eps))
        along_rows(plan, into.x, problem.axes, problem.sums, folded, (problem.x, y, dy))


@formula
def _softmax_terms(xp: Any, is_log: bool, y: Number, dy: Number) -> list[Number]:
    return [dy if is_log else dy * y]


@formula
def _softmax_shares(xp: Any, is_log: bool, y: Number, total: Number, dy: Number) -> Number:
    return dy - xp.exp(y) * total if is_log else y * (dy - total)


@formula
def _norm_terms(
    xp: Any, x: Number, dy: Number, half_mean: Number, slope: Number, offset: Number, weight: Number = 1
) -> list[Number]:
    return [dy * weight * Moments.standardised(x, half_mean, slope, offset), dy * weight]


@formula
def _norm_shares(
    xp: Any,
    share: Number,
    centred: bool,
    outer_weight: bool,
    x: Number,
    moment: Number,
    total: Number,
    dy: Number,
    *rest: Number,
) -> Number:
    """With `outer_weight`, the weight is one for the whole row, and was left out of the sums."""
    constants, weight = rest[:3], math.prod(rest[3:])
    common = Moments.standardised(x, *constants) * (moment * share) + (total * share if centred else 0)
    return (
        (dy - common) * (weight * constants[1] * 0.5) if outer_weight else (dy * weight - common) * (constants[1] * 0.5)
    )


@formula
def _weighted(xp: Any, moment: Number, total: Number, weight: Number = 1) -> list[Number]:
    return [moment * weight, total * weight]


@formula
def _unweighted(xp: Any, x: Number, dy: Number, *rest: Number) -> list[Number]:
    return _norm_terms(xp, x, dy, *rest[:3])


@formula
def _with_statistic(
    xp: Any, share: Number, is_variance: bool, dx: Number, d: Number, x: Number, *constants: Number
) -> Number:
    return dx + d * share * (Moments.standardised(x, *constants) * 4 / constants[1] if is_variance else 1)


def _is_norm(problem: Normalise) -> bool:
    return isinstance(problem.statistic, Moments)


@rule(
    Normalise,
    reads_inputs=_is_norm,
    read_outputs=lambda problem: [len(problem.outputs) - 1],
    for_training=lambda problem: replace(problem, keeps_constants=True) if _is_norm(problem) else problem,
)
def _normalise(plan: Plan, problem: Normalise, into: Normalise, outputs: Tensors, cotangents: Sequence[Any]) -> None:
    shape, axes, compute, moments = problem.rows.shape, problem.axes, problem.x.dtype.compute, problem.statistic
    dy = cotangents[0] or maps.computed(plan, maps.Fill(), problem.x.dtype, []).broadcast(problem.x.shape)
    dy = dy.reshaped(shape)
    if not _is_norm(problem):
        is_log = moments.result == "log_softmax"
        folded = Folded(("sum",), _softmax_terms.given(is_log), _softmax_shares.given(is_log))
        return along_rows(plan, into.x, axes, compute, folded, (outputs[0], dy))
    constants = [outputs[-1].select(0, n) for n in range(3)]
    dy = maps.converted(plan, dy, Layout(problem.rows.layout.order))  # once, for both of the sums
    operands, weight = (problem.rows, dy, *constants), problem.operands[: moments.has_weight]
    affine = [into.operands[0] if weight else None, into.operands[-1] if moments.has_bias else None]
    affine = [gradient if wanted(gradient) else None for gradient in affine]
    share = compute.scalar(constants[0].size / problem.x.size)
    # Along these reduced axes the weight stays the same, so one sweep of them serves every gradient.
    uniform = [axis for axis in axes if all(tensor.shape[axis] == 1 for tensor in into.operands)]
    is_by_row = all(tensor.shape == constants[0].shape for tensor in into.operands)
    shares = _norm_shares.given(share, moments.centred, is_by_row)
    if not is_by_row and math.prod(shape[axis] for axis in uniform) >= LEAST_UNIFORM_CELLS:
        parts = [plan.scratch(compute, kept_shape(shape, uniform), Layout(problem.rows.layout.order)) for _ in range(2)]

        def by_channel(tensors: Tensors) -> list[Tensor]:
            """Written out so, a group's values let the channels of all groups make one long row."""
            return [maps.converted(plan, tensor.broadcast(parts[0].shape), parts[0].layout) for tensor in tensors]

        spread = by_channel(constants)
        add_up_several(plan, parts, _norm_terms, (problem.rows, dy, *spread))
        for gradient, part in zip(affine, parts, strict=True):
            if gradient:
                add_up(plan, gradient, maps.Copy(), part)
        if wanted(into.x):
            totals = [plan.scratch(compute, constants[0].shape) for _ in parts]
            add_up_several(plan, totals, _weighted, (*parts, *weight))
            maps.apply(plan, shares, into.rows, problem.rows, *by_channel(totals), dy, *spread, *weight)
    else:
        if wanted(into.x):
            folded = Folded(("sum", "sum"), _unweighted if is_by_row else _norm_terms, shares)
            along_rows(plan, into.rows, axes, compute, folded, (*operands, *weight), affine if is_by_row else ())
        if any(affine) and not (is_by_row and wanted(into.x)):
            spare = plan.scratch(compute, into.operands[0].shape)
            add_up_several(plan, [gradient or spare for gradient in affine], _norm_terms, operands)
    for is_variance, d in zip((False, True), cotangents[1:], strict=False):
        if d and wanted(into.x):
            term = _with_statistic.given(share, is_variance)
            maps.apply(plan, term, into.rows, into.rows, d.reshaped(constants[0].shape), problem.rows, *constants)
    return None
