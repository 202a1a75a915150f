"""Seeded random problems, in any strides and with NaN and infinity in the data, through every candidate.

DNNOPS_TEST_SEEDS and DNNOPS_TEST_PROBLEMS lengthen the run: see docs/safety.md.
"""

import functools
import os

import pytest
import torch

import dnnops
from dnnops import running
from dnnops.gradients.reverse import reverse_of
from dnnops.inspection import capture
from tests.places import assert_gradient_matches, assert_matches, every_plan, flatten
from tests.problems import FAMILIES, Draw

SEEDS = range(*map(int, os.environ.get("DNNOPS_TEST_SEEDS", "2").split(":")))
PROBLEMS = int(os.environ.get("DNNOPS_TEST_PROBLEMS", 3))


def scattered(draw, place, values):
    """The same values on the device: with their axes in some order, and perhaps with gaps or off a boundary."""
    if 0 in values.stride():  # a broadcast array stays one
        distinct = values[tuple(slice(None if stride else 1) for stride in values.stride())]
        return scattered(draw, place, distinct.clone(memory_format=torch.contiguous_format)).expand(values.shape)
    axes = list(range(values.ndim))
    order = draw.option([axes, axes, [*axes[:1], *axes[2:], *axes[1:2]], draw.options.sample(axes, len(axes))])
    is_dense = draw.option([True, True, False])
    cuts = [(0, 1) if is_dense else (draw.sizes.choice([0, 0, 1]), draw.sizes.choice([1, 1, 2])) for _ in axes]
    shape = [first + values.shape[axis] * step for axis, (first, step) in zip(order, cuts, strict=True)]
    whole = torch.full(shape, torch.nan if values.is_floating_point() else 1, dtype=values.dtype, device=place.device)
    view = whole[tuple(slice(first, None, step) for first, step in cuts)].permute([order.index(axis) for axis in axes])
    return view.copy_(values)


def reversed_view(axes, tensor):
    """PyTorch has no negative strides, so these are NumPy's or CuPy's arrays."""
    axes = [axis for axis in axes if axis < tensor.ndim and 0 not in tensor.stride()]
    tensor = tensor.copy_(tensor.flip(axes)) if axes else tensor
    array = pytest.importorskip("cupy").asarray(tensor) if tensor.is_cuda else tensor.numpy()
    return array[tuple(slice(None, None, -1 if axis in axes else 1) for axis in range(tensor.ndim))]


def as_tensors(result):
    return tuple(
        part if isinstance(part, torch.Tensor | dnnops.Blocked) else torch.from_dlpack(part.copy())
        for part in flatten(result)
    )


def under_each_plan(check, op, *args, **kwargs):
    """Call check(result, plan) for each candidate, and count them."""
    call, arrays, plans = every_plan(op, *args, **kwargs)
    for plan in plans:
        check(as_tensors(running.runner(call, plan)(arrays)), plan)
    return len(plans)


def check_forward(draw, problem, arrays, expected, put):
    if not problem.is_one_call:
        assert_matches(problem.ours(*arrays), expected, problem.scale)
        return 1
    kind, out = draw.option(["tensors"] * 4 + ["blocked", "reversed", "out"]), {}
    if kind == "blocked" and problem.spatial:
        arrays[0] = put(dnnops.reorder(arrays[0], f"nC{'dhw'[5 - arrays[0].ndim :]}{draw.option([4, 8, 16])}c"))
    elif kind == "reversed" and draw.dtype is not torch.bfloat16:
        arrays = [reversed_view(draw.options.sample(range(5), 2), array) for array in arrays]
    elif kind == "out" and problem.has_out:
        out = {"out": put(draw.scatter(flatten(problem.ours(*arrays))[0]))}
        out["out"].fill_(77)

    def check(result, plan):
        assert_matches(result, expected, problem.scale, plan)
        for array in out.values():
            array.fill_(77)

    return under_each_plan(check, problem.ours, *arrays, **out)


def check_backward(draw, problem, arrays, put):
    wide = [array.double().requires_grad_() if array.is_floating_point() else array for array in problem.arrays]
    y = flatten(problem.theirs(*wide))[0]
    dy = draw.values(*y.shape)
    if not y.requires_grad:  # every window lay in the padding
        return 0
    expected = torch.autograd.grad(y, [array for array in wide if array.requires_grad], dy.double())
    operator, (*inputs, _), options = capture(problem.ours, *arrays)
    reverse, wanted = (
        reverse_of(operator, options, inputs),
        tuple(x is not None and x.is_floating_point() for x in inputs),
    )
    outputs, saved = reverse.run(inputs)
    cotangents = [put(draw.scatter(dy)), *[None] * (len(outputs) - 1)]

    def check(found, plan):
        for got, right in zip(found, expected, strict=True):
            assert_gradient_matches(got, right, 2 * problem.scale, plan)

    return under_each_plan(check, reverse.gradients, saved, cotangents, wanted)


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize("seed", SEEDS)
def test_random_problems(place, family, seed, tally):
    for number in range(max(PROBLEMS // 3, 1) if place.name == "simulated" else PROBLEMS):
        draw = Draw(family, seed, number)
        problem, draw.scatter = FAMILIES[family](draw), functools.partial(scattered, draw, place)
        print(f"problem {number}: {[(array.dtype, *array.shape) for array in problem.arrays]}")
        with place.placed(number) as put:
            arrays = [put(draw.scatter(array)) for array in problem.arrays]
            if draw.trains and draw.dtype.is_floating_point:
                plans = check_backward(draw, problem, arrays, put)
            else:
                expected = problem.theirs(*(x.double() if x.is_floating_point() else x for x in problem.arrays))
                plans = check_forward(draw, problem, arrays, expected, put)
        tally(f"random problems on {place.name}", bool(plans))
        tally(f"plans run for them on {place.name}", plans)
