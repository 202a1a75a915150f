"""Softmax, the norms, reductions, resizing and element-wise operators, against PyTorch in float64."""

import pytest
import torch
import torch.nn.functional as TF

import dnnops
import dnnops.functional as F
from tests.places import assert_matches
from tests.test_operators import DTYPES, IMAGE, LAYOUTS, PHOTO, SIGNAL, VOLUME, Case, check_reference, run, torchlike


def reduction(algorithm, oracle, shape, axis, **options):
    return Case(dnnops.reduce, lambda x, *_, **__: oracle(x.double(), dim=axis), [shape], (algorithm, axis), options)


def positive(function):
    """Batch norm, with the third argument made into a variance."""
    return lambda x, mean, spread, *rest: function(x, mean, spread * spread + 0.5, *rest)


def wide(function):
    return lambda *arrays: function(*(array.double() for array in arrays))


def training(module):
    return lambda x, *affine: module.batch_norm(x, None, None, *affine, training=True)


CHANNELS = IMAGE[1:2]
CORE = {
    "softmax": torchlike("softmax", [IMAGE], -1),
    "layer norm": Case(
        lambda x, *rest: F.layer_norm(x, (11, 24), *rest),
        wide(lambda x, *rest: TF.layer_norm(x, (11, 24), *rest)),
        [IMAGE, (11, 24), (11, 24)],
    ),
    "group norm": Case(
        lambda x, *rest: F.group_norm(x, 4, *rest),
        wide(lambda x, *rest: TF.group_norm(x, 4, *rest)),
        [IMAGE, CHANNELS, CHANNELS],
    ),
    "bilinear": torchlike("interpolate", [IMAGE], (17, 40), mode="bilinear"),
}
OPTIONS = {
    "softmax over channels": torchlike("softmax", [PHOTO], 1),
    "log softmax": torchlike("log_softmax", [SIGNAL], 0),
    "rms norm": torchlike("rms_norm", [SIGNAL], (71,), eps=1e-3),
    "instance norm": torchlike("instance_norm", [VOLUME]),
    "batch norm, training": Case(training(F), wide(training(TF)), [IMAGE, CHANNELS, CHANNELS]),
    "batch norm": Case(positive(dnnops.batch_norm), wide(positive(TF.batch_norm)), [IMAGE, *[CHANNELS] * 4]),
    "sum of all": reduction("sum", torch.sum, PHOTO, None),
    "mean of scattered axes": reduction("mean", torch.mean, VOLUME, (1, 2, 4)),
    "max": reduction("max", torch.amax, IMAGE, (0, 2)),
    "min": reduction("min", torch.amin, SIGNAL, 2),
    "product": reduction("mul", torch.prod, VOLUME, 2),
    "logsumexp": reduction("logsumexp", torch.logsumexp, IMAGE, (1, 3)),
    "L2": reduction("norm_lp_sum", torch.linalg.vector_norm, SIGNAL, 1),
    "L3": reduction("norm_lp_max", lambda x, dim: x.norm(3, dim).clamp(min=30 ** (1 / 3)), SIGNAL, 1, p=3, eps=30),
    "L1 power": reduction("norm_lp_power_p_sum", lambda x, dim: x.abs().sum(dim) + 2, SIGNAL, 2, p=1, eps=2),
    "nearest": torchlike("interpolate", [PHOTO], scale_factor=(1.7, 0.6)),
    "nearest exact 3-D": torchlike("interpolate", [VOLUME], (7, 3, 20), mode="nearest-exact"),
    "linear, corners": torchlike("interpolate", [SIGNAL], 30, mode="linear", align_corners=True),
    "trilinear": torchlike("interpolate", [VOLUME], scale_factor=1.5, mode="trilinear"),
    "bicubic": torchlike("interpolate", [PHOTO], (20, 19), mode="bicubic"),
    "bicubic, antialiased": torchlike("interpolate", [PHOTO], (12, 5), mode="bicubic", antialias=True),
    "bilinear, antialiased": torchlike("interpolate", [IMAGE], scale_factor=0.4, mode="bilinear", antialias=True),
    "area": torchlike("interpolate", [IMAGE], (4, 7), mode="area"),
    "shuffle": torchlike("channel_shuffle", [IMAGE], 5),
    "concat": Case(lambda *xs: dnnops.concat(xs, 1), lambda *xs: torch.cat(xs, 1), [IMAGE, (2, 3, 11, 24), IMAGE]),
    "broadcast": Case(lambda a, b: dnnops.binary(a, b, "sub"), torch.sub, [IMAGE, (20, 1, 24)]),
    "prelu": Case(dnnops.prelu, lambda x, w: torch.where(x >= 0, x, x * w), [IMAGE, (11, 1)]),
    "sum": Case(
        lambda *xs: dnnops.sum(xs, range(11)), wide(lambda *xs: sum(n * x for n, x in enumerate(xs))), [PHOTO] * 11
    ),
    "gen_index": Case(
        lambda x: dnnops.gen_index(x, 1), lambda x: torch.arange(20).view(-1, 1, 1).expand(x.shape), [IMAGE]
    ),
}


