"""PyTorch's activations."""

from __future__ import annotations

from typing import Any

from dnnops.dispatch import call
from dnnops.functional.common import FLOAT32_ON_CUDA, autocast
from dnnops.ops import checks
from dnnops.ops.elementwise import Mapped, activated
from dnnops.planner.dtypes import FLOATS, float32
from dnnops.planner.problem import Operator
from dnnops.planner.tensor import Tensor


def _check(x: Tensor, name: str, *parameters: Any) -> Mapped:
    if name == "clip" and checks.real(parameters[0], "min_val", finite=False) > checks.real(
        parameters[1], "max_val", finite=False
    ):
        raise ValueError(f"min_val must not exceed max_val, got {parameters}")
    if name == "gelu":
        name, parameters = (
            {"none": name, "tanh": "gelu_tanh"}[checks.one_of(parameters[0], "approximate", ("none", "tanh"))],
            (),
        )
    problem = activated(x, name, *parameters)
    if x.dtype in FLOATS or name in ("relu", "relu6", "clip"):
        return problem
    checks.dtype_among(x, "input", [x.dtype] if name in ("sigmoid", "tanh") else FLOATS)
    return Mapped.checked(name, problem.formula._replace(result=float32), x)  # as PyTorch, which promotes these two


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
