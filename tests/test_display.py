"""What a person sees: plans as HTML, reprs, profiles, the progress line and `python -m dnnops`."""

import io
import os
import re
import subprocess
import sys
import threading
import uuid
from html.parser import HTMLParser
from pathlib import Path

import numpy as np
import pytest
import torch

import dnnops
from dnnops import profiling
from dnnops.kernels import cache, progress
from dnnops.planner.verdicts import Stage, Verdict

ROOT = Path(__file__).resolve().parent.parent
MARKUP = '<script>alert("&amp;")</script>'
X = np.random.default_rng(0).standard_normal((2, 8, 12, 12), "float32")


class Page(HTMLParser):
    """The elements and text of some HTML, whose tags must nest properly."""

    def __init__(self, shown):
        super().__init__()
        self.elements, self.texts, self.open = [], [], []
        self.feed(shown._repr_html_())
        assert not self.open

    def handle_starttag(self, tag, attributes):
        self.elements.append((tag, dict(attributes)))
        if tag != "br":
            self.open.append(tag)

    def handle_endtag(self, tag):
        assert self.open.pop() == tag

    def handle_data(self, text):
        self.texts.append(text)

    def all(self, tag):
        return [attributes for name, attributes in self.elements if name == tag]


def residual(x):
    x = dnnops.pool(x, 2)
    return dnnops.binary(dnnops.pool(x, 3, stride=1, padding=1), x, "add")


def drawn(*sources):
    plan = dnnops.explain(dnnops.pool, X, 2)
    plan.stages = [Stage(f"stage {n} " * (3 * n + 1), "result", "nchw", read) for n, read in enumerate(sources)]
    return Page(plan)


def test_plan_lists_every_candidate():
    plan = dnnops.explain(dnnops.pool, X, 3)
    page = Page(plan)
    text = "".join(page.texts)
    assert plan.subject in text and plan.summary in text and not page.all("svg")
    assert len(plan.verdicts) > 1
    for verdict in plan.verdicts:
        assert f"{'✓' if verdict.chosen else '✗'} {verdict.name}: {verdict.outcome}" in text


def test_compiled_plan_draws_its_stages_and_edges():
    plan = dnnops.explain(dnnops.compile(residual), X)
    page = Page(plan)
    assert len(page.all("rect")) == len(plan.stages) > 1
    assert len(page.all("path")) == sum(len(set(stage.sources)) for stage in plan.stages)
    assert all(stage.result in page.texts for stage in plan.stages)


def test_boxes_fit_the_drawing_and_do_not_overlap():
    page = drawn((), (0,), (0,), (), (1, 2, 3), (0, 4))
    _, _, width, height = map(int, page.all("svg")[0]["viewbox"].split())
    bottom = 0
    for box in page.all("rect"):
        assert int(box["y"]) > bottom and 0 < int(box["x"]) < width - int(box["width"])
        bottom = int(box["y"]) + int(box["height"])
    assert bottom < height


@pytest.mark.parametrize(
    ("sources", "count"),
    [([(), (0,), (0, 1), (2,), (2, 3)], 1), ([(), (0,), (0,), (1,)], 2)],
    ids=["residuals in a row", "crossing branches"],
)
def test_skipping_edges_keep_to_lanes_beside_the_boxes(sources, count):
    page = drawn(*sources)
    lanes = {int(x) for path in page.all("path") for x in re.findall(r"H(-?\d+)V", path["d"])}
    assert len(lanes) == count
    assert all(0 < x < int(page.all("rect")[0]["x"]) for x in lanes)


def test_markup_in_a_function_name_stays_text():
    def function(x):
        return dnnops.softmax(x)

    function.__name__ = MARKUP
    compiled = dnnops.compile(function)
    with dnnops.profile() as calls:
        compiled(X)
    for page in Page(dnnops.explain(compiled, X)), Page(calls):
        assert f"compiled {MARKUP}" in page.texts and not page.all("script")


def test_markup_in_stages_and_verdicts_stays_text():
    plan = dnnops.explain(dnnops.pool, X, 2)
    plan.stages = [Stage(MARKUP, MARKUP, MARKUP, ())]
    plan.verdicts = [Verdict(MARKUP, True, 1.0, "", (Verdict(MARKUP, False, None, MARKUP, ()),))]
    page = Page(plan)
    assert "".join(page.texts).count(MARKUP) == 5 and not page.all("script")


def test_blocked_repr_has_the_logical_shape():
    blocked = dnnops.Blocked(np.zeros((2, 1, 4, 5, 16), "float32"), "nChw16c", (2, 3, 4, 5))
    assert repr(blocked) == "Blocked(nChw16c, shape=(2, 3, 4, 5), dtype=float32)"


def test_profile_lists_each_call():
    with dnnops.profile() as calls:
        y = dnnops.softmax(dnnops.pool(X, 2))
        dnnops.pool(X, 2)
    np.testing.assert_array_equal(y, dnnops.softmax(dnnops.pool(X, 2)))
    pool, softmax = dnnops.explain(dnnops.pool, X, 2), dnnops.explain(dnnops.softmax, y)
    assert [record[:2] for record in calls] == [(plan.subject, plan.main_kernel) for plan in (pool, softmax, pool)]
    for record, line in zip(calls, repr(calls).splitlines()[1:], strict=True):
        assert record.kernel and record.floor > 0 and 0 < record.microseconds < 1e5  # too short to hold a compilation
        assert record.share == record.floor / record.microseconds
        assert re.split(r"\s{2,}", line) == record.cells()


