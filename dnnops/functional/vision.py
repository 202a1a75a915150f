"""PyTorch's resizing and channel shuffle."""

from __future__ import annotations

from typing import Any

from dnnops.dispatch import call
from dnnops.interop.autocast import FLOAT32_ON_CUDA, autocast
from dnnops.ops import checks
from dnnops.ops.movement import SHUFFLE
from dnnops.ops.resize import check_resize, output_sizes
from dnnops.planner.problem import Operator, Problem
from dnnops.planner.tensor import Tensor

MODE_RANKS = {"linear": 3, "bilinear": 4, "bicubic": 4, "trilinear": 5}


def interpolate(
    input: Any,
    size: Any = None,
    scale_factor: Any = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Any:
    arrays = (input, None) if mode == "area" else autocast(FLOAT32_ON_CUDA, input, None)
    return call(_INTERPOLATE, arrays, (size, scale_factor, mode, align_corners, recompute_scale_factor, antialias))


def channel_shuffle(input: Any, groups: int) -> Any:
    return call(SHUFFLE, (input, None), (groups, 1))


def _check(x: Tensor, size: Any, scale: Any, mode: Any, align_corners: Any, recompute: Any, antialias: Any) -> Problem:
    checks.one_of(mode, "mode", ("nearest", "nearest-exact", "area", *MODE_RANKS))
    if not 3 <= x.rank <= 5 or x.rank != MODE_RANKS.get(mode, x.rank):
        raise ValueError(f"input must have {MODE_RANKS.get(mode, '3 to 5')} axes for mode {mode!r}, got {x}")
    if recompute:
        size, scale = output_sizes(x.shape[2:], size, scale), None
    return check_resize(x, size, scale, mode, bool(align_corners), antialias, "NC" + "DHW"[5 - x.rank :])


_INTERPOLATE = Operator(("input",), _check)
