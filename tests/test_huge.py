"""Every family on more than 2**31 cells. They need 20 GB and some minutes, so they run only with DNNOPS_TEST_HUGE=1.

The batch is one sample repeated, except for its last, so PyTorch can give the whole answer from a batch of two.
"""

import os

import pytest
import torch
import torch.nn.functional as TF

import dnnops
import dnnops.functional as F
from tests.places import assert_matches

pytestmark = pytest.mark.skipif(not os.environ.get("DNNOPS_TEST_HUGE"), reason="needs DNNOPS_TEST_HUGE=1")
CELLS = 2**31 + 2**25
IMAGE, ROWS = (8, 64, 64), (64, 64)
CELL = torch.nn.LSTM(64, 8, batch_first=True).half().double().requires_grad_(False)


def weight(like, *shape):
    return (torch.arange(torch.Size(shape).numel()).view(shape) % 7 / 16 - 0.125).to(like)


def last(x):
    return x.movedim(-1, 1)


def either(F, ours, theirs):
    return theirs if F is TF else ours


# A sample's shape, and a function of the module and the batch.
CALLS = {
    "max pool": (IMAGE, lambda F, x: F.max_pool2d(x, 3, 1, 1)),
    "avg pool, channels last": (IMAGE[::-1], lambda F, x: F.avg_pool2d(last(x), 2)),
    "adaptive pool": (IMAGE, lambda F, x: F.adaptive_avg_pool2d(x, 5)),
    "lrn": (IMAGE, lambda F, x: F.local_response_norm(x, 3, 0.5)),
    "prelu": (IMAGE, lambda F, x: F.prelu(x, weight(x, 8))),
    "depthwise conv": (IMAGE, lambda F, x: F.conv2d(x, weight(x, 8, 1, 3, 3), padding=1, groups=8)),
    "conv": (IMAGE, lambda F, x: F.conv2d(x, weight(x, 8, 8, 3, 3), padding=1)),
    "conv, channels last": (IMAGE[::-1], lambda F, x: F.conv2d(last(x), weight(x, 8, 8, 2, 2), stride=2)),
    "conv transpose": (IMAGE, lambda F, x: F.conv_transpose2d(x, weight(x, 8, 2, 2, 2), stride=2)),
    "linear": (ROWS, lambda F, x: F.linear(x, weight(x, 64, 64), weight(x, 64))),
    "batched matmul": (ROWS, lambda F, x: either(F, dnnops.matmul, torch.matmul)(x, x)),
    "attention": ((1, *ROWS), lambda F, x: F.scaled_dot_product_attention(x, x, x, is_causal=True)),
    "lstm": (
        (4, 64),
        lambda F, x: either(F, lambda x: dnnops.lstm(x, dnnops.LSTMWeights.from_torch(CELL)), CELL)(x)[0],
    ),
    "softmax": (ROWS, lambda F, x: F.softmax(x, -1)),
    "softmax down columns": (ROWS, lambda F, x: F.log_softmax(x, 1)),
    "layer norm": (ROWS, lambda F, x: F.layer_norm(x, (64,), weight(x, 64))),
    "group norm": (IMAGE, lambda F, x: F.group_norm(x, 2, weight(x, 8))),
    "batch norm": (IMAGE, lambda F, x: F.batch_norm(x, weight(x, 8), weight(x, 8) + 1)),
    "sum": (ROWS, lambda F, x: either(F, lambda x, axis: dnnops.reduce(x, "sum", axis), torch.sum)(x, 1)),
    "resize": (IMAGE, lambda F, x: F.interpolate(x, (65, 63), mode="bilinear")),
    "gelu": (ROWS, lambda F, x: F.gelu(x)),
    "concat": (ROWS, lambda F, x: either(F, dnnops.concat, torch.cat)([x[:, :5], x[:, 7:]], 1)),
    "shuffle": (IMAGE, lambda F, x: F.channel_shuffle(x, 2)),
    "reorder": (IMAGE, lambda F, x: x if F is TF else dnnops.reorder(x, "nhwc")),
    "quantize": (ROWS, lambda F, x: (x * 4).round() if F is TF else dnnops.quantize(x, 0.25)),
}


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    return request.param


def huge_batch(shape, device):
    pair = torch.randint(-8, 9, (2, *shape), generator=torch.Generator().manual_seed(0)) / 8
    x = pair[0].to(device, torch.float16).expand(CELLS // pair[0].numel(), *shape).contiguous()
    x[-1] = pair[1]
    return x, pair.double()


def assert_repeats(y, expected):
    assert_matches(y[[0, -1]], expected, 2)
    for part in y[:-1].split(len(y) // 64):
        assert torch.equal(part, y[:1].expand_as(part))


@pytest.mark.parametrize("name", CALLS)
def test_forward(device, name):
    shape, function = CALLS[name]
    x, pair = huge_batch(shape, device)
    assert_repeats(function(F, x), function(TF, pair))


@pytest.mark.parametrize("name", ["avg pool, channels last", "conv, channels last", "softmax", "layer norm"])
def test_backward(device, name):
    shape, function = CALLS[name]
    x, pair = (part.requires_grad_() for part in huge_batch(shape, device))
    y, small = function(F, x), function(TF, pair)
    dy = weight(y, *y.shape[1:])
    (dx,), (expected,) = (torch.autograd.grad(a, b, dy.to(a).expand_as(a)) for a, b in [(y, x), (small, pair)])
    assert_repeats(dx, expected)


def test_one_row(device):
    x = torch.zeros(CELLS, dtype=torch.float16, device=device)
    x[-3:] = torch.tensor([1, 30, -2])
    assert [dnnops.reduce(x, name).item() for name in ("sum", "max", "min")] == [29, 30, -2]
    assert dnnops.softmax(x)[-3:].tolist() == [0, 1, 0]
    y, indices = dnnops.pool(x, 4, return_indices=True, data_format="W")
    assert (y[-1].item(), indices[-1].item()) == (30, CELLS - 2)