def test_profile_as_a_table():
    calls = profiling.Profile([profiling.Record("relu", "map rows", 8.0, 2.0)])
    assert Page(calls).texts == [*profiling.HEADER, "relu", "map rows", "8.0", "2.0", "25%"]
    assert repr(profiling.Profile()) == "  ".join(profiling.HEADER)


def test_profile_lists_a_compiled_function_as_one_call():
    compiled = dnnops.compile(residual)
    with dnnops.profile() as calls:
        results = [compiled(X), compiled(X)]
    assert [record.call for record in calls] == ["compiled residual"] * 2
    np.testing.assert_array_equal(results, [residual(X)] * 2)


def test_profile_takes_every_kind_of_argument():
    out, weights = np.empty_like(X), dnnops.LSTMWeights(np.ones((8, 3), "float32"), np.ones((8, 2), "float32"))
    with dnnops.profile() as calls:
        assert dnnops.softmax(X, out=out) is out
        assert dnnops.softmax(X[:0]).size == 0
        assert dnnops.softmax(torch.from_numpy(X).requires_grad_()).requires_grad
        assert dnnops.reorder(X, "nChw16c").shape == X.shape
        assert dnnops.lstm(np.ones((4, 1, 3), "float32"), weights)[0].shape == (4, 1, 2)
    assert len(calls) == 5 and calls[1].floor == 0


def test_profile_leaves_out_other_threads_and_ends_on_an_error():
    with pytest.raises(ValueError, match="mode"), dnnops.profile() as calls:
        thread = threading.Thread(target=dnnops.pool, args=(X, 2))
        thread.start()
        thread.join()
        dnnops.pool(X, 2, mode="median")
    dnnops.pool(X, 2)
    assert calls == []


class Terminal(io.StringIO):
    def isatty(self):
        return True


class Notebook(io.StringIO):
    __module__ = "ipykernel.iostream"


def build_kernels(monkeypatch, stream, patience=0):
    monkeypatch.setattr(sys, "stderr", stream)
    monkeypatch.setattr(progress, "PATIENCE", patience)
    with progress.watched():
        return [cache.fetch(uuid.uuid4().hex, lambda: b"code") for _ in range(2)]


@pytest.mark.parametrize("kind", [Terminal, Notebook])
def test_progress_counts_kernels_and_wipes_its_line(monkeypatch, kind):
    build_kernels(monkeypatch, stream := kind())
    _, first, second, wipe, rest = stream.getvalue().split("\r")
    assert "compiling kernel 1," in first and "compiling kernel 2," in second
    assert wipe == " " * len(second) and not rest


@pytest.mark.parametrize(("kind", "patience"), [(io.StringIO, 0), (Terminal, 60)], ids=["a log", "a short wait"])
def test_progress_is_quiet(monkeypatch, kind, patience):
    build_kernels(monkeypatch, stream := kind(), patience)
    assert stream.getvalue() == ""


@pytest.mark.parametrize("stream", [None, object(), io.StringIO(), Terminal()], ids=["none", "bare", "log", "terminal"])
def test_a_missing_or_closed_stderr_does_not_stop_compiling(monkeypatch, stream):
    if isinstance(stream, io.StringIO):
        stream.close()
    assert build_kernels(monkeypatch, stream) == [b"code"] * 2


def python(*arguments, cache_directory, stderr=subprocess.PIPE):
    environment = {**os.environ, "DNNOPS_CACHE_DIR": str(cache_directory)}
    command = [sys.executable, *arguments]
    return subprocess.run(command, cwd=ROOT, env=environment, stdout=subprocess.PIPE, stderr=stderr, check=True)


def test_an_operator_shows_progress_on_a_real_terminal_only(tmp_path):
    script = "import dnnops; dnnops.kernels.progress.PATIENCE = 0; dnnops.eltwise([1.0], 'relu')"
    assert python("-c", script, cache_directory=tmp_path / "piped").stderr == b""
    screen, terminal = os.openpty()
    with open(screen, "rb", buffering=0) as reader, open(terminal, "wb", buffering=0) as writer:
        python("-c", script, cache_directory=tmp_path / "shown", stderr=writer)
        writer.write(b"end")  # so that the read returns even if nothing was shown
        assert b"dnnops: compiling kernel 1," in reader.read(4096)


@pytest.mark.parametrize("files", [0, 1])
def test_the_module_reports_the_machine(tmp_path, files):
    directory = tmp_path / "cache"
    if files:
        directory.mkdir()
        (directory / "kernel").write_bytes(bytes(300_000))
    lines = python("-m", "dnnops", cache_directory=directory).stdout.decode().splitlines()
    report = dict(line.split(maxsplit=1) for line in lines)
    assert list(report) == ["dnnops", "cpu", "gpu", "toolchain", "cache", "tuning"]
    assert report["dnnops"].startswith(dnnops.__version__) and "-bit vectors" in report["cpu"]
    assert f"numpy {np.__version__}" in report["toolchain"]
    assert report["cache"] == f"{directory}: {files} files, {0.3 * files:.1f} MB"
