"""The error bounds that docs/accuracy.md states, over the whole range of each float type."""

import numpy as np
import pytest
import torch

import dnnops


def soft_relu(x):
    return np.logaddexp(x, 0)


def logistic(x):
    return np.exp(-soft_relu(-x))


def normal_cdf(x):
    return torch.special.erfc(torch.tensor(-x / np.sqrt(2))).numpy() / 2


# Each function in extended precision; and its bound in units of epsilon.
FUNCTIONS = {
    "exp": (np.exp, 2),
    "log": (np.log, 2),
    "sqrt": (np.sqrt, 0.5),
    "tanh": (np.tanh, 3),
    "sigmoid": (logistic, 3),
    "silu": (lambda x: x * logistic(x), 4),
    "elu": (lambda x: np.where(x > 0, x, np.expm1(np.minimum(x, 0))), 2),
    "soft_relu": (soft_relu, 4),
    "mish": (lambda x: x * np.tanh(soft_relu(x)), 5),
}
USES_FAST_EXP = ("exp", "sigmoid", "silu", "soft_relu", "mish")


def samples(dtype):
    """Evenly spaced bit patterns, and more where the functions bend."""
    bits = np.dtype(dtype).itemsize * 8
    patterns = (np.arange(1 << 15, dtype=f"u{bits // 8}") * ((1 << bits - 15) - 12345)).view(dtype)
    everything = np.concatenate([patterns, np.linspace(-20, 20, 1 << 14), np.linspace(-750, 750, 1 << 13)], dtype=dtype)
    return everything[np.isfinite(everything)]


def worst(y, exact, allowance):
    """The largest error over its allowance. Below about 1e-35, or 1e-305, errors count as absolute."""
    limits = np.finfo(y.dtype)
    rounded = exact.astype(y.dtype)
    np.testing.assert_array_equal(y[~np.isfinite(rounded)], rounded[~np.isfinite(rounded)])
    errors = np.abs(y - exact) / (np.abs(exact) * limits.eps * allowance + limits.tiny * 1024)
    return errors[np.isfinite(rounded)].max()


@pytest.fixture(params=[np.float32, np.float64])
def x(request):
    with np.errstate(all="ignore"):
        yield samples(request.param)


def computed(place, x, *algorithm):
    return dnnops.eltwise(place.put(torch.tensor(x)), *algorithm).cpu().numpy()


@pytest.mark.parametrize("name", FUNCTIONS)
def test_bound(place, x, name):
    function, allowance = FUNCTIONS[name]
    if place.name != "cpu" and x.dtype == np.float32:
        allowance = allowance + (np.minimum(np.abs(x), 104) + 2 if name in USES_FAST_EXP else 6 * (name == "tanh"))
    assert worst(computed(place, x, name), function(x.astype(np.longdouble)), allowance) <= 1


def test_gelu(place, x):
    wide = x.astype(np.longdouble)
    allowance = 8 + 2 * np.minimum(np.square(np.minimum(wide, 0)), 2000)
    assert worst(computed(place, x, "gelu"), wide * normal_cdf(x.astype(np.float64)), allowance) <= 1


def test_pow(place, x):
    exact = np.power(x.astype(np.longdouble), x.dtype.type(1.7))
    assert worst(computed(place, x, "pow", 1, 1.7), exact, 4 + 2 * np.abs(np.log(exact + 1e-320))) <= 1
