"""Each library's way to compute a case. A runner is a function of no arguments that returns the result."""

import sys

import numpy as np
import torch
import torch.nn.functional as TF

import dnnops

ALPHA = 0.5  # large enough that a wrong window would fail the check


def data(case, device="cpu"):
    """The input, and the weights: a list of tensors, or an LSTM module. Every process gets the same values."""
    torch.manual_seed(0)
    dtype, options, rank = getattr(torch, case.dtype), case.options, len(case.shape) - 2
    x = torch.randn(case.shape, device=device)
    x = x.to(dtype) if dtype.is_floating_point else (x * 30 + 128).clamp(0, 255).to(dtype)
    if case.op == "lstm":
        shape = {"bidirectional": "bidirectional" in options, "proj_size": options.get("projection", 0)}
        net = torch.nn.LSTM(case.shape[2], options["H"], options.get("layers", 1), **shape, device=device, dtype=dtype)
        return x, net.requires_grad_(False)
    if case.channels_last:
        x = x.movedim(1, -1).contiguous().movedim(-1, 1)
    outputs = case.shape[1] * options.get("m", 1)
    shapes = {"prelu": [(outputs,)], "conv": [(outputs, 1, *[options.get("k")] * rank), (outputs,)]}.get(case.op, [])
    return x, [torch.randn(shape, device=device, dtype=dtype) * 0.3 for shape in shapes]


def lengths_of(case):
    frames, batch, _ = case.shape
    return [frames - row * frames // (2 * batch) for row in range(batch)] if "lengths" in case.options else None


def functional(case, F):
    """The case as a function of x and the weights, in `F`: torch.nn.functional or its drop-in."""
    options, rank = case.options, len(case.shape) - 2
    k, s, p, d = (options.get(name, 1) for name in "kspd")
    if "to" in options:
        op, arguments = getattr(F, f"adaptive_{case.op}_pool{rank}d"), (options["to"],)
    elif case.op == "max":
        op, arguments = getattr(F, f"max_pool{rank}d"), (k, s, p, d, False, "indices" in options)
    elif case.op == "avg":
        op, arguments = getattr(F, f"avg_pool{rank}d"), (k, s, p)
    elif case.op == "lrn":
        op, arguments = F.local_response_norm, (k, ALPHA, options.get("beta", 0.75))
    elif case.op == "conv":
        op, arguments = getattr(F, f"conv{rank}d"), (s, p, d, case.shape[1])
    else:
        op, arguments = F.prelu, ()
    return lambda *arrays: op(*arrays, *arguments)


def shifted_lrn(case):
    size, beta = case.options["k"], case.options.get("beta", 0.75)

    def lrn(x):
        squares = TF.pad(x.movedim(1, -1) ** 2, (size // 2, (size - 1) // 2))
        total = sum(squares[..., first : first + x.shape[1]] for first in range(size))
        return x * (1 + ALPHA / size * total.movedim(-1, 1)) ** -beta

    return lrn


def with_torch(case, x, weights, compiled=False):
    if case.op != "lstm":
        # In PyTorch 2.11, compiling its own LRN for channels-last data gives wrong values and reads out of bounds.
        function = shifted_lrn(case) if compiled and case.op == "lrn" and case.channels_last else functional(case, TF)
        function = torch.compile(function, dynamic=False) if compiled else function
        return lambda: function(x, *weights)
    if lengths := lengths_of(case):
        rnn = torch.nn.utils.rnn
        return lambda: rnn.pad_packed_sequence(weights(rnn.pack_padded_sequence(x, lengths))[0])
    return lambda: weights(x)


def with_dnnops(case, x, weights, convert=lambda tensor: tensor):
    import dnnops.functional as F

    x = convert(x)
    if case.op == "lstm":
        packed, lengths = dnnops.LSTMWeights.from_torch(weights), lengths_of(case)
        return lambda: dnnops.lstm(x, packed, lengths=lengths)
    function, weights = functional(case, F), list(map(convert, weights))
    return lambda: function(x, *weights)


def onnx_model(case, x, weights):
    """The case as one ONNX node, and its input. Channels-last data is transposed in the graph, for the peer to fold."""
    from onnx import helper, numpy_helper

    options, rank, x = case.options, x.ndim - 2, x.numpy()
    if case.op == "lstm":
        if set(options) - {"H", "lengths"}:
            raise NotImplementedError("more than one ONNX node")
        w, r, *biases = (part.view(4, -1, *part.shape[1:])[[0, 3, 1, 2]].flatten(0, 1) for part in weights.parameters())
        weights = [w[None], r[None], torch.cat(biases)[None]] + [torch.tensor(lengths_of(case) or []).int()] * (
            "lengths" in options
        )
        kind, attributes = "LSTM", {"hidden_size": options["H"]}
    elif "to" in options:
        if options["to"] != 1:
            raise NotImplementedError("ONNX has no adaptive pooling")
        kind, attributes = "GlobalAveragePool", {}
    elif case.op == "lrn":
        kind, attributes = "LRN", {"size": options["k"], "alpha": ALPHA, "beta": options.get("beta", 0.75)}
    elif case.op == "prelu":
        kind, attributes, weights = "PRelu", {}, [weights[0].view(-1, *[1] * rank)]
    else:
        attributes = {
            "kernel_shape": [options["k"]] * rank,
            "strides": [options["s"]] * rank,
            "pads": [options["p"]] * 2 * rank,
        }
        attributes |= {"dilations": [options["d"]] * rank} if "d" in options else {}
        kind, more = {"max": ("MaxPool", {}), "avg": ("AveragePool", {"count_include_pad": 1})}.get(
            case.op, ("Conv", {"group": x.shape[1]})
        )
        attributes |= more
    constants = [numpy_helper.from_array(weight.numpy(), f"w{n}") for n, weight in enumerate(weights)]
    source, target, indices = (
        "first" if case.channels_last else "x",
        "result" if case.channels_last else "y",
        ["indices"] * ("indices" in options),
    )
    nodes = [
        helper.make_node(kind, [source, *(constant.name for constant in constants)], [target, *indices], **attributes)
    ]
    if case.channels_last:
        x = np.moveaxis(x, 1, -1)
        nodes.insert(0, helper.make_node("Transpose", ["x"], ["first"], perm=[0, rank + 1, *range(1, rank + 1)]))
        nodes.append(helper.make_node("Transpose", ["result"], ["y"], perm=[0, *range(2, rank + 2), 1]))
    element = helper.np_dtype_to_tensor_dtype(x.dtype)
    outputs = [helper.make_tensor_value_info(name, element if name == "y" else 7, None) for name in ("y", *indices)]
    graph = helper.make_graph(nodes, "case", [helper.make_tensor_value_info("x", element, x.shape)], outputs, constants)
    return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 17)], ir_version=8).SerializeToString(), x


