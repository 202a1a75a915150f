"""Each library's way to compute a case. A runner is a function of no arguments that returns the result."""

import functools
import sys
from dataclasses import replace

import numpy as np
import torch
import torch.nn.functional as TF

import dnnops
from benchmarks import onnx_models
from benchmarks.workloads import ALPHA, lengths_of
from examples import networks


class Network(torch.nn.Module):
    """One of the examples. As a module, it is PyTorch's form."""

    def __init__(self, ours, theirs, weights):
        super().__init__()
        self.ours, self.theirs, self.weights, self.lstm = ours, theirs, weights, theirs.keywords.get("run")

    def forward(self, x):
        return self.theirs(x)


def data(case, device="cpu"):
    """The input, and the weights: a list of tensors, or an LSTM module. Every process gets the same values."""
    torch.manual_seed(0)
    dtype, options, rank = getattr(torch, case.dtype), case.options, len(case.shape) - 2
    x = torch.randn(case.shape, device=device)
    x = x.to(dtype) if dtype.is_floating_point else (x * 30 + 128).clamp(0, 255).to(dtype)
    if case.op == "network":
        weights = networks.RandomWeights(lambda values: torch.from_numpy(values).to(device, dtype))
        return x, Network(*networks.pair(*options, weights), weights)
    if case.op == "lstm":
        shape = {"bidirectional": "bidirectional" in options, "proj_size": options.get("projection", 0)}
        net = torch.nn.LSTM(case.shape[2], options["H"], options.get("layers", 1), **shape, device=device, dtype=dtype)
        return x, net.requires_grad_(False)
    if case.channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    if case.family in ("conv", "matmul", "attention"):
        return x, operands(case, x)
    outputs = case.shape[1] * options.get("m", 1)
    shapes = {
        "prelu": [(outputs,)],
        "conv": [(outputs, 1, *[options.get("k")] * rank), (outputs,)],
        "layer_norm": [case.shape[-1:]] * 2,
        "rms_norm": [case.shape[-1:]],
        "group_norm": [(outputs,)] * 2,
        "batch_norm": [(outputs,)] * (2 if "training" in options else 4),
    }
    if case.op in ("add", "concat"):
        return x, [torch.randn_like(x)]
    return x, [torch.rand(shape, device=device, dtype=dtype) * 0.6 + 0.1 for shape in shapes.get(case.op, [])]


