"""Plans: what they show, what they cost in memory, how they are cached, and measured tuning."""

import numpy as np
import pytest
import torch

import dnnops
import dnnops.functional as F
from dnnops import calls, settings, tuning
from dnnops.cpu.backend import CpuBackend
from dnnops.kernels.signature import Signature
from dnnops.planner import store
from tests import simulator

X = np.random.default_rng(0).random((2, 24, 20, 20), np.float32)


def test_explain_shows_the_choice_the_rivals_and_the_reorders(monkeypatch):
    monkeypatch.setattr(CpuBackend, "bind", None)  # it must run nothing
    text = str(dnnops.explain(dnnops.pool, X, 5, padding=1))
    assert "chosen   run in nchw" in text and "rejected run in nhwc" in text
    assert "declined scan whole planes: the window is padded or dilated" in text
    dense, strided = (dnnops.explain(F.max_pool2d, x, 3) for x in (X[..., :10].copy(), X[..., ::2]))
    assert "reorder" in str(strided) and strided.cost > dense.cost and dense.scratch_bytes == 0


def test_the_plan_cache_is_bounded(monkeypatch):
    monkeypatch.setattr(store, "CAPACITY", 8)
    store.runners.clear()
    for width in range(2, 20):
        dnnops.pool(X[0, 0, :2].ravel()[:width], 2)
    assert 0 < len(store.runners) <= 8


def uninitialised(*shape, last=False, dtype=torch.float32):
    return torch.empty(shape, dtype=dtype, memory_format=torch.channels_last if last else torch.contiguous_format)


def cell(hidden, **options):
    return dnnops.LSTMWeights.from_torch(torch.nn.LSTM(24, hidden, **options), trainable=False)


@pytest.fixture(params=["cpu", "simulated"])
def planning(request, monkeypatch):
    if request.param == "simulated":
        monkeypatch.setattr(calls, "backend_for", lambda device: simulator.BACKEND)


def variants(steps):
    return {Signature(step).key for step in steps if step.arguments}


@pytest.mark.parametrize("last", [False, True])
@pytest.mark.parametrize(
    "call",
    [
        lambda x: (F.max_pool2d, x, 3, 2, 1),
        lambda x: (F.avg_pool2d, x, 7, 1, 3),
        lambda x: (F.adaptive_avg_pool2d, x, 1),
        lambda x: (F.local_response_norm, x, 5),
        lambda x: (F.prelu, x, uninitialised(24)),
        lambda x: (F.conv2d, x, uninitialised(24, 1, 3, 3), None, 1, 1, 1, 24),
    ],
    ids=["max", "large avg", "global", "lrn", "prelu", "conv"],
)
def test_a_new_size_needs_no_new_kernel(planning, call, last):
    shapes = [(1, 24, 32, 32), (5, 24, 7, 7), (2, 24, 301, 55), (64, 24, 14, 14), (1, 24, 1000, 1024), (3, 24, 4, 9)]
    plans = [dnnops.explain(*call(uninitialised(*shape, last=last))) for shape in shapes]
    for first in plans:
        assert all(variants(plan.steps) <= variants(first.steps + first.standby) for plan in plans)


@pytest.mark.parametrize("batch_first", [False, True])
@pytest.mark.parametrize("hidden", [40, 256, 700])
def test_a_new_sequence_size_needs_no_new_kernel(planning, hidden, batch_first):
    weights = cell(hidden, batch_first=batch_first)
    plans = [
        dnnops.explain(dnnops.lstm, uninitialised(*size, 24), weights)
        for size in [(1, 1), (9, 2), (500, 200), (2, 3000)]
    ]
    for first in plans:
        assert all(variants(plan.steps) <= variants(first.steps + first.standby) for plan in plans)


def test_scratch_stays_near_the_size_of_the_output(planning):
    image, slack = uninitialised(16, 32, 512, 512, last=True, dtype=torch.float16), 16 << 20
    assert dnnops.explain(F.avg_pool2d, image, 31, 1, 15).scratch_bytes <= image.nbytes + slack
    assert dnnops.explain(F.avg_pool2d, image, 32).scratch_bytes <= slack
    for frames, batch in [(4000, 64), (1, 50_000), (20, 3000)]:
        plan = dnnops.explain(
            dnnops.lstm, uninitialised(frames, batch, 24, dtype=torch.float16), cell(256, bidirectional=True)
        )
        assert plan.scratch_bytes <= frames * batch * 512 * 2 + slack


def test_tuning_stores_the_fastest_candidate(monkeypatch, tmp_path):
    monkeypatch.setenv("DNNOPS_CACHE_DIR", str(tmp_path))
    monkeypatch.setattr(settings, "_tuning", None)
    expected, measure, timed = dnnops.pool(X, 9, stride=10), tuning.time_candidates, []

    def rigged(call, arrays):
        timed.append(measure(call, arrays))
        return timed[0] | {("one pass an axis",): 0}

    monkeypatch.setattr(tuning, "time_candidates", rigged)
    for mode, count, chosen in [("cached", 0, False), ("on", 1, True), ("cached", 1, True), ("off", 1, False)]:
        dnnops.set_tuning(mode)
        np.testing.assert_array_equal(dnnops.pool(X, 9, stride=10), expected)
        assert len(timed) == count
        assert ("chosen   one pass an axis" in str(dnnops.explain(dnnops.pool, X, 9, stride=10))) == chosen
    assert len(timed[0]) > 1 and min(timed[0].values()) > 0
