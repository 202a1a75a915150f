"""A traced function as one problem: its groups in order, with the arrays between them packed into the scratch."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from dnnops.graph import layouts
from dnnops.graph.fusion import Group
from dnnops.graph.tracing import Var
from dnnops.planner import dtypes
from dnnops.planner.layout import Layout, round_up
from dnnops.planner.plan import SCRATCH_ALIGNMENT, SPARE_BYTES, Plan
from dnnops.planner.problem import Problem
from dnnops.planner.tensor import Tensor
from dnnops.planner.verdicts import Stage


class _Arena:
    """Places each array in the lowest gap that holds it, for as long as it or a view of it has reads to come."""

    def __init__(self, slot: int, reads: Counter[Var]) -> None:
        self.slot, self.reads = slot, reads
        self.spans: dict[Var, tuple[int, int]] = {}

    def place(self, var: Var, layout: Layout) -> Tensor:
        tensor, start = Tensor.dense(var.tensor.dtype, var.tensor.shape, layout), 0
        size = round_up(tensor.nbytes, SCRATCH_ALIGNMENT)
        for first, end in sorted(self.spans.values()):
            if first - start >= size:
                break
            start = max(start, end)
        self.spans[var] = start, start + size
        return replace(tensor, slot=self.slot, offset=start)

    def share(self, var: Var, base: Var) -> None:
        if base in self.spans:
            self.spans[var] = self.spans[base]

    def release(self, read: Sequence[Var]) -> None:
        self.reads.subtract(read)
        self.spans = {var: span for var, span in self.spans.items() if self.reads[var]}

    @property
    def top(self) -> int:
        return max((end for _, end in self.spans.values()), default=0)


@dataclass(frozen=True)
class Network(Problem):
    name: str
    groups: Sequence[Group]
    results: Sequence[Var]  # each is the output of a group, and none is here twice
    given: dict[Any, Any]  # the tensor of each argument, and the slot and spec of each snapshot

    def __str__(self) -> str:
        return f"compiled {self.name}"

    @property
    def outputs(self) -> tuple[Tensor, ...]:
        return tuple(var.tensor for var in self.results)

    @property
    def flops(self) -> float:
        return sum(node.problem.flops for group in self.groups for node in group.nodes)

    def lower(self, plan: Plan, *outputs: Tensor) -> None:
        plan.keeps_constants = True
        placed = self.given | dict(zip(self.results, outputs, strict=True))
        stages: dict[Var, int] = {}
        arena = _Arena(plan.scratch_slot, Counter(var for group in self.groups for var in group.inputs))
        for group, layout in zip(self.groups, layouts.assign(self.groups, self.results, plan.backend), strict=True):
            for var in group.inputs:
                placed[var] = placed.get(var) or plan.borrow(var.tensor, var.constant)
                if var in self.given and var not in stages:
                    stages[var] = len(plan.stages)
                    plan.stages.append(Stage("argument", f"{placed[var]} as {placed[var].layout}", "", ()))
            if view := layouts.alias(group, self.results, placed.__getitem__):
                placed[group.outputs[0]] = view
                arena.share(group.outputs[0], group.inputs[0])
            else:
                for var in group.outputs:
                    placed[var] = placed.get(var) or arena.place(
                        var, layout if var is group.outputs[0] else var.tensor.layout
                    )
                self._lower_group(plan, group, placed, arena.top)
            y, sources = placed[group.outputs[0]], tuple(stages[var] for var in group.inputs if var in stages)
            stages.update(dict.fromkeys(group.outputs, len(plan.stages)))
            plan.stages.append(
                Stage(group.label, f"{y} as {'a view' if view else y.layout}", "" if view else str(y.layout), sources)
            )
            arena.release(group.inputs)

    @staticmethod
    def _lower_group(plan: Plan, group: Group, placed: dict[Any, Any], used: int) -> None:
        targets = [placed[var] for var in group.outputs]
        plan.scratch_limit = used + SPARE_BYTES + sum(var.tensor.nbytes for var in (*group.inputs, *group.outputs))
        with plan.scope():
            plan.scratch(dtypes.uint8, [used])
            if any(target.size for target in targets):
                name = f"{group.label} -> {targets[0]} as {targets[0].layout}"
                plan.choose([(name, lambda trial: group.lower(trial, placed.__getitem__, targets))])

    def reference(self, xp: Any, *arrays: Any) -> tuple[Any, ...]:
        raise NotImplementedError("on a device with no kernels, the plain function runs")
