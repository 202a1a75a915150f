"""Checks one direction of one LSTM layer, and takes its snapshot."""

from __future__ import annotations

from collections.abc import Mapping
from typing import Any, NamedTuple

import numpy as np

from dnnops.dispatch import frozen
from dnnops.interop import library_of
from dnnops.interop.arguments import is_tracked
from dnnops.kernels.recurrence import BIAS, FORGET, GAIN, GATES, INPUT, OUTPUT, PEEPHOLE, CellWeights
from dnnops.ops import checks
from dnnops.planner.weights import Snapshot

SCALED = ("w_ih", "w_hh", "bias", "peephole", "projection", "projection_bias", "layer_norm")


class CellSpec(NamedTuple):
    inputs: int
    hidden: int
    outputs: int
    activations: tuple[tuple[Any, ...], ...]  # of the gates, the candidate and the output
    clips: tuple[float | None, ...]  # of the gates, the cell and the projection
    has_peephole: bool
    has_layer_norm: bool
    has_projection: bool
    reverse: bool
    flips_output: bool  # Keras leaves a backward layer's output in the order it was computed


class Stack(NamedTuple):
    cells: tuple[Any, ...]  # each a `Snapshot`, or a `LiveCell`
    directions: tuple[int, ...]  # how many cells each layer has
    batch_first: bool | None  # None if the layers disagree


class LiveCell(NamedTuple):
    """A cell whose arrays, in the order of `Parameters`, the kernels read on each call."""

    spec: CellSpec
    arrays: tuple[Any, ...]


class Reader(NamedTuple):
    """Copies any library's array to the host."""

    asks: bool = False  # for an explicit `trainable=`, if the array requires gradients
    forbids: bool = False  # an array whose gradients are being recorded
    is_live: bool = False  # then only shapes are read, and a cell keeps its arrays if it can

    def __call__(self, array: Any, name: str, scale: Any = None) -> np.ndarray:
        if isinstance(array, list | tuple) and any(hasattr(row, "shape") and row.shape for row in array):
            rows = [self(row, name, scale) for row in array]
            if len({row.shape for row in rows}) > 1:
                raise ValueError(f"the rows of {name} differ in shape: {[row.shape for row in rows]}")
            return np.stack(rows)
        if self.is_live and hasattr(array, "shape") and scale is None and "int8" not in str(array.dtype):
            return np.zeros(array.shape, np.float32)
        if self.forbids and is_tracked(array):
            raise ValueError(
                f"{name} requires gradients, which only plain arrays and `from_torch` pass on, on x's device"
            )
        if getattr(array, "requires_grad", False):
            if self.asks:
                raise ValueError(f"{name} requires gradients: pass trainable=False for a snapshot, or trainable=True")
            array = array.detach()
        array = library_of(array).clean(array, name)
        values = library_of(array).to_numpy(array)
        if values.dtype.kind not in "fiu" and values.dtype.name != "bfloat16":
            raise TypeError(f"{name} must have a real number dtype, got {values.dtype}")
        if scale is None and values.dtype.itemsize == 1:
            raise ValueError(f"{name} is {values.dtype}, so it needs its quantisation scale in `scales`")
        if scale is not None:
            return values * checks.real(frozen(scale), f"the scale of {name}")
        return values.astype(np.float32 if values.dtype.kind not in "iu" and values.itemsize <= 4 else np.float64)


def clip(value: Any, name: str) -> float | None:
    """Zero turns a clip off, as in Arm NN."""
    return (value is not None and checks.real(frozen(value), name, 0, finite=False)) or None