@pytest.mark.parametrize("layout", ["planar", "channels-last"])
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CORE)
def test_every_dtype(place, name, dtype, layout):
    run(place, CORE[name], dtype, layout)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", OPTIONS)
def test_options(place, name, layout):
    run(place, OPTIONS[name], torch.float32, layout)


@pytest.mark.parametrize("name", CORE | OPTIONS)
def test_array_api_reference(name):
    check_reference((CORE | OPTIONS)[name])


def random(*shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@pytest.mark.parametrize(
    ("shape", "axis"), [((1, 150_001), 1), ((5003, 3), 0), ((700, 2), 1), ((1, 1), 0), ((3, 4099), 1)], ids=str
)
def test_long_and_short_rows(place, shape, axis):
    x = random(*shape) * 3 + 1000
    wide_x = x.double()
    place.check(wide_x.log_softmax(axis), dnnops.log_softmax, place.put(x), axis)
    place.check(wide_x.mean(axis), dnnops.reduce, place.put(x), "mean", axis, scale=0.1)
    variance, mean = torch.var_mean(wide_x, axis, correction=0, keepdim=True)
    expected = (wide_x - mean) / (variance + 1e-5).sqrt(), mean.squeeze(axis), variance.squeeze(axis)
    place.check(expected, dnnops.layer_norm, place.put(x), axis=axis, return_stats=True)


@pytest.mark.parametrize("place", ["cpu"], indirect=True)
@pytest.mark.parametrize(("length", "gap"), [(3, 0), (3, 2), (21, 0), (48, 1)])
def test_many_short_rows(place, length, gap):
    x, weight = random(2, 151, length + gap)[:, 1:, gap:], random(length)
    x[1, 70, 0] = torch.nan
    place.check(x.double().softmax(2), dnnops.softmax, x, 2)
    place.check(TF.rms_norm(x.double(), [length], weight.double(), 1e-6), F.rms_norm, x, [length], weight, 1e-6)


@pytest.mark.parametrize("length", [4, 36, 100, 127, 129, 380, 511, 1024])
def test_rows_of_each_size_class(place, length, monkeypatch):
    """A GPU thread holds its cells in a group for each bit of their count, and fetches a later block's rows."""
    monkeypatch.setattr("dnnops.gpu.reductions.AHEAD_BYTES", 4096)
    x = random(min(20_000 // length, 1200), length)
    place.check(x.double().softmax(1), dnnops.softmax, place.put(x), 1)


def test_a_sum_of_millions_stays_accurate():
    x = torch.full((30_000_001,), 0.1)
    assert_matches(dnnops.reduce(x, "sum"), x.double().sum(), scale=0.5)
    assert_matches(dnnops.softmax(x)[::100_000] * len(x), torch.ones(301), scale=0.5)


@pytest.mark.parametrize(
    "name",
    [
        "relu",
        "relu6",
        "leaky_relu",
        "elu",
        "gelu",
        "silu",
        "mish",
        "sigmoid",
        "tanh",
        "hardswish",
        "hardsigmoid",
        "hardtanh",
        "softplus",
    ],
)
def test_functional_activations(place, name):
    x = random(5, 67) * 9
    assert_matches(getattr(F, name)(place.put(x)), getattr(TF, name)(x.double()))


def test_in_place(place):
    x, expected = place.put(random(4, 3, 50))[:, ::2], TF.leaky_relu(random(4, 3, 50)[:, ::2], 0.3)
    assert F.leaky_relu(x, 0.3, True) is x
    assert_matches(x, expected)


@pytest.mark.parametrize("name", ["batch_norm", "instance_norm"])
def test_running_statistics(place, name):
    x, ours, theirs = (
        random(*IMAGE) + 2,
        [place.put(torch.ones(20)) for _ in range(2)],
        [torch.ones(20).double() for _ in range(2)],
    )
    y = getattr(F, name)(place.put(x), *ours, None, None, True, 0.3)
    assert_matches((y, *ours), (getattr(TF, name)(x.double(), *theirs, None, None, True, 0.3), *theirs))
    assert ours[0]._version == ours[1]._version > 0


BINARY = {"add": torch.add, "mul": torch.mul, "div": torch.div, "max": torch.maximum, "min": torch.minimum}
BINARY |= {name: getattr(torch, name) for name in ("ge", "gt", "le", "lt", "eq", "ne")}


@pytest.mark.parametrize("name", BINARY)
def test_binary(place, name):
    a, b = (random(3, 1, 37) * 2).round(), (random(5, 37) * 2).round()
    a[0, 0, :3] = torch.tensor([torch.nan, torch.inf, -torch.inf])
    assert_matches(dnnops.binary(place.put(a), place.put(b), name), BINARY[name](a.double(), b))
    assert_matches(dnnops.binary(2, place.put(a), name), BINARY[name](torch.tensor(2), a.double()))


def test_select_and_integer_arithmetic(place):
    a, b = (place.put(torch.tensor(values, dtype=torch.int8)) for values in ([100, -100, 5, 7, 0], [100, 100, 2, 2, 0]))
    assert dnnops.binary(a, b, "add").tolist() == [127, 0, 7, 9, 0]
    assert dnnops.binary(a, b, "div").tolist() == [1, -1, 2, 4, 0]
    assert dnnops.binary(a, 0.5, "mul").tolist() == [50, -50, 2.5, 3.5, 0]
    assert dnnops.binary(a, -1, "select", condition=dnnops.binary(a, b, "gt")).tolist() == [-1, -1, 5, 7, -1]
    assert dnnops.eltwise(a, "square").tolist() == [127, 127, 25, 49, 0]
    assert (dnnops.reduce(b, "sum").item(), dnnops.reduce(a, "min").item()) == (204, -100)


def test_numbers_and_int64(place):
    big = place.put(torch.tensor([-2, 2**62 + 1]))
    assert F.relu(big).tolist() == [0, 2**62 + 1] and F.hardtanh(big).tolist() == [-1, 1]
    assert dnnops.binary(big, big, "sub").tolist() == [0, 0] and dnnops.binary(big, 2, "add").tolist() == [0, 2**62 + 3]
    tenth = place.put(torch.tensor([0.1], dtype=torch.float16))
    assert dnnops.binary(tenth, 0.1, "eq").item()
    assert [dnnops.binary(tenth, zero, "div").item() for zero in (0.0, -0.0)] == [torch.inf, -torch.inf]


def test_conversions_round_and_saturate(place):
    x = place.put(torch.tensor([2.5, -3.5, 3e9, -torch.inf, torch.nan]))
    assert dnnops.reorder(x, dtype="int32").tolist() == [2, -4, 2**31 - 1, -(2**31), 0]
    assert dnnops.reorder(dnnops.reorder(x, dtype=torch.int64), dtype="uint8").tolist() == [2, 0, 255, 0, 0]
    image = random(*IMAGE)
    assert_matches(dnnops.reorder(place.put(image), "nhwc", dtype=torch.bfloat16), image.bfloat16(), scale=0)


@pytest.mark.parametrize("mode", ["bilinear", "bicubic"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.uint16, torch.int16], ids=str)
def test_integer_images(place, dtype, mode):
    low, high = torch.iinfo(dtype).min, torch.iinfo(dtype).max
    x = (random(*PHOTO) * high).clamp(low, high).to(dtype)
    exact = TF.interpolate(x.double(), (13, 30), mode=mode).clamp(low, high)
    y = F.interpolate(place.put(x, "nhwc"), (13, 30), mode=mode)
    assert y.dtype == dtype and (y.cpu().double() - exact).abs().max() <= 0.5 + 1e-6 * high


@pytest.mark.parametrize(("shape", "group"), [((), None), ((12,), None), ((2, 3, 71), 5)], ids=str)
def test_quantisation(place, shape, group):
    x, scale, zero = random(*SIGNAL), random(*shape).abs() / 50 + 0.01, (random(*shape) * 9 + 128).to(torch.uint8)
    each = [t.repeat_interleave(group, 1)[:, :12] if group else t.view(-1, 1) for t in (scale, zero)]
    expected = ((x / each[0]).round() + each[1]).clamp(0, 255)
    parameters = place.put(scale), place.put(zero)
    q = dnnops.quantize(place.put(x), *parameters, group_size=group)
    assert q.dtype == torch.uint8 and torch.equal(q.cpu().float(), expected)
    assert_matches(dnnops.dequantize(q, *parameters, group_size=group), (expected - each[1]) * each[0])


def test_nothing_to_do_runs_no_kernel():
    x = torch.empty(0, 3, 4, 4)
    for op, *args in [
        (dnnops.eltwise, "exp"),
        (dnnops.softmax,),
        (dnnops.group_norm, 3),
        (dnnops.resize, 8),
        (dnnops.shuffle, 3),
    ]:
        assert not dnnops.explain(op, x, *args).steps and len(op(x, *args)) == 0
    assert [dnnops.reduce(x, name).item() for name in ("sum", "mul", "logsumexp")] == [0, 1, -torch.inf]
