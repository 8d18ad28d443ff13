"""Long chains are cut, so that neither the stack nor the index formulas grow with them."""

import pytest
import torch

from fxpasses.fusion.index import Quotient
from fxpasses.fusion.roles import MAX_DIVISIONS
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
