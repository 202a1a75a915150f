"""Convolution and matmul, over every backend and candidate, against float64."""

import functools

import numpy as np
import pytest
import torch
import torch.nn.functional as TF

import dnnops
import dnnops.functional as F
from dnnops import Quantization, calls
from dnnops.inspection import capture
from tests import oracles, simulator
from tests.places import assert_matches
from tests.test_operators import LAYOUTS, Case, check_reference, torchlike

pytestmark = pytest.mark.filterwarnings("ignore:Using padding='same'")


def product(shapes, **options):
    def oracle(a, b, bias=0, transpose_a=False, transpose_b=False, activation="identity"):
        a, b = (t.double().mT if flip else t.double() for t, flip in ((a, transpose_a), (b, transpose_b)))
        return oracles.activate(activation, a @ b + bias)

    return Case(dnnops.matmul, oracle, shapes, (), options)


def fused(x, weight, bias, **options):
    return TF.gelu(TF.conv2d(TF.pad(x.double(), (0, 3, 2, 0)), weight.double().permute(3, 2, 0, 1), bias.double()))


IMAGE = (2, 16, 9, 11)
CORE = {
    "3x3": torchlike("conv2d", [IMAGE, (72, 16, 3, 3), (72,)], padding=1),
    "1x1": torchlike("conv2d", [(2, 24, 6, 8), (40, 24, 1, 1)]),
}
CONVOLUTIONS = {
    "stem": torchlike("conv2d", [(1, 3, 17, 40), (20, 3, 7, 7), (20,)], 2, 3),
    "strided 1x1": torchlike("conv2d", [IMAGE, (8, 16, 1, 1)], stride=2),
    "grouped, dilated": torchlike("conv2d", [IMAGE, (12, 4, 2, 3), (12,)], (1, 5), (0, 2), (3, 1), 4),
    "small groups": torchlike("conv2d", [(2, 32, 5, 27), (32, 4, 3, 3), (32,)], (1, 2), 1, 1, 8),
    "pairs, unpadded": torchlike("conv1d", [(2, 16, 15), (16, 2, 2)], dilation=3, groups=8),
    "every third pixel": torchlike("conv2d", [(2, 3, 7, 160), (13, 3, 2, 4), (13,)], (1, 3), (1, 2)),
    "1-D": torchlike("conv1d", [(3, 5, 70), (7, 5, 3), (7,)], padding="same"),
    "3-D": torchlike("conv3d", [(1, 6, 4, 5, 6), (10, 6, 2, 3, 3), (10,)], padding=(1, 0, 1)),
    "deep": torchlike("conv2d", [(1, 700, 3, 4), (66, 700, 2, 1), (66,)]),
    "mostly padding": torchlike("conv1d", [(2, 2, 3), (3, 2, 35), (3,)], padding=40),
    "fused": Case(
        dnnops.conv,
        fused,
        [IMAGE, (3, 3, 16, 5), (5,)],
        kwargs={"padding": [(2, 0), (0, 3)], "activation": "gelu", "weight_format": "HWIO"},
    ),
    "transposed": torchlike("conv_transpose2d", [IMAGE, (16, 6, 3, 4), (12,)], 2, 1, (1, 0), 2),
    "transposed depthwise": torchlike("conv_transpose2d", [IMAGE, (16, 1, 2, 4)], None, 3, (0, 1), (1, 2), 16),
    "transposed with gaps": torchlike("conv_transpose1d", [(2, 5, 9), (5, 4, 3), (4,)], 6, 2, 3, 1, 4),
}
MATRICES = {
    "plain": product([(37, 50), (50, 70), (70,)]),
    "transposed": product([(2, 50, 9), (2, 20, 50), (9, 1)], transpose_a=True, transpose_b=True, activation="relu"),
    "broadcast": product([(5, 1, 2, 4, 8), (6, 2, 8, 16)]),
    "shared by groups": product([(5, 1, 4, 8), (5, 6, 8, 16)]),
    "vector by matrices": product([(33,), (3, 33, 20)]),
    "matrix by vector": product([(20, 900), (900,), (20,)]),
    "two vectors": product([(33,), (33,)]),
    "linear": torchlike("linear", [(2, 3, 40), (24, 40), (24,)]),
}


def scaled_inputs(case, dtype):
    """The weights are scaled so that results are of order 1, as the tolerances assume."""
    generator = torch.Generator().manual_seed(0)
    wide = torch.complex128 if dtype.is_complex else torch.float64
    x, weight, *rest = (torch.randn(shape, generator=generator, dtype=wide) for shape in case.shapes)
    return [part.to(dtype) for part in (x, weight / weight.numel() ** 0.35, *rest)]


