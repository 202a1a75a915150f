"""Runs a call on one backend, through every candidate that its planner accepts."""

import contextlib
import functools
from dataclasses import replace

import numpy as np
import pytest
import torch

import dnnops
from dnnops import calls, running
from dnnops.inspection import capture
from dnnops.interop.numpy_arrays import NumpyArrays
from dnnops.interop.torch_tensors import TorchTensors
from dnnops.planner import store
from dnnops.planner.tensor import ALIGNMENT
from tests import guards

NAMES = ["cpu", "simulated", "cuda"]
# The error allowed beside values of order 1: a few roundings of the accumulator, or one of a half type.
TOLERANCES = {torch.float64: 1e-12, torch.float32: 1e-5, torch.float16: 1e-3, torch.bfloat16: 8e-3}


def flatten(result):
    return [leaf for part in result for leaf in flatten(part)] if isinstance(result, tuple) else [result]


def plain(array):
    if isinstance(array, dnnops.Blocked):
        unpacked = dnnops.reorder(array, "abcdef"[: array.ndim])
        assert array.buffer.count_nonzero() == unpacked.count_nonzero(), "a channel tail is not zero"
        array = unpacked
    return array.cpu()


def assert_matches(actual, expected, scale=1, message=""):
    """`actual` is a result or a tuple of them, and `expected` holds the true values in a wide type."""
    for got, wanted in zip(flatten(actual), flatten(expected), strict=True):
        if wanted.is_complex():
            got, wanted = torch.view_as_real(got), torch.view_as_real(wanted)
        got, tolerance = plain(got), TOLERANCES.get(got.dtype, 0) * scale
        torch.testing.assert_close(
            got.double(),
            wanted.double(),
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            msg=lambda text: f"{message}\n{text}",
        )


def assert_gradient_matches(actual, expected, scale, message=""):
    """A gradient is a sum of many terms, so its error is measured against its own typical size."""
    size = 2 ** max(expected.nan_to_num().square().mean().sqrt().log2().ceil().item(), 0)
    assert_matches(actual / size, expected / size, scale, message)


def every_plan(op, *args, **kwargs):
    """The checked call, its arrays, and a plan for each candidate."""
    operator, arrays, options = capture(op, *args, **kwargs)
    call = calls.Call(operator, arrays, options)
    return call, arrays, list(map(call.plan, call.plan().alternatives()))


class Place:
    def __init__(self, name):
        self.name, self.device = name, "cuda" if name == "cuda" else "cpu"

    def put(self, tensor, layout=None):
        tensor = tensor.to(self.device)
        return dnnops.reorder(tensor, layout) if layout else tensor

    @contextlib.contextmanager
    def placed(self, turn):
        """A function that places an input: as it is, or on the CPU against a guard page at each end in turn."""
        side = [None, *guards.SIDES][turn % 3] if self.name == "cpu" else None
        with pytest.MonkeyPatch.context() as patch:
            if side:
                guards.guard_allocations(patch, side)
            store.runners.clear()  # they hold their allocators
            yield functools.partial(guards.guarded_copy, side=side) if side else lambda array: array

    def placements(self):
        for turn in range(3 if self.name == "cpu" else 1):
            with self.placed(turn) as put:
                yield put

    def check(self, expected, op, *args, scale=1, **kwargs):
        """Compare the call with `expected`, forcing each candidate in turn."""
        call, arrays, plans = every_plan(op, *args, **kwargs)
        for plan in plans:
            for put in self.placements():
                assert_matches(running.runner(call, plan)(tuple(map(put, arrays))), expected, scale, plan)


def poisoned(allocator):
    """Results and scratch start as NaN, so that an element that is never written cannot pass by luck."""

    def poison(tensor):
        tensor.untyped_storage().fill_(0xFF)
        return tensor

    return lambda *arguments: lambda: poison(allocator(*arguments)())


def with_skew(describe):
    """CUDA kernels depend on an array's alignment, which is not recorded on the host."""
    return lambda library, array: replace(describe(library, array), skew=library.address(array) % ALIGNMENT)


@contextlib.contextmanager
def enter(name, monkeypatch):
    if name == "cuda" and not torch.cuda.is_available():
        pytest.skip("no GPU")
    if name == "simulated":
        from tests import simulator

        monkeypatch.setattr(calls, "backend_for", lambda device: simulator.BACKEND)
        for library in TorchTensors, NumpyArrays:
            monkeypatch.setattr(library, "describe", with_skew(library.describe))
    store.runners.clear()
    monkeypatch.setattr(running, "thread_scratch", lambda size: np.full(size, 0xFF, np.uint8))
    monkeypatch.setattr(TorchTensors, "allocator", poisoned(TorchTensors.allocator))
    yield Place(name)
    store.runners.clear()
