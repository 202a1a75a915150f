"""Gathers nodes into groups that one kernel can run, and lowers a group."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from dnnops.graph.tracing import Node, Var
from dnnops.kernels.formulas import Chain, Link
from dnnops.planner import maps
from dnnops.planner.plan import Fixed, Plan
from dnnops.planner.problem import Cellwise, Producer
from dnnops.planner.tensor import Tensor

MOST_OPERANDS = 10
MOST_LINKS = 24
UNSTORED = 1 << 30  # and on from there: the slots of values that stay in registers


class Group(NamedTuple):
    """Only the last node's outputs are stored. All but the first are `Cellwise`."""

    nodes: tuple[Node, ...]

    @property
    def label(self) -> str:
        return " + ".join(node.problem.label for node in self.nodes)

    @property
    def outputs(self) -> tuple[Var, ...]:
        return self.nodes[-1].outputs

    @property
    def inputs(self) -> list[Var]:
        own = {node.outputs[0] for node in self.nodes}
        return list(dict.fromkeys(var for node in self.nodes for var in node.variables if var not in own))

    def lower(self, plan: Plan, describe: Callable[[Any], Any], outputs: Sequence[Tensor]) -> None:
        """`describe` places each input."""
        unstored = {
            node.outputs[0]: replace(node.outputs[0].tensor, slot=UNSTORED + n) for n, node in enumerate(self.nodes)
        }
        problems = [node.checked(lambda source: unstored.get(source) or describe(source)) for node in self.nodes]
        if len(problems) == 1:
            return problems[0].lower(plan, *outputs)
        head = problems[0] if isinstance(problems[0], Producer) else None
        links = [
            (place, problem, *problem.cellwise(plan))
            for place, problem in enumerate(problems)
            if isinstance(problem, Cellwise)
        ]
        places = {UNSTORED: 0} if head else {}  # of each unstored value among the chain's
        while head and links and sum(tensor.slot in places for link in links for tensor in link[3]) == 1:
            place, problem, formula, operands = links[0]
            folded = (
                problem.slope and operands[0].slot in places and head.rescaled(plan, formula, operands, problem.slope)
            )
            if not folded:
                break
            head, places, links = folded, {UNSTORED + place: 0}, links[1:]
        stored = list(dict.fromkeys(tensor for link in links for tensor in link[3] if tensor.slot < UNSTORED))
        chain: list[Link] = []
        for place, problem, formula, operands in links:
            sources = [
                places[tensor.slot] if tensor.slot >= UNSTORED else bool(head) + stored.index(tensor)
                for tensor in operands
            ]
            places[UNSTORED + place] = bool(head) + len(stored) + len(chain)
            chain.append(Link(formula, tuple(map(Fixed, sources)), problem.outputs[0].dtype.compute))
        if head:
            return (head.followed_by(Chain(tuple(chain)), stored, outputs[0].dtype) if chain else head).lower(
                plan, *outputs
            )
        return maps.apply(plan, Chain(tuple(chain)), outputs[0], *stored)


def fused(nodes: Sequence[Node], results: Sequence[Var]) -> list[Group]:
    """Each group grows backwards from its last node, and runs where that node would have."""
    order = {node.outputs[0]: place for place, node in enumerate(nodes)}
    readers: defaultdict[Var, set[int]] = defaultdict(set)
    for place, node in enumerate(nodes):
        for var in node.variables:
            readers[var].add(place)
    taken: set[int] = set()
    groups = []
    for last in reversed(range(len(nodes))):
        if last in taken:
            continue
        members = [last]
        head: list[int] = []

        def may_join(var: Var) -> bool:
            node, shape = nodes[order[var]], nodes[last].outputs[0].tensor.shape
            is_private = var not in results and readers[var] <= set(members) and var.tensor.shape == shape
            is_by_cell = all(var not in nodes[place].inputs[nodes[place].problem.cells :] for place in members)  # type: ignore[attr-defined]
            is_small = len(Group(tuple(nodes[place] for place in (*members, order[var]))).inputs) <= MOST_OPERANDS
            is_kind = isinstance(node.problem, Cellwise) or (isinstance(node.problem, Producer) and not head)
            return is_private and is_by_cell and is_small and is_kind and _is_plain(node) and len(members) < MOST_LINKS

        while isinstance(nodes[last].problem, Cellwise) and _is_plain(nodes[last]):
            sources = {order[var]: var for place in members for var in nodes[place].variables if var in order}
            joining = [place for place in sorted(sources.keys() - {*members, *head}) if may_join(sources[place])]
            if not joining:
                break
            (members if isinstance(nodes[joining[-1]].problem, Cellwise) else head).append(joining[-1])
        taken.update(members, head)
        groups.append(Group(tuple(nodes[place] for place in (*head, *sorted(members)))))
    return groups[::-1]


def _is_plain(node: Node) -> bool:
    tensors = [var.tensor for var in (*node.variables, *node.outputs)]
    is_cellwise = not isinstance(node.problem, Cellwise) or node.problem.cells > 0
    return (
        is_cellwise
        and len(node.outputs) == 1
        and not any(tensor.blocks or tensor.dtype.kind == "c" for tensor in tensors)
    )
