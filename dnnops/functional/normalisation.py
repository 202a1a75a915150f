"""PyTorch's softmax and norms."""

from __future__ import annotations

import math
from typing import Any

from dnnops.dispatch import call
from dnnops.interop.autocast import FLOAT32_ON_CUDA, autocast
from dnnops.ops import checks, norms
from dnnops.ops.reduce import Normalise, check_softmax, reduce
from dnnops.ops.reorder import reorder
from dnnops.planner.problem import Operator, Problem
from dnnops.planner.tensor import Tensor


def softmax(input: Any, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Any:
    arrays = autocast(FLOAT32_ON_CUDA, input, None) if dtype is None else (reorder(input, dtype=dtype), None)
    return call(_SOFTMAX, arrays, ("softmax", dim))


def log_softmax(input: Any, dim: int | None = None, _stacklevel: int = 3, dtype: Any = None) -> Any:
    arrays = autocast(FLOAT32_ON_CUDA, input, None) if dtype is None else (reorder(input, dtype=dtype), None)
    return call(_SOFTMAX, arrays, ("log_softmax", dim))


def layer_norm(input: Any, normalized_shape: Any, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return call(_LAYER_NORM, autocast(FLOAT32_ON_CUDA, input, weight, bias, None), (normalized_shape, eps, True))


def rms_norm(input: Any, normalized_shape: Any, weight: Any = None, eps: float | None = None) -> Any:
    return call(_LAYER_NORM, (input, weight, None, None), (normalized_shape, eps, False))


def group_norm(input: Any, num_groups: int, weight: Any = None, bias: Any = None, eps: float = 1e-5) -> Any:
    return call(_GROUP_NORM, autocast(FLOAT32_ON_CUDA, input, weight, bias, None), (num_groups, eps))


def batch_norm(
    input: Any,
    running_mean: Any,
    running_var: Any,
    weight: Any = None,
    bias: Any = None,
    training: bool = False,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    updates = bool(training) and running_mean is not None
    result = call(_BATCH_NORM, (input, running_mean, running_var, weight, bias, None), (training, eps, updates))
    if not updates:
        return result
    y, *stats = result
    norms.update_running((running_mean, running_var), stats, momentum, y.shape[0] * math.prod(y.shape[2:]))
    return y


def instance_norm(
    input: Any,
    running_mean: Any = None,
    running_var: Any = None,
    weight: Any = None,
    bias: Any = None,
    use_input_stats: bool = True,
    momentum: float = 0.1,
    eps: float = 1e-5,
) -> Any:
    if not use_input_stats:
        return batch_norm(input, running_mean, running_var, weight, bias, False, momentum, eps)
    result = call(_INSTANCE_NORM, (input, running_mean, running_var, weight, bias, None), (eps,))
    if running_mean is None:
        return result
    y, *stats = result
    means = [reduce(stat, "mean", 0) for stat in stats]
    norms.update_running((running_mean, running_var), means, momentum, bool(y.shape[0]) * math.prod(y.shape[2:]))
    return y


def _check_softmax(x: Tensor, result: str, dim: Any) -> Normalise:
    dim = int(x.rank not in (0, 1, 3)) if dim is None else dim  # PyTorch's old rule for a missing dim
    place = checks.axis(dim, max(x.rank, 1), "dim")
    return check_softmax(x, result, place if x.rank else (), False)


def _check_layer_norm(
    x: Tensor, weight: Tensor | None, bias: Tensor | None, shape: Any, eps: Any, centred: bool
) -> Normalise:
    shape = shape if isinstance(shape, tuple) else (shape,)
    if not shape or x.shape[-len(shape) :] != shape:
        raise ValueError(f"normalized_shape must be the last sizes of input, which is {x}; got {shape}")
    return norms.check_layer_norm(x, weight, bias, tuple(range(-len(shape), 0)), eps, centred, False)


def _batched(x: Tensor, least: int = 2) -> Tensor:
    if x.rank < least:
        raise ValueError(f"input must have at least {least} axes, got {x}")
    return x


def _check_group_norm(x: Tensor, weight: Tensor | None, bias: Tensor | None, groups: Any, eps: Any) -> Normalise:
    return norms.grouped(_batched(x), 0, 1, weight, bias, groups, eps, False)


def _check_batch_norm(x: Tensor, *rest: Any) -> Problem:
    return norms.by_channel(_batched(x), 1, *rest)


def _check_instance_norm(
    x: Tensor, mean: Tensor | None, variance: Tensor | None, weight: Any, bias: Any, eps: Any
) -> Normalise:
    if math.prod(_batched(x, 3).shape[2:]) == 1:
        raise ValueError(f"input must have more than one cell in each plane, got {x}")
    norms.by_channel(x, 1, mean, variance, weight, bias, True, eps, False)  # for its checks
    return norms.grouped(x, 0, 1, weight, bias, max(x.shape[1], 1), eps, mean is not None)


_SOFTMAX = Operator(("input",), _check_softmax)
_LAYER_NORM = Operator(("input", "weight", "bias"), _check_layer_norm)
_GROUP_NORM = Operator(_LAYER_NORM.arrays, _check_group_norm)
_BATCH_NORM = Operator(("input", "running_mean", "running_var", "weight", "bias"), _check_batch_norm)
_INSTANCE_NORM = Operator(_BATCH_NORM.arrays, _check_instance_norm)
