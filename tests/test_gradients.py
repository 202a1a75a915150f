"""Every gradient against PyTorch's in float64, and against finite differences."""

import functools

import pytest
import torch
import torch.nn.functional as TF

import dnnops
import dnnops.functional as F
from dnnops.kernels.formulas import ACTIVATIONS, BINARY_PARTIALS
from tests import oracles
from tests.places import assert_gradient_matches, assert_matches

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")
IMAGE, SIGNAL, VOLUME = (2, 12, 9, 10), (2, 6, 37), (2, 4, 4, 5, 6)


def same(name, shapes, *args, **kwargs):
    return *(lambda *arrays, side=side: getattr(side, name)(*arrays, *args, **kwargs) for side in (F, TF)), shapes


def both(function, *shapes):
    return functools.partial(function, F), functools.partial(function, TF), shapes


def attending(shapes, **options):
    return *(functools.partial(function, **options) for function in (dnnops.attention, oracles.attention)), shapes


def with_statistics(x, weight):
    return TF.layer_norm(x, x.shape[-1:], weight), x.mean(-1), x.var(-1, correction=0)


def hiding(function):
    return lambda q, k, v: function(
        q,
        k,
        v,
        torch.arange(k.shape[-2], device=k.device) % 3 > torch.arange(q.shape[-2], device=k.device)[:, None] % 3,
    )


SPATIAL = {
    "max pool": same("max_pool2d", [IMAGE], 3, 2, 1),
    "avg pool": same("avg_pool2d", [IMAGE], 3, 2, 1, ceil_mode=True, count_include_pad=False),
    "lrn": same("local_response_norm", [IMAGE], 4, 2.0),
    "prelu": same("prelu", [IMAGE, (12,)]),
    "depthwise conv": same("conv2d", [IMAGE, (12, 1, 3, 3), (12,)], padding=1, groups=12),
    "conv": same("conv2d", [IMAGE, (20, 12, 3, 3), (20,)], padding=1),
    "first conv": same("conv2d", [(2, 3, 9, 21), (20, 3, 3, 3)], stride=2, padding=1),
    "batch norm": both(lambda F, x, w, b: F.batch_norm(x, None, None, w, b, True), IMAGE, (12,), (12,)),
    "group norm": both(lambda F, x, w, b: F.group_norm(x, 3, w, b), IMAGE, (12,), (12,)),
    "bilinear": same("interpolate", [IMAGE], (13, 7), mode="bilinear"),
}
OTHERS = {
    "max pool 3-D, dilated": same("max_pool3d", [VOLUME], 2, 1, 1, (1, 2, 1)),
    "adaptive max": same("adaptive_max_pool1d", [SIGNAL], 5, True),
    "avg pool, padding counted": same("avg_pool1d", [SIGNAL], 6, 4, 3, True),
    "avg pool override": same("avg_pool3d", [VOLUME], 2, divisor_override=3),
    "global avg": same("adaptive_avg_pool2d", [IMAGE], 1),
    "lrn within": (
        functools.partial(dnnops.lrn, size=3, alpha=2.0, beta=0.6, across="space"),
        functools.partial(oracles.lrn, size=3, alpha=2.0, beta=0.6, across="space"),
        [IMAGE],
    ),
    "scale shift": (dnnops.depthwise, lambda x, w, b: x * w.view(-1, 1, 1) + b, [IMAGE, (12,), (1,)]),
    "depthwise, strided": same("conv2d", [IMAGE, (12, 1, 5, 2)], stride=(2, 3), padding=(2, 0), groups=12),
    "depthwise, long": same("conv1d", [SIGNAL, (6, 1, 11)], padding=12, dilation=2, groups=6),
    "depthwise multiplier": same("conv1d", [SIGNAL, (12, 1, 2)], groups=6),
    "conv, grouped and strided": same("conv2d", [IMAGE, (8, 6, 2, 3), (8,)], (2, 3), (1, 2), (2, 1), 2),
    "conv 1x1": same("conv2d", [(4, 8, 16, 20), (6, 8, 1, 1)]),
    "conv 3-D": same("conv3d", [VOLUME, (5, 4, 2, 3, 2)], padding="same"),
    "conv transpose": same("conv_transpose2d", [IMAGE, (12, 3, 3, 4), (6,)], 2, 1, (1, 0), 2),
    "conv with gelu": (
        functools.partial(dnnops.conv, activation="gelu"),
        lambda *a: TF.gelu(TF.conv2d(*a)),
        [IMAGE, (4, 12, 1, 2), (4,)],
    ),
    "linear": same("linear", [(3, 5, 20), (7, 20), (7,)]),
    "matmul, broadcast": (
        functools.partial(dnnops.matmul, transpose_a=True, activation="relu"),
        lambda a, b: (a.mT @ b).relu(),
        [(3, 1, 6, 5), (2, 6, 4)],
    ),
    "matmul of a vector": (dnnops.matmul, torch.matmul, [(6,), (2, 6, 4)]),
    "attention": attending([(1, 2, 150, 32), (1, 2, 140, 32), (1, 2, 140, 24)], causal=True),
    "attention, grouped and capped": attending(
        [(2, 4, 9, 5), (1, 2, 20, 5), (1, 2, 20, 5)], causal="bottom_right", soft_cap=1.5
    ),
    "attention, learned mask": attending([(2, 2, 9, 8), (2, 1, 20, 8), (2, 1, 20, 8), (2, 9, 20)]),
    "attention, causal with one mask for all rows": attending([(20, 8), (9, 8), (9, 8), (1, 9)], causal=True),
    "attention, boolean mask": (hiding(dnnops.attention), hiding(oracles.attention), [(20, 8), (30, 8), (30, 8)]),
    "layer norm": both(lambda F, x, w, b: F.layer_norm(x, (37,), w, b), SIGNAL, (37,), (37,)),
    "layer norm's statistics": (
        functools.partial(dnnops.layer_norm, return_stats=True),
        with_statistics,
        [SIGNAL, (37,)],
    ),
    "rms norm, long": both(lambda F, x, w: F.rms_norm(x, (20_000,), w, 1e-3), (2, 20_000), (20_000,)),
    "given statistics": (
        lambda x, m, v, w: F.batch_norm(x, m, dnnops.eltwise(v, "exp"), w),
        lambda x, m, v, w: ((x.mT - m) / (v.exp() + 1e-5).sqrt() * w).mT,
        [SIGNAL, (6,), (6,), (6,)],
    ),
    "softmax": same("softmax", [SIGNAL], 1),
    "log softmax": same("log_softmax", [SIGNAL], -1),
    "nearest": same("interpolate", [VOLUME], (9, 3, 6)),
    "bicubic, antialiased": same("interpolate", [IMAGE], (4, 23), mode="bicubic", antialias=True),
    "shuffle": same("channel_shuffle", [IMAGE], 3),
    "sum": (lambda *a: dnnops.sum(a, [2, -1]), lambda a, b: 2 * a - b, [SIGNAL, SIGNAL]),
    "concat": (lambda *a: dnnops.concat(a, 1), lambda *a: torch.cat(a, 1), [SIGNAL, (2, 1, 37)]),
    "reorder": (lambda x: dnnops.reorder(x, "nhwc"), torch.clone, [IMAGE]),
    **{
        name: (functools.partial(dnnops.reduce, algorithm=name, axis=1, p=3, eps=0.5), theirs, [SIGNAL])
        for name, theirs in {
            "mean": lambda x: x.mean(1),
            "min": lambda x: x.amin(1),
            "mul": lambda x: x.prod(1),
            "logsumexp": lambda x: x.logsumexp(1),
            "norm_lp_sum": lambda x: (x.abs().pow(3).sum(1) + 0.5) ** (1 / 3),
            "norm_lp_power_p_max": lambda x: x.abs().pow(3).sum(1).clamp(0.5),
        }.items()
    },
}
CASES = SPATIAL | OTHERS


