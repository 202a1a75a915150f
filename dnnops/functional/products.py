"""PyTorch's convolutions, linear layer and attention."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dnnops.dispatch import call
from dnnops.functional.common import channels_first, named
from dnnops.interop.autocast import LOWER_PRECISION, autocast
from dnnops.ops import checks
from dnnops.ops.attention import Attention, check_attention
from dnnops.ops.conv import Conv, check_conv
from dnnops.ops.conv_transpose import check_conv_transpose
from dnnops.ops.matmul import Matmul, check_matmul
from dnnops.planner import dtypes
from dnnops.planner.problem import Operator
from dnnops.planner.tensor import Tensor

NUMBER_TYPES = (*dtypes.FLOATS, *dtypes.COMPLEX)  # PyTorch's integer sums wrap in the input's type, which helps nobody


def _conv(rank: int) -> Callable[..., Any]:
    @named("conv", rank)
    def conv(
        input: Any, weight: Any, bias: Any = None, stride: Any = 1, padding: Any = 0, dilation: Any = 1, groups: int = 1
    ) -> Any:
        arrays = autocast(LOWER_PRECISION, input, weight, bias, None)
        return call(_CONV, arrays, (rank, stride, padding, dilation, groups))

    return conv


def _conv_transpose(rank: int) -> Callable[..., Any]:
    @named("conv_transpose", rank)
    def conv_transpose(
        input: Any,
        weight: Any,
        bias: Any = None,
        stride: Any = 1,
        padding: Any = 0,
        output_padding: Any = 0,
        groups: int = 1,
        dilation: Any = 1,
    ) -> Any:
        arrays = autocast(LOWER_PRECISION, input, weight, bias, None)
        return call(_CONV_TRANSPOSE, arrays, (rank, stride, padding, output_padding, dilation, groups))

    return conv_transpose


def linear(input: Any, weight: Any, bias: Any = None) -> Any:
    """As `torch.nn.functional.linear`."""
    return call(_LINEAR, autocast(LOWER_PRECISION, input, weight, bias, None), ())


def scaled_dot_product_attention(
    query: Any,
    key: Any,
    value: Any,
    attn_mask: Any = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Any:
    """As `torch.nn.functional.scaled_dot_product_attention`, without dropout."""
    arrays = autocast(LOWER_PRECISION, query, key, value, attn_mask, None)
    return call(_ATTENTION, arrays, (dropout_p, is_causal, scale, enable_gqa))


def _check_conv(x: Tensor, weight: Tensor | None, bias: Tensor | None, rank: int, *options: Any) -> Conv:
    stride, padding, dilation, groups = options
    checks.dtype_among(x, "input", NUMBER_TYPES)
    if not isinstance(padding, str):
        padding = checks.integers(padding, "padding", rank, least=0)
    elif (
        checks.one_of(padding, "padding", ("valid", "same")) == "same"
        and max(checks.integers(stride, "stride", rank)) > 1
    ):
        raise ValueError(f"padding='same' needs a stride of 1, got {stride}")
    groups = checks.integer(groups, "groups")
    return check_conv(x, weight, bias, stride, padding, dilation, groups, None, channels_first(x, rank), None, None)


def _check_conv_transpose(x: Tensor, weight: Tensor | None, bias: Tensor | None, rank: int, *options: Any) -> Conv:
    stride, padding, *rest = options
    padding = checks.integers(padding, "padding", rank, least=0)
    return check_conv_transpose(x, weight, bias, stride, padding, *rest, None, channels_first(x, rank), None)


def _check_linear(x: Tensor, weight: Tensor | None, bias: Tensor | None) -> Matmul:
    checks.dtype_among(x, "input", NUMBER_TYPES)
    if weight is None or weight.rank not in (1, 2) or x.shape[-1:] != weight.shape[-1:]:
        raise ValueError(f"weight must be [outputs, inputs], with as many inputs as the last axis of {x}; got {weight}")
    return check_matmul(x, weight, bias, False, True, None, None)


def _check_attention(q: Tensor, k: Tensor | None, v: Tensor | None, mask: Tensor | None, *options: Any) -> Attention:
    dropout, is_causal, scale, enable_gqa = options
    if dropout != 0:
        raise ValueError(f"dropout_p must be 0, since dnnops draws no random numbers; got {dropout}")
    causal, grouped = checks.flag(is_causal, "is_causal"), checks.flag(enable_gqa, "enable_gqa")
    return check_attention(q, k, v, mask, scale, causal, None, grouped=grouped)


_CONV = Operator(("input", "weight", "bias"), _check_conv)
_CONV_TRANSPOSE = Operator(("input", "weight", "bias"), _check_conv_transpose)
_LINEAR = Operator(("input", "weight", "bias"), _check_linear)
_ATTENTION = Operator(("query", "key", "value", "attn_mask"), _check_attention)
conv1d, conv2d, conv3d = map(_conv, (1, 2, 3))
conv_transpose1d, conv_transpose2d, conv_transpose3d = map(_conv_transpose, (1, 2, 3))
