"""Attention, over every backend and candidate, against float64."""

import functools

import pytest
import torch
import torch.nn.functional as TF

import dnnops
import dnnops.functional as F
from dnnops import calls
from tests import oracles, simulator, test_products
from tests.places import assert_matches

# The shapes of the query, the key and the value; the mask's shape and type; and the options.
CASES = {
    "plain": [(2, 2, 70, 32), (2, 2, 150, 32), (2, 2, 150, 32), None, {}],
    "causal": [(1, 2, 200, 64), (1, 2, 200, 64), (1, 2, 200, 64), None, {"causal": True}],
    "grouped, after a cache": [(1, 6, 25, 16), (1, 2, 99, 16), (1, 2, 99, 16), None, {"causal": "bottom_right"}],
    "more queries than keys": [(50, 16), (9, 16), (9, 16), None, {"causal": "bottom_right", "scale": -0.3}],
    "boolean mask": [(2, 2, 20, 21), (1, 1, 110, 21), (1, 1, 110, 7), ((2, 1, 20, 110), torch.bool), {}],
    "capped, added mask": [(2, 40, 80), (2, 33, 80), (2, 33, 136), ((1, 33), torch.float32), {"soft_cap": 2.0}],
    "a mask that hides whole rows": [(30, 8), (20, 8), (20, 8), ((30, 1), torch.bool), {}],
    "decoding": [(2, 4, 1, 128), (2, 1, 700, 128), (2, 1, 700, 128), None, {}],
}


def inputs(name, dtype):
    *shapes, mask, options = CASES[name]
    generator = torch.Generator().manual_seed(0)
    arrays = [torch.randn(shape, generator=generator).to(dtype) for shape in shapes]
    if mask:
        values = torch.randn(mask[0], generator=generator)
        arrays.append(values > 0 if mask[1] is torch.bool else values.where(values > -1, -torch.inf))
    return arrays, options


@pytest.mark.parametrize(
    ("name", "dtype"),
    [
        *((name, dtype) for name in CASES for dtype in (torch.float32, torch.float16)),
        ("causal", torch.bfloat16),
        ("causal", torch.float64),
    ],
    ids=str,
)
def test_attention(place, name, dtype):
    arrays, options = inputs(name, dtype)
    place.check(
        oracles.attention(*arrays, **options), functools.partial(dnnops.attention, **options), *map(place.put, arrays)
    )


@pytest.mark.parametrize("name", CASES)
def test_array_api_reference(name):
    import array_api_strict as xp

    tensors, options = inputs(name, torch.float64)
    y = dnnops.attention(*(xp.asarray(tensor.numpy(), device=xp.Device("device1")) for tensor in tensors), **options)
    assert_matches(torch.from_dlpack(y.to_device(xp.Device("CPU_DEVICE"))), oracles.attention(*tensors, **options))


def test_the_drop_in_takes_heads_split_from_one_projection(place):
    q, k, v = torch.randn(3, 2, 70, 4, 32, generator=torch.Generator().manual_seed(0)).transpose(2, 3)
    arrays, options = (q, k[:, :2], v[:, :2]), {"is_causal": True, "enable_gqa": True}
    expected = TF.scaled_dot_product_attention(*(array.double() for array in arrays), **options)
    place.check(expected, F.scaled_dot_product_attention, *map(place.put, arrays), **options)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("name", ["causal", "boolean mask"])
def test_nothing_leaks_from_a_hidden_key_or_value(place, name, dtype):
    (q, k, v, *mask), options = inputs(name, dtype)
    expected, sees = (
        oracles.attention(q, k, v, *mask, **options),
        mask[0][..., 100] if mask else torch.arange(200) >= 100,
    )
    k[..., 100, :], v[..., 100, :2] = torch.nan, torch.tensor([torch.nan, torch.inf])
    expected = expected.where(~sees[..., None], torch.nan)
    place.check(expected, dnnops.attention, *map(place.put, (q, k, v, *mask)), **options)


def column(*values):
    return torch.tensor(values, dtype=torch.float32)[:, None]


@pytest.mark.parametrize(
    ("arrays", "options", "expected"),
    [
        ((column(0, 0), column(0, 0), column(1, 3), torch.tensor([[True, True], [False, False]])), {}, column(2, 0)),
        ((column(0), column(0, torch.nan), column(1, 3), torch.tensor([True, False])), {}, column(1)),
        ((column(0), column(0, 0, 0), column(1, 2, 6)), {"causal": True}, column(1)),
        ((column(0), column(0, 0, 0), column(1, 2, 6)), {"causal": "bottom_right"}, column(3)),
        ((column(0), column(0, 0), column(1, 3), torch.full((2,), torch.finfo().min)), {}, column(2)),
        ((column(0), column(), column()), {}, column(0)),
    ],
    ids=["all masked", "NaN masked", "top left", "bottom right", "lowest float", "no keys"],
)
def test_known_faults(place, arrays, options, expected):
    place.check(expected, dnnops.attention, *map(place.put, arrays), **options)


@pytest.mark.parametrize("place", ["simulated"], indirect=True)
@pytest.mark.parametrize("capability", [75, 80])
def test_older_gpus(place, monkeypatch, capability):
    backend = simulator.Simulator(
        simulator.H100._replace(capability=capability, shared_bytes=(64 if capability < 80 else 99) << 10)
    )
    monkeypatch.setattr(calls, "backend_for", lambda device: backend)
    test_attention(place, "causal", torch.float16)
    test_products.run(place, test_products.CORE["3x3"], torch.float16, "planar")
