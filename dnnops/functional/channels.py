"""PyTorch's LRN, PReLU and depthwise convolution."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dnnops.dispatch import call
from dnnops.functional.common import FLOAT32_ON_CUDA, LOWER_PRECISION, autocast, channels_first, named
from dnnops.ops import checks
from dnnops.ops.depthwise import Depthwise, DepthwiseConv, check_depthwise_conv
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


def _conv(rank: int) -> Callable[..., Any]:
    @named("conv", rank)
    def conv(
        input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
    ) -> Any:
        """Only the depthwise case, where `groups` is the number of input channels."""
        return call(
            _CONV, autocast(LOWER_PRECISION, input, weight, bias, None), (rank, stride, padding, dilation, groups)
        )

    return conv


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


def _check_conv(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    rank: int,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: Any,
) -> DepthwiseConv:
    data_format = channels_first(x, rank)
    channels = x.shape[data_format.index("C")]
    if checks.integer(groups, "groups") != channels:
        raise ValueError(
            f"groups must be the {channels} input channels, since dnnops has only depthwise convolution; got {groups}. "
            f"Use torch.nn.functional.conv{rank}d for the rest."
        )
    if not isinstance(padding, str):
        padding = checks.integers(padding, "padding", rank, least=0)
    elif (
        checks.one_of(padding, "padding", ("valid", "same")) == "same"
        and max(checks.integers(stride, "stride", rank)) > 1
    ):
        raise ValueError(f"padding='same' needs a stride of 1, got {stride}")
    return check_depthwise_conv(x, weight, bias, stride, padding, dilation, None, data_format, None)


_WIDER_EVERYWHERE = {"cpu": "float32", "cuda": "float32"}
_LRN = Operator(("input",), _check_lrn)
_PRELU = Operator(("input", "weight", "bias"), _check_prelu)
_CONV = Operator(("input", "weight", "bias"), _check_conv)
conv1d, conv2d, conv3d = map(_conv, (1, 2, 3))
