import collections
import os
import tempfile

import pytest
import torch

from dnnops.cpu.backend import CpuBackend
from tests import places

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")


def pytest_configure(config):
    if "DNNOPS_CACHE_DIR" not in os.environ:  # xdist's workers inherit the controller's
        directory = tempfile.TemporaryDirectory()
        os.environ["DNNOPS_CACHE_DIR"] = directory.name
        config.add_cleanup(directory.cleanup)
    torch.set_num_threads(1)


@pytest.fixture(autouse=True)
def no_standby_kernels(monkeypatch):
    """Only the kernels that run are compiled. Tests that start a process of their own compile the standby ones too."""
    monkeypatch.setattr(CpuBackend, "precompile", lambda self, plan: None)


@pytest.fixture(params=places.NAMES)
def place(request, monkeypatch):
    """Each backend in turn: the CPU, the CUDA kernels on a simulator, and a real GPU if there is one."""
    with places.enter(request.param, monkeypatch) as entered:
        yield entered


@pytest.fixture
def tally(request):
    """tally(name, count) adds to a total that is printed at the end of the run."""
    return lambda name, count: request.node.user_properties.append((name, count))


def pytest_terminal_summary(terminalreporter):
    totals = collections.Counter()
    for report in terminalreporter.getreports("passed"):
        for name, count in report.user_properties:
            totals[name] += count
    for name, total in sorted(totals.items()):
        terminalreporter.write_line(f"{total} {name}")
