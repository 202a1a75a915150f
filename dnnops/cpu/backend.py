"""Offers the CPU kernels to the planner, and runs a finished plan in one native call."""

from __future__ import annotations

from typing import Any

import numpy as np

from dnnops.cpu import (
    attention,
    attention_gradient,
    contractions,
    correlations,
    entry,
    gathers,
    loader,
    lstm,
    lstm_gradient,
    maps,
    reductions,
    team,
    windows,
)
from dnnops.cpu.schedule import LINE_BYTES, Machine
from dnnops.cpu.target import Target, host
from dnnops.kernels.attention import AttentionGradientJob, AttentionJob
from dnnops.kernels.contraction import ContractJob
from dnnops.kernels.correlation import CorrelationJob
from dnnops.kernels.gather import GatherJob
from dnnops.kernels.recurrence import RecurrenceJob
from dnnops.kernels.recurrence_gradient import CellGradientJob
from dnnops.kernels.reduction import ReduceJob
from dnnops.kernels.signature import Signature, word
from dnnops.kernels.window import WindowJob
from dnnops.planner.maps import MapJob
from dnnops.planner.plan import Candidates, Grain, Plan, Runner
from dnnops.planner.tensor import Tensor
from dnnops.settings import available_cores

CANDIDATES: dict[type, Any] = {
    MapJob: maps.candidates,
    ReduceJob: reductions.candidates,
    GatherJob: gathers.candidates,
    WindowJob: windows.candidates,
    RecurrenceJob: lstm.candidates,
    ContractJob: contractions.candidates,
    AttentionJob: attention.candidates,
    AttentionGradientJob: attention_gradient.candidates,
    CellGradientJob: lstm_gradient.candidates,
    CorrelationJob: correlations.candidates,
}


class CpuBackend:
    name = "cpu"

    def __init__(self, threads: int, target: Target | None = None) -> None:
        self.machine = Machine(target or host(), threads, available_cores())
        cores, longest_row = self.machine.cores, reductions.longest_row(self.machine.target)
        self.grain = Grain(4 * cores, longest_row // 4, min(cores << 18, 8 << 20), cores << 14, longest_row)
        self.identity = f"{self.machine.target} on {self.machine.cores} cores"

    def candidates(self, job: Any) -> Candidates:
        return CANDIDATES[type(job)](self.machine, job)

    def precompile(self, plan: Plan) -> None:
        for step in plan.standby:
            loader.precompile(Signature(step))

    def bind(self, plan: Plan) -> Runner:
        signatures = [Signature(step) for step in plan.steps]
        arguments = [[part for value in signature.values for part in _words(value)] for signature in signatures]
        header, (run, _, visit) = (team.HEADER_BYTES + len(plan.steps) * team.STEP_BYTES) // 8, team.entry_points()
        program = np.empty(header + sum(map(len, arguments)), np.int64)
        table, position = [team.address, visit, len(plan.steps)], header
        for step, signature, words in zip(plan.steps, signatures, arguments, strict=True):
            seats, share, phases = step.schedule
            table += [loader.kernel_address(signature), program.ctypes.data + 8 * position, phases, seats, share]
            position += len(words)
        program[:] = table + [part for words in arguments for part in words]

        launch = entry.builtin(run, program.ctypes.data, 0, None, (program, plan.owners))
        seats = max((step.schedule.seats for step in plan.steps), default=1)

        def launch_on_team(*values: int) -> None:
            if team.size.value < seats:  # at first, and after a fork
                team.grow(seats)
            launch(*values)

        return launch_on_team if seats > 1 else launch

    def allocate(self, size: int) -> tuple[int, np.ndarray]:
        buffer = np.empty(size + LINE_BYTES, np.uint8)
        aligned = buffer[-buffer.ctypes.data % LINE_BYTES :][:size]
        return aligned.ctypes.data, aligned

    def upload(self, array: np.ndarray) -> tuple[int, object]:
        address, buffer = self.allocate(array.nbytes)
        buffer[:] = array.reshape(-1).view(np.uint8)
        return address, buffer

    def synchronize(self, stream: int) -> None:
        pass


def _words(value: Any) -> list[int]:
    if isinstance(value, Tensor):
        return [value.slot, value.offset, *(value.offset + edge for edge in value.span)]
    return [word(value)]
