"""`compile` gives what the plain function gives."""

import collections
import concurrent.futures
import gc
import pickle
import tracemalloc
import types

import numpy as np
import pytest
import torch
import torch.nn.functional as TF

import dnnops
import dnnops.functional as F
from dnnops.graph import trees
from examples import networks
from tests.places import assert_matches


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def block(F, w, x):
    y = F.relu6(networks.conv_norm(F, w, x, "expand", "first", 24, 3))
    y = F.silu(networks.conv_norm(F, w, y, "depthwise", "second", 24, 3, 1, 24)) * w("gain", 24, 1, 1)
    y = networks.conv_norm(F, w, y, "project", "third", 8, 1)
    return F.max_pool2d(F.relu(y * F.sigmoid(y) + x, inplace=True), 2).flatten(1)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16], ids=str)
def test_a_block_with_folded_norms_and_a_residual(place, dtype):
    x = random(2, 8, 10, 12).to(dtype)
    expected = block(TF, networks.RandomWeights(lambda values: torch.from_numpy(values).to(dtype).double()), x.double())
    weights = networks.RandomWeights(lambda values: place.put(torch.from_numpy(values).to(dtype)))
    compiled = dnnops.compile(lambda x: block(F, weights, x))
    for _ in range(4):  # on a GPU, the later calls replay a graph
        assert_matches(compiled(place.put(x)), expected, scale=4)
    text = str(dnnops.explain(compiled, place.put(x)))
    assert "batch_norm + sigmoid + mul + add + relu ->" in text
    assert "bytes of scratch" in text


def test_weights_as_arguments_are_read_on_each_call(place):
    x, weights = (
        place.put(random(2, 8, 6, 6)),
        networks.RandomWeights(lambda values: place.put(torch.from_numpy(values))),
    )
    block(F, weights, x)
    compiled = dnnops.compile(lambda given, x: block(F, lambda name, *_: given[name], x))
    for _ in range(3):
        assert_matches(compiled(dict(weights), x), block(F, weights, x).cpu())
        weights["expand.weight"] *= -1.5


def test_a_transformer_block(place):
    x, weights = random(2, 20, 32), networks.RandomWeights(lambda values: place.put(torch.from_numpy(values)))
    wide = networks.RandomWeights(lambda values: torch.from_numpy(values).double())
    compiled = dnnops.compile(lambda x: networks.transformer_block(F, weights, x, heads=2))
    assert_matches(compiled(place.put(x)), networks.transformer_block(TF, wide, x.double(), heads=2), scale=2)


@pytest.mark.parametrize("name", networks.SHAPES)
def test_the_example_networks(name):
    ours, theirs = networks.pair(name, networks.RandomWeights(torch.from_numpy))
    x = random(1, *(min(size, 64) if len(networks.SHAPES[name]) == 3 else size for size in networks.SHAPES[name]))
    result, expected = dnnops.compile(ours)(x), theirs(x)
    assert (result - expected).norm() < 1e-5 * expected.norm()


Pair = collections.namedtuple("Pair", "first second")
MATRIX = np.arange(12, dtype=np.float32).reshape(3, 4) / 7
FUNCTIONS = {
    "arithmetic": lambda x: (2 - x / 3) ** 2 * abs(-x) + (x > 0.5) * x,
    "an array on the left": lambda x: (MATRIX[:, :3] @ (MATRIX + x), x > MATRIX),
    "NumPy's promotion": lambda x: x / np.sqrt(4.0) + np.arange(4),
    "views": lambda x: dnnops.eltwise(x.T[::-1, None, 1:].reshape(2, -1)[..., 2], "exp").reshape(1, 2).transpose(),
    "reductions": lambda x: x - x.mean(axis=1, keepdims=True) + x.sum(),
    "structures": lambda x: {"same": x, "twice": Pair(*[x + 1] * 2), "constant": [MATRIX, 3, None], "shape": x.shape},
    "nothing": lambda x: None,
    "empty": lambda x: x[:0] * 2,
    "quantised": lambda x: dnnops.dequantize(dnnops.matmul(*[dnnops.quantize(x @ MATRIX.T, 0.125)] * 2), 0.5) + 1,
    "blocked": lambda x: dnnops.eltwise(dnnops.pool(dnnops.reorder(x.reshape(1, 3, 2, 2), "nChw8c"), 1), "relu"),
}


@pytest.mark.parametrize("name", FUNCTIONS)
def test_numpy_code(name):
    x, compiled = np.cos(MATRIX), dnnops.compile(FUNCTIONS[name])
    (results, structure), (expected, wanted) = (trees.flatten(function(x)) for function in (compiled, FUNCTIONS[name]))
    assert structure == wanted
    for result, value in zip(results, expected, strict=True):
        assert type(result) is type(value)
        result, value = (getattr(leaf, "buffer", leaf) for leaf in (result, value))
        if isinstance(value, np.ndarray):
            assert not np.shares_memory(result, x)
            assert not np.shares_memory(result, MATRIX)
            np.testing.assert_allclose(result, value, rtol=1e-6, strict=True)
        else:
            assert result == value


