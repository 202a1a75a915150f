"""Plans, and the search that builds them: every candidate states a cost or declines with a reason."""

from __future__ import annotations

import copy
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from dnnops.planner import display
from dnnops.planner.dtypes import DType
from dnnops.planner.layout import Layout, round_up
from dnnops.planner.tensor import Tensor
from dnnops.planner.verdicts import Stage, Verdict, alternatives, main_kernel

SCRATCH_ALIGNMENT = 256
SPARE_BYTES = 16 << 20  # of scratch, beyond the size of a call's own arrays
FIRST_CONSTANT = -2  # and down from there: the slots of a compiled function's `buffers`
OWN = -1  # in place of a slot, for a packing that needs no weights
Runner = Callable[..., Any]  # takes the stream, and then each slot's address
Candidates = Iterable[tuple[str, Callable[["Plan"], None]]]


class Fixed(int):
    """An integer that a kernel is compiled for. A plain `int` argument is passed at run time instead."""


class Decline(Exception):
    """Raised by a candidate that cannot solve the problem. The message is the reason."""


def map_leaves(function: Callable[[Any], Any], tree: Any) -> Any:
    if not isinstance(tree, tuple):
        return function(tree)
    children = [map_leaves(function, child) for child in tree]
    return tree._make(children) if hasattr(tree, "_make") else tuple(children)


class Step(NamedTuple):
    """One kernel call. `kernels.signature` says which parts of `arguments` are compiled in."""

    body: Callable[..., None]
    arguments: tuple[Any, ...]
    schedule: Any  # the backend's record of how the work is spread over threads
    cost: float  # microseconds

    @property
    def tensors(self) -> list[Tensor]:
        leaves: list[Any] = []
        map_leaves(leaves.append, (self.arguments, self.schedule))
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def mapped(self, function: Callable[[Tensor], Tensor]) -> Step:
        return map_leaves(lambda leaf: function(leaf) if isinstance(leaf, Tensor) else leaf, self)


class Packing(Protocol):
    """A hashable recipe that lays constant weights out for one kernel."""

    def pack(self, weights: Any) -> np.ndarray: ...


class Grain(NamedTuple):
    """The sizes that a backend likes its work cut into."""

    pieces: int  # enough to keep it busy
    row_cells: int  # the longest part of a row that it reduces in its fastest memory
    pass_bytes: int  # of scratch between two passes, so that the second finds it in a cache
    sums: int  # the results that a product needs to keep it busy
    longest_row: int  # cells that it reduces in one go, given how many running sums share them
    run_bytes: int = 1  # that a row of attention's operands must be a multiple of, and aligned to


class Backend(Hashable, Protocol):
    name: str
    identity: str  # tells apart any two devices whose timings may differ
    grain: Grain

    def candidates(self, job: Any) -> Candidates:
        """The ways in which this backend can run `job`."""

    def precompile(self, plan: Plan) -> None:
        """Put the plan's standby kernels into the cache."""

    def bind(self, plan: Plan) -> Runner:
        """Compile or load the plan's kernels."""

    def allocate(self, size: int) -> tuple[int, object]:
        """So many bytes on the device. The address is valid while the second item lives."""

    def upload(self, array: np.ndarray) -> tuple[int, object]:
        """Allocate a copy of `array`."""

    def synchronize(self, stream: int) -> None: ...


