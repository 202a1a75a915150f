"""The GPU's ways to run a contraction."""

from __future__ import annotations

import functools
import operator
from collections.abc import Callable
from typing import Any, NamedTuple

from dnnops.gpu import cublas, implicit_gemm, winograd
from dnnops.gpu.implicit_gemm import SCALAR_TILINGS, TENSOR_TILINGS
from dnnops.gpu.schedule import Gpu
from dnnops.kernels.contraction import CHANNEL, CHANNELS_LAST, TAPS_FIRST, Biased, ContractJob
from dnnops.kernels.formulas import Activation
from dnnops.kernels.language import Number, in_pairs
from dnnops.planner import maps
from dnnops.planner.layout import Layout
from dnnops.planner.plan import Candidates, Decline, Fixed, Plan
from dnnops.planner.tensor import Tensor

SPLITS = (4, 8)
BAND_ROWS, LEAST_BAND_BYTES = (256, 512, 1024), 64 << 10
MOST_BANDED_BYTES = 8 << 20  # of weights, which every band reads again
LEAST_SPLIT_TERMS = 64
SPLIT_CELLS = 1 << 18  # more results than this fill the GPU anyway


class Gathered(NamedTuple):
    """An epilogue over the sum of its first `parts` operands."""

    formula: Any
    parts: int

    def __call__(self, xp: Any, *operands: Number) -> Number:
        return self.formula(xp, in_pairs(operator.add, operands[: self.parts]), *operands[self.parts :])


def candidates(gpu: Gpu, job: ContractJob) -> Candidates:
    yield from _own_kernels(gpu, job)
    yield "cuBLAS", functools.partial(_plan_cublas, gpu, job, _multiply_whole)
    if job.x.dtype.size == 2:
        yield "cuBLAS, in bands of rows", functools.partial(_plan_cublas, gpu, job, _multiply_in_bands)
    for count in SPLITS:
        yield f"sums in {count} parts", functools.partial(_plan_split, gpu, job, count)


def _own_kernels(gpu: Gpu, job: ContractJob) -> Candidates:
    has_tensor_cores = job.x.dtype.is_float and job.x.dtype.size == 2 and gpu.capability >= 80
    for tiling in TENSOR_TILINGS if has_tensor_cores else SCALAR_TILINGS:
        if tiling.columns < 2 * job.sizes[2] or tiling.columns <= (32 if has_tensor_cores else 16):
            yield f"implicit product, {tiling}", functools.partial(implicit_gemm.plan, gpu, job, tiling)
    yield "winograd", functools.partial(winograd.plan, gpu, job)


def _plan_split(gpu: Gpu, job: ContractJob, count: int, plan: Plan) -> None:
    """Few results leave most of the GPU idle, so parts of the channels become groups with sums of their own."""
    (groups, _, _, depth), channels = job.sizes, job.x.shape[CHANNEL]
    if groups > 1 or channels % (8 * count) or depth < count * LEAST_SPLIT_TERMS or job.y.size > SPLIT_CELLS:
        raise Decline("it needs few results, and one group of many channels that divide evenly")

    def by_part(tensor: Tensor) -> Tensor:
        return tensor.split(CHANNEL, [count, channels // count]).permute([5, 1, 2, 3, 4, 6])

    order = (0, *(axis for axis in job.y.layout.order if axis))
    parts = plan.scratch(job.accumulator, [count, *job.y.shape[1:]], Layout(order))
    plan.choose(_own_kernels(gpu, ContractJob(by_part(job.x), by_part(job.weight), parts, job.axes).simplified()))
    sums = [parts.narrow(0, part, 1) for part in range(count)]
    maps.apply(plan, Gathered(job.epilogue.formula, Fixed(count)), job.y, *sums, *job.epilogue.operands)


def _plan_cublas(gpu: Gpu, job: ContractJob, product: Callable[..., None], plan: Plan) -> None:
    if not job.is_pointwise or not job.x.dtype.is_float or job.y.dtype is not job.x.dtype:
        raise Decline("it is not a plain product of floats")

    def matrices(job: ContractJob) -> list[Tensor] | None:
        """y, x and the weights. With one group, the batch may be the slower of two axes of pixels."""
        batch = 0 if job.y.shape[3] == 1 else 3
        if any(size > 1 for axis, size in enumerate(job.y.shape[:4]) if axis != batch):
            return None
        y, x = (tensor.permute([batch, 4, CHANNEL]) for tensor in (job.y, job.x))
        return [y, x, job.weight.permute([0, 1, CHANNEL]).broadcast([y.shape[0], *job.weight.shape[1::4]])]

    def multiply(job: ContractJob) -> None:
        views, (formula, operands) = matrices(job), job.epilogue
        if not views or not all(map(cublas.is_matrix, views)):
            raise Decline("the rows do not make matrices")
        addend = None
        if isinstance(formula, Biased):  # adding it to the product before that is rounded keeps a half type's accuracy
            addend = operands[0].permute([0 if job.y.shape[3] == 1 else 3, 4, CHANNEL])
            formula, operands = formula.formula, operands[1:]
        product(plan, gpu, *views, addend)
        if formula != Activation():
            maps.apply(plan, formula, job.y, job.y, *operands)

    if not cublas.is_matrix(job.weight.permute([0, 1, CHANNEL])):
        job = job._replace(weight=maps.converted(plan, job.weight, TAPS_FIRST))
    if not (views := matrices(job)) or not cublas.is_matrix(views[1]):
        job = job.with_x(plan, CHANNELS_LAST if job.sizes[0] == 1 else TAPS_FIRST)
    multiply(job)


def _multiply_whole(plan: Plan, gpu: Gpu, out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> None:
    if bias and not cublas.can_add(gpu, out, bias, left.shape[2]):
        maps.copy(plan, out, bias)
        bias = out
    cublas.multiply(plan, gpu, out, left, right, addend=bias)


def _multiply_in_bands(plan: Plan, gpu: Gpu, out: Tensor, left: Tensor, right: Tensor, bias: Tensor | None) -> None:
    """Blocks that all add one row of biases queue for its few cache lines. A batch of bands adds a matrix of them."""
    batch, rows, columns = out.shape
    heights = [n for n in BAND_ROWS if n * columns * out.dtype.size >= LEAST_BAND_BYTES] or [BAND_ROWS[-1]]
    band = min(heights, key=lambda height: rows % height > 0)
    if (
        not bias
        or bias.strides[1]
        or batch > 1
        or out.strides[2] != 1
        or rows < 2 * band
        or right.nbytes > MOST_BANDED_BYTES
    ):
        raise Decline("it needs one matrix of many rows, a row of biases, and few weights")
    with plan.preparing(bias):
        biases = plan.scratch(out.dtype, [1, band, columns])
        maps.copy(plan, biases, bias.narrow(1, 0, band))
    for first, count, height in (0, rows // band, band), (rows - rows % band, 1, rows % band):
        if height:
            bands = (
                side.select(0, 0).narrow(0, first, count * height).split(0, [count, height]) for side in (out, left)
            )
            weights, addend = (
                side.broadcast([count, *side.shape[1:]]) for side in (right, biases.narrow(1, 0, height))
            )
            cublas.multiply(plan, gpu, *bands, weights, addend=addend)
