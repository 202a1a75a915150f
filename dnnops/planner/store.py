"""The plans that are ready to run, by everything that they were planned for."""

from __future__ import annotations

from collections.abc import Callable, Hashable
from typing import Any

CAPACITY = 2048

runners: dict[Hashable, Callable[[tuple[Any, ...]], Any]] = {}


def remember(key: Hashable, runner: Callable[[tuple[Any, ...]], Any]) -> None:
    """A full store drops its oldest quarter. Tracking use instead would slow every call."""
    if len(runners) >= CAPACITY:
        for old in list(runners)[: CAPACITY // 4]:
            runners.pop(old, None)
    runners[key] = runner
