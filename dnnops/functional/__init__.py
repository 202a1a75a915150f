"""A drop-in for `torch.nn.functional`, on any array library. It does not import PyTorch."""

from dnnops.functional.channels import conv1d, conv2d, conv3d, local_response_norm, prelu
from dnnops.functional.pooling import (
    adaptive_avg_pool1d,
    adaptive_avg_pool2d,
    adaptive_avg_pool3d,
    adaptive_max_pool1d,
    adaptive_max_pool2d,
    adaptive_max_pool3d,
    avg_pool1d,
    avg_pool2d,
    avg_pool3d,
    max_pool1d,
    max_pool2d,
    max_pool3d,
)

__all__ = [
    "adaptive_avg_pool1d",
    "adaptive_avg_pool2d",
    "adaptive_avg_pool3d",
    "adaptive_max_pool1d",
    "adaptive_max_pool2d",
    "adaptive_max_pool3d",
    "avg_pool1d",
    "avg_pool2d",
    "avg_pool3d",
    "conv1d",
    "conv2d",
    "conv3d",
    "local_response_norm",
    "max_pool1d",
    "max_pool2d",
    "max_pool3d",
    "prelu",
]


def __getattr__(name: str) -> object:
    raise AttributeError(f"dnnops.functional has no {name!r}: use torch.nn.functional.{name}")
