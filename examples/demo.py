"""Runs each operator on a photograph, and prints its plan and its time."""

import timeit

import numpy as np
from skimage import data

import dnnops


def show(title, op, *args, **kwargs):
    result = op(*args, **kwargs)  # the first call compiles the kernel, or loads it from the cache
    seconds = min(timeit.repeat(lambda: op(*args, **kwargs), number=10, repeat=5)) / 10
    y = result[0] if isinstance(result, tuple) else result
    print(f"\n{title}: {y.dtype}{list(y.shape)} from {y.min():.3g} to {y.max():.3g}, in {seconds * 1e6:.0f} us")
    print(dnnops.explain(op, *args, **kwargs))
    return y


photo = data.astronaut()  # NASA's portrait of Eileen Collins, as uint8 [height, width, 3]
small = show("Halve the photograph", dnnops.pool, photo, 2, mode="avg", data_format="HWC")
scale, shift = np.full(3, 2 / 255), np.full(3, -1)
x = show("Scale it to [-1, 1]", dnnops.depthwise, small.astype(np.float32), scale, shift, data_format="HWC")

sobel = np.outer([1, 2, 1], [-1, 0, 1])
filters = np.stack([sobel, sobel.T] * 3)[:, None]
edges = show("Find its edges", dnnops.depthwise_conv, x, filters, padding="same", activation="relu", data_format="HWC")
edges = show("Normalise across them", dnnops.lrn, edges, 5, alpha=1.0, data_format="HWC")

rng, rows = np.random.default_rng(0), edges.reshape(len(edges), -1)
weights = dnnops.LSTMWeights(rng.normal(0, 0.03, (4 * 128, rows.shape[1])), rng.normal(0, 0.1, (4 * 128, 128)))
show("Read its rows as a sequence, with an untrained LSTM", dnnops.lstm, rows, weights)
