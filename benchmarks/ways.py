"""The ways in which users call dnnops: each array library, through each interface."""

import functools
import itertools
from collections.abc import Callable
from importlib import import_module
from typing import NamedTuple

import dnnops
import dnnops.functional as F
from benchmarks import runners
from benchmarks.workloads import ALPHA, lengths_of

LIBRARIES = {"cpu": ["numpy", "torch", "jax", "array_api_strict"], "cuda": ["cupy", "torch", "jax"]}
INTERFACES = ["native", "functional", "compile"]


class Way(NamedTuple):
    library: str
    interface: str

    def __str__(self):
        return "/".join(self)


def parse(text, device, trains):
    """`text` is `all`, or a list such as `numpy/native,jax/compile`."""
    if text != "all":
        return [Way(*way.split("/")) for way in text.split(",")]
    if trains:
        return [Way("torch", "functional"), Way("jax", "functional"), Way(LIBRARIES[device][0], "compile")]
    return list(itertools.starmap(Way, itertools.product(LIBRARIES[device], INTERFACES)))


def convert(library, tensor):
    """JAX's arrays have no strides, so its channels-last cases run channels first."""
    if library == "torch":
        return tensor
    if library == "numpy":
        return tensor.numpy()
    if library == "jax":
        return import_module("jax").numpy.from_dlpack(tensor.contiguous())
    return import_module(library).from_dlpack(tensor)


def native(case):
    """The case as a function of x and the weights."""
    get, rank = case.options.get, len(case.shape) - 2
    k, s, p, d, axis = (get(name, 1) for name in [*"kspd", "axis"])
    spatial = {"data_format": "NC" + "DHW"[-rank:]}
    window, sizes = {"stride": s, "padding": p, **spatial}, tuple(int(size * get("x", 1)) for size in case.shape[2:])
    if case.op in ("max", "avg") and "to" not in case.options:
        return functools.partial(
            dnnops.pool, size=k, mode=case.op, dilation=d, return_indices=bool(get("indices")), **window
        )
    mode = {"bilinear": "linear", "bicubic": "cubic"}.get(get("mode"), get("mode"))
    calls = {
        "conv": (dnnops.conv, {**window, "dilation": d, "groups": get("groups", 1 if get("out") else case.shape[1])}),
        "conv_transpose": (dnnops.conv_transpose, window),
        "lrn": (dnnops.lrn, {"size": k, "alpha": ALPHA, "beta": get("beta", 0.75), **spatial}),
        "prelu": (dnnops.depthwise, {"mode": "prelu", **spatial}),
        "linear": (dnnops.matmul, {"transpose_b": True}),
        "attention": (dnnops.attention, {"causal": get("causal", False)}),
        "softmax": (dnnops.softmax, {"axis": axis}),
        "layer_norm": (dnnops.layer_norm, {}),
        "rms_norm": (dnnops.rms_norm, {"eps": 1e-6}),
        "resize": (dnnops.resize, {"size": sizes, "mode": mode, "antialias": bool(get("antialias")), **spatial}),
        "shuffle": (dnnops.shuffle, {"groups": get("groups")}),
        **{name: (dnnops.eltwise, {"algorithm": name}) for name in ("relu", "gelu")},
    }
    if case.op in calls:
        return functools.partial(calls[case.op][0], **calls[case.op][1])
    if case.op == "group_norm":
        return lambda x, *affine: dnnops.group_norm(x, get("groups"), *affine)
    if case.op == "batch_norm":
        return (
            (lambda x, *affine: dnnops.batch_norm(x, None, None, *affine, training=True))
            if get("training")
            else dnnops.batch_norm
        )
    return runners.functional(case, F)  # which is native where PyTorch's module has no such function


def with_dnnops(case, x, weights, way=Way("torch", "functional")):  # noqa: B008
    if case.trains and way.library == "torch":
        return runners.with_backward(case, x, weights, ours=True)
    if case.op == "network":
        weights(x)
        return functools.partial(dnnops.compile(weights.ours), x)
    if case.op == "lstm":
        function, constants = _lstm(case, weights, way)
    else:
        function = native(case) if way.interface == "native" else runners.functional(case, F)
        constants = [convert(way.library, weight.detach()) for weight in weights]
    arrays = convert(way.library, x.detach()), *constants
    if case.trains:
        function, arrays = (
            _differentiated(case, function, way),
            (convert(way.library, runners.cotangent(case, x, weights)), *arrays),
        )
    if way.interface == "compile" and case.trains:
        run = functools.partial(dnnops.compile(function), *arrays)
    elif way.interface == "compile":
        run = functools.partial(dnnops.compile(lambda x: function(x, *constants)), arrays[0])
    else:
        run = functools.partial(function, *arrays)
    if way.library != "jax":
        return run
    return _Queued(run, [])


class _Queued(NamedTuple):
    """JAX only queues a call, on a stream that PyTorch does not wait for."""

    run: Callable
    latest: list

    def __call__(self):
        self.latest[:] = [self.run()]
        return self.latest[0]

    def wait(self):
        import_module("jax").block_until_ready(self.latest)


def _lstm(case, module, way):
    lengths = lengths_of(case)
    if not case.trains:
        return functools.partial(dnnops.lstm, weights=dnnops.LSTMWeights.from_torch(module), lengths=lengths), []
    names = list(module.state_dict())

    def function(x, *parameters):
        return dnnops.lstm(x, dnnops.LSTMWeights.from_torch(dict(zip(names, parameters, strict=True)), trainable=True))[
            0
        ]

    return function, [convert(way.library, parameter.detach()) for parameter in module.parameters()]


def _differentiated(case, function, way):
    """A function from dy and the arrays to their gradients. JAX differentiates its own arrays, under `jit`."""
    vjp, wrap = (
        (import_module("jax").vjp, import_module("jax").jit) if way.library == "jax" else (dnnops.vjp, lambda f: f)
    )
    fixed = 2 * (case.op == "batch_norm" and "training" not in case.options)

    def gradients(dy, x, *weights):
        learned, masks = (weights[fixed:-1], weights[-1:]) if "mask" in case.options else (weights[fixed:], ())
        return vjp(lambda x, *learned: function(x, *weights[:fixed], *learned, *masks), x, *learned)[1](dy)

    return wrap(gradients)
