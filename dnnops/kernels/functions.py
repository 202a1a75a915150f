"""The array API's element-wise functions for kernel values: the `xp` that formulas get inside a kernel."""

from __future__ import annotations

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np

from dnnops.kernels.language import Number, Value, apply, emitter, fma, maximum, minimum, typed, unify, where
from dnnops.planner.dtypes import DType, float32, float64, uint16, uint32

__all__ = ["maximum", "minimum", "where"]


class _Format(NamedTuple):
    mantissa: int
    bias: int
    exp_range: tuple[float, float]  # beyond it, exp is 0 or infinity
    exp_terms: int
    log_terms: int
    ln2_high: float  # has few enough bits that its product with an exponent is exact
    ln2_low: float


_FORMATS = {
    float32: _Format(23, 127, (-104.0, 89.0), 7, 5, 0.693359375, -2.1219444005469057e-4),
    float64: _Format(52, 1023, (-746.0, 710.0), 13, 11, 0.6931471803691238, 1.9082149292705877e-10),
}
# The fit of 2 ** x on [-1/2, 1/2] whose largest relative error is least: 9e-8.
_EXP2_SERIES = (1.0, 0.693147004, 0.240222424, 0.0555073358, 0.00967151299, 0.00132647273)


def _hardware_first(function: Callable[..., Value]) -> Callable[..., Value]:
    @functools.wraps(function)
    def wrapper(*operands: Number) -> Value:
        values = unify(*operands)
        result = emitter().native(function.__name__, *values)
        return function(*values) if result is None else result

    return wrapper


def finfo(dtype: Any) -> np.finfo:
    return np.finfo(dtype.name)


def astype(x: Number, dtype: DType) -> Value:
    return typed(x, dtype)


def zeros_like(x: Value) -> Value:
    return typed(0, x.dtype)


def abs(x: Value) -> Value:
    return apply("abs", x) if x.dtype.is_float else where(x < 0, -x, x)


def round(x: Value) -> Value:
    """To the nearest integer, halves to even."""
    return apply("rint", x) if x.dtype.is_float else x


def sqrt(x: Value) -> Value:
    return apply("sqrt", x)


def isnan(x: Value) -> Number:
    return x != x if x.dtype.is_float else False


def clip(x: Value, min: Number = None, max: Number = None) -> Value:
    x = x if min is None else maximum(x, min)
    return x if max is None else minimum(x, max)


def bfloat16_bits(x: Value) -> Value:
    word = x.view(uint32)
    return where(x != x, 0x7FC0, (word + (word >> 16 & 1) + 0x7FFF) >> 16).to(uint16)


@_hardware_first
def divide(dividend: Value, divisor: Value) -> Value:
    """Within two units in the last place, where `/` is correctly rounded."""
    return dividend / divisor


@_hardware_first
def reciprocal(x: Value) -> Value:
    return 1 / x


def polynomial(x: Any, coefficients: list[float] | tuple[float, ...]) -> Any:
    """Horner's rule, with the constant term first."""
    result = coefficients[-1]
    for coefficient in coefficients[-2::-1]:
        result = result * x + coefficient
    return result


def _shift(dtype: DType) -> Value:
    """Adding this leaves the nearest integer in the low mantissa bits, with no conversion that NaN could upset."""
    return typed(1.5 * 2.0 ** _FORMATS[dtype].mantissa, dtype)


def _split_exp(x: Value) -> tuple[Value, Value, Value]:
    """A whole number n, a small r, and a q near 1, such that exp(x) = 2**n * (1 + r * q)."""
    form = _FORMATS[x.dtype]
    n = fma(x, 1 / math.log(2), _shift(x.dtype)) - _shift(x.dtype)
    rest = fma(n, -form.ln2_low, fma(n, -form.ln2_high, x))
    return n, rest, polynomial(rest, [1 / math.factorial(k) for k in range(1, form.exp_terms + 1)])


def _power_of_two(n: Value) -> Value:
    """For a whole number n in the normal range."""
    form = _FORMATS[n.dtype]
    return ((n + (_shift(n.dtype) + form.bias)).view(n.dtype.bits) << form.mantissa).view(n.dtype)


@_hardware_first
def scaled_by_power_of_two(x: Value, n: Value) -> Value:
    half = fma(n, 0.5, _shift(n.dtype)) - _shift(n.dtype)  # two factors, since 2**n alone may be out of range
    return x * _power_of_two(half) * _power_of_two(n - half)


