"""The casts that `torch.autocast` makes. PyTorch is never imported for them."""

from __future__ import annotations

import sys
from typing import Any

# What torch.autocast does to a function's arguments on each kind of device.
LOWER_PRECISION = {"cpu": "lower", "cuda": "lower"}
FLOAT32_ON_CUDA = {"cuda": "float32"}
FLOAT32_ON_CPU = {"cpu": "float32"}


def autocast_state() -> Any:
    """What `autocast` would now do, as a key."""
    torch = sys.modules.get("torch")
    if torch is None or not torch._C._is_any_autocast_enabled():
        return None
    return tuple(torch.is_autocast_enabled(kind) and torch.get_autocast_dtype(kind) for kind in ("cpu", "cuda"))


def autocast(policy: dict[str, str], *arrays: Any) -> tuple[Any, ...]:
    torch = sys.modules.get("torch")
    if (
        torch is None
        or not torch._C._is_any_autocast_enabled()
        or not isinstance(getattr(arrays[0], "dtype", None), torch.dtype)
    ):
        return arrays
    if not hasattr(arrays[0], "device"):  # a Blocked
        return arrays
    kind = arrays[0].device.type
    if not (kind in policy and torch.is_autocast_enabled(kind)):
        return arrays
    dtype = torch.get_autocast_dtype(kind) if policy[kind] == "lower" else torch.float32
    eligible = (torch.float32, torch.float16, torch.bfloat16)
    return tuple(array.to(dtype) if getattr(array, "dtype", None) in eligible else array for array in arrays)