@pytest.mark.parametrize("library", ["torch", "jax.numpy", "array_api_strict", "cupy"])
def test_other_libraries(library):
    xp = pytest.importorskip(library)
    matrix, x = xp.asarray(MATRIX), xp.asarray(np.cos(MATRIX))

    def function(x):
        x = x * 2
        x += matrix
        return F.relu(x @ matrix.mT if library == "array_api_strict" else matrix * x - 1)

    result = dnnops.compile(function)(x)
    assert type(result) is type(x)
    assert float(xp.max(xp.abs(result - function(x)))) < 1e-5


def test_each_signature_is_traced_once():
    seen = []

    @dnnops.compile
    def scaled(x, factor=1):
        seen.append(factor)
        return x * factor

    for _ in range(2):
        results = [scaled(MATRIX), scaled(MATRIX.T), scaled(MATRIX, 0.0), scaled(MATRIX, factor=-0.0)]
    assert len(seen) == 4
    assert np.signbit(results[3]).all()


def test_constants_are_read_once_and_results_are_never_overwritten():
    weight = MATRIX.copy()
    compiled = dnnops.compile(lambda x: x @ weight.T + weight[:, 0])
    first = compiled(MATRIX)
    expected = first.copy()
    weight += 1
    np.testing.assert_array_equal(compiled(MATRIX), expected)
    compiled(-MATRIX)
    np.testing.assert_array_equal(first, expected)


def test_threads_share_one_function():
    compiled = dnnops.compile(lambda x: dnnops.softmax(F.gelu(x @ MATRIX.T) @ MATRIX))
    inputs = [MATRIX * n for n in range(200)]
    with concurrent.futures.ThreadPoolExecutor(8) as pool:
        for x, result in zip(inputs, pool.map(compiled, inputs), strict=True):
            np.testing.assert_array_equal(result, compiled(x))


def test_buffers_are_reused_and_constants_let_go():
    def deep(x):
        for _ in range(20):
            x = dnnops.softmax(x)
        return x

    x = np.zeros((100, 1000), np.float32)
    assert dnnops.explain(dnnops.compile(deep), x).scratch_bytes < 2.1 * x.nbytes
    dnnops.compile(lambda x: x + np.ones(x.shape, np.float32))(x)
    tracemalloc.start()
    compiled = dnnops.compile(lambda x: x + np.ones(x.shape, np.float32))
    compiled(x)
    gc.collect()
    assert tracemalloc.get_traced_memory()[0] < 1.5 * x.nbytes
    tracemalloc.stop()


@dnnops.compile
def doubled(x):
    return x * 2


def test_methods_pickles_nesting_and_autocast():
    class Layer:
        def __init__(self, weight):
            self.weight = weight

        @dnnops.compile
        def __call__(self, x):
            return F.linear(doubled(x), self.weight)

    x, layers = torch.ones(2, 3), [Layer(torch.full((1, 3), value)) for value in (1.0, 2.0)]
    assert [layer(x)[0].item() for layer in layers] == [6, 12]
    assert pickle.loads(pickle.dumps(doubled)) is doubled
    with torch.autocast("cpu"):
        assert layers[0](x).dtype == torch.bfloat16


def bumps(x, state=MATRIX.copy()):  # noqa: B008
    y = x + state
    state += 1
    return y


def stale_view(x):
    y = x + 1
    row = y[0]
    y += 1
    return row


UNTRACEABLE = {
    "branches on a value": lambda x: x if x.sum() > 0 else -x,
    "exp is another library's function": lambda x: np.exp(x),
    "concatenate is another library's function": lambda x: np.concatenate([x, x]),
    "needs a real array": lambda x: np.asarray(x),
    "argmax is not among the methods": lambda x: x.argmax(),
    "only integers, slices": lambda x: x[[0, 1]],
    "cannot write to its arguments": lambda x: F.relu(x[0], inplace=True),
    "or to an array that it closes over": lambda x: dnnops.eltwise(x, "exp", out=MATRIX),
    "arithmetic on int8": lambda x: dnnops.quantize(x, 1) + 1,
    "wrote to a float32": bumps,
    "shares memory with one that has been written": stale_view,
}


@pytest.mark.parametrize("message", UNTRACEABLE)
def test_what_cannot_be_traced_names_its_line(message):
    with pytest.raises(TypeError, match=rf"test_compile.py, line \d+: .*{message}"):
        dnnops.compile(UNTRACEABLE[message])(MATRIX.copy())


def test_other_refusals():
    weight = torch.ones(3, requires_grad=True)
    with pytest.raises(TypeError, match="needs gradients"):
        dnnops.compile(lambda x: x * weight)(torch.ones(3))
    with pytest.raises(TypeError, match="could change unseen"):
        dnnops.compile(lambda x, layer: x)(MATRIX, torch.nn.Linear(1, 1))


def test_it_may_close_over_things_that_only_look_like_arrays():
    spec, labels = types.SimpleNamespace(shape=(2, 2), dtype="float64"), np.array(["a", None])
    function = dnnops.compile(lambda x: x.reshape(spec.shape) * len(labels))
    assert function(np.ones(4)).tolist() == [[2, 2], [2, 2]]
