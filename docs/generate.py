"""Writes reference.md from the docstrings, and support.md by planning a small call of each kind. Nothing is compiled.

Run `python docs/generate.py`. It needs the `test` extra, but no GPU.
"""

import inspect
import re
import sys
from pathlib import Path

import dask.array as da
import numpy as np
import torch

DOCS = Path(__file__).resolve().parent
if __name__ == "__main__":  # describe this checkout, whichever version is installed
    sys.path.insert(0, str(DOCS.parent))

import dnnops  # noqa: E402
from dnnops.backends import cpu_backend  # noqa: E402
from dnnops.calls import Call  # noqa: E402
from dnnops.gpu.backend import CANDIDATES  # noqa: E402
from dnnops.gpu.schedule import Gpu  # noqa: E402
from dnnops.gradients.reverse import reverse_of  # noqa: E402
from dnnops.inspection import capture  # noqa: E402
from dnnops.planner import dtypes  # noqa: E402
from dnnops.planner.layout import Layout  # noqa: E402
from dnnops.planner.problem import make_plan  # noqa: E402

NOTICE = "<!-- Written by `python docs/generate.py`. Do not edit. -->"
PUBLIC = {name: getattr(dnnops, name) for name in dnnops.__all__}
CLASSES = [name for name, item in PUBLIC.items() if inspect.isclass(item)]
OPERATORS = [name for name, item in PUBLIC.items() if name not in CLASSES and item.__module__.startswith("dnnops.ops.")]


def signature(name, item):
    """Without annotations, which are mostly `Any`."""
    if item is dnnops.Plan:  # only the planner makes one
        return name
    parameters = [part.replace(annotation=part.empty) for part in inspect.signature(item).parameters.values()]
    listed = str(inspect.Signature(parameters))[1:-1].replace("'", '"')
    if len(name + listed) <= 118:
        return f"{name}({listed})"
    lines = [""]
    for part in listed.split(", "):
        if len(lines[-1] + part) > 114:
            lines.append("")
        lines[-1] += f" {part},"
    return "\n".join([f"{name}(", *(f"   {line}" for line in lines), ")"])


def markdown(paragraph):
    if paragraph.startswith(">>>"):
        return f"```pycon\n{paragraph}\n```"
    # Outside code spans, a star that touches a word would start emphasis.
    return re.sub(r"(`[^`]*`)|\*(?=[^\s*])", lambda match: match[1] or r"\*", paragraph)


def entry(name, item, level):
    yield f"{'#' * level} {name}"
    yield f"```python\n{signature(f'dnnops.{name}', item)}\n```"
    yield from map(markdown, inspect.getdoc(item).split("\n\n"))
    for member, value in vars(item).items():
        if isinstance(value, classmethod) and not member.startswith("_"):
            yield from entry(f"{name}.{member}", getattr(item, member), level + 1)


def reference():
    others = [name for name in PUBLIC if name not in OPERATORS + CLASSES]
    groups = {"Operators": OPERATORS, "Other functions": others, "Classes": CLASSES}
    index = [(title, ", ".join(f"[`{name}`](#{name.lower()})" for name in names)) for title, names in groups.items()]
    parts = [
        NOTICE,
        "# API reference",
        "The examples assume `import numpy as np, dnnops`. [Support](support.md) lists the types and layouts.",
        table(("kind", "names"), index),
    ]
    for title, names in groups.items():
        parts += [f"## {title}", *(part for name in names for part in entry(name, PUBLIC[name], 3))]
    return "\n\n".join(parts) + "\n"


def table(header, rows):
    return "\n".join(f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows))


class Hopper:
    """As much of the CUDA backend as planning needs."""

    name = identity = "cuda"
    gpu = Gpu(name, 90, 132, 227 << 10, 3_000_000)
    grain = gpu.grain

    def candidates(self, job):
        return CANDIDATES[type(job)](self.gpu, job)


