"""Winograd's transformed filters on the CPU: made in a pass of their own, or by each task as it needs them."""

from __future__ import annotations

import math
from typing import NamedTuple

from dnnops.cpu.gemm import Microkernel, Rows, pitch_for
from dnnops.cpu.panels import Panel
from dnnops.cpu.schedule import LINE_BYTES, Machine, Nest, Task, launch_nest, prefetch
from dnnops.kernels import winograd
from dnnops.kernels.contraction import CHANNEL, ContractJob, weight_matrix, weight_panels
from dnnops.kernels.language import Number, loop, minimum
from dnnops.kernels.signature import Strided
from dnnops.planner.plan import Decline, Fixed, Plan


class Block(NamedTuple):
    """Some filters of a group, and some of their channels."""

    group: Number
    first_filter: Number
    filters: Number
    first_channel: Number
    channels: Number


class Weights(NamedTuple):
    """A block in a panel."""

    plain: Strided  # [tap, channel, width]
    transformed: Rows  # a row for each point, which holds [outer tap, channel, width]


class Prepared(NamedTuple):
    plain: Strided  # [G, panel, tap, C, width]
    transformed: Strided  # [G, panel, point, outer tap, C, width]

    @classmethod
    def of(cls, machine: Machine, plan: Plan, kernel: Microkernel, rank: int, job: ContractJob) -> Prepared:
        dtype, channels, outer = job.accumulator, job.x.shape[CHANNEL], job.taps // 3**rank
        plain, length = weight_panels(plan, job.weight, kernel.width, dtype), channels * kernel.width
        transformed = plan.scratch(dtype, [*plain.shape[:2], 4**rank, outer, channels, kernel.width])
        counts = [math.prod(plain.shape[:2]), outer]
        sources = plain.view([*counts, 3**rank], [job.taps * length, 3**rank * length, length])
        targets = transformed.view([*counts, 4**rank], [transformed.strides[n] for n in (1, 3, 2)])
        arguments = Strided.of(sources), Strided.of(targets), length, Fixed(rank), kernel.lanes
        cycles = transformed.size / kernel.lanes * 2
        traffic = 3 * (plain.nbytes + transformed.nbytes) // 2  # some of it moves between cores
        launch_nest(plan, machine, transform_weights, counts, *arguments, cycles=cycles, traffic=traffic)
        return cls(Strided(plain, (*plain.strides[:2], length)), Strided.of(transformed))

    def weights(self, task: Task, block: Block, kernel: Microkernel, rank: int) -> Weights:
        at = block.group, block.first_filter // kernel.width
        plain = Strided(self.plain.at(*at), (self.plain.strides[2], kernel.width))
        return Weights(plain, Rows(self.transformed.at(*at), self.transformed.strides[2]))

    def fetch(self, block: Block) -> None:
        """The microkernel fetches these as it goes."""


class Unprepared(NamedTuple):
    """A filter's channels lie in one run for each tap, or in a single run that holds each channel's taps together."""

    source: Strided  # [G, K, run, channel]
    runs: Number
    outer_taps: Number  # on the axes that are not transformed
    plain: Strided  # [seat, tap, channel, width]
    transformed: Strided  # [seat, point, ...]

    @classmethod
    def of(
        cls, machine: Machine, plan: Plan, kernel: Microkernel, rank: int, job: ContractJob, channels: int
    ) -> tuple[Machine, Unprepared]:
        """For blocks of up to so many channels, which make whole vectors."""
        by_taps, outer, length = weight_matrix(job.weight), job.taps // 3**rank, channels * kernel.width
        weight = by_taps or weight_matrix(job.weight, channels_first=True)
        if not weight or weight.strides[2] != 1:
            raise Decline("it needs each filter's weights to be adjacent")
        runs, step = (job.taps, 1) if by_taps else (1, job.taps)
        shapes = [job.taps * length], [4**rank, pitch_for(outer * length, job.accumulator)]
        machine, (plain, transformed) = machine.buffers(plan, job.accumulator, *shapes)
        plain = Strided(
            plain.pointer, (plain.strides[0], length if by_taps else int(kernel.width), step * kernel.width)
        )
        source = Strided(weight, (*weight.strides[:2], job.x.shape[CHANNEL], step))
        return machine, cls(source, runs, outer, plain, transformed)

    def weights(self, task: Task, block: Block, kernel: Microkernel, rank: int) -> Weights:
        plain = Strided(self.plain.at(task.seat), self.plain.strides[1:])
        transformed = Rows(self.transformed.at(task.seat), self.transformed.strides[1])
        panel = Panel(kernel, block.filters, plain.pointer.dtype)
        for run in loop(self.runs):
            rows = Rows(
                self.source.at(block.group, block.first_filter, run, block.first_channel), self.source.strides[1]
            )
            panel.load(
                Rows(plain.at(run), kernel.width),
                lambda first: [rows.below(minimum(first + n, block.filters - 1)).start for n in range(kernel.lanes)],
                block.channels * self.source.strides[3],
            )
        for outer in loop(self.outer_taps):
            for channel in loop(block.channels):
                for column in panel.columns():
                    taps = Rows(plain.at(outer * 3**rank, channel) + column, plain.strides[0])
                    points = transformed.right((outer * block.channels + channel) * kernel.width + column)
                    _transform(taps, points, rank, kernel.lanes)
        return Weights(plain, transformed)

    def fetch(self, block: Block) -> None:
        """The runs are too short for the hardware to notice."""
        for row in loop(block.first_filter, block.first_filter + block.filters):
            for run in loop(self.runs):
                start = self.source.at(block.group, row, run, block.first_channel)
                for cell in loop(0, block.channels * self.source.strides[3], LINE_BYTES // start.dtype.size):
                    prefetch(start + cell, level=2)


def transform_weights(
    task: Task, nest: Nest, source: Strided, target: Strided, length: Number, rank: int, lanes: int
) -> None:
    for indices in nest.indices(task):
        for cell in loop(0, length, lanes):
            taps, points = (Rows(side.at(*indices) + cell, side.strides[2]) for side in (source, target))
            _transform(taps, points, rank, lanes)


def _transform(taps: Rows, points: Rows, rank: int, lanes: int) -> None:
    values = winograd.transformed(winograd.of_weights, [start.load(lanes) for start in taps.starts(0, 3**rank)], rank)
    for start, value in zip(points.starts(0, 4**rank), values, strict=True):
        start.store(value)