def _bound(x: Value, low: float, high: float) -> Value:
    """`clip` for bounds that are never NaN: one instruction a side."""
    x = where(x < low, low, x)
    return where(x > high, high, x)


@_hardware_first
def exp(x: Value) -> Value:
    n, r, q = _split_exp(_bound(x, *_FORMATS[x.dtype].exp_range))
    return scaled_by_power_of_two(fma(r, q, 1), n)


def _exp2_in_range(x: Value) -> Value:
    n = (x + _shift(x.dtype)) - _shift(x.dtype)
    return scaled_by_power_of_two(polynomial(x - n, _EXP2_SERIES), n)


@_hardware_first
def exp2(x: Value) -> Value:
    """For a float32."""
    return _exp2_in_range(_bound(x, -151.0, 129.0))


@_hardware_first
def small_exp2(x: Value) -> Value:
    """For a float32 of at most 0. It is zero where 2 ** x is subnormal, since those slow the products after it."""
    return where(x < -126, 0, _exp2_in_range(x))


@_hardware_first
def larger(left: Value, right: Value) -> Value:
    """`maximum` in one instruction. It passes over a NaN on the right."""
    return where(right > left, right, left)


def _expm1_in_range(x: Value) -> Value:
    n, r, q = _split_exp(x)
    scale = _power_of_two(n)
    return fma(r * q, scale, scale - 1)


def expm1(x: Value) -> Value:
    """Exact near 0. Only x <= 40 is supported, which is all that the formulas need."""
    return _expm1_in_range(_bound(x, -40.0, 40.0))


@_hardware_first
def tanh(x: Value) -> Value:
    grown = _expm1_in_range(_bound(x + x, -40.0, 40.0))
    return divide(grown, grown + 2)


def log(x: Value) -> Value:
    form, bits = _FORMATS[x.dtype], x.dtype.bits
    tiny = x < 2.0 ** (1 - form.bias)
    word = where(tiny, x * 2.0**form.mantissa, x).view(bits)
    exponent = (word - typed(math.sqrt(0.5), x.dtype).view(bits)) >> form.mantissa
    excess = (word - (exponent << form.mantissa)).view(x.dtype) - 1  # in [sqrt(1/2) - 1, sqrt(2) - 1)
    n = exponent.to(x.dtype)
    n = where(tiny, n - form.mantissa, n)
    ratio = divide(excess, excess + 2)
    square = ratio * ratio
    series = square * polynomial(square, [2 / (2 * k + 1) for k in range(1, form.log_terms)])
    result = fma(n, form.ln2_high, fma(n, form.ln2_low, fma(ratio, series - excess, excess)))
    return where((x > 0) & (x < math.inf), result, where(x == 0, -math.inf, where(x < 0, math.nan, x)))


def log1p(x: Value) -> Value:
    rounded = x + 1
    lost = divide(x - (rounded - 1), rounded)
    return log(rounded) + where((rounded > 0) & (rounded < math.inf), lost, 0)


@_hardware_first
def inverse_sqrt(x: Value) -> Value:
    return 1 / sqrt(x)


@_hardware_first
def inverse_three_quarters(x: Value) -> Value:
    root = sqrt(x)
    return 1 / (root * sqrt(root))


@_hardware_first
def positive_power(base: Value, exponent: Value) -> Value:
    return exp(exponent * log(base))


CHEAP_POWERS: dict[float, Callable[[Value], Value]] = {
    -1: reciprocal,
    -0.75: inverse_three_quarters,
    -0.5: inverse_sqrt,
    0.5: sqrt,
    1: lambda x: x,
    2: lambda x: x * x,
    3: lambda x: x * x * x,
}


def pow(base: Value, exponent: Number) -> Value:
    if not isinstance(exponent, Value) and exponent in CHEAP_POWERS:
        return CHEAP_POWERS[exponent](base)
    exponent = typed(exponent, base.dtype)
    whole, half = round(exponent) == exponent, exponent * 0.5
    sign = where(whole, where(round(half) == half, typed(1, base.dtype), -1), math.nan)
    magnitude = positive_power(abs(base), exponent)
    return where((exponent == 0) | (base == 1), 1, where(base < 0, magnitude * sign, magnitude))