def random_like(shapes, dtype, seed=0):
    generator = torch.Generator().manual_seed(seed)
    return [torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype) for shape in shapes]


def floats_of(result):
    parts = [leaf for part in result for leaf in floats_of(part)] if isinstance(result, tuple) else [result]
    return [part for part in parts if part.is_floating_point()]


def gradients(function, arrays, dtype):
    arrays = [array.detach().requires_grad_() for array in arrays]
    results = floats_of(function(*arrays))
    cotangents = [
        part.to(y) for part, y in zip(random_like([y.shape for y in results], dtype, 1), results, strict=True)
    ]
    return torch.autograd.grad(results, arrays, cotangents)


def check(place, ours, theirs, arrays, scale=2):
    expected = gradients(theirs, [array.double() for array in arrays], arrays[0].dtype)
    for put in place.placements():
        found = gradients(ours, [put(place.put(array)) for array in arrays], arrays[0].dtype)
        for got, wanted, array in zip(found, expected, arrays, strict=True):
            assert got.dtype == array.dtype
            assert_gradient_matches(got, wanted, scale)


@pytest.mark.parametrize("name", CASES)
def test_against_pytorch(place, name):
    ours, theirs, shapes = CASES[name]
    check(place, ours, theirs, random_like(shapes, torch.float32))


@pytest.mark.parametrize(
    ("name", "dtype"), [*((name, torch.float16) for name in (*SPATIAL, "attention")), ("conv", torch.float32)], ids=str
)
def test_channels_last_and_half_precision(place, name, dtype):
    ours, theirs, shapes = CASES[name]
    x, *others = random_like(shapes, dtype)
    check(place, ours, theirs, [x.contiguous(memory_format=torch.channels_last), *others])