def with_onnxruntime(case, x, weights):
    import onnxruntime

    onnxruntime.disable_telemetry_events()
    settings = onnxruntime.SessionOptions()
    settings.intra_op_num_threads, settings.log_severity_level = torch.get_num_threads(), 4
    model, x = onnx_model(case, x, weights)
    session = onnxruntime.InferenceSession(model, settings, providers=["CPUExecutionProvider"])
    return lambda: session.run(None, {"x": x})


def with_openvino(case, x, weights):
    sys.modules["openvino_telemetry"] = None  # OpenVINO then uses its stub
    import openvino

    if case.dtype == "float64":
        raise NotImplementedError("OpenVINO would compute in float32")
    core, (model, x) = openvino.Core(), onnx_model(case, x, weights)
    settings = {
        "INFERENCE_NUM_THREADS": torch.get_num_threads(),
        "INFERENCE_PRECISION_HINT": "f32",
        "PERFORMANCE_HINT": "LATENCY",
    }
    request = core.compile_model(core.read_model(model), "CPU", settings).create_infer_request()
    return lambda: request.infer([x], share_inputs=True, share_outputs=True).to_tuple()


def first(result):
    return result[0] if isinstance(result, tuple | list) else result


def floor(case, x, result):
    """A copy that moves as many bytes as the case must, and the case's FLOPs."""
    y = first(result)
    size = (x.nbytes + y.nbytes + 8 * y.numel() * ("indices" in case.options)) // 8
    source, target = torch.rand(size, device=x.device), torch.empty(size, device=x.device)
    return lambda: target.copy_(source), case.flops(y.numel())


def check(name, case, result, expected):
    """Raise unless the first result agrees with PyTorch's."""
    result, expected = torch.as_tensor(first(result)), first(expected)
    if (
        case.channels_last
        and result.is_contiguous()
        and result.shape == expected.movedim(1, -1).shape != expected.shape
    ):
        result = result.movedim(-1, 1)
    error = (result.reshape(expected.shape).float() - expected.float()).norm() / expected.float().norm()
    if not error < {"float16": 5e-3, "bfloat16": 3e-2}.get(case.dtype, 1e-4):
        raise AssertionError(f"{name} is wrong on {case}: relative error {error}")
