"""PyTorch's LRN and PReLU."""

from __future__ import annotations

from typing import Any

from dnnops.dispatch import call
from dnnops.interop.autocast import FLOAT32_ON_CUDA, LOWER_PRECISION, autocast
from dnnops.ops import checks
from dnnops.ops.depthwise import Depthwise
from dnnops.ops.lrn import Lrn
from dnnops.ops.spatial import Format
from dnnops.planner.problem import Operator
from dnnops.planner.tensor import Tensor


def local_response_norm(input: Any, size: int, alpha: float = 1e-4, beta: float = 0.75, k: float = 1.0) -> Any:
    """As `torch.nn.functional.local_response_norm`."""
    # PyTorch builds it from pow, which autocast widens on CUDA, and past 3-D from avg_pool3d, which it widens on CPU.
    policy = _WIDER_EVERYWHERE if getattr(input, "ndim", 0) > 3 else FLOAT32_ON_CUDA
    return call(_LRN, autocast(policy, input, None), (size, alpha, beta, k))


def prelu(input: Any, weight: Any) -> Any:
    """As `torch.nn.functional.prelu`."""
    return call(_PRELU, autocast(LOWER_PRECISION, input, weight, None, None), ())


def _check_lrn(x: Tensor, size: Any, alpha: Any, beta: Any, k: Any) -> Lrn:
    if x.rank < 3:
        raise ValueError(f"input must have at least 3 axes, got {x}")
    return Lrn.checked(x, Format(tuple(range(x.rank))), size, alpha, beta, k)


def _check_prelu(x: Tensor, weight: Tensor | None, bias: None) -> Depthwise:
    checks.dtype_among(x, "input")
    if weight and weight.rank > 1:
        raise ValueError(f"weight must be a scalar or a vector, got {weight}")
    axes = tuple(range(x.rank)) if x.rank > 1 else (0 if x.rank else None, None)
    return Depthwise.checked(x, Format(axes), weight, bias, "prelu")


_WIDER_EVERYWHERE = {"cpu": "float32", "cuda": "float32"}
_LRN = Operator(("input",), _check_lrn)
_PRELU = Operator(("input", "weight", "bias"), _check_prelu)