BACKENDS = {"CPU": cpu_backend(1), "CUDA": Hopper()}
DTYPES = [*dtypes.BY_NAME.values(), *dtypes.COMPLEX]
FAMILIES = {
    "floats": dtypes.FLOATS,
    "integers": dtypes.INTEGERS,
    "integers to 32 bits": [dtype for dtype in dtypes.INTEGERS if dtype.size <= 4],
    "complex": dtypes.COMPLEX,
}
SHAPE = 2, 8, 4, 4
WEIGHTS = dnnops.LSTMWeights(np.ones((16, 4)), np.ones((16, 4)))


def like(x, *shape):
    """Weights of x's type."""
    return torch.zeros(shape, dtype=x.dtype) if isinstance(x.dtype, torch.dtype) else np.zeros(shape, x.dtype)


def quantization(x):
    return dnnops.Quantization() if "int" in str(x.dtype) else None


# One call of each operator, and more where an option changes what it takes. The key is the name, then that option.
CALLS = {
    "adaptive_pool max": lambda x: dnnops.adaptive_pool(x, 3),
    "adaptive_pool avg": lambda x: dnnops.adaptive_pool(x, 3, mode="avg"),
    "attention": lambda x: dnnops.attention(x, x, x),
    "batch_norm": lambda x: dnnops.batch_norm(x, np.zeros(8), np.ones(8)),
    "batch_norm training": lambda x: dnnops.batch_norm(x, training=True),
    "binary add": lambda x: dnnops.binary(x, x, "add"),
    "binary div": lambda x: dnnops.binary(x, x, "div"),
    "binary eq": lambda x: dnnops.binary(x, x, "eq"),
    "concat": lambda x: dnnops.concat([x, x], 1),
    "conv": lambda x: dnnops.conv(x, like(x, 8, 8, 3, 3), quantization=quantization(x)),
    "conv_transpose": lambda x: dnnops.conv_transpose(x, like(x, 8, 8, 3, 3)),
    "depthwise": lambda x: dnnops.depthwise(x, np.ones(8)),
    "depthwise_conv": lambda x: dnnops.depthwise_conv(x, like(x, 8, 1, 3, 3)),
    "dequantize": lambda x: dnnops.dequantize(x, 0.5),
    "eltwise clip": lambda x: dnnops.eltwise(x, "clip", 0, 1),
    "eltwise gelu": lambda x: dnnops.eltwise(x, "gelu"),
    "gen_index": lambda x: dnnops.gen_index(x, 1),
    "global_pool max": lambda x: dnnops.global_pool(x),
    "global_pool avg": lambda x: dnnops.global_pool(x, mode="avg"),
    "group_norm": lambda x: dnnops.group_norm(x, 2),
    "layer_norm": lambda x: dnnops.layer_norm(x),
    "log_softmax": lambda x: dnnops.log_softmax(x),
    "lrn": lambda x: dnnops.lrn(x, 3),
    "lstm": lambda x: dnnops.lstm(x, WEIGHTS),
    "lstm_step": lambda x: dnnops.lstm_step(x, WEIGHTS),
    "matmul": lambda x: dnnops.matmul(x, like(x, 4, 4), quantization=quantization(x)),
    "pool max": lambda x: dnnops.pool(x, 2),
    "pool avg": lambda x: dnnops.pool(x, 2, mode="avg"),
    "prelu": lambda x: dnnops.prelu(x, 0.25),
    "quantize": lambda x: dnnops.quantize(x, 0.5),
    "reduce max": lambda x: dnnops.reduce(x, "max", -1),
    "reduce sum": lambda x: dnnops.reduce(x, "sum", -1),
    "reduce mean": lambda x: dnnops.reduce(x, "mean", -1),
    "reorder": lambda x: dnnops.reorder(x),
    "resize linear": lambda x: dnnops.resize(x, scale=2),
    "resize nearest": lambda x: dnnops.resize(x, scale=2, mode="nearest"),
    "rms_norm": lambda x: dnnops.rms_norm(x),
    "shuffle": lambda x: dnnops.shuffle(x, 2),
    "softmax": lambda x: dnnops.softmax(x),
    "sum": lambda x: dnnops.sum([x, x]),
}
SHAPES = {"lstm": (2, 8, 4), "lstm_step": (2, 4)}