def run(place, case, dtype, layout=None):
    x, *weights = scaled_inputs(case, dtype)
    expected = case.oracle(x, *weights, *case.args, **case.kwargs)
    laid_out = place.put(x, layout and LAYOUTS[layout].format("dhw"[5 - x.ndim :]))
    place.check(expected, case.op, laid_out, *map(place.put, weights), *case.args, **case.kwargs)


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        *((torch.float32, layout) for layout in LAYOUTS),
        (torch.float64, "planar"),
        (torch.float16, "planar"),
        (torch.float16, "channels-last"),
        (torch.bfloat16, "channels-last"),
    ],
    ids=str,
)
@pytest.mark.parametrize("name", CORE)
def test_dtypes_and_layouts(place, name, dtype, layout):
    run(place, CORE[name], dtype, layout)


@pytest.mark.parametrize("layout", ["planar", "channels-last"])
@pytest.mark.parametrize("name", CONVOLUTIONS)
def test_convolution_options(place, name, layout):
    run(place, CONVOLUTIONS[name], torch.float32, layout)


@pytest.mark.parametrize("name", ["stem", "grouped, dilated", "deep", "transposed"])
def test_half_precision_options(place, name):
    run(place, CONVOLUTIONS[name], torch.float16, "channels-last")


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_a_bias_on_many_rows(place, dtype):
    """The GPU cuts them into bands, and a rest."""
    run(place, torchlike("linear", [(2100, 16), (12, 16), (12,)]), dtype)


@pytest.mark.parametrize("name", MATRICES)
def test_matmul(place, name):
    run(place, MATRICES[name], torch.float32)


def test_half_precision_matmul(place):
    run(place, MATRICES["plain"], torch.float16)


@pytest.mark.parametrize("name", CORE | CONVOLUTIONS | MATRICES)
def test_array_api_reference(name):
    check_reference((CORE | CONVOLUTIONS | MATRICES)[name])


@pytest.mark.parametrize(
    ("name", "shapes", "options"),
    [
        ("conv2d", [(2, 4, 6, 7), (6, 2, 2, 2), (6,)], {"padding": 1, "groups": 2}),
        ("conv_transpose1d", [(2, 1, 9), (1, 3, 2), (3,)], {"stride": 3}),
        ("linear", [(5, 6), (7, 6), (7,)], {}),
    ],
)
def test_complex(place, name, shapes, options):
    x, weight, bias = scaled_inputs(Case(None, None, shapes), torch.complex64)
    for given in (weight, weight.real.contiguous()):
        expected = getattr(TF, name)(*(part.to(torch.complex128) for part in (x, given, bias)), **options)
        place.check(expected, getattr(F, name), *map(place.put, (x, given, bias)), **options)


def test_lazy_conjugation_is_resolved_on_a_cached_plan():
    a = torch.randn(4, 4, dtype=torch.complex64)
    for b in (a, a.conj()):
        assert_matches(dnnops.matmul(a, b), a.to(torch.complex128) @ b.to(torch.complex128))


def random_bytes(shape, dtype, seed):
    limits = torch.iinfo(dtype)
    return torch.randint(limits.min, limits.max + 1, shape, generator=torch.Generator().manual_seed(seed)).to(dtype)


@pytest.mark.parametrize(
    ("x_type", "weight_type", "x_zero", "weight_zero"),
    [(torch.uint8, torch.int8, 0, 0), (torch.int8, torch.uint8, -7, torch.arange(120, 130))],
)
def test_integer_convolution_is_exact(place, x_type, weight_type, x_zero, weight_zero):
    x, weight, bias = (
        random_bytes((2, 14, 6, 7), x_type, 0),
        random_bytes((10, 7, 3, 2), weight_type, 1),
        torch.arange(10),
    )
    centred = weight.double() - torch.as_tensor(weight_zero).view(-1, 1, 1, 1)
    expected = TF.conv2d(x.double() - x_zero, centred, bias.double(), padding=1, groups=2)
    quantization = Quantization(x_zero, place.put(weight_zero) if torch.is_tensor(weight_zero) else weight_zero)
    arguments = (*map(place.put, (x, weight, bias)),)
    place.check(expected, dnnops.conv, *arguments, padding=1, groups=2, quantization=quantization)


def requantised_case():
    a, b = random_bytes((9, 40), torch.uint8, 0), random_bytes((40, 20), torch.int8, 1)
    scale, bias = 2.0 ** -torch.arange(6, 10).repeat(5), torch.arange(20.0)
    real = (((a.double() - 100) @ b.double()) * scale + bias).relu()
    return a, b, bias, scale, ((real / 2).round() + 3).clamp(0, 255)


def test_requantisation(place):
    *tensors, expected = requantised_case()
    a, b, bias, scale = map(place.put, tensors)
    quantization = Quantization(100, None, scale, 2, 3)
    place.check(expected, dnnops.matmul, a, b, bias, activation="relu", quantization=quantization)
    assert dnnops.matmul(a, b, quantization=Quantization(scale=1)).dtype == torch.float32


def test_integer_reference():
    import array_api_strict as xp

    *tensors, expected = requantised_case()
    a, b, bias, scale = (xp.asarray(tensor.numpy(), device=xp.Device("device1")) for tensor in tensors)
    y = dnnops.matmul(a, b, bias, activation="relu", quantization=Quantization(100, None, scale, 2, 3))
    assert_matches(torch.from_dlpack(y.to_device(xp.Device("CPU_DEVICE"))), expected)


