"""Layout names put each element where oneDNN and clDNN do."""

import itertools
import math

import numpy as np
import pytest
import torch

import dnnops

SHAPE = B, F, Y, X = 5, 35, 2, 3


def blocks(size, block):
    return math.ceil(size / block)


OFFSETS = {
    "bfyx": lambda b, f, y, x: ((b * F + f) * Y + y) * X + x,
    "byxf": lambda b, f, y, x: ((b * Y + y) * X + x) * F + f,
    "yxfb": lambda b, f, y, x: ((y * X + x) * F + f) * B + b,
    "byxf_af32": lambda b, f, y, x: ((b * Y + y) * X + x) * 32 * blocks(F, 32) + f,
    "b_fs_yx_fsv4": lambda b, f, y, x: (((b * blocks(F, 4) + f // 4) * Y + y) * X + x) * 4 + f % 4,
    "fs_bs_yx_bsv4_fsv32": lambda b, f, y, x: (
        (((f // 32 * blocks(B, 4) + b // 4) * Y + y) * X + x) * 128 + b % 4 * 32 + f % 32
    ),
    "nChw16c": lambda b, f, y, x: (((b * blocks(F, 16) + f // 16) * Y + y) * X + x) * 16 + f % 16,
    "ABcd16b16a": lambda b, f, y, x: (
        (((b // 16 * blocks(F, 16) + f // 16) * Y + y) * X + x) * 256 + f % 16 * 16 + b % 16
    ),
    "OIhw2i4o2i": lambda b, f, y, x: (
        (((b // 4 * blocks(F, 4) + f // 4) * Y + y) * X + x) * 16 + f // 2 % 2 * 8 + b % 4 * 2 + f % 2
    ),
}


@pytest.mark.parametrize("layout", OFFSETS)
def test_offsets_tails_and_round_trip(place, layout):
    x = torch.arange(1.0, 1 + math.prod(SHAPE)).view(SHAPE)
    result = place.put(x, layout)
    buffer = result.buffer if isinstance(result, dnnops.Blocked) else result
    expected = torch.zeros(buffer.numel())
    expected[[OFFSETS[layout](*index) for index in itertools.product(*map(range, SHAPE))]] = x.flatten()
    assert result.shape == SHAPE
    assert torch.equal(buffer.as_strided([buffer.numel()], [1]).cpu(), expected)
    assert torch.equal(dnnops.reorder(dnnops.reorder(result, "nChw8c"), "nchw").cpu(), x)


def test_data_format_names_the_axes_of_plain_arrays():
    x = np.random.default_rng(0).random((2, 4, 5, 3))
    blocked = dnnops.reorder(x, "nChw8c", data_format="NHWC")
    assert (blocked.shape, blocked.layout) == ((2, 3, 4, 5), "nChw8c")
    np.testing.assert_array_equal(dnnops.reorder(blocked, "nhwc", data_format="NHWC"), x)


@pytest.mark.parametrize(
    ("data_format", "shape"), [("NHWC", (2, 6, 8, 3)), ("HWC", (6, 8, 3)), ("HW", (6, 8)), ("HCW", (6, 3, 8))]
)
def test_data_formats_pool_the_named_axes(data_format, shape):
    x = np.random.default_rng(0).random(shape)
    expected = x
    for axis in map(data_format.index, "HW"):
        expected = np.maximum(*(expected.take(range(first, shape[axis], 2), axis) for first in (0, 1)))
    np.testing.assert_array_equal(dnnops.pool(x, 2, data_format=data_format), expected)


def test_keras_weight_formats():
    rng = np.random.default_rng(0)
    x, weight = rng.random((2, 7, 8, 3)), rng.random((2, 3, 3, 4))
    expected = dnnops.depthwise_conv(x, weight.transpose(2, 3, 0, 1).reshape(12, 1, 2, 3), data_format="NHWC")
    for name, given in (("HWIM", weight), ("HWIO", weight.reshape(2, 3, 1, 12))):
        np.testing.assert_array_equal(dnnops.depthwise_conv(x, given, data_format="NHWC", weight_format=name), expected)
