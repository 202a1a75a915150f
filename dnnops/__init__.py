"""Neural-network operators for any array-API array, on CPU and CUDA."""

import importlib
from typing import TYPE_CHECKING, Any

from dnnops.blocked import Blocked
from dnnops.inspection import explain
from dnnops.ops.arithmetic import Quantization
from dnnops.ops.attention import attention
from dnnops.ops.conv import conv, depthwise_conv
from dnnops.ops.conv_transpose import conv_transpose
from dnnops.ops.depthwise import depthwise
from dnnops.ops.elementwise import binary, eltwise, prelu, sum
from dnnops.ops.lrn import lrn
from dnnops.ops.lstm import lstm, lstm_step
from dnnops.ops.lstm_weights import LSTMWeights
from dnnops.ops.matmul import matmul
from dnnops.ops.movement import concat, gen_index, shuffle
from dnnops.ops.norms import batch_norm, group_norm, layer_norm, rms_norm
from dnnops.ops.pool import adaptive_pool, global_pool, pool
from dnnops.ops.quantize import dequantize, quantize
from dnnops.ops.reduce import log_softmax, reduce, softmax
from dnnops.ops.reorder import reorder
from dnnops.ops.resize import resize
from dnnops.planner.plan import Plan
from dnnops.settings import get_num_threads, get_tuning, set_num_threads, set_tuning

if TYPE_CHECKING:
    from dnnops.gradients.functions import grad, value_and_grad, vjp
    from dnnops.graph.compiled import compile
    from dnnops.profiling import profile

__version__ = "0.1.0"
__all__ = [
    "Blocked",
    "LSTMWeights",
    "Plan",
    "Quantization",
    "adaptive_pool",
    "attention",
    "batch_norm",
    "binary",
    "compile",
    "concat",
    "conv",
    "conv_transpose",
    "depthwise",
    "depthwise_conv",
    "dequantize",
    "eltwise",
    "explain",
    "gen_index",
    "get_num_threads",
    "get_tuning",
    "global_pool",
    "grad",
    "group_norm",
    "layer_norm",
    "log_softmax",
    "lrn",
    "lstm",
    "lstm_step",
    "matmul",
    "pool",
    "prelu",
    "profile",
    "quantize",
    "reduce",
    "reorder",
    "resize",
    "rms_norm",
    "set_num_threads",
    "set_tuning",
    "shuffle",
    "softmax",
    "sum",
    "value_and_grad",
    "vjp",
]
_ON_DEMAND = {
    "compile": "dnnops.graph.compiled",
    "profile": "dnnops.profiling",
    **dict.fromkeys(("grad", "value_and_grad", "vjp"), "dnnops.gradients.functions"),
}  # so that importing stays quick


def __getattr__(name: str) -> Any:
    if name not in _ON_DEMAND:
        raise AttributeError(f"module 'dnnops' has no attribute {name!r}")
    return globals().setdefault(name, getattr(importlib.import_module(_ON_DEMAND[name]), name))
