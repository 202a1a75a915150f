"""Constant inputs that kernels read in a layout of their own."""

from __future__ import annotations

from collections.abc import Hashable
from typing import Any

from dnnops.planner.plan import Backend, Packing


class Snapshot:
    """Weights that never change, so each packing is made once for each device. `spec` is all that planning needs."""

    def __init__(self, spec: Hashable, arrays: Any) -> None:
        self.spec, self.arrays = spec, arrays
        self._packed: dict[tuple[str, Packing], tuple[int, object]] = {}

    def address(self, backend: Backend, packing: Packing) -> int:
        key = backend.name, packing
        # Two threads may both pack. `setdefault` keeps one copy alive, and both use that one.
        return (self._packed.get(key) or self._packed.setdefault(key, backend.upload(packing.pack(self.arrays))))[0]

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), (self.spec, self.arrays)
