"""Contraction with short sums, for channels-last results.

Here finding a tile's cells and storing its results would cost as much as its arithmetic. So a tile lies within one row
of pixels, where addresses step evenly, and its results are finished straight from the registers.
"""

from __future__ import annotations

from collections.abc import Iterator

from dnnops.cpu import filter_panels
from dnnops.cpu.gemm import Microkernel, Rows, Run
from dnnops.cpu.schedule import Machine, Nest, Task, blocks_of, launch_nest, prefetch
from dnnops.kernels.contraction import CHANNEL, ContractJob, Sink, Source, weight_panels
from dnnops.kernels.language import Number, first_lanes, loop, minimum
from dnnops.kernels.signature import Strided
from dnnops.planner.layout import ceil_div
from dnnops.planner.plan import Decline, Fixed, Plan

MOST_TERMS = 160
MOST_WEIGHT_BYTES = 64 << 10  # every tile reads them all
MOST_UNROLLED = 12  # terms of a run, as three taps of an image have
AHEAD = 24  # pixels
MOST_PIXELS = 384  # in one unit of work


def plan(machine: Machine, job: ContractJob, plan: Plan) -> None:
    (groups, pixels, filters, depth), dtype = job.sizes, job.accumulator
    if depth > MOST_TERMS or depth * filters * dtype.size > MOST_WEIGHT_BYTES or job.y.strides[CHANNEL] != 1:
        raise Decline("it needs short sums, few weights and a channels-last result")
    kernel = Microkernel.fitting(machine.target, dtype, filters, in_whole_panels=True)
    panels = weight_panels(plan, job.weight, kernel.width, dtype)
    job = filter_panels.channels_last(plan, job, dtype) if job.is_pointwise else filter_panels.joined(plan, job)
    source = Source.of(job)
    if kernel.vectors <= 2 and max(source.channels, abs(job.x.strides[4])) <= MOST_UNROLLED:
        # A narrow tile has few products for each turn of a loop. Compiled in, these need no loop and no addresses.
        strides = (*job.x.strides[:4], Fixed(job.x.strides[4]), Fixed(1))
        source = source._replace(x=Strided(job.x, strides), channels=Fixed(source.channels))
    *outer, length = job.y.shape[1:5]
    run, runs = blocks_of(length, MOST_PIXELS, kernel.rows, least_count=machine.cores if pixels == length else 1)
    tiles, rest = divmod(length, kernel.rows)
    overhead = 0 if type(source.channels) is Fixed else 30 / kernel.vectors**2
    each_panel = sum(
        count
        * (0.9 * kernel.cycles(rows, kernel.width) * depth + job.taps * overhead + rows * (1 + kernel.vectors) / 2)
        for count, rows in ((tiles, kernel.rows), (rest, 1))
    )
    arguments = source, Strided.of(panels), Sink.of(job, CHANNEL), (length, run, filters), kernel
    cycles = groups * pixels / length * (20 * runs + ceil_div(filters, kernel.width) * each_panel)
    launch_nest(plan, machine, multiply_rows, (groups, *outer, runs), *arguments, cycles=cycles, traffic=job.traffic)


def multiply_rows(
    task: Task, nest: Nest, source: Source, weights: Strided, sink: Sink, sizes: tuple[Number, ...], kernel: Microkernel
) -> None:
    (length, run, filters), lanes, y = sizes, kernel.lanes, sink.tensors[0]
    for group, *outer, block in nest.indices(task):
        start, stop = block * run, minimum(block * run + run, length)
        whole = stop - (stop - start) % kernel.rows
        for first, last, height in (start, whole, kernel.rows), (whole, stop, 1):
            for column in loop(first, last, height):
                for left in loop(0, filters, kernel.width):

                    def runs() -> Iterator[Run]:
                        panel = Rows(weights.at(group, left // kernel.width), kernel.width)
                        for number, tap in source.taps():
                            cells = Rows(source.cell(group, [*outer, column], tap)[0], source.x.strides[4])
                            yield Run(cells.starts(0, height), panel.below(number * source.channels), source.channels)

                    sums = iter(kernel.sums(weights.pointer.dtype, height, runs()).get())
                    masks = {n: first_lanes(filters - left - n, lanes) for n in range(0, kernel.width, lanes)}
                    for row in range(height):
                        offsets = sink.offsets(group, [*outer, column + row])
                        for channel, mask in masks.items():
                            prefetch(y.pointer + (offsets[0] + AHEAD * y.strides[4] + left + channel), write=True)
                            sink.store(next(sums), offsets, left + channel, mask)
