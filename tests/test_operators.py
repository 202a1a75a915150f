"""One table of cases, over every backend, dtype, layout and candidate, against float64."""

import functools
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as TF

import dnnops
import dnnops.functional as F
from dnnops.kernels.formulas import ACTIVATIONS
from tests import oracles
from tests.places import assert_matches


class Case(NamedTuple):
    op: object
    oracle: object
    shapes: list  # of x, then of any weights
    args: tuple = ()
    kwargs: dict = {}  # noqa: RUF012


def torchlike(name, shapes, *args, **kwargs):
    def oracle(x, *rest, **options):
        rest = [part.to(x.dtype).double() if torch.is_tensor(part) else part for part in rest]
        return getattr(TF, name)(x.double(), *rest, **options)

    return Case(getattr(F, name), oracle, shapes, args, kwargs)


def native(name, shapes, *args, **kwargs):
    op = functools.partial(getattr(dnnops, name), data_format="NC" + "DHW"[5 - len(shapes[0]) :])
    return Case(op, getattr(oracles, name), shapes, args, kwargs)


def scale_shift(x, weight, bias):
    return x.double() * weight.to(x.dtype).double().view(-1, 1, 1) + bias.to(x.dtype).double().view(-1, 1, 1)


IMAGE, PHOTO, SIGNAL, VOLUME = (2, 20, 11, 24), (1, 3, 9, 37), (2, 12, 71), (1, 10, 5, 6, 9)
# These run in every dtype and layout.
CORE = {
    "max 3x3 s2": torchlike("max_pool2d", [IMAGE], 3, 2, 1),
    "avg 3x3 real cells": torchlike("avg_pool2d", [IMAGE], 3, 1, 1, count_include_pad=False),
    "lrn 5": torchlike("local_response_norm", [IMAGE], 5, alpha=2.0),
    "prelu": torchlike("prelu", [IMAGE, (20,)]),
    "conv 3x3": torchlike("conv2d", [IMAGE, (20, 1, 3, 3), (20,)], padding=1, groups=20),
}
OPTIONS = {
    "max indices, dilated, ceil": torchlike("max_pool2d", [IMAGE], (2, 3), 2, 1, (2, 1), True, True),
    "max large": torchlike("max_pool2d", [IMAGE], (7, 19), 1, (3, 9)),
    "max 1-D": torchlike("max_pool1d", [SIGNAL], 4, 3, 2),
    "max 3-D indices": torchlike("max_pool3d", [VOLUME], 2, 2, 1, return_indices=True),
    "max photo": torchlike("max_pool2d", [PHOTO], 2),
    "max only padding": native("pool", [(1, 12, 2)], 2, stride=1, dilation=3, padding=[(1, 5)], return_indices=True),
    "max long stride": torchlike("max_pool1d", [SIGNAL], 2, 11),
    "avg ceil": torchlike("avg_pool2d", [IMAGE], 3, 2, 1, ceil_mode=True),
    "avg override": torchlike("avg_pool2d", [PHOTO], 5, 2, divisor_override=7),
    "avg 3-D": torchlike("avg_pool3d", [VOLUME], 3, (1, 2, 1), 1),
    "avg same, dilated": native("pool", [PHOTO], (2, 3), mode="avg", stride=2, dilation=2, padding="same"),
    "adaptive avg": torchlike("adaptive_avg_pool2d", [IMAGE], (4, 7)),
    "adaptive max": torchlike("adaptive_max_pool3d", [VOLUME], (3, None, 4), True),
    "global avg": torchlike("adaptive_avg_pool2d", [IMAGE], 1),
    "global max": torchlike("adaptive_max_pool1d", [(2, 5, 700)], 1, True),
    "lrn even, any beta": torchlike("local_response_norm", [SIGNAL], 4, 1.5, 0.6, 2.0),
    "lrn onnx": native("lrn", [VOLUME], 2, alpha=1.0, beta=0.5, convention="onnx"),
    "lrn wide": native("lrn", [IMAGE], 45, alpha=3.0, beta=1),
    "lrn within": native("lrn", [IMAGE], 5, alpha=2.0, across="space"),
    "scale shift": Case(dnnops.depthwise, scale_shift, [PHOTO, (3,), (3,)]),
    "conv 5x5 s2": torchlike("conv2d", [IMAGE, (20, 1, 5, 5)], stride=2, padding=2, groups=20),
    "conv multiplier": torchlike("conv2d", [PHOTO, (6, 1, 2, 3), (6,)], dilation=(1, 2), padding="same", groups=3),
    "conv 1-D long": torchlike("conv1d", [SIGNAL, (12, 1, 21), (12,)], padding=10, groups=12),
    "conv 3-D gelu": native(
        "depthwise_conv", [VOLUME, (10, 1, 3, 2, 3), (10,)], padding="same_lower", activation="gelu"
    ),
}
DTYPES = [torch.float32, torch.float64, torch.float16, torch.bfloat16]
LAYOUTS = {"planar": "nc{}", "channels-last": "n{}c", "blocked": "nC{}8c"}


