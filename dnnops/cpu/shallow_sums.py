"""Contraction with short sums, for channels-last results.

Here finding a tile's cells and storing its results would cost as much as its arithmetic. So a tile lies within one row
of pixels, where addresses step evenly, and its results are finished straight from the registers.
"""

from __future__ import annotations

from collections.abc import Iterator

from dnnops.cpu import filter_panels
from dnnops.cpu.gemm import Microkernel, Rows, Run
from dnnops.cpu.schedule import Machine, Nest, Task, blocks_of, launch_nest, prefetch
from dnnops.kernels.contraction import (
    CHANNEL,
    CHANNELS_LAST,
    GROUP,
    TAPS_FIRST,
    ContractJob,
    Sink,
    Source,
    weight_panels,
)
from dnnops.kernels.language import Number, first_lanes, loop, minimum
from dnnops.kernels.signature import Strided
from dnnops.planner import maps
from dnnops.planner.layout import ceil_div
from dnnops.planner.plan import Decline, Fixed, Plan
from dnnops.planner.tensor import Tensor

MOST_TERMS = 160
MOST_WEIGHT_BYTES = 64 << 10  # every tile reads them all
MOST_UNROLLED = 21  # terms of a run, as seven taps of an image have
AHEAD = 24  # pixels
MOST_PIXELS = 384  # in one unit of work


def plan(machine: Machine, job: ContractJob, plan: Plan) -> None:
    (*_, filters, depth), dtype = job.sizes, job.accumulator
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
    _launch(machine, plan, job, source, panels, kernel)


def plan_grouped(machine: Machine, job: ContractJob, plan: Plan) -> None:
    """A small group would leave most of a vector empty, so several lie side by side."""
    kernel, (groups, _, filters, _) = Microkernel.of(machine.target, job.accumulator, 1), job.sizes
    together = kernel.lanes // filters
    if together < 2 or filters < 2 or filters != job.x.shape[CHANNEL] or kernel.lanes % filters or groups % together:
        raise Decline("it needs groups with as many filters as channels, which fill whole vectors together")

    def side_by_side(tensor: Tensor) -> Tensor:
        steps = tensor.strides[GROUP], tensor.strides[CHANNEL]
        if steps not in ((filters, 1), (0, 0)):
            raise Decline("the groups' channels are not adjacent")
        return tensor.view(
            [groups // together, *tensor.shape[1:5], kernel.lanes], [steps[0] * together, *tensor.strides[1:]]
        )

    dtype = job.accumulator
    job = (
        job.zero_padded(plan, CHANNELS_LAST, dtype) if job.is_padded else filter_panels.channels_last(plan, job, dtype)
    )
    x, *outputs = map(side_by_side, (job.x, *job.outputs))
    weight = maps.converted(plan, job.weight, TAPS_FIRST)
    weight = weight.view([groups * filters, *weight.shape[2:]], weight.strides[1:]).split(0, x.shape[::CHANNEL])
    panels, source = weight_panels(plan, weight, kernel.lanes, dtype), Source(Strided.of(x), job.axes, Fixed(filters))
    _launch(machine, plan, job.with_outputs(outputs), source, panels, kernel, is_grouped=True)


def _launch(
    machine: Machine,
    plan: Plan,
    job: ContractJob,
    source: Source,
    panels: Tensor,
    kernel: Microkernel,
    is_grouped: bool = False,
) -> None:
    (groups, pixels, filters, depth), (*outer, length) = job.sizes, job.y.shape[1:5]
    run, runs = blocks_of(length, MOST_PIXELS, kernel.rows, least_count=machine.cores if pixels == length else 1)
    overhead = 0 if type(source.channels) is Fixed else 30 / kernel.vectors**2
    each_panel = (
        0.9 * kernel.whole_tile_cycles(length) * depth
        + ceil_div(length, kernel.rows) * job.taps * overhead
        + length * (1 + kernel.vectors) / 2
    )
    arguments = source, Strided.of(panels), Sink.of(job, CHANNEL), (length, run, filters), kernel, is_grouped
    cycles = groups * pixels / length * (20 * runs + ceil_div(filters, kernel.width) * each_panel)
    launch_nest(plan, machine, multiply_rows, (groups, *outer, runs), *arguments, cycles=cycles, traffic=job.traffic)


def multiply_rows(
    task: Task,
    nest: Nest,
    source: Source,
    weights: Strided,
    sink: Sink,
    sizes: tuple[Number, ...],
    kernel: Microkernel,
    is_grouped: bool,
) -> None:
    (length, run, filters), lanes, y = sizes, kernel.lanes, sink.tensors[0]
    pitch = source.x.strides[4] * source.axes[2].stride
    for group, *outer, block in nest.indices(task):
        for column, height in kernel.whole_tiles(block * run, minimum(block * run + run, length)):
            for left in loop(0, filters, kernel.width):

                def runs() -> Iterator[Run]:
                    panel = Rows(weights.at(group, left // kernel.width), kernel.width)
                    for number, tap in source.taps():
                        cells = Rows(source.cell(group, [*outer, column], tap)[0], pitch)
                        terms = panel.below(number * source.channels)
                        yield Run(cells.starts(0, height), terms, source.channels, is_grouped=is_grouped)

                sums = iter(kernel.sums(weights.pointer.dtype, height, runs()).get())
                masks = {n: first_lanes(filters - left - n, lanes) for n in range(0, kernel.width, lanes)}
                for row in range(height):
                    offsets = sink.offsets(group, [*outer, column + row])
                    for channel, mask in masks.items():
                        prefetch(y.pointer + (offsets[0] + AHEAD * y.strides[4] + left + channel), write=True)
                        sink.store(next(sums), offsets, left + channel, mask)
