"""PyTorch's conventions that several of its functions share."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

from dnnops.planner.tensor import Tensor


def channels_first(x: Tensor, rank: int) -> str:
    """The `data_format` of a batched or an unbatched input with `rank` spatial axes."""
    if x.rank - rank not in (1, 2):
        raise ValueError(f"input must have {rank + 1} or {rank + 2} axes, got {x}")
    return "NC"[rank - x.rank :] + "DHW"[-rank:]


def named[Function: Callable[..., Any]](name: str, rank: int) -> Callable[[Function], Function]:
    def rename(function: Function) -> Function:
        function.__name__ = function.__qualname__ = f"{name}{rank}d"
        function.__module__ = "dnnops.functional"
        function.__doc__ = f"As `torch.nn.functional.{function.__name__}`. {function.__doc__ or ''}".strip()
        return function

    return rename
