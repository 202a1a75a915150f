"""The problems that are raced: a fixed table, seeded random shapes, and the rarely used options."""

import math
import random
from dataclasses import dataclass, field, replace

from examples.networks import SHAPES

ALPHA = 0.5  # LRN's: large enough that a wrong window would fail the check
FAMILIES = ("pool", "lrn", "depthwise", "lstm", "softmax", "resize", "matmul", "attention", "network")


@dataclass(frozen=True)
class Case:
    """`op` is a name that `runners.functional` knows, or lstm. `shape` is x's."""

    op: str
    shape: tuple
    options: dict = field(default_factory=dict)
    channels_last: bool = False
    dtype: str = "float32"
    trains: bool = False  # whether the backward pass is timed too

    @property
    def family(self):
        if "out" in self.options:
            return "matmul" if self.op in ("matmul", "linear") else "conv"
        family = {"max": "pool", "avg": "pool", "prelu": "depthwise", "conv": "depthwise"}.get(self.op, self.op)
        return "norm" if family.endswith("_norm") else family if family in FAMILIES else "other"

    @property
    def has_gradient(self):
        return (
            self.family not in ("network", "other", "resize") and self.dtype != "uint8" and "keys" not in self.options
        )

    def __str__(self):
        options = " ".join(name if value is True else f"{name}{value}" for name, value in self.options.items())
        parts = (
            self.op,
            options,
            "x".join(map(str, self.shape)),
            "backward" * self.trains,
            "last" * self.channels_last,
            self.dtype.replace("float32", ""),
        )
        return " ".join(filter(None, parts))

    def flops(self, outputs):
        if self.op == "lstm":
            return 8 * outputs * (self.shape[2] + self.options["H"])
        get, rank = self.options.get, len(self.shape) - 2
        if self.family == "matmul":
            return 2 * outputs * self.shape[-1]
        if self.family == "attention":
            return 4 * outputs * get("keys", self.shape[2]) // (1 + ("causal" in self.options))
        if self.family == "conv":
            taps = (get("k") / get("s") if self.op == "conv_transpose" else get("k")) ** rank
            winograd = 1.5 ** min(rank, 2) if (get("k"), get("s"), get("d", 1)) == (3, 1, 1) else 1
            return 2 * outputs * taps * self.shape[1] / get("groups", 1) / winograd
        return 2 * outputs * self.options["k"] ** (len(self.shape) - 2) if self.op == "conv" else 0


