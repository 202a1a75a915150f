"""Contraction with short sums, for planar results.

Here storing the results would cost as much as the arithmetic. So a panel lies within one plane, and a tile's results
are finished straight from the registers, while the cache fetches the lines of the next filters.
"""

from __future__ import annotations

from dnnops.cpu import pixel_panels
from dnnops.cpu.gemm import Microkernel, Rows, Run
from dnnops.cpu.schedule import Machine, Nest, Task, blocks_of, launch_nest, prefetch
from dnnops.kernels.contraction import CHANNEL, CHANNELS_FIRST, PIXELS, ContractJob, Sink, Source, weight_matrix
from dnnops.kernels.language import Number, first_lanes, loop, minimum
from dnnops.kernels.signature import Strided
from dnnops.planner import maps
from dnnops.planner.layout import ceil_div
from dnnops.planner.plan import Decline, Fixed, Plan

MOST_TERMS = 160
PANELS_BYTES = 28 << 10  # every tile of a task reads them all
LEAST_PIXELS = 128  # in a task


def plan(machine: Machine, job: ContractJob, plan: Plan) -> None:
    (groups, pixels, filters, depth), dtype = job.sizes, job.accumulator
    flat = job.with_outputs(maps.merged_axes(job.outputs, PIXELS, ordered=True))
    step, (*outer, length) = pixel_panels.pixel_step(job), flat.y.shape[1:5]
    if depth > MOST_TERMS or not dtype.is_float or flat.y.strides[4] != 1 or type(step) is not Fixed:
        raise Decline("it needs short sums of floats, and planar data")
    weight = weight_matrix(job.weight, channels_first=True)
    if not weight or weight.dtype is not dtype or weight.strides[2] != 1:
        weight = weight_matrix(maps.converted(plan, job.weight, CHANNELS_FIRST, dtype), channels_first=True)
    assert weight

    def each_plane(kernel: Microkernel) -> float:
        return ceil_div(length, kernel.width) * (kernel.whole_tile_cycles(filters) * depth + filters * kernel.vectors)

    kernel = min(Microkernel.choices(machine.target, dtype), key=each_plane)
    most = max(PANELS_BYTES // (depth * dtype.size), LEAST_PIXELS)
    run, runs = blocks_of(length, most, kernel.width, least_count=machine.cores if pixels == length else 1)
    machine, (panels,) = machine.buffers(plan, dtype, [run // kernel.width, depth, kernel.width])
    sizes = job.y.shape[1:5], length, run, filters
    arguments = Source.of(job), step, Strided.of(weight), Sink.of(flat, 4), sizes, panels, kernel
    cycles = groups * (pixels / length * (each_plane(kernel) + 50 * runs) + pixel_panels.gathering(job, kernel, 1))
    launch_nest(plan, machine, multiply_planes, (groups, *outer, runs), *arguments, cycles=cycles, traffic=job.traffic)


def multiply_planes(
    task: Task,
    nest: Nest,
    source: Source,
    step: int,
    weight: Strided,
    sink: Sink,
    sizes: tuple[Number, ...],
    buffer: Strided,
    kernel: Microkernel,
) -> None:
    (counts, length, run, filters), lanes, width, y = sizes, kernel.lanes, kernel.width, sink.tensors[0]
    panels, depth = Rows(buffer.at(task.seat), buffer.strides[1]), source.tap_count * source.channels
    gatherer = pixel_panels.Gatherer(source, step, counts, kernel, panels)
    for group, *outer, block in nest.indices(task):
        plane = ((outer[0] * nest.counts[2] + outer[1]) * nest.counts[3] + outer[2]) * length
        first, stop = block * run, minimum(block * run + run, length)
        gatherer.clear_tail(stop - first)
        gatherer.fill(group, (plane + first, plane + stop), (0, source.channels), run * step)
        for row, height in kernel.whole_tiles(0, filters):
            left = Rows(weight.at(group), weight.strides[1]).starts(row, height)
            for start in loop(first, stop, width):
                panel = Rows(panels.below((start - first) // width).start, width)
                sums = iter(kernel.sums(panel.start.dtype, height, [Run(left, panel, depth)]).get())
                for line in range(height):
                    for pixel in (start + n for n in range(0, width, lanes)):
                        offsets = sink.offsets(group, [*outer, pixel])
                        prefetch(y.pointer + (offsets[0] + (row + line + height) * y.strides[CHANNEL]), write=True)
                        sink.store(next(sums), offsets, row + line, first_lanes(stop - pixel, lanes))