def inputs(case, dtype):
    generator = torch.Generator().manual_seed(0)
    x, *weights = (torch.randn(shape, generator=generator, dtype=torch.float64) for shape in case.shapes)
    return x.to(dtype), *(weight.to(dtype) for weight in weights)


def run(place, case, dtype, layout):
    x, *weights = inputs(case, dtype)
    expected = case.oracle(x, *weights, *case.args, **case.kwargs)
    laid_out = place.put(x, LAYOUTS.get(layout, layout).format("dhw"[5 - x.ndim :]))
    place.check(expected, case.op, laid_out, *map(place.put, weights), *case.args, **case.kwargs)


@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", CORE)
def test_every_dtype_and_layout(place, name, dtype, layout):
    run(place, CORE[name], dtype, layout)


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("layout", LAYOUTS)
@pytest.mark.parametrize("name", OPTIONS)
def test_options(place, name, layout):
    run(place, OPTIONS[name], torch.float32, layout)


@pytest.mark.parametrize("layout", ["yxfb", "byxf_af32", "b_fs_yx_fsv4", "fs_bs_yx_bsv4_fsv32", "nChw16c", "nwhc"])
@pytest.mark.parametrize("name", CORE)
def test_other_layouts(place, name, layout):
    run(place, CORE[name], torch.float32, layout)


@pytest.mark.parametrize("mode", ["max", "avg"])
@pytest.mark.parametrize("dtype", [torch.uint8, torch.int8, torch.uint16, torch.int16, torch.int32], ids=str)
def test_integer_pooling(place, dtype, mode):
    limits = torch.iinfo(dtype)
    x = torch.randint(limits.min, limits.max + 1, IMAGE, generator=torch.Generator().manual_seed(0)).to(dtype)
    options = {"mode": mode, "stride": 2, "padding": 1, "count_include_pad": False}
    place.check(oracles.pool(x, (2, 3), **options), dnnops.pool, place.put(x), (2, 3), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float64], ids=str)
@pytest.mark.parametrize("name", ACTIVATIONS)
def test_activations(place, name, dtype):
    x = torch.cat([torch.linspace(-12, 12, 193), torch.tensor([-1e4, -80, 1e-6, 80, 1e4, torch.nan])]).to(dtype)
    y = dnnops.depthwise_conv(place.put(x), place.put(torch.ones(1, 1, 1)), activation=name, data_format="W")
    assert_matches(y, oracles.activate(name, x.double()))


@pytest.mark.filterwarnings("ignore:Using padding='same'")
@pytest.mark.parametrize("name", CORE | OPTIONS)
def test_array_api_reference(name):
    check_reference((CORE | OPTIONS)[name])


def check_reference(case):
    import array_api_strict as xp

    tensors = inputs(case, torch.float64)
    arrays = [xp.asarray(tensor.numpy(), device=xp.Device("device1")) for tensor in tensors]
    result = case.op(*arrays, *case.args, **case.kwargs)
    parts = result if isinstance(result, tuple) else (result,)
    assert all(part.device == xp.Device("device1") for part in parts)
    results = tuple(torch.from_dlpack(part.to_device(xp.Device("CPU_DEVICE"))) for part in parts)
    assert_matches(results, case.oracle(*tensors, *case.args, **case.kwargs))