@dataclass
class Plan:
    """The kernels that one call runs, and the candidates that were turned down.

    Its buffers are numbered: the inputs, the outputs, one scratch buffer, then any packed weights.
    """

    subject: str
    backend: Backend
    scratch_slot: int
    preferred: tuple[str, ...] = ()  # candidates that win whatever their cost, for tuning and tests
    steps: list[Step] = field(default_factory=list)
    standby: list[Step] = field(default_factory=list)  # compiled too, since another input size may need them
    packings: list[tuple[int, Packing]] = field(default_factory=list)
    verdicts: list[Verdict] = field(default_factory=list)
    scratch_bytes: int = 0
    scratch_limit: int = SPARE_BYTES  # what `in_pieces` keeps within
    constant_bytes: int = 0
    keeps_constants: bool = False  # whether what depends on constants alone is done once, in `setup`
    stages: list[Stage] = field(default_factory=list)
    setup: tuple[Step, ...] = ()
    buffers: tuple[tuple[Tensor, Any], ...] = ()  # each constant, with its array unless `setup` fills it
    null_slot: int | None = None  # once the setup is done, the slot at address 0 that constants are reached from
    owners: tuple[object, ...] = ()  # of the memory that dnnops allocated for its steps to read
    _is_preparing: bool = False
    _scratch_top: int = 0
    _misfit: str = ""

    @property
    def cost(self) -> float:
        """The estimated time in microseconds."""
        return sum(step.cost for step in self.steps)

    @property
    def kept_bytes(self) -> int:
        read = {leaf.slot for step in self.steps for leaf in step.tensors}
        return sum(tensor.nbytes for place, (tensor, _) in enumerate(self.buffers) if FIRST_CONSTANT - place in read)

    @property
    def slots(self) -> int:
        return self.scratch_slot + 1 + len(self.packings)

    def scratch(self, dtype: DType, shape: Iterable[int], layout: Layout | None = None) -> Tensor:
        if self._is_preparing:
            return self.borrow(Tensor.dense(dtype, tuple(shape), layout), None)
        tensor = replace(Tensor.dense(dtype, tuple(shape), layout), slot=self.scratch_slot, offset=self._scratch_top)
        self._scratch_top += round_up(tensor.nbytes, SCRATCH_ALIGNMENT)
        self.scratch_bytes = max(self.scratch_bytes, self._scratch_top)
        return tensor

    @contextmanager
    def scope(self) -> Iterator[None]:
        """Scratch taken inside the block is free for the steps after it."""
        top = self._scratch_top
        yield
        self._scratch_top = top

    def borrow(self, tensor: Tensor, array: Any) -> Tensor:
        """`tensor` as a constant."""
        self.buffers += ((tensor, array),)
        return replace(tensor, slot=FIRST_CONSTANT + 1 - len(self.buffers))

    def is_constant(self, *tensors: Tensor | None) -> bool:
        return self.keeps_constants and all(tensor is None or tensor.slot <= FIRST_CONSTANT for tensor in tensors)

    @contextmanager
    def preparing(self, *sources: Tensor | None) -> Iterator[None]:
        """For steps that only fill new scratch from `sources`. If those are constants, so is the scratch."""
        if self._is_preparing or not self.is_constant(*sources):
            yield
            return
        kept, self.steps, self.verdicts, self._is_preparing = (self.steps, self.verdicts), [], [], True
        yield
        self.setup += tuple(self.steps)
        (self.steps, self.verdicts), self._is_preparing = kept, False

    def packed(self, slot: int, packing: Packing, dtype: DType, size: int) -> Tensor:
        """The weights that are input `slot`, as `packing` lays them out."""
        if (slot, packing) not in self.packings:
            self.packings.append((slot, packing))
        return replace(Tensor.dense(dtype, (size,)), slot=self.scratch_slot + 1 + self.packings.index((slot, packing)))

    def constant(self, packing: Packing, dtype: DType, size: int) -> Tensor:
        """A table that belongs to the plan, made by `packing` from nothing."""
        self.constant_bytes += size * dtype.size * ((OWN, packing) not in self.packings)
        return self.packed(OWN, packing, dtype, size)

    def launch(self, body: Callable[..., None], *arguments: Any, schedule: Any, cost: float) -> None:
        self.steps.append(Step(body, arguments, schedule, cost))

    def require_size(self, condition: bool, reason: str) -> None:
        """Decline unless `condition` holds, but let the candidate go on so that its kernels join the standby list."""
        if not condition:
            self._misfit = self._misfit or reason

    def solve(self, job: Any, *, standby: bool = True) -> None:
        """Add the backend's cheapest kernel for `job`. With `standby`, its rivals are compiled too."""
        self.choose(self.backend.candidates(job), standby=standby)

    def trial(self) -> Plan:
        """A copy with no steps, to try a candidate on."""
        trial = copy.copy(self)
        trial.steps, trial.standby, trial.verdicts, trial.packings = [], [], [], list(self.packings)
        trial._misfit = ""
        return trial

    def adopt(self, trial: Plan) -> None:
        self.steps, self.constant_bytes = self.steps + trial.steps, trial.constant_bytes
        self.setup, self.buffers = trial.setup, trial.buffers
        self.packings, self.scratch_bytes, self._scratch_top = trial.packings, trial.scratch_bytes, trial._scratch_top

    def in_pieces(self, job: Any, build: Callable[[Plan, Any], None], cuts: Callable[[Any], Iterable[Any]]) -> None:
        """Call build(plan, job). If that takes too much scratch, do so for the halves that need the least instead.

        `cuts(job)` gives each way to cut a job in two.
        """

        def attempt(piece: Any) -> Plan:
            trial = self.trial()
            trial.scratch_bytes = trial._scratch_top
            with trial.scope():
                build(trial, piece)
            return trial

        whole = attempt(job)
        if whole.scratch_bytes > max(self.scratch_limit, self._scratch_top + SPARE_BYTES * 3 // 4):
            options = [(attempt(halves[0]).scratch_bytes, halves) for halves in cuts(job)]
            least, halves = min(options, key=lambda option: option[0], default=(whole.scratch_bytes, ()))
            if least < whole.scratch_bytes - (whole.scratch_bytes - self._scratch_top) // 8:
                for half in halves:
                    self.in_pieces(half, build, cuts)
                return
        whole.scratch_bytes = max(whole.scratch_bytes, self.scratch_bytes)
        self.standby += whole.standby
        self.verdicts += whole.verdicts
        self.adopt(whole)

    def repeat(self, count: int, build: Callable[[Plan, int], None]) -> None:
        """build(plan, turn) for each turn. From turn to turn only offsets may change, evenly, so two are planned."""
        turns = []
        for turn in range(min(count, 2)):
            first, verdicts = len(self.steps), list(self.verdicts)
            with self.scope():
                build(self, turn)
            turns.append(self.steps[first:])
            self.verdicts = verdicts if turn else self.verdicts
        for turn in range(2, count):
            for step, second in zip(*turns, strict=True):
                offsets = iter(
                    [a.offset + turn * (b.offset - a.offset) for a, b in zip(step.tensors, second.tensors, strict=True)]
                )
                self.steps.append(step.mapped(lambda tensor: replace(tensor, offset=next(offsets))))

    def choose(self, candidates: Candidates, *, standby: bool = False) -> None:
        """Try each candidate on a copy of this plan, and keep the cheapest."""
        trials: dict[str, Plan] = {}
        reasons: dict[str, str] = {}
        for name, build in candidates:
            trial = trials[name] = self.trial()
            try:
                build(trial)
                reasons[name] = trial._misfit
            except Decline as decline:
                reasons[name], trial.steps, trial.standby = str(decline), [], []
        accepted = [name for name in trials if not reasons[name]]
        if not accepted:
            raise Decline("; ".join(f"{name}: {reason}" for name, reason in reasons.items()))
        winner = min(accepted, key=lambda name: (name not in self.preferred, trials[name].cost))
        for name, trial in trials.items():
            cost = None if reasons[name] else trial.cost
            self.verdicts.append(Verdict(name, name == winner, cost, reasons[name], tuple(trial.verdicts)))
            if standby or name == winner:
                self.standby += trial.standby if name == winner else trial.standby + trial.steps
        self.adopt(trials[winner])

    def alternatives(self) -> list[tuple[str, ...]]:
        """Every accepted candidate, as the value of `preferred` that selects it."""
        return list(dict.fromkeys([(), *alternatives(self.verdicts)]))

    @property
    def kernel_count(self) -> str:
        return f"{len(self.steps)} kernel call{'' if len(self.steps) == 1 else 's'}"

    @property
    def summary(self) -> str:
        constants = f" at the peak and {self.kept_bytes} of constants" * self.keeps_constants
        return f"{self.kernel_count}, {self.scratch_bytes} bytes of scratch{constants}, estimated {self.cost:.1f} us"

    @property
    def main_kernel(self) -> str:
        return main_kernel(self.verdicts, self.cost)

    def __str__(self) -> str:
        return "\n".join(
            [f"{self.subject} on {self.backend.name}: {self.summary}", *display.verdict_lines(self.verdicts)]
        )

    def _repr_html_(self) -> str:
        return display.plan_html(self)

    __repr__ = __str__
