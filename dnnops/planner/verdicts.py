"""The record of a plan's choices."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from typing import NamedTuple


class Verdict(NamedTuple):
    """What became of one candidate."""

    name: str
    chosen: bool
    cost: float | None  # None if it declined
    reason: str
    inner: tuple[Verdict, ...]  # the choices made within it

    @property
    def outcome(self) -> str:
        return self.reason or f"{self.cost:.1f} us"


class Stage(NamedTuple):
    """One fused group of a compiled function, for drawing."""

    name: str
    result: str
    layout: str
    sources: tuple[int, ...]  # the earlier stages that it reads


def alternatives(verdicts: Iterable[Verdict]) -> Iterator[tuple[str, ...]]:
    """Every accepted candidate, as the names that must win for it to be chosen."""
    for verdict in verdicts:
        if verdict.cost is not None:
            own = () if verdict.chosen else (verdict.name,)
            yield from (own + path for path in [(), *filter(None, alternatives(verdict.inner))])


def main_kernel(verdicts: Iterable[Verdict], total: float) -> str:
    """The name of the costliest candidate that was chosen, at the innermost choice that has most of the cost."""
    name = ""
    while chosen := [verdict for verdict in verdicts if verdict.chosen]:
        best = max(chosen, key=lambda verdict: verdict.cost or 0)
        if name and 2 * (best.cost or 0) < total:
            break
        verdicts, name, total = best.inner, best.name, best.cost or 0
    return name
