"""Arrays whose memory order strides cannot describe."""

from __future__ import annotations

import operator
from collections.abc import Sequence
from typing import Any

from dnnops.planner.layout import Layout


class Blocked:
    """A logical array of `shape`, held in `buffer` in a blocked `layout`. `dnnops.reorder` makes and unpacks one.

    `buffer` is an array of the caller's type with one axis for each letter of the layout's tag: "nChw16c" holds
    [N, C, H, W] as [N, ceil(C / 16), H, W, 16]. The channels that fill up the last block must be zero.
    """

    __slots__ = ("_buffer", "_layout", "_shape")

    def __init__(self, buffer: Any, layout: str | Layout, shape: Sequence[int]) -> None:
        self._layout = layout if isinstance(layout, Layout) else Layout.parse(layout)
        self._buffer, self._shape = buffer, tuple(map(operator.index, shape))
        if len(self._shape) != len(self._layout.order) or min(self._shape) < 0:
            raise ValueError(f"shape must be {len(self._layout.order)} sizes for layout {self.layout}, got {shape}")
        expected, given = self._layout.storage_shape(self._shape), getattr(buffer, "shape", None)
        if given is None or tuple(given) != expected:
            raise ValueError(f"buffer must be an array of shape {expected} for {self.layout}{self._shape}, got {given}")

    @property
    def buffer(self) -> Any:
        return self._buffer

    @property
    def memory_order(self) -> Layout:
        return self._layout

    @property
    def layout(self) -> str:
        return repr(self._layout)

    @property
    def shape(self) -> tuple[int, ...]:
        return self._shape

    @property
    def ndim(self) -> int:
        return len(self._shape)

    @property
    def dtype(self) -> Any:
        return self._buffer.dtype

    def __array__(self, *_: Any, **__: Any) -> Any:
        raise TypeError(
            "a Blocked is not in plain order: unpack it with dnnops.reorder(x, 'nchw') or another plain tag"
        )

    def __repr__(self) -> str:
        return f"Blocked({self.layout}, shape={self.shape}, dtype={self.dtype})"