@pytest.mark.parametrize("special", [torch.nan, torch.inf, 1e30])
def test_one_wild_cell_reaches_only_its_own_windows(place, special):
    x, weight, bias = scaled_inputs(CORE["3x3"], torch.float32)
    x[1, 3, 4, 5], weight[:, 3] = special, 0.25
    expected = TF.conv2d(x.double(), weight.double(), bias.double(), padding=1)
    place.check(expected, F.conv2d, *map(place.put, (x, weight, bias)), padding=1)


@pytest.mark.parametrize("place", ["cpu"], indirect=True)
@pytest.mark.parametrize("shape", [(2, 280, 9), (2, 280, 4, 5), (1, 140, 3, 4, 3)], ids=str)
@pytest.mark.parametrize("weights_last", [False, True])
def test_an_infinity_in_one_round_of_a_long_sum(place, shape, weights_last):
    rank = len(shape) - 2
    x, weight = scaled_inputs(Case(None, None, [shape, (140, shape[1] // 2, *[3] * rank)]), torch.float32)
    x[0, 66].view(-1)[5] = torch.inf
    if weights_last:
        weight = weight.movedim(1, -1).contiguous().movedim(-1, 1)
    expected = getattr(TF, f"conv{rank}d")(x.double(), weight.double(), padding=1, groups=2)
    place.check(expected, getattr(F, f"conv{rank}d"), x, weight, padding=1, groups=2)


@pytest.mark.parametrize(("padding", "expected"), [("same", [1, 10, 102, 20]), ("same_lower", [10, 102, 20, 200])])
def test_transposed_same_crops_the_right_end(place, padding, expected):
    x, weight = place.put(torch.tensor([1.0, 2])), place.put(torch.tensor([[[1.0, 10, 100]]]))
    place.check(torch.tensor(expected), dnnops.conv_transpose, x, weight, stride=2, padding=padding, data_format="W")


def test_empty_arrays(place):
    empty = functools.partial(torch.ones, device=place.device)
    assert dnnops.conv(empty(0, 3, 8, 8), empty(4, 3, 3, 3)).shape == (0, 4, 6, 6)
    assert_matches(dnnops.matmul(empty(2, 0), empty(0, 3), empty(3)), torch.ones(2, 3))


LARGE = {
    "padded half-precision image": lambda new: (
        F.conv2d,
        new(1, 3, 4000, 4000).half(),
        new(2, 3, 3, 3).half(),
        None,
        1,
        1,
    ),
    "large filters on one pixel": lambda new: (F.conv2d, new(1, 2048, 4, 4), new(2048, 2048, 3, 3)),
    "complex weights": lambda new: (F.linear, new(1, 4096).cfloat(), new(4096, 4096).cfloat()),
    "bytes": lambda new: (dnnops.conv, new(8, 1, 2000, 2000).char(), new(1, 1, 2, 2).byte()),
    "half-precision weights": lambda new: (F.linear, new(64, 8192).half(), new(8192, 8192).half()),
    "attention": lambda new: (dnnops.attention, *[new(4, 8, 8192, 61).half()] * 3),
}


@pytest.mark.parametrize("name", LARGE)
def test_scratch_stays_within_the_arrays_and_16_megabytes(place, name):
    call = dnnops.calls.Call(
        *dnnops.inspection.capture(*LARGE[name](functools.partial(torch.empty, device=place.device)))
    )
    allowed = sum(argument.tensor.nbytes for argument in call.arguments.values()) + call.outputs[0].nbytes + (16 << 20)
    assert call.plan().scratch_bytes <= allowed


def test_a_job_in_pieces_gives_the_same_result(place, monkeypatch):
    monkeypatch.setattr(dnnops.planner.plan, "SPARE_BYTES", 0)
    monkeypatch.setattr(dnnops.planner.plan.Plan, "scratch_limit", property(lambda plan: 3000, lambda plan, size: None))
    x, weight = random_bytes((2, 3, 30, 20), torch.int8, 0), random_bytes((4, 3, 3, 3), torch.int8, 1)
    call = functools.partial(dnnops.conv, place.put(x), place.put(weight), stride=2, padding=2)
    assert len(dnnops.explain(call).verdicts) > 10
    assert np.array_equal(call().cpu(), TF.conv2d(x.double(), weight.double(), None, 2, 2))


@pytest.mark.parametrize(("rows", "depth"), [(64, 100), (64, 512), (8192, 768)])
def test_cublas_never_gets_both_a_row_to_add_and_a_workspace(monkeypatch, rows, depth):
    monkeypatch.setattr(calls, "backend_for", lambda device: simulator.BACKEND)
    call = calls.Call(*capture(F.linear, torch.empty(rows, depth), torch.empty(1000, depth), torch.empty(1000)))
    product = call.plan(("cuBLAS",)).steps[-1].schedule
    assert product.addend
    assert product.addend == product.out or not product.workspace