def operands(case, x):
    get, new = case.options.get, functools.partial(torch.randn, device=x.device, dtype=x.dtype)
    if case.family == "attention":
        batch, heads, length, depth = x.shape
        mask = [torch.rand(batch, 1, 1, length, device=x.device) > 0.2] if get("mask") else []
        return [new(batch, get("kv", heads), get("keys", length), depth) for _ in "kv"] + mask
    if case.op == "matmul":
        return [new(*x.shape[:-2], x.shape[-1], get("out"))]
    if case.op == "linear":
        return [new(get("out"), x.shape[-1]), new(get("out"))]
    leading = (x.shape[1], get("out")) if case.op == "conv_transpose" else (get("out"), x.shape[1] // get("groups", 1))
    weight = new(*leading, *[get("k")] * (x.ndim - 2)) * 0.1
    return [weight.movedim(1, -1).contiguous().movedim(-1, 1) if case.channels_last else weight, new(get("out"))]


def functional(case, F):
    """The case as a function of x and the weights, in `F`: torch.nn.functional or its drop-in."""
    get, rank, ours = case.options.get, len(case.shape) - 2, F is not TF
    k, s, p, d, axis = (get(name, 1) for name in [*"kspd", "axis"])
    sizes, last = [int(size * get("x", 1)) for size in case.shape[2:]], torch.channels_last
    if case.family == "conv":
        op, groups = getattr(F, f"{case.op}{rank}d"), get("groups", 1)
        return lambda *arrays: op(*arrays, s, p, dilation=d, groups=groups)
    if case.op in ("max", "avg", "conv"):
        op = getattr(F, f"{'adaptive_' * bool(get('to'))}{case.op}{'_pool' * (case.op != 'conv')}{rank}d")
        options = {"max": (k, s, p, d, False, bool(get("indices"))), "avg": (k, s, p), "conv": (s, p, d, case.shape[1])}
        arguments = (get("to"),) if get("to") else options[case.op]
        return lambda *arrays: op(*arrays, *arguments)
    beta, groups, mode, smooths, width = (
        get("beta", 0.75),
        get("groups"),
        get("mode"),
        bool(get("antialias")),
        case.shape[-1:],
    )
    sizes, order = tuple(sizes), "nchw" if case.channels_last else "nhwc"
    return {
        "lrn": lambda x: F.local_response_norm(x, k, ALPHA, beta),
        "prelu": F.prelu,
        "linear": F.linear,
        "matmul": dnnops.matmul if ours else torch.matmul,
        "attention": functools.partial(
            F.scaled_dot_product_attention, is_causal=get("causal", False), enable_gqa="kv" in case.options
        ),
        "softmax": lambda x: F.softmax(x, axis),
        "layer_norm": lambda x, weight, bias: F.layer_norm(x, width, weight, bias),
        "rms_norm": lambda x, weight: F.rms_norm(x, width, weight, 1e-6),
        "group_norm": lambda x, weight, bias: F.group_norm(x, groups, weight, bias),
        "batch_norm": (lambda x, *affine: F.batch_norm(x, None, None, *affine, True))
        if get("training")
        else F.batch_norm,
        "resize": lambda x: F.interpolate(x, sizes, mode=mode, antialias=smooths),
        "gelu": F.gelu,
        "relu": F.relu,
        "shuffle": lambda x: F.channel_shuffle(x, groups),
        "add": (lambda a, b: dnnops.binary(a, b, "add")) if ours else torch.add,
        "concat": lambda *arrays: (dnnops.concat if ours else torch.cat)(arrays, axis),
        "sum": (lambda x: dnnops.reduce(x, "sum", axis)) if ours else lambda x: x.sum(axis),
        "quantize": (lambda x: dnnops.quantize(x, 0.03125))
        if ours
        else lambda x: (x * 32).round().clamp(-128, 127).char(),
        "reorder": (lambda x: dnnops.reorder(x, order))
        if ours
        else lambda x: x.contiguous(memory_format=torch.contiguous_format if case.channels_last else last),
    }[case.op]


def shifted_lrn(case):
    size, beta = case.options["k"], case.options.get("beta", 0.75)

    def lrn(x):
        squares = TF.pad(x.movedim(1, -1) ** 2, (size // 2, (size - 1) // 2))
        total = sum(squares[..., first : first + x.shape[1]] for first in range(size))
        return x * (1 + ALPHA / size * total.movedim(-1, 1)) ** -beta

    return lrn


def cotangent(case, x, weights):
    with torch.no_grad():
        y = first(with_torch(replace(case, trains=False), x, weights)())
    generator = torch.Generator(y.device).manual_seed(1)
    return torch.empty_like(y).copy_(torch.randn(y.shape, generator=generator, device=y.device))


def with_backward(case, x, weights, ours):
    """Returns the gradients of x and then of every weight."""
    import dnnops.functional as F

    if case.op == "lstm":
        parameters, lengths = list(weights.requires_grad_().parameters()), lengths_of(case)
        packed, x = dnnops.LSTMWeights.from_torch(weights, trainable=True), x.requires_grad_()
        forward = (
            (lambda: dnnops.lstm(x, packed, lengths=lengths))
            if ours
            else with_torch(replace(case, trains=False), x, weights)
        )
    else:
        learned = weights[2:] if case.op == "batch_norm" and "training" not in case.options else weights
        parameters = [weight.requires_grad_() for weight in learned if weight.is_floating_point()]
        forward = functools.partial(functional(case, F if ours else TF), x.requires_grad_(), *weights)
    dy = cotangent(case, x, weights)

    def run():
        with torch.enable_grad():
            return torch.autograd.grad(first(forward()), [x, *parameters], dy)

    return run


def with_torch(case, x, weights, compiled=False):
    if case.trains:
        return with_backward(case, x, weights, ours=False)
    if case.op == "network":
        weights(x)  # makes the weights
        if compiled and x.is_cuda:
            weights = torch.compile(weights, dynamic=False, mode="reduce-overhead")
        elif compiled:
            weights = torch.jit.optimize_for_inference(torch.jit.trace(weights.eval(), x))
        return lambda: weights(x)
    if case.op != "lstm":
        # In PyTorch 2.11, compiling its own LRN for channels-last data gives wrong values and reads out of bounds.
        function = shifted_lrn(case) if compiled and case.op == "lrn" and case.channels_last else functional(case, TF)
        function = torch.compile(function, dynamic=False) if compiled else function
        return lambda: function(x, *weights)
    if lengths := lengths_of(case):
        rnn = torch.nn.utils.rnn
        return lambda: rnn.pad_packed_sequence(weights(rnn.pack_padded_sequence(x, lengths))[0])
    return lambda: weights(x)


def with_frozen(case, x, weights):
    """PyTorch with its own graph optimisation for the CPU."""
    if case.op != "network":
        raise NotImplementedError("one operator leaves it nothing to optimise")
    return with_torch(case, x, weights, compiled=True)


def with_numpy(case, x, weights):
    x, (right, *bias) = x.numpy(), (weight.numpy() for weight in weights)
    return {"matmul": lambda: x @ right, "linear": lambda: x @ right.T + bias[0]}[case.op]


def with_onnxruntime(case, x, weights):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 4
    model, inputs = onnx_models.model(case, x, weights)
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, inputs)


def with_openvino(case, x, weights):
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its stub
    import openvino

    if case.dtype == "float64":
        raise NotImplementedError("OpenVINO would compute in float32")
    core, (model, inputs) = openvino.Core(), onnx_models.model(case, x, weights)
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda: request.infer(inputs, share_inputs=True, share_outputs=True).to_tuple()


def first(result):
    return result[0] if isinstance(result, tuple | list) else result


def floor(case, x, weights, result):
    """A copy that moves as many bytes as the case must, and the case's FLOPs."""
    y, read = (
        first(result),
        sum(
            array.nbytes
            for array in (
                [x] if case.op == "lstm" else [x, *(weights.weights.values() if case.op == "network" else weights)]
            )
        ),
    )
    size = (read + y.nbytes + 8 * y.numel() * ("indices" in case.options)) // 8
    if case.trains:  # each input and result has a gradient that must move too
        y = first(with_torch(replace(case, trains=False), x, weights)())
        size = (2 * read + 2 * y.nbytes) // 8
    source, target = torch.rand(size, device=x.device), torch.empty(size, device=x.device)
    return lambda: target.copy_(source), case.flops(y.numel()) * (1 + 2 * case.trains)


def check(name, case, result, expected):
    """Raise unless the first result agrees with PyTorch's."""
    for pair in zip(result, expected, strict=True) if case.trains else ():
        check(name, replace(case, trains=False), *pair)
    result, expected = first(result), first(expected)
    if isinstance(result, dnnops.Blocked):  # JAX's channels-last result
        result = torch.from_dlpack(result.buffer).movedim(-1, 1)
    result = torch.as_tensor(result) if isinstance(result, torch.Tensor | np.ndarray) else torch.from_dlpack(result)
    if case.channels_last and name in ("onnxruntime", "openvino"):
        result = result.movedim(-1, 1)
    error = (result.reshape(expected.shape).float() - expected.float()).norm() / expected.float().norm()
    if not error < {"float16": 5e-3, "bfloat16": 3e-2}.get(case.dtype, 1e-4):
        raise AssertionError(f"{name} is wrong on {case}: relative error {error}")
