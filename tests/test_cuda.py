"""dnnops beside other work on a GPU: streams, graphs, freed inputs, a full device and too little memory."""

import gc
import time

import pytest
import torch
import torch.nn.functional as TF

import dnnops
import dnnops.functional as F
from dnnops.planner import store

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
DELAY_CYCLES = 200_000_000  # a tenth of a second


def make_network(xp):
    """It has a plan's own tables, packed weights, scratch, cuBLAS, a persistent kernel and a replayed graph."""
    torch.manual_seed(0)
    weight, matrix = (xp.asarray(torch.randn(shape, device="cuda") / 9) for shape in [(8, 8, 3, 3), (40, 40)])
    cell = dnnops.LSTMWeights.from_torch(torch.nn.LSTM(40, 200), trainable=False)

    @dnnops.compile
    def tower(x):
        for _ in range(4):
            x = F.group_norm(F.conv2d(x, weight, padding=1), 2)
        return x

    def network(x):
        y = tower(F.interpolate(F.max_pool2d(x, 2), (40, 40), mode="bilinear"))
        return dnnops.lstm(F.softmax(dnnops.matmul(y, matrix), -1)[0], cell)[0]

    return network


def images():
    return torch.randn(2, 8, 50, 50, device="cuda")


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_side_stream_orders_producer_and_consumer_and_inputs_may_be_freed_at_once(library):
    xp, side, source = pytest.importorskip(library), torch.cuda.Stream(), images()
    network, junk = make_network(xp), []
    expected = torch.as_tensor(network(xp.asarray(source)) * 2).clone()
    torch.cuda.synchronize()
    with torch.cuda.stream(side), xp.cuda.Stream.from_external(side) if library == "cupy" else torch.no_grad():
        for is_warm in (False, False, False, True):  # the first turns fill this stream's memory pool
            torch.cuda._sleep(DELAY_CYCLES * is_warm)
            x = xp.asarray(source) * 1
            y = network(x)
            del x
            junk[:] = [xp.asarray(source) * torch.nan for _ in range(3)]
            y, junk[:] = y * 2, []
        assert not side.query(), "a call blocked the host"
    side.synchronize()
    assert torch.equal(torch.as_tensor(y), expected)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_a_captured_graph_outlives_the_plans(library):
    xp, x, side = pytest.importorskip(library), images(), torch.cuda.Stream()
    network, view = make_network(xp), xp.asarray(x)
    expected = torch.as_tensor(network(-view)).clone()
    torch.cuda.synchronize()
    if library == "torch":
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            y = network(view)
        replay = graph.replay
    else:
        with xp.cuda.Stream.from_external(side) as stream:
            network(view)  # fills this stream's memory pool
            stream.begin_capture()
            y = network(view)
            replay = stream.end_capture().launch
    store.clear()
    gc.collect()
    for size in range(41, 60):  # new tables would take the memory of any that were freed
        F.interpolate(x, (size, size), mode="bilinear")
    x.neg_(), torch.cuda.synchronize(), replay(), torch.cuda.synchronize()
    assert torch.equal(torch.as_tensor(y), expected)


def test_weights_may_be_dropped_while_their_call_is_queued():
    net, x = torch.nn.LSTM(40, 64).cuda().requires_grad_(False), torch.randn(9, 3, 40, device="cuda")
    cell = dnnops.LSTMWeights.from_torch(net)
    expected = dnnops.lstm(x, cell)[0]
    torch.cuda._sleep(DELAY_CYCLES)
    y = dnnops.lstm(x, cell)[0]
    del cell
    dnnops.lstm(x, dnnops.LSTMWeights.from_torch(torch.nn.LSTM(40, 64), trainable=False))
    assert torch.equal(y, expected)


@pytest.mark.parametrize(("hidden", "team"), [(128, "block"), (256, "cluster"), (1024, "grid")])
def test_persistent_lstms_finish_while_other_streams_fill_the_device(hidden, team):
    cell = dnnops.LSTMWeights.from_torch(torch.nn.LSTM(32, hidden), trainable=False)
    x, matrix = torch.randn(200, 4, 32, device="cuda"), torch.randn(4096, 4096, device="cuda")
    assert team in dnnops.explain(dnnops.lstm, x, cell).main_kernel
    expected, (busy, *streams), results = dnnops.lstm(x, cell)[0], [torch.cuda.Stream() for _ in range(4)], []
    torch.cuda.synchronize()
    for _ in range(30):
        with torch.cuda.stream(busy):
            (matrix @ matrix).softmax(0)
        for stream in streams:  # these compete with each other too
            with torch.cuda.stream(stream):
                results.append(dnnops.lstm(x, cell)[0])
    deadline = time.monotonic() + 60
    while not all(stream.query() for stream in streams):
        assert time.monotonic() < deadline, "deadlock"
    assert all(torch.equal(y, expected) for y in results)


@pytest.mark.parametrize("library", ["torch", "cupy"])
def test_running_out_of_memory_leaves_it_usable(library):
    xp, x = pytest.importorskip(library), images()
    with pytest.raises((MemoryError, torch.OutOfMemoryError)):
        dnnops.resize(xp.asarray(x), (200_000, 200_000))
    assert torch.equal(torch.as_tensor(dnnops.pool(xp.asarray(x), 2)), TF.max_pool2d(x, 2))


def test_an_lstm_that_spans_the_grid_can_be_compiled_and_captured():
    cell, x = dnnops.LSTMWeights.from_torch(torch.nn.LSTM(504, 504), trainable=False), torch.randn(75, 30, 504).cuda()
    assert "grid" in dnnops.explain(dnnops.lstm, x, cell).main_kernel
    expected, compiled = dnnops.lstm(x, cell)[0], dnnops.compile(lambda x: dnnops.lstm(x, cell)[0])
    assert all(torch.equal(compiled(x), expected) for _ in range(4))
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        y = dnnops.lstm(x, cell)[0]
    graph.replay()
    assert torch.equal(y, expected)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
@pytest.mark.parametrize("rows", [1, 64, 196, 12544, 50_001])
def test_long_sums_with_a_bias(rows, dtype):
    for depth, columns in (512, 1000), (576, 96), (832, 32), (3072, 768), (72, 1133), (520, 10):
        shapes = (rows, depth), (columns, depth), (columns,)
        arrays = [torch.randint(-2, 3, shape, device="cuda").to(dtype) for shape in shapes]  # every sum is exact
        assert torch.equal(F.linear(*arrays).double(), TF.linear(*(array.double() for array in arrays)))
