"""Plans as text, and as HTML for notebooks. Colours are translucent, so that light and dark themes both work."""

from __future__ import annotations

import textwrap
from collections.abc import Iterable, Iterator, Sequence
from html import escape
from typing import TYPE_CHECKING

from dnnops.planner.verdicts import Stage, Verdict

if TYPE_CHECKING:
    from dnnops.planner.plan import Plan

COLOURS = ("#4e79a7", "#f28e2b", "#59a14f", "#b07aa1", "#e15759", "#76b7b2")  # one for each layout
BOX_WIDTH, LINE_HEIGHT, GAP, LANE_WIDTH = 330, 15, 20, 16  # pixels
BOX_LETTERS = 48
Edge = tuple[int, int]  # from one stage to a later one


def verdict_lines(verdicts: Iterable[Verdict], indent: str = "  ") -> Iterator[str]:
    for verdict in verdicts:
        status = "chosen" if verdict.chosen else "declined" if verdict.reason else "rejected"
        yield f"{indent}{status:9}{verdict.name}: {verdict.outcome}"
        if verdict.chosen:
            yield from verdict_lines(verdict.inner, indent + "  ")


def table_html(header: Sequence[str], rows: Iterable[Sequence[str]], numeric: int) -> str:
    """The last `numeric` columns are set to the right."""

    def row(cells: Sequence[str], tag: str) -> str:
        sides = ["left"] * (len(cells) - numeric) + ["right"] * numeric
        return "".join(
            f'<{tag} style="text-align:{side}">{escape(cell)}</{tag}>' for cell, side in zip(cells, sides, strict=True)
        )

    lines = [row(header, "th"), *(row(cells, "td") for cells in rows)]
    return f"<table>{''.join(f'<tr>{line}</tr>' for line in lines)}</table>"


def plan_html(plan: Plan) -> str:
    drawing = _drawing(plan.stages) if plan.stages else ""
    heading = f"<p><b>{escape(plan.subject)}</b> on {escape(plan.backend.name)}<br>{escape(plan.summary)}</p>"
    return f"<div>{heading}{drawing}{_verdicts(plan.verdicts, not plan.stages)}</div>"


def _verdicts(verdicts: Iterable[Verdict], is_open: bool) -> str:
    items = []
    for verdict in verdicts:
        name = f"<b>{escape(verdict.name)}</b>" if verdict.chosen else escape(verdict.name)
        line = f"{'&#10003;' if verdict.chosen else '&#10007;'} {name}: {escape(verdict.outcome)}"
        style = "" if verdict.chosen else "opacity:0.65;"
        if verdict.inner:
            inner, state = _verdicts(verdict.inner, True), " open" * (is_open and verdict.chosen)
            summary = f'<summary style="{style}display:list-item;cursor:pointer">{line}</summary>'
            items.append(f"<details{state}>{summary}{inner}</details>")
        else:
            items.append(f'<div style="{style}margin-left:1.1em">{line}</div>')
    return f'<div style="margin-left:1em">{"".join(items)}</div>'


def _drawing(stages: Sequence[Stage]) -> str:
    """One column, in the order of running. An edge that skips stages goes down a lane to the left, clear of them."""
    edges = [(source, target) for target, stage in enumerate(stages) for source in dict.fromkeys(stage.sources)]
    lanes = _lanes([(source, target) for source, target in edges if source + 1 < target])
    left, top = 1 + max(lanes.values(), default=0) * LANE_WIDTH, 1
    colours: dict[str, str] = {}
    boxes, spans = [], []
    for stage in stages:
        colour = colours.setdefault(stage.layout, COLOURS[len(colours) % len(COLOURS)]) if stage.layout else "grey"
        box, height = _box(stage, left, top, colour)
        boxes.append(box)
        spans.append((top, top + height))
        top += height + GAP
    arrows = []
    for source, target in edges:
        start, end = spans[source][1], spans[target][0]
        if lane := lanes.get((source, target)):
            path = f"M{left} {start - 10}H{left - lane * LANE_WIDTH}V{end + 10}H{left}m-5 -4l5 4l-5 4"
        else:
            path = f"M{left + BOX_WIDTH // 2} {start}V{end}m-4 -5l4 5l4 -5"
        arrows.append(f'<path d="{path}" fill="none" stroke="currentColor" stroke-linejoin="round" opacity="0.7"/>')
    width, height = left + BOX_WIDTH + 1, top - GAP + 1
    return (
        f'<svg viewBox="0 0 {width} {height}" width="{width}" style="max-width:100%;margin-bottom:0.7em" '
        f'font-size="12" font-family="sans-serif" fill="currentColor">{"".join(arrows + boxes)}</svg>'
    )


def _lanes(edges: Iterable[Edge]) -> dict[Edge, int]:
    """A lane for each edge, from 1. Short edges lie nearest the boxes, and edges of one source may share a lane."""
    lanes: dict[Edge, int] = {}
    for source, target in sorted(edges, key=lambda edge: edge[1] - edge[0]):
        taken = {lane for (start, end), lane in lanes.items() if start != source and start < target and source < end}
        lanes[source, target] = min(set(range(1, len(taken) + 2)) - taken)
    return lanes


def _box(stage: Stage, x: int, y: int, colour: str) -> tuple[str, int]:
    """A stage's SVG, and its height."""
    lines = [
        (line, opacity)
        for text, opacity in ((stage.name, 1), (stage.result, 0.7))
        for line in textwrap.wrap(text, BOX_LETTERS)
    ]
    height = len(lines) * LINE_HEIGHT + 8
    texts = "".join(
        f'<text x="{x + 8}" y="{y + number * LINE_HEIGHT}" opacity="{opacity}">{escape(line)}</text>'
        for number, (line, opacity) in enumerate(lines, 1)
    )
    paint = f'fill="{colour}" fill-opacity="0.18" stroke="{colour}"'
    return f'<rect x="{x}" y="{y}" width="{BOX_WIDTH}" height="{height}" rx="5" {paint}/>{texts}', height