def lengths_of(case):
    frames, batch, _ = case.shape
    return [frames - row * frames // (2 * batch) for row in range(batch)] if "lengths" in case.options else None


def window(op, shape, k, s=1, p=None, **more):
    return Case(op, shape, {"k": k, "s": s, "p": k // 2 if p is None else p, **more})


def lstm(frames, batch, inputs, hidden, **more):
    return Case("lstm", (frames, batch, inputs), {"H": hidden, **more})


LARGE = [
    window("max", (8, 64, 112, 112), 3, 2),
    window("max", (8, 128, 112, 112), 2, 2, 0),
    window("avg", (8, 256, 35, 35), 3),
    window("max", (2, 512, 20, 20), 13),
    Case("lrn", (16, 96, 55, 55), {"k": 5}),
    Case("prelu", (8, 64, 112, 112)),
    window("conv", (8, 144, 56, 56), 3),
    window("conv", (8, 96, 112, 112), 3, 2),
    window("conv", (8, 96, 56, 56), 7),
]
SMALL = [
    window("max", (1, 256, 13, 13), 3, 2, 0),
    Case("lrn", (1, 256, 27, 27), {"k": 5}),
    window("conv", (1, 576, 14, 14), 3),
]
SEQUENCES = [lstm(100, 1, 128, 128), lstm(100, 1, 256, 256), lstm(100, 16, 256, 256), lstm(50, 64, 512, 512)]
RARE = [
    window("max", (8, 64, 56, 56), 3, 2, indices=True),
    window("max", (8, 64, 56, 56), 3, 1, 1, d=2),
    window("max", (2, 32, 16, 56, 56), 3, 2),
    replace(window("avg", (8, 64, 56, 56), 3), dtype="float64"),
    replace(window("max", (1, 3, 1080, 1920), 2, 2, 0), dtype="uint8"),
    window("avg", (1, 3, 1080, 1920), 3),
    Case("avg", (16, 1024, 7, 7), {"to": 1}),
    Case("avg", (8, 256, 30, 30), {"to": 7}),
    Case("lrn", (8, 96, 27, 27), {"k": 7, "beta": 0.6}),
    window("conv", (8, 64, 56, 56), 3, 1, 2, d=2),
    window("conv", (8, 32, 56, 56), 3, m=2),
    window("conv", (2, 32, 16, 28, 28), 3),
    window("conv", (8, 256, 500), 31),
    window("conv", (1, 3, 1080, 1920), 5),
]
RARE_SEQUENCES = [
    lstm(60, 8, 128, 128, layers=2, bidirectional=True),
    lstm(60, 8, 256, 256, projection=128),
    lstm(60, 8, 128, 128, lengths=True),
    replace(lstm(60, 8, 128, 128), dtype="float64"),
]


MEMORY_BOUND = [
    Case("softmax", (2048, 1000), {"axis": -1}),
    Case("softmax", (100_000, 10), {"axis": -1}),
    Case("softmax", (4, 500_000), {"axis": -1}),
    Case("softmax", (4, 21, 160, 160), {"axis": 1}),
    Case("layer_norm", (4096, 768)),
    Case("layer_norm", (20_000, 96)),
    Case("rms_norm", (512, 4096)),
    Case("group_norm", (2, 320, 64, 64), {"groups": 32}),
    Case("batch_norm", (16, 64, 56, 56), {"training": True}),
    Case("batch_norm", (16, 64, 56, 56)),
    Case("resize", (2, 64, 80, 80), {"mode": "bilinear", "x": 2}),
    Case("resize", (2, 64, 80, 80), {"mode": "nearest", "x": 2}),
    Case("resize", (1, 3, 512, 512), {"mode": "bicubic", "x": 1.5}),
    Case("resize", (1, 3, 1080, 1920), {"mode": "bilinear", "x": 0.25, "antialias": True}),
    Case("gelu", (1024, 3072)),
    Case("relu", (1024, 3072)),
    Case("add", (1024, 3072)),
    Case("quantize", (1024, 3072)),
    Case("sum", (1024, 3072), {"axis": 1}),
    Case("sum", (1024, 3072), {"axis": 0}),
    Case("concat", (8, 64, 56, 56), {"axis": 1}),
    Case("shuffle", (8, 116, 56, 56), {"groups": 2}),
    Case("reorder", (8, 100, 56, 56)),
]


CONVOLUTIONS = [
    window("conv", (4, 128, 28, 28), 3, out=128),
    window("conv", (4, 256, 56, 56), 1, out=64),
    window("conv", (4, 3, 224, 224), 7, 2, out=64),
    window("conv", (4, 64, 56, 56), 3, 2, out=128),
    window("conv", (4, 512, 7, 7), 3, out=512),
    window("conv", (4, 256, 14, 14), 3, out=256, groups=32),
    window("conv", (1, 3, 540, 960), 3, out=16),
    window("conv", (4, 128, 1000), 5, out=128),
    window("conv", (1, 32, 16, 28, 28), 3, out=32),
    window("conv_transpose", (4, 128, 28, 28), 4, 2, 1, out=64),
]
PRODUCTS = [
    Case("matmul", (1024, 1024), {"out": 1024}),
    Case("matmul", (48, 128, 64), {"out": 128}),
    Case("linear", (512, 768), {"out": 3072}),
    Case("attention", (1, 12, 1024, 64), {"causal": True}),
    Case("attention", (8, 12, 197, 64)),
    Case("attention", (1, 16, 512, 128), {"causal": True, "kv": 4}),
    Case("attention", (4, 8, 256, 64), {"mask": True}),
    Case("attention", (1, 32, 1, 128), {"keys": 4096, "kv": 8}),
    Case("attention", (2, 16, 1, 64), {"keys": 2048}),
]
SMALL_PRODUCTS = [
    window("conv", (1, 64, 56, 56), 3, out=64),
    Case("linear", (1, 2048), {"out": 2048}),
    Case("linear", (16, 2048), {"out": 2048}),
    Case("matmul", (1, 2048), {"out": 2048}),
]


def random_product(rng, op):
    def size(low, high, unit=1):
        return max(round(2 ** rng.uniform(math.log2(low), math.log2(high)) / unit), 1) * unit

    if op == "attention":
        length, heads = size(100, 1500), rng.choice([4, 8, 12])
        options = rng.choice([{}, {"causal": True}, {"causal": True, "kv": heads // 4}])
        return Case(op, (max(1000 // length, 1), heads, length, rng.choice([32, 64, 80, 128])), options)
    if op != "conv":
        return Case(op, (size(8, 2000), size(64, 2000)), {"out": size(64, 2000)})
    rank, k = rng.choice([(1, 3), (1, 7), (2, 1), (2, 1), (2, 3), (2, 3), (2, 3), (2, 5), (3, 3)])
    channels, outputs = rng.choice([3, size(16, 400, 8), size(16, 400, 16), size(16, 400, 32)]), size(16, 400, 16)
    pixels = min(size(2e8, 2e9) / (channels * outputs * k**rank), 2e6 / max(channels, outputs))
    side = max(int(min(pixels, size(150, 20000)) ** (1 / rank)), 7)
    shape = (max(int(pixels / side**rank), 1), channels, *(side + rng.randint(0, 2) for _ in range(rank)))
    return window(op, shape, k, rng.choice([1, 1, 1, 2]), out=outputs)


def random_rows(rng):
    """One case of each family that has a target against the peers."""
    width, channels, side = int(2 ** rng.uniform(4, 13)), 8 * rng.randint(1, 40), rng.randint(9, 90)
    rows, image = (
        (int(2 ** rng.uniform(19, 22)) // width, width),
        (max(2**21 // (channels * side**2), 1), channels, side, side + 1),
    )
    return [
        Case("softmax", rows, {"axis": rng.choice([0, 1, 1])}),
        Case("layer_norm", rows),
        Case("group_norm", image, {"groups": 8}),
        Case("resize", image, {"mode": rng.choice(["bilinear", "bicubic"]), "x": rng.choice([0.6, 1.3, 2])}),
    ]


def random_case(rng, op):
    if op == "lstm":
        hidden = int(64 * 2 ** rng.uniform(0, 4))
        batch = min(int(2 ** rng.uniform(0, 8.2)), 256)
        return lstm(rng.randint(16, 80), batch, rng.choice([hidden, 40, 80, 300]), hidden)
    rank, channels = (
        rng.choice([1, 2, 2, 2, 2, 3]),
        rng.choice([1, 3, 17, 32, 48, 64, 100, 256, 512][2 * (op == "lrn") :]),
    )
    cells = 2 ** rng.uniform(17, 22.5) / channels
    side = max(int(min(cells, 2 ** rng.uniform(5.5, 20)) ** (1 / rank)), 7)
    sizes = [side + rng.randint(0, 2) for _ in range(rank)]
    shape = (max(int(cells / math.prod(sizes)), 1), channels, *sizes)
    if op in ("lrn", "prelu"):
        return Case(op, shape, {"k": rng.choice([3, 5, 5, 7])} if op == "lrn" else {})
    k = rng.choice([2, 3, 3, 5, 7][op == "conv" : 3 if rank == 3 else None])
    return window(op, shape, k, 2 if k == 2 else rng.choice([1, 2]), 0 if k == 2 else None)


def every_operator(rng, cells):
    """One case of each, on about so many cells."""

    def image(least=4):
        channels = max(least * round(cells ** rng.uniform(0.25, 0.36) / least), least)
        side = max(int((cells / channels) ** rng.uniform(0.36, 0.5)), 4)
        return max(cells // (channels * side**2), 1), channels, side, side + rng.randint(0, 2)

    def matrix():
        width = int(cells ** rng.uniform(0.35, 0.55))
        return cells // width, width

    steps, units, length = int(cells**0.25), 4 * int(cells**0.28), int(cells**0.4)
    return [
        *(window(op, image(), 3, rng.choice([1, 2])) for op in ("max", "avg", "conv")),
        window("conv", shape := image(), 3, out=shape[1]),
        window("conv_transpose", shape := image(), 2, 2, 0, out=shape[1] // 2),
        Case("lrn", image(), {"k": 5}),
        lstm(steps, max(int(cells**0.2) - 1, 1), units, units),
        *(Case(op, shape := matrix(), {"out": shape[1]}) for op in ("matmul", "linear")),
        Case("attention", (1, max(cells // 500_000, 1), length, min(length, 64)), {"causal": True}),
        Case("softmax", matrix(), {"axis": 1}),
        *(Case(op, matrix()) for op in ("layer_norm", "rms_norm", "gelu", "relu", "add", "quantize")),
        Case("sum", matrix(), {"axis": 1}),
        Case("group_norm", image(), {"groups": 4}),
        *(Case(op, image()) for op in ("prelu", "batch_norm", "reorder")),
        Case("resize", image(), {"mode": "bilinear", "x": 2}),
        Case("concat", image(), {"axis": 1}),
        Case("shuffle", image(), {"groups": 2}),
    ]


def suite(name, seed=0, scale=1):
    """`scale` multiplies the batch of the large cases."""
    if name in ("tiny", "large"):
        return every_operator(random.Random(seed), 300 if name == "tiny" else 2_000_000 * scale)
    if name == "table":
        large, small, sequences = LARGE, SMALL, SEQUENCES
    elif name == "rare":
        large, small, sequences = RARE, [], RARE_SEQUENCES
    elif name == "networks":
        return [
            Case("network", (batch, *shape), {name: True})
            for name, shape in SHAPES.items()
            for batch in (1, 16 * min(scale, 4))
        ]
    elif name == "products":
        large, small, sequences = CONVOLUTIONS + PRODUCTS, SMALL_PRODUCTS, []
    elif name == "random-products":
        rng, operators = random.Random(seed), ["conv"] * 3 + ["matmul", "linear", "attention"]
        large, small, sequences = [random_product(rng, op) for op in operators * 4], [], []
    elif name == "memory":
        rng = random.Random(seed)
        large, small, sequences = MEMORY_BOUND + random_rows(rng) + random_rows(rng), [], []
    else:
        rng = random.Random(seed)
        large = [random_case(rng, op) for op in ["max", "avg", "lrn", "prelu", "conv", "conv"] * 3]
        small, sequences = [], [random_case(rng, "lstm") for _ in range(8)]
    spatial = [replace(case, shape=(case.shape[0] * scale, *case.shape[1:])) for case in large] + small
    has_channels = [case for case in spatial if len(case.shape) > 2 and case.family not in ("matmul", "attention")]
    layouts = [
        replace(case, channels_last=last) for case in spatial for last in [False, True][: 1 + (case in has_channels)]
    ]
    return layouts + sequences