def make_cell(
    read: Reader,
    *,
    scales: Mapping[str, float] | None = None,
    activation: Any = "tanh",
    gate_activation: Any = "sigmoid",
    output_activation: Any = None,
    gate_clip: Any = None,
    cell_clip: Any = None,
    proj_clip: Any = None,
    reverse: Any = False,
    flips_output: bool = False,
    **arrays: Any,
) -> Snapshot:
    unknown = {*arrays, *(scales or ())} - set(SCALED)
    if unknown:
        raise TypeError(f"LSTMWeights has no option or array called {', '.join(map(repr, sorted(unknown)))}")
    given = {name: read(array, name, (scales or {}).get(name)) for name, array in arrays.items() if array is not None}
    for name in ("w_ih", "w_hh", *{"projection"} & set(given)):
        if name not in given or given[name].ndim != 2 or not given[name].size:
            raise ValueError(
                f"{name} must be a matrix that is not empty, got {given[name].shape if name in given else None}"
            )
    w_ih, w_hh, projection = given["w_ih"], given["w_hh"], given.get("projection")
    outputs, hidden = (w_hh.shape[1],) * 2 if projection is None else projection.shape
    if w_hh.shape not in ((4 * hidden, outputs), (3 * hidden, outputs)):
        raise ValueError(
            f"w_hh must be [{4 * hidden}, {outputs}], or [{3 * hidden}, {outputs}] for CIFG; got {w_hh.shape}"
        )
    if len(w_ih) != len(w_hh):
        raise ValueError(f"w_ih must have {len(w_hh)} rows, as w_hh has; got {w_ih.shape}")
    gates = GATES[4 - len(w_hh) // hidden :]
    table = np.zeros((12, hidden), np.result_type(*given.values()))
    for name, first, owners in (
        ("bias", BIAS, gates),
        ("peephole", PEEPHOLE, [gate for gate in gates if gate in (INPUT, FORGET, OUTPUT)]),
        ("layer_norm", GAIN, gates),
    ):
        if name in given:
            table[[first + gate for gate in owners]] = _rows(given[name], name, len(owners), hidden)
    if projection is None and ("projection_bias" in given or clip(proj_clip, "proj_clip")):
        raise ValueError("projection_bias and proj_clip need a projection")
    shift = (
        None
        if projection is None
        else _rows(given.get("projection_bias", np.zeros(outputs)), "projection_bias", 1, outputs)[0]
    )
    names = gate_activation, activation, activation if output_activation is None else output_activation
    activations = tuple(checks.activation(frozen(name)) for name in names)
    if len(gates) == 3:
        w_ih, w_hh = _couple_gates(w_ih, w_hh, table, activations[0])
    spec = CellSpec(
        w_ih.shape[1],
        hidden,
        outputs,
        activations,
        (clip(gate_clip, "gate_clip"), clip(cell_clip, "cell_clip"), clip(proj_clip, "proj_clip")),
        "peephole" in given,
        "layer_norm" in given,
        "projection" in given,
        checks.flag(reverse, "reverse"),
        flips_output,
    )
    return Snapshot(spec, CellWeights(w_ih, w_hh, table, projection, shift))


def _rows(values: np.ndarray, name: str, count: int, length: int) -> np.ndarray:
    if values.shape not in ((count, length), (count * length,)):
        raise ValueError(f"{name} must be [{count * length}] or [{count}, {length}], got {values.shape}")
    return values.reshape(count, length)


def _couple_gates(w_ih: np.ndarray, w_hh: np.ndarray, table: np.ndarray, gate: tuple[Any, ...]) -> list[np.ndarray]:
    """CIFG as an ordinary cell: 1 - sigmoid(z) is sigmoid(-z), so the input gate is the forget gate negated."""
    if gate != ("sigmoid",) and (gate[0], gate[-1]) != ("hardsigmoid", 0.5):
        raise ValueError(f"coupled input and forget gates need a sigmoid or hardsigmoid, got {gate[0]!r}")
    table[[BIAS, PEEPHOLE]], table[GAIN] = -table[[BIAS + FORGET, PEEPHOLE + FORGET]], table[GAIN + FORGET]
    return [np.concatenate([-matrix[: table.shape[1]], matrix]) for matrix in (w_ih, w_hh)]
