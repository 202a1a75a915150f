"""The weights and stored options of an LSTM: one layer, or a stack."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

from dnnops.interop import library_of
from dnnops.interop.arguments import is_tracked
from dnnops.interop.library import HOST, TRACED
from dnnops.ops import checks, lstm_import
from dnnops.ops.lstm_cells import LiveCell, Reader, Stack, make_cell


class LSTMWeights:
    """A snapshot of one LSTM layer. `lstm` packs it once for each device and dtype, so it runs on any array library.

    `w_ih` is [4H, I], `w_hh` is [4H, P] and `bias` is [4H], in the gate order i, f, g, o. Three gates (f, g, o) mean
    CIFG, where i = 1 - f. `peephole` has a row of H for each of i, f and o, and `layer_norm` a gain for each gate.
    `projection` is [P, H]; without it P is H. Integer weights need `scales`, such as {"w_ih": 0.01}.

    The further options are `activation`, `gate_activation`, `output_activation`, `gate_clip`, `cell_clip`, `proj_clip`,
    `reverse` and `batch_first`. `trainable=True` keeps the arrays instead, reads them on each call, and passes
    gradients to them.

    >>> dnnops.LSTMWeights(np.ones((20, 3)), np.ones((20, 5)))
    LSTMWeights(inputs=3, hidden=5, directions of each layer=(1,))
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
        if not options.get("scales"):
            self._keep([(w_ih, w_hh, bias, None, peephole, layer_norm, projection, projection_bias)])

    def _load(self, build: Callable[[Reader], Stack], trainable: bool | None) -> None:
        self.trainable = trainable is not None and checks.flag(trainable, "trainable")
        self._stack = build(Reader(asks=trainable is None, is_live=self.trainable))
        self._build, self._is_live = build if self.trainable else None, False

    def _keep(self, parameters: Sequence[tuple[Any, ...]]) -> None:
        """Have the kernels read each cell's own arrays, if they are all arrays."""
        if self.trainable and all(part is None or hasattr(part, "shape") for cell in parameters for part in cell):
            pairs = zip(self._stack.cells, parameters, strict=True)
            self._stack, self._is_live = (
                self._stack._replace(cells=tuple(LiveCell(cell.spec, arrays) for cell, arrays in pairs)),
                True,
            )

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
        weights = cls._imported(lstm_import.from_torch, trainable, source, batch_first)
        names = "weight_ih", "weight_hh", "bias_ih", "bias_hh", "", "", "weight_hr", ""
        weights._keep([tuple(map(cell.get, names)) for _, cell in sorted(lstm_import.torch_cells(source).items())])
        return weights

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

    def stack_for(self, x: Any) -> Stack:
        """Trainable weights that kernels cannot read beside `x` are copied through the host."""
        if self._build is None or (self._is_live and _is_beside(self._stack.cells[0].arrays[0], x)):
            return self._stack
        return self._build(Reader(forbids=True))

    def __repr__(self) -> str:
        stack = self._stack
        first, last = stack.cells[0].spec, stack.cells[-1].spec
        return f"LSTMWeights(inputs={first.inputs}, hidden={last.hidden}, directions of each layer={stack.directions})"


def _single(layer: Callable[..., Any], batch_first: bool, read: Reader) -> Stack:
    return Stack((layer(read),), (1,), batch_first)


def _imported(importer: Callable[..., Stack], args: Any, kwargs: Any, read: Reader) -> Stack:
    return importer(read, *args, **kwargs)


def _is_beside(array: Any, x: Any) -> bool:
    places = {library_of(part).device(part) for part in (array, x)}
    if is_tracked(x) or is_tracked(array):
        return len(places - {TRACED}) <= 1
    return (
        len(places) == 1
        and places.pop().has_kernels
        and (type(array) is type(x) or library_of(x).device(x) == HOST or isinstance(array, type(x)))
    )


def arrays_of(weights: Any, x: Any) -> tuple[Sequence[Any], tuple[Any, ...], tuple[int, ...], bool | None]:
    """An operator's inputs for the cells; the spec of each that is live, if any is; the directions; and the order."""
    cells, directions, batch_first = stack_of(weights, x)
    if LiveCell not in map(type, cells):
        return cells, (), directions, batch_first
    arrays = [array for cell in cells for array in (cell.arrays if type(cell) is LiveCell else [cell])]
    return arrays, tuple(cell.spec if type(cell) is LiveCell else None for cell in cells), directions, batch_first


def stack_of(weights: Any, x: Any) -> Stack:
    """`weights` is an `LSTMWeights`, or a sequence of layers, each an `LSTMWeights` or a (forward, backward) pair."""
    if isinstance(weights, LSTMWeights):
        return weights.stack_for(x)
    if not isinstance(weights, Sequence) or isinstance(weights, str) or not weights:
        raise TypeError(f"weights must be an LSTMWeights or a list of layers, got {weights!r:.60}")
    stacks = [stack_of(layer, x) if isinstance(layer, LSTMWeights) else _paired(layer, x) for layer in weights]
    orders = {stack.batch_first for stack in stacks}
    cells, directions = (sum(parts, ()) for parts in zip(*(stack[:2] for stack in stacks), strict=True))
    return Stack(cells, directions, orders.pop() if len(orders) == 1 else None)


def _paired(layer: Any, x: Any) -> Stack:
    stack = stack_of(layer, x)
    if stack.directions not in ((1,), (1, 1)):
        raise ValueError(f"a layer must have one or two directions, got {len(stack.cells)}")
    return stack._replace(directions=(len(stack.cells),))
