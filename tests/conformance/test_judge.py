"""The searches do find a fault: each of these plants a small one."""

from dataclasses import replace

import pytest
import torch

from fxpasses.fusion.operators import OPERATORS, REDUCERS
from tests.conformance import test_operators, test_programs

pytestmark = pytest.mark.parametrize("target", ["evaluator"])


def test_an_operator_that_is_off_by_a_thousandth(target, search, monkeypatch):
    monkeypatch.setitem(OPERATORS, "sin", replace(OPERATORS["sin"], evaluate=lambda x: torch.sin(x) * 1.001))
    with pytest.raises(AssertionError, match="is wrong in"):
        test_operators.check("sin", target, search, most=4)


def test_a_chain_with_one_step_off_by_a_thousandth(target, search, monkeypatch):
    monkeypatch.setitem(OPERATORS, "sqrt", replace(OPERATORS["sqrt"], evaluate=lambda x: torch.sqrt(x) * 1.001))
    with pytest.raises(AssertionError, match="is wrong in"):
        test_operators.check("nn.functional.cosine_similarity", target, search, most=6)


def test_a_sum_that_misses_its_last_element(target, search, monkeypatch):
    short = replace(REDUCERS["sum"], evaluate=lambda x: (x[..., :-1].sum(-1, dtype=x.dtype),))
    monkeypatch.setitem(REDUCERS, "sum", short)
    with pytest.raises(AssertionError, match="is wrong in"):
        test_programs.run_programs(12, 0, target, search, monkeypatch)