@pytest.mark.parametrize("name", CASES)
def test_against_finite_differences(name):
    ours, _, shapes = CASES[name]
    arrays = [array.requires_grad_() for array in random_like(shapes, torch.float64)]
    assert torch.autograd.gradcheck(ours, arrays, fast_mode=True, atol=1e-7, rtol=1e-5)


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(place, name):
    x = torch.cat([torch.linspace(-9.01, 9.02, 50), torch.tensor([0, 1, 6, -60, 60.0])])
    x = x.abs() + 0.1 if name in ("log", "sqrt") else x.clamp(max=3) if name == "exp" else x
    check(place, functools.partial(dnnops.eltwise, algorithm=name), functools.partial(oracles.activate, name), [x])


BINARY = {
    "max": torch.maximum,
    "min": torch.minimum,
    "squared_difference": lambda a, b: (a - b) ** 2,
    "select": lambda a, b: torch.where(a > 0, a, b),
}


@pytest.mark.parametrize("name", BINARY_PARTIALS)
def test_binary_with_broadcasting_and_ties(place, name):
    def ours(a, b):
        return dnnops.binary(a, b, name, condition=dnnops.binary(a, 0, "gt") if name == "select" else None)

    a, b = (part.round() + 0.5 for part in random_like([(5, 1, 9), (4, 9)], torch.float32))
    check(place, ours, BINARY.get(name) or getattr(torch, name), [a, b])


@pytest.mark.parametrize("name", ["max pool", "min", "mul"])
def test_ties_and_zeros(place, name):
    ours, theirs, shapes = CASES[name]
    check(place, ours, theirs, [array.round() for array in random_like(shapes, torch.float32)])


def test_nothing_leaks_from_a_hidden_key(place):
    q, k, v = random_like([(6, 8)] * 3, torch.float32)
    mask, (expected, *_) = torch.arange(6) < 5, gradients(oracles.attention, [q.double(), k[:5], v[:5]], q.dtype)
    k[5] = v[5] = torch.nan
    dq, dk, dv = gradients(lambda *a: dnnops.attention(*a, place.put(mask)), list(map(place.put, (q, k, v))), q.dtype)
    assert_matches(dq, expected)
    assert not dk[5].any()
    assert not dv[5].any()


@pytest.mark.parametrize(
    ("options", "lengths", "dtype"),
    [
        ({}, None, torch.float32),
        ({"num_layers": 2, "bidirectional": True, "batch_first": True}, [5, 2, 4], torch.float32),
        ({"proj_size": 6, "bias": False}, [3, 5, 1], torch.float32),
        ({}, None, torch.float16),
    ],
    ids=["plain", "stacked", "projected", "half"],
)
def test_lstm(place, options, lengths, dtype):
    torch.manual_seed(0)
    net, first = torch.nn.LSTM(7, 20, **options).double(), options.get("batch_first", False)
    names, count = [name for name, _ in net.named_parameters()], net.num_layers * (1 + net.bidirectional)

    def ours(x, h, c, *parameters):
        weights = dnnops.LSTMWeights.from_torch(
            dict(zip(names, parameters, strict=True)), trainable=True, batch_first=first
        )
        return dnnops.lstm(x, weights, (h, c), lengths=lengths)

    def theirs(x, h, c, *parameters):
        packed = torch.nn.utils.rnn.pack_padded_sequence(x, lengths or [5] * 3, first, enforce_sorted=False)
        y, state = torch.func.functional_call(net, dict(zip(names, parameters, strict=True)), (packed, (h, c)))
        return torch.nn.utils.rnn.pad_packed_sequence(y, first)[0], state

    x, *state = random_like([(3, 5, 7) if first else (5, 3, 7), (count, 3, net.proj_size or 20), (count, 3, 20)], dtype)
    if lengths:
        x.movedim(int(first), 0)[lengths[1 if first else 0] :, 1 if first else 0] = torch.nan
    check(place, ours, theirs, [x, *state, *(parameter.to(dtype) for parameter in net.parameters())], scale=4)


@pytest.mark.parametrize("gates", [3, 4])
def test_every_lstm_option_against_finite_differences(place, gates):
    def function(x, w_ih, w_hh, bias, peephole, layer_norm, projection, projection_bias):
        arrays = {"peephole": peephole, "layer_norm": layer_norm if gates == 4 else None, "projection": projection}
        options = {"cell_clip": 0.8, "proj_clip": 0.9, "gate_clip": 1.5, "reverse": gates == 3, "activation": "elu"}
        weights = dnnops.LSTMWeights(
            w_ih, w_hh, bias, **arrays, projection_bias=projection_bias, trainable=True, **options
        )
        y, state = dnnops.lstm(x, weights, lengths=[4, 2])
        return y, *state

    shapes = [(4, 2, 3), (gates * 5, 3), (gates * 5, 2), (gates * 5,), (gates - 1, 5), (gates, 5), (2, 5), (2,)]
    arrays = [place.put(array * 0.7).requires_grad_() for array in random_like(shapes, torch.float64)]
    assert torch.autograd.gradcheck(function, arrays, fast_mode=True, atol=1e-7, rtol=1e-5)
