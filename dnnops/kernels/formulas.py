"""Scalar formulas. Each takes a namespace `xp`, so one text serves CPU vectors, CUDA threads and the references."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from dnnops.kernels import functions
from dnnops.kernels.functions import polynomial
from dnnops.kernels.language import Number
from dnnops.planner.dtypes import DType

# Chebyshev fits of P in  cdf(-a) = exp(-a*a/2) * t * P(t - 1/2),  t = 4 / (4 + a),  by the bits of the float type.
_NORMAL_TAIL = {
    32: (0.18882129313624557, 0.3039486024999062, 0.38713414845649313, 0.37302123500298995, 0.24176206489859445,
         0.06067466257010222, -0.0589223518083758, -0.051338010055764244, 0.02783552135369782),
    64: (0.18882128260393788, 0.3039483209859455, 0.3871374007422045, 0.3730437159195472, 0.2415862995655013,
         0.06032151170484696, -0.05567507799056408, -0.052186188978941526, 0.008534039262542729,
         0.02958009900761498, -0.000488554912131091, -0.01799307711607577, 0.0007338142534807293,
         0.012112650405959201, -0.002571232191159359, -0.008281420940963517, 0.004348902024750654,
         0.004702232270523042, -0.00494692518758364, -0.0009536561958983414, 0.003087661159319877,
         -0.0011521926588516777),
}  # fmt: skip


def sigmoid(xp: Any, x: Number) -> Number:
    return xp.reciprocal(1 + xp.exp(-x))


def prelu(xp: Any, x: Number, slope: Number) -> Number:
    return xp.where(x >= 0, x, x * slope)


def exp_of_rounded(xp: Any, x: Number, factor: float = 1) -> Number:
    """exp(x * factor) for an x that has been rounded already, so that one more rounding costs little accuracy."""
    if xp is functions and x.dtype.size == 4:
        return functions.exp2(x * (factor * math.log2(math.e)))
    return xp.exp(x * factor)


def normal_cdf(xp: Any, x: Number) -> Number:
    t = xp.reciprocal(1 + 0.25 * xp.abs(x))
    tail = exp_of_rounded(xp, x * x, -0.5) * t * polynomial(t - 0.5, _NORMAL_TAIL[xp.finfo(x.dtype).bits])
    return xp.where(x < 0, tail, 1 - tail)


def _gated(xp: Any, x: Number, gate: Number) -> Number:
    """x * gate, except that a closed gate gives zero even for an infinite x."""
    return xp.where(gate == 0, gate, x * gate)


def _hardsigmoid(xp: Any, x: Number, slope: Number, offset: Number) -> Number:
    return xp.clip(x * slope + offset, 0, 1)


def _gelu_tanh(xp: Any, x: Number) -> Number:
    return _gated(xp, x, sigmoid(xp, x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi)))


def _mish(xp: Any, x: Number) -> Number:
    grown = xp.exp(xp.clip(x, None, 20))
    twice = grown * (grown + 2)
    return _gated(xp, x, xp.divide(twice, twice + 2))  # tanh(log(1 + grown))


def _soft_relu(xp: Any, x: Number, slope: Number) -> Number:
    return (xp.clip(x * slope, 0, None) + xp.log1p(xp.exp(-xp.abs(x * slope)))) * (1 / slope)


def _between(xp: Any, x: Number, low: Number, high: Number) -> Number:
    return xp.where((x <= low) | (x >= high), 0.0, 1 + xp.zeros_like(x))


def _sigmoid_slope(xp: Any, x: Number) -> Number:
    small = xp.exp(-xp.abs(x))
    return xp.divide(small, (1 + small) * (1 + small))


def _swish_slope(xp: Any, x: Number) -> Number:
    return sigmoid(xp, x) + _gated(xp, x, _sigmoid_slope(xp, x))


def _gelu_tanh_slope(xp: Any, x: Number) -> Number:
    inner = x * (1 + 0.044715 * x * x) * math.sqrt(8 / math.pi)
    return sigmoid(xp, inner) + _gated(
        xp, x * (1 + 3 * 0.044715 * x * x) * math.sqrt(8 / math.pi), _sigmoid_slope(xp, inner)
    )


def _mish_slope(xp: Any, x: Number) -> Number:
    soft = _soft_relu(xp, x, 1.0)
    return xp.tanh(soft) + _gated(xp, x, 4 * _sigmoid_slope(xp, 2 * soft) * sigmoid(xp, x))


def _hardswish_slope(xp: Any, x: Number, slope: Number, offset: Number) -> Number:
    return _hardsigmoid(xp, x, slope, offset) + _gated(xp, x, _between(xp, x * slope + offset, 0, 1) * slope)


class Formula(NamedTuple):
    """Each is a function of xp, x and the parameters. At a kink, the slope is PyTorch's."""

    function: Callable[..., Number]
    slope: Callable[..., Number]
    defaults: tuple[float, ...] = ()


