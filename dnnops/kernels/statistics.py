"""What a reduction computes from the cells of a row, written once for kernels and references.

A statistic asks for `sweep`s over the row, and returns a state. A long row is measured in parts, and the parts'
states are combined by more sweeps. `finish` turns a state into the values that a caller or a formula needs.
"""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

from dnnops.kernels import functions
from dnnops.kernels.formulas import exp_of_rounded, for_namespace
from dnnops.kernels.language import Number, maximum, minimum
from dnnops.planner.dtypes import DType

Sweep = Callable[..., tuple[Number, ...]]  # sweep(folds, terms): each of terms(*cell), folded over the row


@dataclass(frozen=True)
class Fold:
    name: str  # of the array API's function
    merge: Callable[[Number, Number], Number]

    def identity(self, dtype: DType) -> float:
        return {"sum": 0, "prod": 1, "max": dtype.lowest, "min": dtype.highest}[self.name]


SUM, PRODUCT, MAX, MIN = (
    Fold("sum", operator.add),
    Fold("prod", operator.mul),
    Fold("max", maximum),
    Fold("min", minimum),
)
LARGEST_NUMBER = Fold("max", functions.larger)  # it may pass over NaN


class Shape(NamedTuple):
    """What the planner needs to know of a statistic."""

    states: int
    constants: int  # how many of the finished values its own formula takes, after x
    sweeps: int
    effort: float  # cycles for a vector, over all the sweeps


def _root(xp: Any, total: Number, p: Number) -> Number:
    return xp.pow(total, 1 / p)


# Each algorithm's fold, and its last step: a function of xp, the total, the count, p and eps.
REDUCTIONS: dict[str, tuple[Fold, Callable[..., Number]]] = {
    "max": (MAX, lambda xp, total, *_: total),
    "min": (MIN, lambda xp, total, *_: total),
    "sum": (SUM, lambda xp, total, *_: total),
    "mul": (PRODUCT, lambda xp, total, *_: total),
    "mean": (SUM, lambda xp, total, count, *_: total / count),
    "norm_lp_max": (SUM, lambda xp, total, _, p, eps: _root(xp, xp.clip(total, eps, None), p)),
    "norm_lp_sum": (SUM, lambda xp, total, _, p, eps: _root(xp, total + eps, p)),
    "norm_lp_power_p_max": (SUM, lambda xp, total, _, p, eps: xp.clip(total, eps, None)),
    "norm_lp_power_p_sum": (SUM, lambda xp, total, _, p, eps: total + eps),
}


class Reduction(NamedTuple):
    """A row of REDUCTIONS."""

    name: str
    cells: Number = None
    p: Number = None  # a Python float is compiled in
    eps: Number = None

    @property
    def shape(self) -> Shape:
        return Shape(states=1, constants=0, sweeps=1, effort=1)

    def measure(self, xp: Any, sweep: Sweep, count: Number) -> tuple[Number, ...]:
        p = for_namespace(self.p)
        return sweep([REDUCTIONS[self.name][0]], lambda x: [x if p is None else xp.pow(xp.abs(x), p)])

    def combine(self, xp: Any, sweep: Sweep) -> tuple[Number, ...]:
        return sweep([REDUCTIONS[self.name][0]], lambda total: [total])

    def finish(self, xp: Any, total: Number) -> tuple[Number, ...]:
        return (REDUCTIONS[self.name][1](xp, total, *map(for_namespace, self[1:])),)


class Folded(NamedTuple):
    """Any `terms` of several inputs, each folded as named; then result(xp, the first input, *folds, *operands)."""

    folds: tuple[str, ...]
    terms: Any
    result: Any = None

    @property
    def shape(self) -> Shape:
        count = len(self.folds)
        return Shape(states=count, constants=count * (self.result is not None), sweeps=1, effort=2 + count)

    def _sweep(self, sweep: Sweep, terms: Callable[..., Any]) -> tuple[Number, ...]:
        return sweep([{"sum": SUM, "prod": PRODUCT}[name] for name in self.folds], terms)

    def measure(self, xp: Any, sweep: Sweep, count: Number) -> tuple[Number, ...]:
        return self._sweep(sweep, lambda *cell: self.terms(xp, *cell))

    def combine(self, xp: Any, sweep: Sweep) -> tuple[Number, ...]:
        return self._sweep(sweep, lambda *parts: parts)

    def finish(self, xp: Any, *totals: Number) -> tuple[Number, ...]:
        """As the constants, and again for a caller who wants them."""
        return totals * (1 + (self.result is not None))

    def __call__(self, xp: Any, *operands: Number) -> Number:
        return self.result(xp, *operands)


def _finite_or_zero(xp: Any, x: Number) -> Number:
    return xp.where(xp.abs(x) < math.inf, x, 0.0)


