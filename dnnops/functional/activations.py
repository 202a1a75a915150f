"""PyTorch's activations."""

from __future__ import annotations

from typing import Any

from dnnops.dispatch import call
from dnnops.interop.autocast import FLOAT32_ON_CUDA, autocast
from dnnops.kernels.formulas import Activation, Typed
from dnnops.ops import checks
from dnnops.ops.elementwise import CLAMPS, Mapped, activated
from dnnops.planner.dtypes import float32
from dnnops.planner.problem import Operator
from dnnops.planner.tensor import Tensor


def _check(x: Tensor, name: str, *parameters: Any) -> Mapped:
    if name == "gelu":
        is_exact = checks.one_of(parameters[0], "approximate", ("none", "tanh")) == "none"
        name, parameters = "gelu" if is_exact else "gelu_tanh", ()
    if name in ("sigmoid", "tanh") and x.dtype.kind in "iub":  # PyTorch promotes for these two
        return Mapped.checked(name, Typed(Activation(name), float32, float32), x)
    if name not in CLAMPS:
        checks.dtype_among(x, "input")
    problem = activated(x, name, *parameters)
    if name == "clip" and parameters[0] > parameters[1]:
        raise ValueError(f"min_val must not exceed max_val, got {parameters}")
    return problem


_ACTIVATE = Operator(("input",), _check)


def relu(input: Any, inplace: bool = False) -> Any:
    return call(_ACTIVATE, (input, input if inplace else None), ("relu",))


def relu6(input: Any, inplace: bool = False) -> Any:
    return call(_ACTIVATE, (input, input if inplace else None), ("relu6",))


def leaky_relu(input: Any, negative_slope: float = 0.01, inplace: bool = False) -> Any:
    return call(_ACTIVATE, (input, input if inplace else None), ("leaky_relu", negative_slope))


def elu(input: Any, alpha: float = 1.0, inplace: bool = False) -> Any:
    return call(_ACTIVATE, (input, input if inplace else None), ("elu", alpha))


def gelu(input: Any, approximate: str = "none") -> Any:
    return call(_ACTIVATE, (input, None), ("gelu", approximate))


def silu(input: Any, inplace: bool = False) -> Any:
    return call(_ACTIVATE, (input, input if inplace else None), ("silu",))


def mish(input: Any, inplace: bool = False) -> Any:
    return call(_ACTIVATE, (input, input if inplace else None), ("mish",))


def sigmoid(input: Any) -> Any:
    return call(_ACTIVATE, (input, None), ("sigmoid",))


def tanh(input: Any) -> Any:
    return call(_ACTIVATE, (input, None), ("tanh",))


def hardswish(input: Any, inplace: bool = False) -> Any:
    return call(_ACTIVATE, (input, input if inplace else None), ("hardswish",))


def hardsigmoid(input: Any, inplace: bool = False) -> Any:
    return call(_ACTIVATE, (input, input if inplace else None), ("hardsigmoid",))


def hardtanh(input: Any, min_val: float = -1.0, max_val: float = 1.0, inplace: bool = False) -> Any:
    return call(_ACTIVATE, (input, input if inplace else None), ("clip", min_val, max_val))


def softplus(input: Any, beta: float = 1.0, threshold: float = 20.0) -> Any:
    return call(_ACTIVATE, autocast(FLOAT32_ON_CUDA, input, None), ("softplus", beta, threshold))
