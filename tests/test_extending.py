"""What docs/architecture.md says a new operator takes is enough, on both backends."""

from dataclasses import dataclass

import torch
import torch.nn.functional as TF

import dnnops
from dnnops.dispatch import call
from dnnops.kernels.formulas import ACTIVATIONS, Formula
from dnnops.kernels.language import minimum
from dnnops.kernels.reducers import Sum
from dnnops.ops.pool import Pool
from dnnops.ops.spatial import Format, window_axes
from dnnops.planner.problem import Operator
from tests.places import assert_matches

X = torch.randn(2, 5, 9, 11, generator=torch.Generator().manual_seed(0))


def test_an_element_wise_operator_is_one_row(place, monkeypatch):
    softsign = Formula(lambda xp, x: x / (1 + xp.abs(x)), lambda xp, x: xp.pow(1 + xp.abs(x), -2))
    monkeypatch.setitem(ACTIVATIONS, "softsign", softsign)
    x, weight = X.double().requires_grad_(), X[0, :, None, :3, :3]
    place.check(TF.softsign(x), dnnops.eltwise, place.put(X), "softsign")
    expected = TF.softsign(TF.conv2d(x, weight.double(), groups=5))
    place.check(expected, dnnops.depthwise_conv, place.put(X), place.put(weight), activation="softsign")
    gradient = dnnops.grad(lambda x: dnnops.eltwise(x, "softsign").sum())(place.put(X))
    assert_matches(gradient, *torch.autograd.grad(TF.softsign(x).sum(), x))


@dataclass(frozen=True)
class Minimum(Sum):
    def padding(self, dtype):
        return dtype.highest

    def start(self, site):
        return (site.job.x.dtype.highest,)

    def merge(self, earlier, later):
        return (minimum(earlier[0], later[0]),)


def check_min_pool(x, size):
    form = Format.parse(None, x, {})
    return Pool(x, form, window_axes(form.canonical(x).shape[2:], size, 1, 1, 1), Minimum())


def test_a_window_operator_is_a_reducer_and_a_check(place):
    operator = Operator(("x",), check_min_pool)
    for layout in "nchw", "nhwc", "nChw8c":
        place.check(-TF.max_pool2d(-X, 3, 1, 1), call, operator, (place.put(X, layout), None), (3,))