class Exponentials(NamedTuple):
    """The maximum, and the sum of exp(x - maximum). `result` is "logsumexp", "softmax" or "log_softmax"."""

    result: str
    inf_as_zero: bool = False

    @property
    def shape(self) -> Shape:
        return Shape(states=2, constants=0 if self.result == "logsumexp" else 2, sweeps=2, effort=7)

    def measure(self, xp: Any, sweep: Sweep, count: Number) -> tuple[Number, ...]:
        (top,) = sweep([LARGEST_NUMBER], lambda x: [x])
        shift = _finite_or_zero(xp, top)
        return top, *sweep([SUM], lambda x: [exp_of_rounded(xp, x - shift)], keep=self.result == "softmax")

    def combine(self, xp: Any, sweep: Sweep) -> tuple[Number, ...]:
        (top,) = sweep([MAX], lambda part, _: [part])
        shift = _finite_or_zero(xp, top)
        return top, *sweep([SUM], lambda part, total: [total * xp.exp(part - shift)])

    def finish(self, xp: Any, top: Number, total: Number) -> tuple[Number, ...]:
        shift = _finite_or_zero(xp, top)
        if self.result == "logsumexp":
            return (shift + xp.log(total),)
        factor = xp.where(
            xp.abs(top) < math.inf, xp.reciprocal(total) if self.result == "softmax" else xp.log(total), math.nan
        )
        return shift, xp.where(total == 0, 0.0, factor) if self.inf_as_zero else factor

    def __call__(self, xp: Any, x: Number, shift: Number, factor: Number) -> Number:
        return exp_of_rounded(xp, x - shift) * factor if self.result == "softmax" else x - shift - factor

    def from_kept(self, xp: Any, exponential: Number, shift: Number, factor: Number) -> Number:
        return exponential * factor


class Moments(NamedTuple):
    """The count, the mean in two parts, and the deviation. Without `centred`, the mean is taken to be zero.

    Distances from a first estimate of the mean are scaled to about 1 before they are squared, and their own mean
    corrects the estimate. So the variance neither cancels nor overflows.
    """

    root_eps: Number
    centred: bool
    has_weight: bool
    has_bias: bool

    @property
    def shape(self) -> Shape:
        return Shape(states=4, constants=3, sweeps=2, effort=4)

    def measure(self, xp: Any, sweep: Sweep, count: Number) -> tuple[Number, ...]:
        share = _share(xp, count)
        mean, size = sweep([SUM, SUM], lambda x: [x * share, xp.abs(x) * share])
        return self._state(xp, sweep, count, mean, size, lambda distance, x: [distance(x), distance(x) * distance(x)])

    def combine(self, xp: Any, sweep: Sweep) -> tuple[Number, ...]:
        def spread(distance: Any, weight: Number, high: Number, low: Number, deviation: Number) -> list[Number]:
            apart, within = distance(high) + low * distance.scale, deviation * distance.scale
            return [weight * apart, weight * (apart * apart + within * within)]

        (count,) = sweep([SUM], lambda weight, *_: [weight])
        share = _share(xp, count)
        mean, size = sweep(
            [SUM, SUM], lambda n, high, _, wide: [high * (n * share), (xp.abs(high) + wide) * (n * share)]
        )
        return self._state(xp, sweep, count, mean, size, spread)

    def _state(
        self, xp: Any, sweep: Sweep, count: Number, mean: Number, size: Number, terms: Any
    ) -> tuple[Number, ...]:
        largest = float(xp.finfo(size.dtype).max) ** 0.8
        size = xp.clip(size, 1 / largest, largest)
        mean = mean if self.centred else xp.zeros_like(size)
        distance = _Distance(mean * -0.5, xp.reciprocal(size))
        first, second = sweep([SUM, SUM], lambda *cell: terms(distance, *cell))
        offset = first * _share(xp, count) if self.centred else mean
        return (
            count,
            mean,
            offset * size,
            xp.sqrt(xp.clip(second * _share(xp, count) - offset * offset, 0, None)) * size,
        )

    def finish(self, xp: Any, count: Number, high: Number, low: Number, deviation: Number) -> tuple[Number, ...]:
        """Three constants for `__call__`, then the mean and the biased variance."""
        floor = for_namespace(self.root_eps)
        scale = xp.reciprocal(deviation + floor)
        share = xp.where(deviation == math.inf, 1.0, deviation * scale)
        inverse = scale * xp.pow(share * share + floor * scale * (floor * scale), -0.5)
        return high * -0.5, inverse * 2, -low * inverse, high + low, deviation * deviation

    @staticmethod
    def standardised(x: Number, half_mean: Number, slope: Number, offset: Number) -> Number:
        return (x * 0.5 + half_mean) * slope + offset  # halves cannot overflow when they are subtracted

    def __call__(self, xp: Any, x: Number, half_mean: Number, slope: Number, offset: Number, *affine: Number) -> Number:
        y = self.standardised(x, half_mean, slope, offset)
        y = y * affine[0] if self.has_weight else y
        return y + affine[-1] if self.has_bias else y


def _share(xp: Any, count: Number) -> Number:
    return 1 / count if isinstance(count, int) else xp.reciprocal(count)


class _Distance(NamedTuple):
    half_mean: Number  # negated
    scale: Number

    def __call__(self, x: Number) -> Number:
        return (x * 0.5 + self.half_mean) * (self.scale * 2)
