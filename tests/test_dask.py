"""Dask arrays stay lazy, and their results never depend on the chunks."""

import random
import time

import numpy as np
import pytest

import dnnops
import dnnops.functional as F
from dnnops.graph import trees

da = pytest.importorskip("dask.array")
RNG = np.random.default_rng(0)


def normal(*shape):
    return RNG.normal(size=shape).astype(np.float32)


FILTERS, CELL = normal(6, 4, 3, 2), dnnops.LSTMWeights(normal(12, 14), normal(12, 3))
VECTOR, MATRIX = normal(4), normal(5, 14)
CALLS = {
    "max pool, ceil": lambda x: dnnops.pool(x, (5, 2), stride=(2, 3), padding=(2, 1), ceil_mode=True),
    "avg pool, ceil": lambda x: dnnops.pool(x, 3, mode="avg", stride=2, padding=1, dilation=(1, 2), ceil_mode=True),
    "avg pool, far padding": lambda x: dnnops.pool(x, 2, mode="avg", stride=4, padding=[(7, 9), (0, 5)]),
    "indices": lambda x: F.max_pool2d(x, 2, return_indices=True),
    "global pool": lambda x: dnnops.global_pool(x, mode="avg"),
    "lrn": lambda x: (dnnops.lrn(x, 2, alpha=1), dnnops.lrn(x, 5, alpha=1, across="space")),
    "conv": lambda x: dnnops.conv(x, FILTERS, stride=(2, 1), padding="same", dilation=(1, 3), activation="relu"),
    "depthwise": lambda x: (dnnops.depthwise_conv(x, FILTERS[:4, :1], VECTOR, padding=1), F.prelu(x, VECTOR)),
    "conv transpose": lambda x: F.conv_transpose2d(x, FILTERS[:4], None, (2, 3), (1, 0), (1, 0)),
    "resize": lambda x: tuple(
        dnnops.resize(x, (7, 31), mode=mode, antialias=mode == "linear") for mode in ("linear", "cubic", "nearest")
    ),
    "cells": lambda x: dnnops.sum([dnnops.binary(x, MATRIX[0], "mul"), F.gelu(x)]),
    "quantize": lambda x: dnnops.quantize(x, abs(VECTOR)),
    "movement": lambda x: (
        dnnops.concat([x, x], 2),
        dnnops.shuffle(x, 2),
        dnnops.gen_index(x, 3),
        dnnops.reorder(x, "nhwc"),
    ),
    "reductions": lambda x: tuple(
        dnnops.reduce(x, name, (0, 2)) for name in ("mean", "max", "logsumexp", "norm_lp_sum")
    ),
    "softmax": lambda x: dnnops.softmax(x, 2),
    "layer norm": lambda x: dnnops.layer_norm(x, MATRIX[0], return_stats=True),
    "group norm": lambda x: dnnops.group_norm(x, 2, VECTOR, return_stats=True),
    "batch norm": lambda x: (
        dnnops.batch_norm(x, VECTOR, abs(VECTOR)),
        dnnops.batch_norm(x, weight=VECTOR, training=True),
    ),
    "matmul": lambda x: (F.linear(x, MATRIX, MATRIX[:, 0]), dnnops.matmul(x, x[0], transpose_a=True)),
    "attention": lambda x: (
        dnnops.attention(x, x, x, x[0, 0, :, :13] > 0),
        dnnops.attention(x, x[:, :2], x[:, :2], causal=True),
    ),
    "lstm": lambda x: dnnops.lstm(x[0], CELL, lengths=[1, 2, 3, 4, 0, 4, 4, 1, 2, 3, 4, 4, 4]),
}


@pytest.mark.parametrize("name", CALLS)
def test_any_chunks_give_the_same_result(name):
    x, rng = np.random.default_rng(1).normal(size=(3, 4, 13, 14)).astype(np.float32), random.Random(name)
    expected = trees.flatten(CALLS[name](x))[0]
    for chunks in (-1, -1, 1, 5), [rng.randint(2, size) for size in x.shape]:
        lazy = trees.flatten(CALLS[name](da.from_array(x, tuple(chunks))))[0]
        for array, result, wanted in zip(lazy, da.compute(*lazy), expected, strict=True):
            assert (type(array), array.shape, array.dtype) == (da.Array, wanted.shape, wanted.dtype)
            np.testing.assert_allclose(result, wanted, rtol=2e-5, atol=2e-5)


def test_a_window_across_a_chunks_edge():
    assert dnnops.pool(da.from_array(np.arange(6.0), (4,)), 3, mode="avg").compute().tolist() == [1, 4]


def test_empty_chunks():
    x = da.from_array(np.arange(6.0), ((2, 0, 4),))
    assert dnnops.reduce(x, "max").compute() == 5
    assert dnnops.pool(x, 3).compute().tolist() == [2, 5]


def test_nothing_is_computed_early_and_blocks_stay_small():
    def explode(block):
        raise AssertionError("computed")

    x = da.zeros((10_000, 10_000), chunks=1000).map_blocks(explode, meta=np.empty((0, 0)))
    for y in dnnops.softmax(x), dnnops.pool(x, 5, stride=1), dnnops.reduce(x, "mean"), dnnops.resize(x, scale=0.5):
        assert np.prod(y.chunksize) <= 2 * 1000**2
    with pytest.raises(TypeError, match="in place"):
        F.relu(x, inplace=True)


def scene(block_id=None):
    return np.add.outer(*(np.arange(2000, dtype=np.float32) + 2000 * place for place in block_id))


def our_threads():
    import threading

    return [thread.name for thread in threading.enumerate() if thread.name.startswith("dnnops")]


def test_a_pyramid_on_a_cluster_that_loses_a_worker():
    """The scene is 1.9 GB, and the three workers have 0.5 GB each. Each level of its ramp is known exactly."""
    distributed = pytest.importorskip("distributed")
    level = da.map_blocks(scene, chunks=((2000,) * 11,) * 2, meta=np.empty((0, 0), np.float32))
    level = dnnops.pool(dnnops.pool(level, 3, stride=1, padding="same", mode="avg"), 2, mode="avg")
    for _ in range(3):
        level = dnnops.pool(level, 2, mode="avg")
    options = {
        "host": "127.0.0.1",
        "dashboard_address": None,
        "memory_limit": "500MB",
        "env": {"DNNOPS_NUM_THREADS": "4"},
    }
    with (
        distributed.LocalCluster(n_workers=3, threads_per_worker=1, **options) as cluster,
        cluster.get_client() as client,
    ):
        future = client.compute(level[1:-1, 1:-1])
        while len(client.who_has()) < 20 and not future.done():
            time.sleep(0.05)
        assert not future.done()
        client.sync(cluster.workers[0].close)
        result = future.result()
        assert not any(client.run(our_threads).values())
    centres = np.arange(1, 1374) * 16 + 7.5
    np.testing.assert_allclose(result, np.add.outer(centres, centres), rtol=1e-6)