def sample(shape, dtype, layout="plain"):
    dtype = getattr(torch, dtype.name)
    if layout == "Blocked":
        tag = "aBcd"[: len(shape)] + "8b"
        return dnnops.Blocked(torch.zeros(Layout.parse(tag).storage_shape(shape), dtype=dtype), tag, shape)
    x = torch.zeros(shape, dtype=dtype)
    return x.movedim(1, -1).contiguous().movedim(-1, 1) if layout == "strided" else x


def checked(call, x):
    """The call, or None if the operator refuses `x`."""
    try:
        return Call(*capture(call, x))
    except (TypeError, ValueError):
        return None


def is_planned(call, backend):
    return bool(make_plan(call.problem, backend, call.out_slot + 1, call.outputs).steps)


def has_gradient(call, x):
    operator, arrays, options = capture(call, x)
    try:
        reverse_of(operator, options, arrays[:-1]).check_differentiable()
    except NotImplementedError:
        return False
    return True


def takes_dask(call, shape, dtype):
    try:
        result = call(da.zeros(shape, dtype=dtype.name, chunks=2))
    except NotImplementedError:
        return False
    return isinstance(result[0] if isinstance(result, tuple) else result, da.Array)


def named(types):
    """With each whole family as one word."""
    words = {dtype: dtype.name for dtype in types}
    for family, members in reversed(FAMILIES.items()):
        if set(members) <= set(types):
            words |= dict.fromkeys(members, family)
    return ", ".join(dict.fromkeys(words.values()))


def support_row(key, call):
    name, _, option = key.partition(" ")
    shape = SHAPES.get(name, SHAPE)
    accepted = {dtype: found for dtype in DTYPES if (found := checked(call, sample(shape, dtype)))}
    if not accepted:
        raise ValueError(f"the sample call of {key} is refused in every type")
    usual = next(iter(accepted))
    layouts = {
        layout: found for layout in ("strided", "Blocked") if (found := checked(call, sample(shape, usual, layout)))
    }
    calls = [*accepted.values(), *layouts.values()]
    return (
        f"[`{name}`](reference.md#{name}) {option}".strip(),
        ", ".join(title for title, backend in BACKENDS.items() if all(is_planned(each, backend) for each in calls)),
        named(accepted),
        ", ".join(layouts).replace("Blocked", "`Blocked`"),
        named([dtype for dtype in accepted if dtype.kind in "fc" and has_gradient(call, sample(shape, dtype))]) or "no",
        "yes" if takes_dask(call, shape, usual) else "no",
    )


SUPPORT = """\
# Support

Each row comes from checking and planning a small call in every type. CUDA plans are made for a Hopper GPU. A word after
an operator's name is the mode or algorithm of that call.

{table}

- **Types** are those of the first argument. The floats are {floats}.
  The integers are signed and unsigned, of 8 to 64 bits. Complex means complex64 and complex128.
  Where a product takes int8 and uint8, its weights are integers too.
- **Layouts** are those of the input: strided is any order that strides describe, such as channels last. See
  [Arrays and layouts](arrays.md#layouts).
- **Gradient** lists the types that have a first derivative. Asking for a second derivative, or for a complex gradient,
  raises an error.
- **Dask** arrays cannot be `Blocked`, and take no `out=`.
"""


def support():
    if missing := set(OPERATORS) - {key.split()[0] for key in CALLS}:
        raise ValueError(f"CALLS needs a sample call of {sorted(missing)}")
    header = "operator", "backends", "types", "layouts", "gradient", "Dask"
    rows = [support_row(key, call) for key, call in CALLS.items()]
    return f"{NOTICE}\n\n" + SUPPORT.format(table=table(header, rows), floats=", ".join(map(str, dtypes.FLOATS)))


PAGES = {"reference.md": reference, "support.md": support}

if __name__ == "__main__":
    for page, text in PAGES.items():
        (DOCS / page).write_text(text(), encoding="utf-8", newline="\n")