ACTIVATIONS = {
    "identity": Formula(lambda xp, x: x, lambda xp, x: 1),
    "abs": Formula(lambda xp, x: xp.abs(x), lambda xp, x: xp.where(x > 0, 1.0, xp.where(x < 0, -1.0, x))),
    "exp": Formula(lambda xp, x: xp.exp(x), lambda xp, x: xp.exp(x)),
    "log": Formula(lambda xp, x: xp.log(x), lambda xp, x: 1 / x),
    "sqrt": Formula(lambda xp, x: xp.sqrt(x), lambda xp, x: 0.5 / xp.sqrt(x)),
    "square": Formula(lambda xp, x: x * x, lambda xp, x: 2 * x),
    "round": Formula(lambda xp, x: xp.round(x), lambda xp, x: xp.zeros_like(x)),
    "linear": Formula(lambda xp, x, slope, offset: x * slope + offset, lambda xp, x, slope, _: slope, (1.0, 0.0)),
    "pow": Formula(
        lambda xp, x, a, b: xp.pow(x, b) * a,
        lambda xp, x, a, b: xp.where(b == 0, 0.0, xp.pow(x, b - 1) * (a * b)),
        (1.0, 1.0),
    ),
    "soft_relu": Formula(_soft_relu, lambda xp, x, a: sigmoid(xp, x * a), (1.0,)),
    "softplus": Formula(
        lambda xp, x, a, limit: xp.where(x * a > limit, x, _soft_relu(xp, x, a)),
        lambda xp, x, a, limit: xp.where(x * a > limit, 1.0, sigmoid(xp, x * a)),
        (1.0, 20.0),
    ),
    "swish": Formula(
        lambda xp, x, a: _gated(xp, x, sigmoid(xp, x * a)), lambda xp, x, a: _swish_slope(xp, x * a), (1.0,)
    ),
    "relu": Formula(lambda xp, x: xp.clip(x, 0, None), lambda xp, x: xp.where(x <= 0, 0.0, 1 + xp.zeros_like(x))),
    "relu6": Formula(lambda xp, x: xp.clip(x, 0, 6), lambda xp, x: _between(xp, x, 0, 6)),
    "leaky_relu": Formula(prelu, lambda xp, x, slope: xp.where(x > 0, 1.0, slope), (0.01,)),
    "clip": Formula(lambda xp, x, low, high: xp.clip(x, low, high), _between, (-1.0, 1.0)),
    "elu": Formula(
        lambda xp, x, alpha: xp.where(x > 0, x, alpha * xp.expm1(xp.clip(x, None, 0))),
        lambda xp, x, alpha: xp.where(x > 0, 1.0, alpha * xp.exp(x)),
        (1.0,),
    ),
    "sigmoid": Formula(sigmoid, _sigmoid_slope),
    "tanh": Formula(lambda xp, x: xp.tanh(x), lambda xp, x: 4 * _sigmoid_slope(xp, 2 * x)),
    "silu": Formula(lambda xp, x: _gated(xp, x, sigmoid(xp, x)), _swish_slope),
    "gelu": Formula(
        lambda xp, x: _gated(xp, x, normal_cdf(xp, x)),
        lambda xp, x: normal_cdf(xp, x) + _gated(xp, x, exp_of_rounded(xp, x * x, -0.5) * (2 * math.pi) ** -0.5),
    ),
    "gelu_tanh": Formula(_gelu_tanh, _gelu_tanh_slope),
    "mish": Formula(_mish, _mish_slope),
    "hardsigmoid": Formula(_hardsigmoid, lambda xp, x, a, b: _between(xp, x * a + b, 0, 1) * a, (1 / 6, 0.5)),
    "hardswish": Formula(lambda xp, x, a, b: _gated(xp, x, _hardsigmoid(xp, x, a, b)), _hardswish_slope, (1 / 6, 0.5)),
}


