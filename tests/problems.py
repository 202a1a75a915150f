"""Random problems for every family, each with a float64 answer from PyTorch or from `oracles`."""

import functools
import math
import random
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as TF

import dnnops
import dnnops.functional as F
from dnnops.kernels.formulas import ACTIVATIONS
from tests import oracles

FLOATS = [torch.float32] * 3 + [torch.float16, torch.bfloat16, torch.float64]
IMAGE_INTEGERS = [torch.uint8, torch.int8, torch.int16]
FAMILIES = {}


class Problem(NamedTuple):
    ours: Callable
    theirs: Callable  # it gets the floats in float64
    arrays: list
    scale: float = 1  # of the tolerance
    spatial: bool = False  # whether the first array may be Blocked
    has_out: bool = True
    is_one_call: bool = True


class Draw:
    """A seed settles what kernels are compiled for. Each of its problems has its own sizes, strides and values."""

    def __init__(self, family, seed, number):
        self.options, self.sizes = random.Random(f"{family} {seed}"), random.Random(f"{family} {seed} {number}")
        self.option, self.generator = self.options.choice, torch.Generator().manual_seed(self.sizes.getrandbits(32))
        self.dtype, self.trains = self.option(FLOATS), self.options.random() < 0.3

    def size(self, most, least=1):
        """Small ones are as likely as large ones."""
        return round(math.exp(self.sizes.uniform(math.log(least), math.log(max(most, least)))))

    def values(self, *shape, special=(), dtype=None):
        """Few distinct values, so that maxima tie and most sums are exact."""
        dtype = dtype or self.dtype
        if not dtype.is_floating_point:
            low, high = (0, 1) if dtype is torch.bool else (torch.iinfo(dtype).min, torch.iinfo(dtype).max)
            return torch.randint(low, high + 1, shape, generator=self.generator).to(dtype)
        x = torch.randint(-8, 9, shape, generator=self.generator).to(dtype) / 4
        if self.sizes.random() < 0.04 and shape:
            return x.narrow(self.sizes.randrange(x.ndim), 0, 1).expand(shape)
        for value in () if self.trains else self.sizes.sample(special, self.sizes.randint(0, len(special))):
            x.view(-1)[self.sizes.randrange(x.numel())] = value
        return x

    def data(self, *shape):
        return self.values(*shape, special=[torch.nan, torch.inf, -torch.inf])

    def shape(self, least_rank=1, cells=40_000):
        shape = []
        for _ in range(self.options.randint(least_rank, 5)):
            shape.insert(self.sizes.randint(0, len(shape)), self.size(cells // math.prod(shape)))
        return shape

    def axes(self, rank):
        return tuple(sorted(self.options.sample(range(rank), self.options.randint(1, rank))))

    def image(self, rank, least=None, channels=40):
        sizes = [n - 1 + self.size([150, 22, 7][rank - 1]) for n in least or [1] * rank]
        return self.size(3), self.size(channels), *sizes

    def window(self):
        rank = self.option([1, 2, 2, 2, 3])
        kernel, stride, dilation = (
            [self.option(choices) for _ in range(rank)]
            for choices in ([1, 2, 3, 3, 4, 7][: 7 - rank], [1, 1, 2, 3], [1, 1, 2])
        )
        pairs = [(self.option(range(4)), self.option(range(4))) for _ in kernel]
        options = {"stride": stride, "padding": self.option([0, 1, "same", "same_lower", pairs]), "dilation": dilation}
        return kernel, options, [(k - 1) * d + 1 for k, d in zip(kernel, dilation, strict=True)]


def family(function):
    FAMILIES[function.__name__] = function
    return function


def planar(op, rank):
    return functools.partial(op, data_format="NC" + "DHW"[-rank:])


def calling(op, *args, **kwargs):
    """`op` of the arrays, then these arguments, and perhaps `out`."""
    return lambda *arrays, **out: op(*arrays, *args, **kwargs, **out)


def native(ours, theirs, *args, **kwargs):
    return calling(ours, *args, **kwargs), calling(theirs, *args, **kwargs)


def drop_in(name, arrays, *args, scale=1, **kwargs):
    return Problem(*native(getattr(F, name), getattr(TF, name), *args, **kwargs), arrays, scale, True, has_out=False)


@family
def pool(draw):
    kernel, options, least = draw.window()
    options |= draw.option([{}, {"return_indices": True}, {"mode": "avg"}, {"mode": "avg", "count_include_pad": False}])
    draw.dtype = draw.option([draw.dtype] * 9 + IMAGE_INTEGERS)
    functions = native(
        planar(dnnops.pool, len(kernel)), oracles.pool, kernel, **options, ceil_mode=draw.option([False, True])
    )
    return Problem(*functions, [draw.data(*draw.image(len(kernel), least))], spatial=True)


@family
def adaptive_pool(draw):
    rank, mode, is_global = draw.option([1, 2, 2, 3]), draw.option(["max", "avg"]), draw.option([False, False, True])
    sizes = [1 if is_global else draw.size(9) for _ in range(rank)]
    return drop_in(f"adaptive_{mode}_pool{rank}d", [draw.data(*draw.image(rank))], sizes)


@family
def lrn(draw):
    rank, options = draw.option([1, 2, 2, 3]), {"alpha": 0.7, "beta": draw.option([0.75, 0.5, 1, 0.3]), "k": 1.5}
    options |= {"across": draw.option(["channels", "space"]), "convention": draw.option(["pytorch", "onnx"])}
    functions = native(planar(dnnops.lrn, rank), oracles.lrn, draw.option(range(1, 8)), **options)
    return Problem(*functions, [draw.data(*draw.image(rank))], spatial=True)


@family
def depthwise(draw):
    x = draw.data(*draw.image(draw.option([1, 2, 3])))
    weight, bias = (draw.values(x.shape[1]) for _ in "wb")
    if draw.option([False, True]):
        return drop_in("prelu", [x, weight])
    theirs = lambda x, weight, bias: (x.movedim(1, -1) * weight + bias).movedim(-1, 1)  # noqa: E731
    return Problem(planar(dnnops.depthwise, x.ndim - 2), theirs, [x, weight, bias], spatial=True)


@family
def depthwise_conv(draw):
    kernel, options, least = draw.window()
    x, activation = draw.data(*draw.image(len(kernel), least)), draw.option([None, None, "relu6"])
    outputs = x.shape[1] * draw.option([1, 1, 3])
    functions = native(
        planar(dnnops.depthwise_conv, len(kernel)), oracles.depthwise_conv, **options, activation=activation
    )
    return Problem(*functions, [x, draw.values(outputs, 1, *kernel), draw.values(outputs)], spatial=True)


@family
def conv(draw):
    kernel, options, least = draw.window()
    rank, groups, name = len(kernel), draw.option([1, 1, 2]), draw.option(["conv", "conv", "conv_transpose"])
    if draw.option([False, False, True]):  # Winograd's case
        kernel, options, least = [3] * rank, {"stride": 1, "dilation": 1}, [3] * rank
    (batch, inputs, *sizes), outputs = draw.image(rank, least), draw.size(80)
    if small := draw.option([0] * 9 + [1, 2, 4, 8]):  # several groups share a vector
        groups, inputs, outputs = 16 // small * draw.size(2), small, small
    options |= {"groups": groups, "padding": [draw.option(range(k if name != "conv" else 4)) for k in kernel]}
    leading = (outputs * groups, inputs) if name == "conv" else (inputs * groups, outputs)
    arrays = [draw.data(batch, inputs * groups, *sizes), draw.values(*leading, *kernel), draw.values(outputs * groups)]
    functions = native(planar(getattr(dnnops, name), rank), getattr(TF, f"{name}{rank}d"), **options)
    return Problem(*functions, arrays[: draw.option([2, 3])], spatial=True)


@family
def matmul(draw):
    draw.dtype = draw.option([draw.dtype] * 8 + [torch.int8, torch.uint8])
    batch, (rows, depth, columns) = [draw.size(4) for _ in range(draw.option([0, 0, 1, 3]))], map(draw.size, [150] * 3)
    a, b = (
        draw.data(*(draw.sizes.choice([1, size]) for size in batch), *sizes)
        for sizes in ((rows, depth), (depth, columns))
    )
    bias = [draw.values(columns)] * (draw.option([False, True]) and draw.dtype.is_floating_point)
    return Problem(dnnops.matmul, lambda a, b, bias=0: a.double() @ b.double() + bias, [a, b, *bias])


@family
def attention(draw):
    (queries, keys), (depth, width) = map(draw.size, [200, 600]), (draw.option([3, 32, 64, 72]) for _ in "kv")
    heads, group, kind = draw.size(2), draw.option([1, 1, 3]), draw.option([None, None, torch.bool, draw.dtype])
    arrays = [
        draw.values(heads * group, queries, depth),
        draw.values(heads, keys, depth),
        draw.values(heads, keys, width),
    ]
    arrays += [draw.values(draw.sizes.choice([1, queries]), keys, dtype=kind)] if kind else []
    options = {"causal": draw.option([False, True, "bottom_right"]), "soft_cap": draw.option([None, None, 2.0])}
    return Problem(*native(dnnops.attention, oracles.attention, **options), arrays, scale=2)


@family
def lstm(draw):
    gates, hidden, projection = draw.option([4, 4, 3]), draw.option([1, 9, 32, 70, 200]), draw.option([0, 0, 0, 5])
    frames, batch, inputs = map(draw.size, [5, 12, 70])
    shapes = {
        "w_ih": (gates * hidden, inputs),
        "w_hh": (gates * hidden, projection or hidden),
        "bias": (gates * hidden,),
    }
    shapes |= draw.option([{}, {}, {"peephole": (gates - 1, hidden)}])
    shapes |= {"projection": (projection, hidden)} if projection else {}
    cell = {name: draw.values(*shape) / (8 if len(shape) > 1 else 1) for name, shape in shapes.items()}
    options = {"reverse": draw.option([False, True]), "cell_clip": draw.option([None, None, 0.7])}
    lengths = draw.option([None, [draw.sizes.randint(0, frames) for _ in range(batch)]])
    arrays = [
        draw.data(frames, batch, inputs),
        draw.values(1, batch, projection or hidden),
        draw.values(1, batch, hidden),
    ]
    weights, draw.trains = dnnops.LSTMWeights(**cell, **options), False
    return Problem(
        lambda x, *state: dnnops.lstm(x, weights, state, lengths=lengths),
        lambda x, *state: oracles.lstm(x, **cell, **options, state=state, lengths=lengths),
        arrays,
        scale=2,
        has_out=False,
    )


@family
def reduce(draw):
    name, x = draw.option(["sum", "mean", "max", "min", "logsumexp"]), draw.data(*draw.shape())
    axes, keepdims = draw.axes(x.ndim), draw.option([False, True])
    theirs = getattr(torch, {"max": "amax", "min": "amin"}.get(name, name))
    return Problem(calling(dnnops.reduce, name, axes, keepdims=keepdims), calling(theirs, axes, keepdims), [x])


@family
def softmax(draw):
    x, is_log = draw.data(*draw.shape()), draw.option([False, True])
    axes = draw.axes(x.ndim)

    def theirs(x):
        shifted = x - x.amax(axes, True).detach()
        total = shifted.exp().sum(axes, True)
        return shifted - total.log() if is_log else shifted.exp() / total

    return Problem(calling(dnnops.log_softmax if is_log else dnnops.softmax, axes), theirs, [x])


@family
def layer_norm(draw):
    x, is_centred = draw.data(*draw.shape()), draw.option([False, True])
    axes = draw.axes(x.ndim)
    affine = [draw.values(*(x.shape[axis] for axis in axes)) for _ in range(draw.option(range(2 + is_centred)))]

    def theirs(x, *affine):
        x = x - x.mean(axes, True) if is_centred else x
        y = x / (x.square().mean(axes, True) + 0.01).sqrt()
        weight, bias, *_ = (
            *(part.reshape([size if axis in axes else 1 for axis, size in enumerate(x.shape)]) for part in affine),
            *(1, 0)[len(affine) :],
        )
        return y * weight + bias

    return Problem(
        calling(dnnops.layer_norm if is_centred else dnnops.rms_norm, axis=axes, eps=0.01), theirs, [x, *affine]
    )


@family
def channel_norm(draw):
    kind, rank, groups = draw.option(["group", "batch", "given"]), draw.option([1, 2, 2, 3]), draw.size(4)
    batch, channels, *sizes = draw.image(rank, [2] * rank, 20)
    x, (weight, bias, mean) = (
        draw.data(batch, channels * groups, *sizes),
        (draw.values(channels * groups) for _ in "wbm"),
    )
    draw.trains &= kind != "given"

    def normalise(module, x, weight, bias, *given):
        if kind == "group":
            return module.group_norm(x, groups, weight, bias, 0.01)
        return module.batch_norm(x, *(given or (None, None)), weight, bias, not given, eps=0.01)

    def theirs(x, *rest):
        """PyTorch folds the mean into the bias, so an infinity does not always spoil its whole group."""
        return normalise(TF, x if kind == "given" else x.nan_to_num(torch.nan, torch.nan, torch.nan), *rest)

    arrays = [x, weight, bias, *[mean, mean.abs()] * (kind == "given")]
    return Problem(functools.partial(normalise, F), theirs, arrays, spatial=True, has_out=False)


@family
def resize(draw):
    rank, mode = draw.option(
        [(1, "linear"), (2, "bilinear"), (2, "bicubic"), (3, "trilinear"), (2, "nearest-exact"), (3, "nearest")]
    )
    shape, sizes = draw.image(rank, [2] * rank), draw.image(rank, [2] * rank)[2:]
    if mode.startswith("nearest"):  # in float32, PyTorch's positions are exact only at these ratios
        return drop_in(
            "interpolate", [draw.data(*shape)], [size * draw.sizes.choice([1, 2, 4]) for size in shape[2:]], mode=mode
        )
    options = {"align_corners": draw.option([False, True]), "antialias": draw.option([False, rank == 2])}
    return drop_in("interpolate", [draw.values(*shape)], sizes, mode=mode, **options)


@family
def eltwise(draw):
    name = draw.option(sorted(ACTIVATIONS))
    # Where an infinity meets a closed gate, PyTorch gives NaN and not the limit.
    x = draw.values(*draw.shape(), special=[torch.nan]) + 0.125
    x = x.abs() if name in ("log", "sqrt") else x
    return Problem(calling(dnnops.eltwise, name), functools.partial(oracles.activate, name), [x])


@family
def binary(draw):
    name, shape = draw.option(["add", "sub", "mul", "max", "min", "ge", "ne"]), draw.shape()
    a, b = (draw.data(*(draw.sizes.choice([1, size, size]) for size in shape)) for _ in "ab")
    draw.trains &= len(name) == 3
    return Problem(
        calling(dnnops.binary, name), getattr(torch, {"max": "maximum", "min": "minimum"}.get(name, name)), [a, b]
    )


@family
def movement(draw):
    draw.dtype = draw.option([draw.dtype] * 6 + IMAGE_INTEGERS)
    shape, kind, count = draw.shape(cells=10_000), draw.option(["concat", "shuffle", "sum"]), draw.size(10)
    axis = draw.option(range(len(shape)))
    if kind == "sum" and draw.dtype.is_floating_point:
        arrays = [draw.data(*shape) for _ in range(draw.option([1, 3, 10]))]
        return Problem(lambda *arrays, **out: dnnops.sum(arrays, **out), lambda *arrays: sum(arrays), arrays)
    if kind == "concat":
        arrays = [draw.data(*shape[:axis], draw.size(shape[axis]), *shape[axis + 1 :]) for _ in range(draw.size(4))]
        return Problem(lambda *a, **out: dnnops.concat(a, axis, **out), lambda *a: torch.cat(a, axis), arrays)
    shape[axis] *= count

    def shuffled(x):
        return x.unflatten(axis, (count, -1)).transpose(axis, axis + 1).flatten(axis, axis + 1)

    return Problem(calling(dnnops.shuffle, count, axis=axis), shuffled, [draw.data(*shape)])


@family
def quantize(draw):
    shape, draw.trains = draw.shape(), False
    axis, kind = draw.option(range(len(shape))), draw.option([torch.int8, torch.uint8])
    scale = 2.0 ** -draw.values(shape[axis], dtype=torch.float32).mul(4).abs()
    zero, limits = draw.values(shape[axis], dtype=kind), torch.iinfo(kind)

    def along(vector):
        return vector.double().view([-1 if place == axis else 1 for place in range(len(shape))])

    def quantized(x, scale, zero):
        return ((x / along(scale)).round().nan_to_num(0) + along(zero)).clamp(limits.min, limits.max)

    if draw.option([False, True]):
        return Problem(calling(dnnops.quantize, axis=axis), quantized, [draw.data(*shape), scale, zero])
    arrays = [draw.values(*shape, dtype=kind), scale, zero]
    return Problem(
        calling(dnnops.dequantize, axis=axis), lambda x, scale, zero: (x - along(zero)) * along(scale), arrays
    )


def _convolving(draw, channels, side, groups):
    weight, bias = (
        draw.values(channels, channels // groups, side, side) / (side * channels // groups),
        draw.values(channels),
    )
    return lambda module, put, x, first: module.conv2d(x, put(weight), put(bias), padding=side // 2, groups=groups)


@family
def network(draw):
    """A few layers under `compile`, which fuses them and shares their memory."""
    draw.dtype, draw.trains = draw.option([torch.float32, torch.float64]), False
    x = draw.values(*draw.image(2, [2, 2], 24))
    channels = x.shape[1]
    mean, variance = draw.values(channels), draw.values(channels).abs() + 1
    layers = [
        _convolving(draw, channels, 1, 1),
        _convolving(draw, channels, 3, 1),
        _convolving(draw, channels, 3, channels),
        lambda module, put, x, first: module.batch_norm(x, put(mean), put(variance)),
        lambda module, put, x, first: module.max_pool2d(x, 3, 1, 1),
        lambda module, put, x, first: module.softmax(x, 1),
        lambda module, put, x, first: module.hardswish(x),
        lambda module, put, x, first: module.relu(x + first),
    ]
    chosen = [draw.option(layers) for _ in range(4)]

    def run(module, put, x):
        return functools.reduce(lambda y, layer: layer(module, put, y, x), chosen, x)

    def ours(x):
        return dnnops.compile(functools.partial(run, F, lambda constant: constant.to(x.device)))(x)

    return Problem(ours, functools.partial(run, TF, torch.Tensor.double), [x], scale=4, is_one_call=False)
