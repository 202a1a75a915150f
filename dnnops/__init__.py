"""Neural-network operators for any array-API array, on CPU and CUDA."""

from dnnops.blocked import Blocked
from dnnops.inspection import explain
from dnnops.ops.depthwise import depthwise, depthwise_conv
from dnnops.ops.lrn import lrn
from dnnops.ops.lstm import lstm, lstm_step
from dnnops.ops.lstm_weights import LSTMWeights
from dnnops.ops.pool import adaptive_pool, global_pool, pool
from dnnops.ops.reorder import reorder
from dnnops.planner.plan import Plan
from dnnops.settings import get_num_threads, get_tuning, set_num_threads, set_tuning

__version__ = "0.1.0"
__all__ = [
    "Blocked",
    "LSTMWeights",
    "Plan",
    "adaptive_pool",
    "depthwise",
    "depthwise_conv",
    "explain",
    "get_num_threads",
    "get_tuning",
    "global_pool",
    "lrn",
    "lstm",
    "lstm_step",
    "pool",
    "reorder",
    "set_num_threads",
    "set_tuning",
]
