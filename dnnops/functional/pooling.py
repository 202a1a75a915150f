"""PyTorch's pooling functions. Their arguments are translated when a call is planned, so they cost nothing after."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from typing import Any

from dnnops.dispatch import call
from dnnops.functional.common import channels_first, named
from dnnops.interop.autocast import FLOAT32_ON_CPU, autocast
from dnnops.kernels.reducers import Mean
from dnnops.ops import checks
from dnnops.ops.pool import Pool, check_adaptive_pool, check_pool
from dnnops.planner.problem import Operator
from dnnops.planner.tensor import Tensor


def _check_window(
    x: Tensor, rank: int, mode: str, size: Any, stride: Any, padding: Any, dilation: Any, *flags: Any
) -> Pool:
    pads, kernel = checks.integers(padding, "padding", rank, least=0), checks.integers(size, "kernel_size", rank)
    if any(2 * pad > cells for pad, cells in zip(pads, kernel, strict=True)):
        raise ValueError(f"padding must be at most half of kernel_size {kernel}, got {pads}")
    ceil_mode, counts_padding, indexed = flags
    stride = None if stride == () else stride
    return check_pool(
        x, kernel, mode, stride, pads, dilation, ceil_mode, counts_padding, indexed, channels_first(x, rank)
    )


def _check_max(
    x: Tensor, rank: int, size: Any, stride: Any, padding: Any, dilation: Any, ceil: Any, indexed: Any
) -> Pool:
    return _check_window(x, rank, "max", size, stride, padding, dilation, ceil, None, indexed)


def _check_avg(
    x: Tensor, rank: int, size: Any, stride: Any, padding: Any, ceil: Any, pads_count: Any, divisor: Any
) -> Pool:
    problem = _check_window(x, rank, "avg", size, stride, padding, 1, ceil, pads_count, False)
    if divisor is None:
        return problem
    assert isinstance(problem.reducer, Mean)
    checks.dtype_among(x, "with divisor_override, input")
    if not checks.integer(divisor, "divisor_override", least=-checks.LARGEST_INTEGER):
        raise ValueError("divisor_override must not be zero")
    return replace(problem, reducer=replace(problem.reducer, divisor=int(divisor)))


def _check_adaptive(x: Tensor, rank: int, mode: str, output_size: Any, indexed: Any) -> Pool:
    return check_adaptive_pool(x, output_size, mode, indexed, channels_first(x, rank))


_MAX, _AVG, _ADAPTIVE = (Operator(("input",), check) for check in (_check_max, _check_avg, _check_adaptive))


def _max_pool(rank: int) -> Callable[..., Any]:
    @named("max_pool", rank)
    def max_pool(
        input: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        arrays = autocast(FLOAT32_ON_CPU, input, None) if rank == 3 and not return_indices else (input, None)
        return call(_MAX, arrays, (rank, kernel_size, stride, padding, dilation, ceil_mode, return_indices))

    return max_pool


def _avg_pool(rank: int) -> Callable[..., Any]:
    @named("avg_pool", rank)
    def avg_pool(
        input: Any,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        ceil_mode: bool = False,
        count_include_pad: bool = True,
        divisor_override: int | None = None,
    ) -> Any:
        arrays = autocast(FLOAT32_ON_CPU, input, None) if rank == 3 else (input, None)
        return call(_AVG, arrays, (rank, kernel_size, stride, padding, ceil_mode, count_include_pad, divisor_override))

    return avg_pool


def _adaptive_max_pool(rank: int) -> Callable[..., Any]:
    @named("adaptive_max_pool", rank)
    def adaptive_max_pool(input: Any, output_size: Any, return_indices: bool = False) -> Any:
        arrays = autocast(FLOAT32_ON_CPU, input, None) if rank == 3 else (input, None)
        return call(_ADAPTIVE, arrays, (rank, "max", output_size, return_indices))

    return adaptive_max_pool


def _adaptive_avg_pool(rank: int) -> Callable[..., Any]:
    @named("adaptive_avg_pool", rank)
    def adaptive_avg_pool(input: Any, output_size: Any) -> Any:
        arrays = autocast(FLOAT32_ON_CPU, input, None) if rank == 3 else (input, None)
        return call(_ADAPTIVE, arrays, (rank, "avg", output_size, False))

    return adaptive_avg_pool


RANKS = 1, 2, 3
max_pool1d, max_pool2d, max_pool3d = map(_max_pool, RANKS)
avg_pool1d, avg_pool2d, avg_pool3d = map(_avg_pool, RANKS)
adaptive_max_pool1d, adaptive_max_pool2d, adaptive_max_pool3d = map(_adaptive_max_pool, RANKS)
adaptive_avg_pool1d, adaptive_avg_pool2d, adaptive_avg_pool3d = map(_adaptive_avg_pool, RANKS)
