import itertools

import pytest
import torch

from fxpasses.passes.dtypes import can_skip, holds

from .helpers import BF16, F16, F32, F64

FP8 = [torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e4m3fnuz, torch.float8_e5m2fnuz, torch.float8_e8m0fnu]
SMALL = [torch.bool, torch.int8, torch.uint8, torch.int16, torch.uint16, F16, BF16, *FP8]
EVERY = [*SMALL, torch.int32, torch.int64, F32, F64]


def every_value(dtype):
    if dtype == torch.bool:
        return torch.tensor([False, True])
    bits = torch.int8 if dtype.itemsize == 1 else torch.int16
    return torch.arange(torch.iinfo(bits).min, torch.iinfo(bits).max + 1).to(bits).view(dtype)


def identical(first, second):
    """Equal as numbers, with the sign of zero, and with all NaNs alike."""
    first, second = first.double(), second.double()
    return bool((((first == second) & (first.signbit() == second.signbit())) | (first.isnan() & second.isnan())).all())


@pytest.mark.parametrize("inner", SMALL, ids=str)
def test_holds_agrees_with_every_bit_pattern(inner):
    values = every_value(inner)
    assert {outer for outer in EVERY if holds(outer, inner)} == {o for o in EVERY if identical(values.to(o), values)}


@pytest.mark.parametrize("first", SMALL, ids=str)
def test_a_skipped_cast_changes_no_bit_pattern(first):
    values = every_value(first)
    skippable = [pair for pair in itertools.product(EVERY, EVERY) if can_skip(first, *pair)]
    assert skippable
    for middle, last in skippable:
        assert identical(values.to(middle).to(last), values.to(last)), (middle, last)


def test_width_is_not_containment():
    for first, second in [(F16, BF16), (torch.int32, F32), (torch.int64, F64), (torch.int8, torch.uint8)]:
        assert not holds(first, second) and not holds(second, first)
    assert holds(F64, torch.int32) and holds(F64, F32) and not holds(F32, torch.complex64)
