"""Long chains are cut, so that neither the stack nor the index formulas grow with them."""

import pytest
import torch
import torch.nn.functional as F

from fxpasses.fusion.index import Quotient
from fxpasses.fusion.roles import MAX_DIVISIONS
from fxpasses.fusion.rules.pooling import MAX_WINDOW
from tests.fusion.test_partitioner import schedule_of


def test_hundreds_of_views_in_a_row():
    def fn(x):
        x = x + 1
        for _ in range(501):
            x = x.t()
        return (x * 2,)

    assert len(schedule_of(fn, torch.randn(4, 5)).kernels) == 2


def nesting(poly):
    return max((1 + nesting(v.numerator) for v in poly.variables if isinstance(v, Quotient)), default=0)


@pytest.mark.parametrize("shuffle", [lambda x, y: x.t().reshape(6, 10), lambda x, y: (y + x.t()).view(6, 10)])
def test_many_transposes_and_reshapes(shuffle):
    def fn(x, y):
        for _ in range(40):
            x = shuffle(x, y)
        return (x,)

    schedule = schedule_of(fn, torch.randn(6, 10), torch.randn(10, 6))
    assert schedule.calls == []
    assert max(nesting(load.address) for region in schedule.regions for load in region.loads) <= 2 * MAX_DIVISIONS


def pools_of_pools(x):
    x, places = F.max_pool2d(x, 5, 1, 2, return_indices=True)
    return (torch.ops.aten.max_pool2d_with_indices_backward(x.clone(), x, [5], [1], [2], [1], False, places),)


def differences_of_a_pool(x):
    x = F.avg_pool2d(x, 5, 1, 2)
    for _ in range(4):
        x = x[..., 1:, :] + x[..., :-1, :].flip(-1)
    return (x,)


def many_pools(x):
    return (sum(F.max_pool2d(x[:, i], 5, 1, 2) for i in range(12)),)


@pytest.mark.parametrize("fn", [pools_of_pools, differences_of_a_pool, many_pools])
def test_a_kernel_writes_out_only_a_few_windows(fn):
    schedule = schedule_of(fn, torch.randn(2, 12, 30, 30))
    assert schedule.calls == []
    assert max(len(region.loads) for region in schedule.regions) <= 4 * MAX_WINDOW
