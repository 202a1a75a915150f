"""The weights and stored options of an LSTM: one layer, or a stack."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from dnnops.ops import checks, lstm_import
from dnnops.ops.lstm_cells import Reader, Stack, make_cell


class LSTMWeights:
    """A snapshot of one LSTM layer. `lstm` packs it once for each device and dtype, so it runs on any array library.

    `w_ih` is [4H, I], `w_hh` is [4H, P] and `bias` is [4H], in the gate order i, f, g, o. Three gates (f, g, o) mean
    CIFG, where i = 1 - f. `peephole` has a row of H for each of i, f and o, and `layer_norm` a gain for each gate.
    `projection` is [P, H]; without it P is H. Integer weights need `scales`, such as {"w_ih": 0.01}.

    The further options are `activation`, `gate_activation`, `output_activation`, `gate_clip`, `cell_clip`, `proj_clip`,
    `reverse` and `batch_first`. `trainable=True` keeps the arrays instead of a snapshot, and reads them on each call.
    """

    def __init__(
        self,
        w_ih: Any,
        w_hh: Any,
        bias: Any = None,
        *,
        peephole: Any = None,
        projection: Any = None,
        projection_bias: Any = None,
        layer_norm: Any = None,
        trainable: bool | None = None,
        batch_first: bool = False,
        **options: Any,
    ) -> None:
        arrays = {"peephole": peephole, "projection": projection, "projection_bias": projection_bias}
        layer = functools.partial(
            make_cell, w_ih=w_ih, w_hh=w_hh, bias=bias, layer_norm=layer_norm, **arrays, **options
        )
        self._load(functools.partial(_single, layer, checks.flag(batch_first, "batch_first")), trainable)

    def _load(self, build: Callable[[Reader], Stack], trainable: bool | None) -> None:
        self.trainable = trainable is not None and checks.flag(trainable, "trainable")
        stack = build(Reader(asks=trainable is None))
        self._source: Any = build if self.trainable else stack

    @classmethod
    def _imported(
        cls, importer: Callable[..., Stack], trainable: bool | None, *args: Any, **kwargs: Any
    ) -> LSTMWeights:
        weights = cls.__new__(cls)
        weights._load(functools.partial(_imported, importer, args, kwargs), trainable)
        return weights

    @classmethod
    def from_torch(cls, source: Any, *, trainable: bool | None = None, batch_first: bool | None = None) -> LSTMWeights:
        """From a `torch.nn.LSTM`, an `LSTMCell`, or the state dict of either."""
        return cls._imported(lstm_import.from_torch, trainable, source, batch_first)

    @classmethod
    def from_keras(cls, source: Any, *, trainable: bool | None = None) -> LSTMWeights:
        """From a Keras `LSTM` or `Bidirectional` layer, a list of them, or what one's `get_weights()` returns."""
        return cls._imported(lstm_import.from_keras, trainable, source)

    @classmethod
    def from_onnx(cls, source: Any, *inputs: Any, trainable: bool | None = None, **attributes: Any) -> LSTMWeights:
        """From an ONNX model's chain of LSTM nodes; or from one node's arrays (W, R, B, P) and attributes."""
        return cls._imported(lstm_import.from_onnx, trainable, source, *inputs, **attributes)

    @classmethod
    def from_armnn(cls, weights: Any, *, activation: Any, trainable: bool | None = None, **options: Any) -> LSTMWeights:
        """From a mapping of Arm NN's tensors: W_i, R_i, b_i, p_i and ln_i for gates i, f, c and o; W_proj and b_proj.

        `activation` is the descriptor's number or a name. The options are `scales`, `cell_clip`, `proj_clip`,
        `time_major`, and the flags `cifg`, `peephole`, `projection` and `layer_norm`, which are checked if given.
        """
        return cls._imported(lstm_import.from_armnn, trainable, weights, activation, **options)

    @property
    def stack(self) -> Stack:
        return self._source(Reader(forbids=True)) if self.trainable else self._source

    def __repr__(self) -> str:
        stack = self._source(Reader()) if self.trainable else self._source
        first, last = stack.cells[0].spec, stack.cells[-1].spec
        return f"LSTMWeights(inputs={first.inputs}, hidden={last.hidden}, directions of each layer={stack.directions})"


def _single(layer: Callable[..., Any], batch_first: bool, read: Reader) -> Stack:
    return Stack((layer(read),), (1,), batch_first)


def _imported(importer: Callable[..., Stack], args: Any, kwargs: Any, read: Reader) -> Stack:
    return importer(read, *args, **kwargs)


def stack_of(weights: Any) -> Stack:
    """`weights` is an `LSTMWeights`, or a sequence of layers, each an `LSTMWeights` or a (forward, backward) pair."""
    if isinstance(weights, LSTMWeights):
        return weights.stack
    if not isinstance(weights, Sequence) or isinstance(weights, str) or not weights:
        raise TypeError(f"weights must be an LSTMWeights or a list of layers, got {weights!r:.60}")
    stacks = [stack_of(layer) if isinstance(layer, LSTMWeights) else _paired(layer) for layer in weights]
    orders = {stack.batch_first for stack in stacks}
    cells, directions = (sum(parts, ()) for parts in zip(*(stack[:2] for stack in stacks), strict=True))
    return Stack(cells, directions, orders.pop() if len(orders) == 1 else None)


def _paired(layer: Any) -> Stack:
    stack = stack_of(layer)
    if stack.directions not in ((1,), (1, 1)):
        raise ValueError(f"a layer must have one or two directions, got {len(stack.cells)}")
    return stack._replace(directions=(len(stack.cells),))
