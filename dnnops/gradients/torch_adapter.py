"""Every operator as one `torch.autograd.Function`."""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch

from dnnops.blocked import Blocked
from dnnops.dispatch import as_tuple, call
from dnnops.gradients.reverse import Reverse, reverse_of
from dnnops.interop.arguments import is_array
from dnnops.planner.problem import Operator


class DnnopsFunction(torch.autograd.Function):
    """`how` is the call's `Reverse`, and whether all its inputs are tensors."""

    @staticmethod
    def forward(context: Any, how: tuple[Reverse, bool], *inputs: Any) -> Any:
        reverse, has_only_tensors = context.how = how
        outputs, saved = reverse.run(inputs)
        if not has_only_tensors:
            # PyTorch checks that the tensors it keeps are not written before the backward pass. NumPy's must be copied.
            context.others = [
                None if isinstance(part, torch.Tensor) else part.copy() if is_array(part) else part for part in saved
            ]
            saved = tuple(part if isinstance(part, torch.Tensor) else None for part in saved)
        context.save_for_backward(*saved)
        if len(outputs) == 1:
            return outputs[0]
        context.set_materialize_grads(False)
        return outputs

    @staticmethod
    def backward(context: Any, *cotangents: Any) -> tuple[Any, ...]:
        (reverse, has_only_tensors), saved = context.how, context.saved_tensors
        if not has_only_tensors:
            saved = [other if tensor is None else tensor for tensor, other in zip(saved, context.others, strict=True)]
        return None, *reverse.gradients(saved, cotangents, context.needs_input_grad[1:])


# `Function.apply` wraps this in a microsecond of Python, which matters only under the transforms of `torch.func`.
_apply, _is_transformed = (
    super(torch.autograd.Function, DnnopsFunction).apply,
    torch._C._are_functorch_transforms_active,
)


def runner(operator: Operator, options: tuple[Any, ...], example: Sequence[Any]) -> Callable[[tuple[Any, ...]], Any]:
    if not isinstance(example[0], torch.Tensor):
        name, kind = operator.arrays[0], type(example[0]).__name__
        raise TypeError(f"to pass gradients on, {name} must be a plain PyTorch tensor, got a {kind}")
    reverse = reverse_of(operator, options, example[:-1])
    if any(isinstance(array, Blocked) for array in example) or reverse.problem.outputs[0].blocks:
        raise NotImplementedError("PyTorch cannot pass gradients through a Blocked")
    if not reverse.is_constant and not reverse.is_backward:
        reverse.check_differentiable()

    if example[-1] is not None:
        return functools.partial(_into, operator, options, bool(reverse.saved_inputs))
    if reverse.is_constant:
        return torch.no_grad()(functools.partial(call, operator, options=options))
    how = reverse, all(array is None or isinstance(array, torch.Tensor) for array in example)
    return lambda arrays: (DnnopsFunction.apply if _is_transformed() else _apply)(how, *arrays[:-1])


def _into(operator: Operator, options: tuple[Any, ...], keeps_inputs: bool, arrays: tuple[Any, ...]) -> Any:
    *inputs, out = arrays
    if not isinstance(out, torch.Tensor):
        raise TypeError(f"out must be a PyTorch tensor, to carry the gradient; got a {type(out).__name__}")
    inputs = [array.clone() if array is out and keeps_inputs else array for array in inputs]
    first, *rest = as_tuple(call(operator, (*inputs, None), options))
    if (out.dtype, out.shape) != (first.dtype, first.shape):
        raise ValueError(
            f"out must be {first.dtype} of shape {tuple(first.shape)}, got {out.dtype} of {tuple(out.shape)}"
        )
    return (out.copy_(first), *rest) if rest else out.copy_(first)