PREDICATES = ("ge", "gt", "le", "lt", "eq", "ne")
BINARY: dict[str, Callable[..., Number]] = {
    "add": lambda xp, a, b: a + b,
    "sub": lambda xp, a, b: a - b,
    "mul": lambda xp, a, b: a * b,
    "div": lambda xp, a, b: a / b,
    "max": lambda xp, a, b: xp.maximum(a, b),
    "min": lambda xp, a, b: xp.minimum(a, b),
    "squared_difference": lambda xp, a, b: (a - b) * (a - b),
    "select": lambda xp, a, b, condition: xp.where(condition != 0, a, b),
    **{name: lambda xp, a, b, name=name: getattr(operator, name)(a, b) for name in PREDICATES},
}


def _if_larger(xp: Any, dy: Number, a: Number, b: Number) -> Number:
    return xp.where(a < b, 0.0, xp.where(a == b, dy * 0.5, dy))


# dy times the derivative by each side, as functions of xp, dy and the operands.
BINARY_PARTIALS: dict[str, tuple[Callable[..., Number], ...]] = {
    "add": (lambda xp, dy, a, b: dy,) * 2,
    "sub": (lambda xp, dy, a, b: dy, lambda xp, dy, a, b: -dy),
    "mul": (lambda xp, dy, a, b: dy * b, lambda xp, dy, a, b: dy * a),
    "div": (lambda xp, dy, a, b: dy / b, lambda xp, dy, a, b: -dy * (a / b / b)),
    "max": (_if_larger, lambda xp, dy, a, b: _if_larger(xp, dy, b, a)),
    "min": (lambda xp, dy, a, b: _if_larger(xp, dy, b, a), _if_larger),
    "squared_difference": (lambda xp, dy, a, b: dy * (2 * (a - b)), lambda xp, dy, a, b: dy * (2 * (b - a))),
    "select": (lambda xp, dy, a, b, c: xp.where(c != 0, dy, 0.0), lambda xp, dy, a, b, c: xp.where(c != 0, 0.0, dy)),
}


@dataclass(frozen=True, repr=False)
class _Named:
    function: Callable[..., Any]

    def __repr__(self) -> str:
        return f"{self.function.__module__}.{self.function.__name__}"


class Given(NamedTuple):
    """A function of xp, these parameters, and then its operands."""

    named: _Named
    parameters: tuple[Any, ...] = ()

    def given(self, *parameters: Any) -> Given:
        return self._replace(parameters=parameters)

    def __call__(self, xp: Any, *operands: Number) -> Number:
        return self.named.function(xp, *self.parameters, *operands)


def formula(function: Callable[..., Any]) -> Given:
    """Lets a plain function be a kernel's argument, by giving it a name that is the same in every process."""
    return Given(_Named(function))


class Partial(NamedTuple):
    """dy times the derivative of `formula` by its operand at `place`. A linear formula needs no operands."""

    formula: Any
    place: int

    def __call__(self, xp: Any, dy: Number, *operands: Number) -> Number:
        return self.formula.partial(xp, self.place, dy, *operands)


def widened(xp: Any, x: Number, dtype: DType) -> Number:
    return xp.astype(x, dtype if xp is functions else getattr(xp, dtype.name))


def saturate(xp: Any, x: Number, source: DType, target: DType) -> Number:
    """`x` ready to be stored as `target`. An integer is rounded half to even and clamped first, and NaN becomes 0."""
    if target.is_float or "b" in (source.kind, target.kind) or source is target:
        return x
    if not source.is_float:
        return xp.clip(x, max(source.lowest, target.lowest), min(source.highest, target.highest))
    top = source.scalar(target.highest)
    top = float(top if int(top) == target.highest else np.nextafter(top, source.scalar(0)))
    whole = widened(xp, xp.round(xp.clip(xp.where(x == x, x, 0.0), float(target.lowest), top)), target.compute)
    return whole if top == target.highest else xp.where(x > top, target.highest, whole)


