"""Slow float64 versions of what PyTorch lacks. They share no code with dnnops."""

import itertools
import math

import torch
import torch.nn.functional as TF


def pads_of(padding, size, kernel, stride, dilation):
    if not isinstance(padding, str):
        return (padding, padding) if isinstance(padding, int) else padding
    total = max((math.ceil(size / stride) - 1) * stride + (kernel - 1) * dilation + 1 - size, 0)
    return {"valid": (0, 0), "same": (total // 2, total - total // 2), "same_lower": (total - total // 2, total // 2)}[
        padding
    ]


def each_axis(value, rank):
    return list(value) if isinstance(value, tuple | list) else [value] * rank


def windows(size, kernel, stride, padding, dilation, ceil_mode):
    """For each output: its real cells, and how many of its taps lie on cells or padding."""
    before, after = pads_of(padding, size, kernel, stride, dilation)
    count = (math.ceil if ceil_mode else math.floor)((size + before + after - (kernel - 1) * dilation - 1) / stride) + 1
    overhangs = (size + before + after - (kernel - 1) * dilation - 1) % stride
    count -= bool(ceil_mode and overhangs and (count - 1) * stride >= size + before)
    taps = [[index * stride - before + tap * dilation for tap in range(kernel)] for index in range(count)]
    return [([cell for cell in row if 0 <= cell < size], sum(cell < size + after for cell in row)) for row in taps]


def pool(
    x,
    size,
    mode="max",
    stride=None,
    padding=0,
    dilation=1,
    ceil_mode=False,
    count_include_pad=None,
    return_indices=False,
):
    rank, lowest = x.ndim - 2, -math.inf if x.is_floating_point() else torch.iinfo(x.dtype).min
    options = [each_axis(value, rank) for value in (size, stride or size, padding, dilation)]
    axes = [windows(*given, ceil_mode) for given in zip(x.shape[2:], *options, strict=True)]
    counts_padding = not str(padding).startswith("same") if count_include_pad is None else count_include_pad
    values, positions = x.double().flatten(2), torch.arange(x.shape[2:].numel()).view(x.shape[2:])
    results, indices = [], []
    for window in itertools.product(*axes):
        cells = [int(positions[cell]) for cell in itertools.product(*(real for real, _ in window))]
        if mode == "avg":
            divisor = math.prod(padded for _, padded in window) if counts_padding else len(cells)
            results.append(values[..., cells].sum(2) / max(divisor, 1))
        elif cells:
            best, at = TF.max_pool1d(values[..., cells], len(cells), return_indices=True)
            results.append(best[..., 0]), indices.append(torch.tensor(cells)[at[..., 0]])
        else:
            results.append(values[..., 0].clone().fill_(lowest)), indices.append(torch.full(x.shape[:2], -1))
    shape = (*x.shape[:2], *map(len, axes))
    y = torch.stack(results, 2).view(shape)
    y = y if x.is_floating_point() else y.round()
    return (y, torch.stack(indices, 2).view(shape)) if return_indices else y


def lrn(x, size, alpha=1e-4, beta=0.75, k=1.0, across="channels", convention="pytorch"):
    before = size // 2 if convention == "pytorch" else (size - 1) // 2
    total = x.double() ** 2
    for axis in [1] if across == "channels" else range(2, x.ndim):
        padded = TF.pad(total.movedim(axis, -1), (before, size - 1 - before))
        total = padded.unfold(-1, size, 1).mean(-1).movedim(-1, axis)
    return x.double() / (k + alpha * total) ** beta


ACTIVATIONS = {
    None: lambda x: x,
    "identity": lambda x: x,
    "clip": TF.hardtanh,
    "gelu_tanh": lambda x: TF.gelu(x, approximate="tanh"),
    "sigmoid": torch.sigmoid,
    "tanh": torch.tanh,
    **{name: getattr(torch, name) for name in ("abs", "exp", "log", "sqrt", "square", "round")},
    "linear": lambda x, slope=1, offset=0: x * slope + offset,
    "pow": lambda x, factor=1, power=1: factor * x**power,
    "soft_relu": lambda x, slope=1: torch.logaddexp(x * slope, torch.tensor(0)) / slope,
    "swish": lambda x, slope=1: x * torch.sigmoid(x * slope),
}


def activate(name, x):
    name, *parameters = name if isinstance(name, tuple) else (name,)
    return (ACTIVATIONS.get(name) or getattr(TF, name))(x, *parameters)


def depthwise_conv(x, weight, bias=None, stride=1, padding=0, dilation=1, activation=None):
    rank = x.ndim - 2
    options = zip(
        each_axis(padding, rank),
        x.shape[2:],
        weight.shape[2:],
        each_axis(stride, rank),
        each_axis(dilation, rank),
        strict=True,
    )
    padded = TF.pad(x.double(), [pad for given in reversed(list(options)) for pad in pads_of(*given)])
    weight, bias = (part if part is None else part.to(x.dtype).double() for part in (weight, bias))
    return activate(activation, getattr(TF, f"conv{rank}d")(padded, weight, bias, stride, 0, dilation, x.shape[1]))


def lstm(x, w_ih, w_hh, bias=None, *, state=None, lengths=None, reverse=False, activation="tanh", **options):
    """One direction of Arm NN's sequence LSTM, a sequence at a time."""
    projection, peephole, gains = (options.get(name) for name in ("projection", "peephole", "layer_norm"))
    hidden = w_hh.shape[1] if projection is None else projection.shape[1]
    names = "ifgo"[4 - len(w_hh) // hidden :]
    bias = dict(zip(names, (torch.zeros(len(w_hh)) if bias is None else bias).double().view(-1, hidden), strict=True))
    peephole = {} if peephole is None else dict(zip(names.replace("g", ""), peephole.double(), strict=True))

    def clip(value, name):
        return value.clamp(-options[name], options[name]) if options.get(name) else value

    def gate(name, sums, cell):
        z = sums[names.index(name)] + peephole.get(name, 0) * cell
        if gains is not None:
            z = gains[names.index(name)] * (z - z.mean()) / (z.var(correction=0).item() or 1e-8) ** 0.5
        return clip(z + bias[name], "gate_clip")

    y, finals = torch.zeros(*x.shape[:2], w_hh.shape[1], dtype=torch.float64), []
    for row in range(x.shape[1]):
        h, c = (part[0, row].double() for part in state) if state else (y.new_zeros(y.shape[2]), y.new_zeros(hidden))
        for frame in range(len(x) if lengths is None else lengths[row])[:: -1 if reverse else 1]:
            sums = (w_ih.double() @ x[frame, row].double() + w_hh.double() @ h).view(-1, hidden)
            forget = gate("f", sums, c).sigmoid()
            admit = gate("i", sums, c).sigmoid() if "i" in names else 1 - forget
            c = clip(forget * c + admit * activate(activation, gate("g", sums, c)), "cell_clip")
            h = gate("o", sums, c).sigmoid() * activate(activation, c)
            if projection is not None:
                h = clip(projection.double() @ h + options.get("projection_bias", 0), "proj_clip")
            y[frame, row] = h
        finals.append((h, c))
    return y, tuple(torch.stack(part)[None] for part in zip(*finals, strict=True))


def attention(q, k, v, mask=None, *, scale=None, causal=False, soft_cap=None):
    q, k, v = q.double(), k.double(), v.double()
    if q.ndim > 2:
        k, v = (part.repeat_interleave(q.shape[-3] // part.shape[-3], -3) for part in (k, v))
    scores = q @ k.mT * (scale or q.shape[-1] ** -0.5)
    scores = soft_cap * (scores / soft_cap).tanh() if soft_cap else scores
    if mask is not None:
        scores = scores.where(mask, -torch.inf) if mask.dtype is torch.bool else scores + mask
    if causal:
        queries, keys = scores.shape[-2:]
        scores = scores.where(
            torch.ones(queries, keys).tril((keys - queries) * (causal == "bottom_right")) > 0, -torch.inf
        )
    return scores.softmax(-1).nan_to_num() @ v
