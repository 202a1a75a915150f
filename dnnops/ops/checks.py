"""Checks of options. Plans are cached by value, so anything equal to a valid option (2.0 for 2) is valid too."""

from __future__ import annotations

import functools
import math
from collections.abc import Collection, Hashable
from types import NoneType
from typing import Any

import numpy as np

from dnnops.kernels.formulas import ACTIVATIONS, Activation
from dnnops.kernels.functions import CHEAP_POWERS
from dnnops.planner.dtypes import BY_NAME, FLOATS, DType
from dnnops.planner.tensor import Tensor

LARGEST_INTEGER = (1 << 31) - 1


def integer(value: Any, name: str, least: int = 1) -> int:
    if not isinstance(value, int | float) or (isinstance(value, float) and not value.is_integer()):
        raise TypeError(f"{name} must be an integer, got {value!r}")
    if not least <= value <= LARGEST_INTEGER:
        raise ValueError(f"{name} must be from {least} to {LARGEST_INTEGER}, got {value}")
    return int(value)


def per_axis(value: Any, name: str, rank: int) -> tuple[Any, ...]:
    values = value if isinstance(value, tuple) else (value,)
    if len(values) not in (1, rank):
        raise ValueError(f"{name} must be one value, or one for each of the {rank} spatial axes; got {value!r}")
    return values * (rank // len(values))


def integers(value: Any, name: str, rank: int, least: int = 1) -> tuple[int, ...]:
    return tuple(integer(item, name, least) for item in per_axis(value, name, rank))


def real(value: Any, name: str, least: float = -math.inf, *, finite: bool = True) -> float:
    if not isinstance(value, int | float):
        raise TypeError(f"{name} must be a number, got {value!r}")
    if not value >= least or (finite and not abs(value) <= 1e308):
        bound = f" of at least {least}" if least > -math.inf else ""
        raise ValueError(f"{name} must be a {'finite ' * finite}number{bound}, got {value}")
    return float(value)


def flag(value: Any, name: str) -> bool:
    if value not in (False, True):
        raise TypeError(f"{name} must be True or False, got {value!r}")
    return bool(value)


def one_of(value: Any, name: str, choices: Collection[str]) -> str:
    if value not in choices:
        raise ValueError(f"{name} must be one of {', '.join(map(repr, choices))}; got {value!r}")
    return value


def dtype_among(tensor: Tensor, name: str, dtypes: Collection[DType] = FLOATS) -> None:
    if tensor.dtype not in dtypes:
        raise TypeError(f"{name} must have dtype {', '.join(map(str, dtypes))}; got {tensor.dtype}")


def weights(tensor: Tensor, name: str, kinds: str = "fiu") -> None:
    """Weights may be integers, as a Python list such as [1, 2] gives. All are cast to the input's type."""
    if tensor.dtype.kind not in kinds:
        raise TypeError(f"{name} must have a {'real ' * ('c' not in kinds)}number dtype, got {tensor.dtype}")
    if tensor.blocks:
        raise TypeError(f"{name} must be a plain array, got a Blocked")


def per_channel(
    tensor: Tensor | None, name: str, channels: int, *, shared: bool = True, kinds: str = "fiu"
) -> Tensor | None:
    """`tensor` as a vector. Axes of length 1, as in [C, 1, 1], are dropped."""
    if tensor is None:
        return None
    weights(tensor, name, kinds)
    is_vector = tensor.size == max(tensor.shape, default=1) * bool(tensor.size)
    if not is_vector or tensor.size not in (channels, 1 if shared else channels):
        raise ValueError(
            f"{name} must hold one value for each of {channels} channels{', or one for all' * shared}; got {tensor}"
        )
    return tensor.permute([tensor.shape.index(tensor.size) if tensor.rank else None])


def activation(value: Any, name: str = "activation") -> tuple[Any, ...]:
    """A name in ACTIVATIONS, or a tuple of a name and its parameters, as that tuple with the defaults filled in."""
    label, *given = value if isinstance(value, tuple) and value else (value or "identity",)
    defaults = ACTIVATIONS[one_of(label, name, ACTIVATIONS)].defaults
    if len(given) > len(defaults):
        raise ValueError(f"{name} {label!r} takes at most {len(defaults)} parameters, got {len(given)}")
    return label, *(real(item, f"a parameter of {name}", finite=False) for item in given), *defaults[len(given) :]


def bind_activation(checked: tuple[Any, ...], dtype: DType) -> Activation:
    name, *parameters = checked
    if name == "pow" and parameters[1] in CHEAP_POWERS:
        return Activation(name, (dtype.scalar(parameters[0]), parameters[1]))
    if name in ("soft_relu", "softplus") and not parameters[0]:
        raise ValueError(f"the slope of {name!r} must not be zero")
    return Activation(name, tuple(map(dtype.scalar, parameters)))


def axis(value: Any, rank: int, name: str = "axis") -> int:
    if not -rank <= integer(value, name, -LARGEST_INTEGER) < rank:
        raise ValueError(f"{name} must be from {-rank} to {rank - 1} for an array of {rank} axes, got {value}")
    return int(value) % rank


def axes(value: Any, rank: int) -> tuple[int, ...]:
    """One axis, several, or None for all; in increasing order."""
    given = (
        range(rank)
        if value is None
        else [axis(item, rank) for item in (value if isinstance(value, tuple) else [value])]
    )
    if len(set(given)) < len(given):
        raise ValueError(f"axis must name each axis at most once, got {value}")
    return tuple(sorted(given))


def array_list(arrays: Any) -> Any:
    if not isinstance(arrays, (list, tuple)) or not arrays or NoneType in map(type, arrays):
        raise TypeError(f"arrays must be a list or tuple of at least one array, got {arrays!r:.60}")
    return arrays


def dtype_name(dtype: Any) -> str | None:
    """Any library's dtype as text, which can be part of a plan's key."""
    if dtype is None or isinstance(dtype, str):
        return dtype
    return _dtype_name(dtype) if isinstance(dtype, Hashable) else repr(dtype)


@functools.lru_cache(maxsize=256, typed=True)
def _dtype_name(dtype: Any) -> str:
    return np.dtype(dtype).name if isinstance(dtype, type | np.dtype) else str(dtype).rpartition(".")[2]


def dtype_called(name: str, dtypes: Collection[DType]) -> DType:
    return BY_NAME[one_of(name, "dtype", [dtype.name for dtype in dtypes])]


def broadcasts_to(tensor: Tensor, name: str, shape: tuple[int, ...]) -> None:
    pairs = zip(reversed(tensor.shape), reversed(shape), strict=False)
    if tensor.rank > len(shape) or any(size not in (1, full) for size, full in pairs):
        raise ValueError(f"{name} must broadcast to shape {shape}, got {tensor}")