def for_namespace(parameter: Number) -> Number:
    """A run-time parameter is a NumPy scalar until a kernel binds it, and a reference wants a Python number."""
    return parameter.item() if hasattr(parameter, "item") else parameter


class Activation(NamedTuple):
    """A row of ACTIVATIONS with its parameters. It serves as a map formula and as a kernel's epilogue."""

    name: str = "identity"
    parameters: tuple[Number, ...] = ()

    def __call__(self, xp: Any, x: Number) -> Number:
        return ACTIVATIONS[self.name].function(xp, x, *map(for_namespace, self.parameters))

    def partial(self, xp: Any, _: int, dy: Number, x: Number) -> Number:
        return _gated(xp, dy, ACTIVATIONS[self.name].slope(xp, x, *self.parameters))


class Typed(NamedTuple):
    """`formula`, with its operands converted to `compute`, and its result made fit for `result`."""

    formula: Any
    compute: DType
    result: DType

    def __call__(self, xp: Any, *operands: Number) -> Number:
        value = self.formula(xp, *(widened(xp, operand, self.compute) for operand in operands))
        return saturate(xp, value, self.compute, self.result)


class Link(NamedTuple):
    formula: Any
    sources: tuple[int, ...]  # its operands' places among the chain's operands and then the earlier links' results
    dtype: DType


class Chain(NamedTuple):
    """Several formulas in one pass."""

    links: tuple[Link, ...]

    def __call__(self, xp: Any, *operands: Number) -> Number:
        values = list(operands)
        for formula, sources, dtype in self.links:
            values.append(widened(xp, formula(xp, *(values[source] for source in sources)), dtype))
        return values[-1]


class Then(NamedTuple):
    """An epilogue that takes so many operands, and then another that takes its result and the rest."""

    first: Any
    taken: int
    second: Any

    def __call__(self, xp: Any, total: Number, *operands: Number) -> Number:
        return self.second(xp, self.first(xp, total, *operands[: self.taken]), *operands[self.taken :])


class Binary(NamedTuple):
    """A row of BINARY. A side that is not None is a number, in place of an array."""

    name: str
    left: Number = None
    right: Number = None

    def __call__(self, xp: Any, *operands: Number) -> Number:
        arrays = iter(operands)
        sides = [next(arrays) if side is None else for_namespace(side) for side in (self.left, self.right)]
        return BINARY[self.name](xp, *sides, *arrays)

    def partial(self, xp: Any, place: int, dy: Number, *operands: Number) -> Number:
        arrays = iter(operands)
        sides = [next(arrays, None) if side is None else side for side in (self.left, self.right)]
        return BINARY_PARTIALS[self.name][place + (self.left is not None)](xp, dy, *sides, *arrays)


class WeightedSum(NamedTuple):
    scales: tuple[Number, ...]

    def __call__(self, xp: Any, *terms: Number) -> Number:
        return sum(term * for_namespace(scale) for term, scale in zip(terms, self.scales, strict=True))

    def partial(self, xp: Any, place: int, dy: Number) -> Number:
        return dy * self.scales[place]


class ScaleShift(NamedTuple):
    def __call__(self, xp: Any, x: Number, scale: Number, shift: Number = None) -> Number:
        return x * scale if shift is None else x * scale + shift

    def partial(self, xp: Any, place: int, dy: Number, x: Number, scale: Number, *_: Number) -> Number:
        return dy * (scale, x, 1)[place]


class Prelu(NamedTuple):
    def __call__(self, xp: Any, x: Number, slope: Number) -> Number:
        return prelu(xp, x, slope)

    def partial(self, xp: Any, place: int, dy: Number, x: Number, slope: Number) -> Number:
        return xp.where(x > 0, 0.0, dy * x) if place else xp.where(x > 0, dy, dy * slope)


class ResponseNorm(NamedTuple):
    """LRN's x * (k + scale * sum_of_squares) ** exponent."""

    k: Number
    scale: Number
    exponent: Number  # a Python float is compiled in

    def __call__(self, xp: Any, sum_of_squares: Number, x: Number) -> Number:
        k, scale, exponent = map(for_namespace, self)
        return x * xp.pow(sum_of_squares * scale + k, exponent)
