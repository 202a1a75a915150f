"""Every array library gets its own type back, and awkward arrays give the same result as clean ones."""

import tracemalloc

import numpy as np
import pytest
import torch
import torch.nn.functional as TF

import dnnops
import dnnops.functional as F

X = np.random.default_rng(0).standard_normal((2, 6, 9, 12)).astype(np.float32)
WEIGHT = X[0, :, None, :3, :3].copy()
POOLED = TF.max_pool2d(torch.from_numpy(X), 3, 2).numpy()


def needs_gpu():
    if not torch.cuda.is_available():
        pytest.skip("no GPU")


@pytest.fixture(params=["numpy", "torch", "jax", "strict", "cupy-cuda", "torch-cuda", "jax-cuda"])
def convert(request):
    name, _, device = request.param.partition("-")
    if device:
        needs_gpu()
    if name == "torch":
        return lambda array: torch.tensor(array, device=device or "cpu")
    if name == "jax":
        import jax

        return lambda array: jax.device_put(array, jax.devices(device or "cpu")[0])
    return pytest.importorskip(name.replace("strict", "array_api_strict")).asarray


def on_host(array):
    return array.cpu().numpy() if torch.is_tensor(array) else np.from_dlpack(array, device="cpu")


def test_each_operator_returns_the_callers_type(convert):
    cell = dnnops.LSTMWeights(X[0, 0, :8], X[0, 1, :8, :2])
    calls = [
        lambda x, w: dnnops.pool(x, 3, stride=2, return_indices=True),
        lambda x, w: [dnnops.lrn(x, 3, alpha=1.0), dnnops.depthwise(x, w[:, 0, 0, 0], mode="prelu")],
        lambda x, w: [dnnops.reorder(dnnops.depthwise_conv(dnnops.reorder(x, "nChw4c"), w), "nchw")],
        lambda x, w: [dnnops.reorder(dnnops.pool(dnnops.reorder(x, "nhwc"), 2), "nchw")],
        lambda x, w: [dnnops.resize(x, 7), dnnops.softmax(x, 1), dnnops.reduce(x, "sum"), dnnops.quantize(x, 0.125)],
        lambda x, w: [dnnops.binary(x, 0, "gt"), dnnops.concat([x, x], 1), *dnnops.group_norm(x, 2, return_stats=True)],
        lambda x, w: dnnops.lstm(x[0, ...], cell, lengths=[6, 1, 2, 3, 4, 5, 6, 0, 2])[1],
    ]
    x, weight = convert(X), convert(WEIGHT)
    for call in calls * 2:  # the second round finds each plan cached
        for result, expected in zip(call(x, weight), call(X, WEIGHT), strict=True):
            assert (type(result), result.device) == (type(x), x.device)
            np.testing.assert_allclose(on_host(result), expected, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("device", ["cpu", "cuda"])
def test_jax_bfloat16_and_tracing(device):
    import jax

    if device == "cuda":
        needs_gpu()
    x = jax.device_put(X, jax.devices(device)[0])
    y = dnnops.pool(x.astype("bfloat16"), 3, stride=2)
    np.testing.assert_array_equal(y, POOLED.astype(y.dtype))
    np.testing.assert_array_equal(jax.jit(lambda x: dnnops.pool(x, 3, stride=2))(x), POOLED)
    np.testing.assert_array_equal(dnnops.reorder(x, dtype="float64"), X)  # float32, unless JAX has x64 on
    for write in (lambda: F.relu(x, True), lambda: F.batch_norm(x, x[0, :, 0, 0], x[1, :, 0, 0], training=True)):
        with pytest.raises(TypeError, match="immutable"):
            write()


def unaligned(array):
    result = np.zeros(array.nbytes + 1, np.uint8)[1:].view(array.dtype).reshape(array.shape)
    result[...] = array
    return result


def record_field(array):
    records = np.zeros(array.shape, [("flag", "u1"), ("value", array.dtype)])
    records["value"] = array
    return records["value"]


AWKWARD = {
    "reversed": lambda: X[::-1, ::-1, :, ::-1].copy()[::-1, ::-1, :, ::-1],
    "fortran": lambda: np.asfortranarray(X),
    "sliced": lambda: np.repeat(X, 2, axis=2)[:, :, ::2],
    "big-endian": lambda: X.astype(">f4"),
    "read-only": lambda: np.frombuffer(X.tobytes(), np.float32).reshape(X.shape),
    "unaligned": lambda: unaligned(X),
    "record field": lambda: record_field(X),
    "list": X.tolist,
    "lazily negated": lambda: torch.complex(torch.tensor(X), torch.tensor(-X)).conj().imag,
}


@pytest.mark.parametrize("name", AWKWARD)
def test_awkward_arrays(name):
    for _ in range(2):
        np.testing.assert_array_equal(dnnops.pool(AWKWARD[name](), 3, stride=2), POOLED)


def test_a_broadcast_array():
    np.testing.assert_array_equal(
        dnnops.pool(np.broadcast_to(X[:1], (3, *X.shape[1:])), 3, stride=2), POOLED[[0, 0, 0]]
    )


def test_memory_order_is_kept():
    assert dnnops.pool(np.asfortranarray(X), 2).flags.f_contiguous
    x = torch.tensor(X).contiguous(memory_format=torch.channels_last)
    assert F.conv2d(x, WEIGHT, groups=6).is_contiguous(memory_format=torch.channels_last)


def test_a_dense_input_is_not_copied():
    x = np.ones((4, 16, 128, 128), np.float32)
    dnnops.pool(x, 4)
    tracemalloc.start()
    y = dnnops.pool(x, 4)
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert peak < y.nbytes + 4096


def test_a_recycled_result_is_never_one_that_is_still_in_use():
    x = np.ones(5 << 20, np.float32)
    view = dnnops.binary(x, 1, "add")[::2]
    address = dnnops.binary(x, 2, "add").ctypes.data
    assert dnnops.binary(x, 3, "add").ctypes.data == address != view.ctypes.data
    assert (view == 2).all()


def test_changes_in_place_are_seen():
    x, weight, size = X.copy(), WEIGHT.copy(), [2, 2]
    before = dnnops.depthwise_conv(x, weight)
    weight *= 2
    np.testing.assert_array_equal(dnnops.depthwise_conv(x, weight), 2 * before)
    dnnops.pool(x, size)
    size[1] = 3
    assert dnnops.pool(x, size).shape == (2, 6, 4, 4)


def test_out_may_be_strided_or_overlap_the_input(place):
    x = place.put(torch.tensor(X))
    expected, wide = dnnops.lrn(x, 3, alpha=1.0), place.put(torch.zeros(2, 6, 9, 24))
    dnnops.lrn(x, 3, alpha=1.0, out=wide[..., ::2])
    assert torch.equal(wide[..., ::2], expected) and not wide[..., 1::2].any()
    version = x._version
    assert dnnops.lrn(x, 3, alpha=1.0, out=x) is x
    assert torch.equal(x, expected) and x._version > version


def test_gradients_are_never_dropped_silently():
    x = torch.tensor(X, requires_grad=True)
    with torch.no_grad():
        np.testing.assert_array_equal(F.max_pool2d(x, 3, 2), POOLED)
    assert F.max_pool2d(x, 3, 2).requires_grad


def test_a_device_without_kernels_runs_the_reference():
    y = dnnops.pool(torch.empty(2, 3, 8, 8, device="meta"), 2)
    assert (y.device.type, y.shape) == ("meta", (2, 3, 4, 4))


@pytest.mark.parametrize("device", ["cpu", "cuda"])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
def test_autocast_gives_pytorchs_dtypes(device, dtype):
    if device == "cuda":
        needs_gpu()
    x, weight = torch.tensor(X).to(device, dtype), torch.tensor(WEIGHT, device=device)
    calls = [("conv2d", x, weight, None, 1, 0, 1, 6), ("prelu", x, weight[:, 0, 0, 0]), ("local_response_norm", x, 3)]
    calls += [("softmax", x, 1), ("layer_norm", x, (12,)), ("softplus", x), ("interpolate", x, 5), ("gelu", x)]
    calls += [("local_response_norm", x[0], 3), ("max_pool3d", x, 2, 2, 0, 1, False, True)]
    calls += [
        (f"{kind}_pool{rank}d", x, 2) for kind in ("max", "avg", "adaptive_max", "adaptive_avg") for rank in (2, 3)
    ]
    with torch.autocast(device, torch.bfloat16):
        for name, *args in calls:
            ours, theirs = (getattr(module, name)(*args) for module in (F, TF))
            assert ours[0].dtype == theirs[0].dtype, name


def test_cuda_views_that_are_reversed_or_unaligned():
    needs_gpu()
    cupy = pytest.importorskip("cupy")
    shifted = cupy.asarray(np.append(np.float32(0), X))[1:].reshape(X.shape)
    bytewise = cupy.asarray(np.append(np.uint8(0), X.view(np.uint8)))[1:].view(np.float32).reshape(X.shape)
    for x in (shifted, bytewise, cupy.asarray(X[..., ::-1])[..., ::-1]):
        np.testing.assert_array_equal(dnnops.pool(x, 3, stride=2).get(), POOLED)
    with pytest.raises(ValueError, match="weight is on cpu but x is on cuda:0"):
        dnnops.depthwise_conv(shifted, WEIGHT)


def test_cuda_from_a_new_thread():
    from concurrent.futures import ThreadPoolExecutor

    needs_gpu()
    x = torch.tensor(X, device="cuda")
    with ThreadPoolExecutor(4) as threads:
        for y in threads.map(lambda _: dnnops.pool(x, 3, stride=2), range(40)):
            np.testing.assert_array_equal(on_host(y), POOLED)


@pytest.mark.filterwarnings("ignore::UserWarning")
def test_a_known_tensor_is_not_mistaken_for_another_of_its_size():
    x = torch.arange(16.0).view(4, 4) - 8
    for same_size in x, x.T, torch._neg_view(x), x.view(2, 8), x.double(), x[:1].expand(4, 4), torch.nn.Parameter(x):
        for _ in range(2):
            y = F.relu(same_size)
            assert torch.equal(y, same_size.relu()) and y.requires_grad == same_size.requires_grad
    for odd in x.to_sparse(), x.to_sparse_csr(), x.to_mkldnn(), torch.nested.nested_tensor([x[:2], x[2:]]):
        with pytest.raises(TypeError, match="must be a dense tensor"):
            F.relu(odd)


def test_tensors_without_memory():
    x = torch.ones(4, 4, requires_grad=True)
    assert not F.relu(torch._efficientzerotensor(4, 4)).any()
    assert not torch.autograd.grad(F.gelu(x).sgn().sum(), x)[0].any()
    for transform in torch.func.functionalize, torch.func.vmap, torch.func.grad:
        with pytest.raises(TypeError, match=r"inside a torch\.func transform"):
            transform(F.relu)(x.detach())
