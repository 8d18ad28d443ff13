"""Which types hold which: the one predicate for a lossless cast."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

import torch

from fxpasses._torch import real_tensors

HALF_TYPES = (torch.float16, torch.bfloat16)


class _Format(NamedTuple):
    digits: int  # significand bits, the implicit one included
    largest: float
    smallest: float  # above zero, subnormals included
    specials: frozenset[str]


def _format(dtype: torch.dtype, digits: int, smallest_exponent: int, specials: str) -> tuple[torch.dtype, _Format]:
    return dtype, _Format(digits, torch.finfo(dtype).max, 2.0**smallest_exponent, frozenset(specials.split()))


# Spelled out because torch.finfo says nothing of subnormals, infinities or signed zeros. Every format has NaN.
_FLOATS = dict(
    [
        _format(torch.float64, 53, -1074, "zero negative -zero inf"),
        _format(torch.float32, 24, -149, "zero negative -zero inf"),
        _format(torch.float16, 11, -24, "zero negative -zero inf"),
        _format(torch.bfloat16, 8, -133, "zero negative -zero inf"),
        _format(torch.float8_e5m2, 3, -16, "zero negative -zero inf"),
        _format(torch.float8_e4m3fn, 4, -9, "zero negative -zero"),
        _format(torch.float8_e5m2fnuz, 3, -17, "zero negative"),
        _format(torch.float8_e4m3fnuz, 4, -10, "zero negative"),
        _format(torch.float8_e8m0fnu, 1, -127, ""),
    ]
)
_SIGNED = (torch.int8, torch.int16, torch.int32, torch.int64)
_UNSIGNED = (torch.uint8, torch.uint16, torch.uint32, torch.uint64)
_RANGES = {torch.bool: (0, 1)} | {d: (torch.iinfo(d).min, torch.iinfo(d).max) for d in _SIGNED + _UNSIGNED}


@cache
def holds(outer: torch.dtype, inner: torch.dtype) -> bool:
    """Whether `outer` can represent every value of `inner`. Width is not enough: fp16 and bf16 differ both ways."""
    if outer == inner:
        return True
    if inner in _RANGES:
        low, high = _RANGES[inner]
        if outer in _RANGES:
            return _RANGES[outer][0] <= low and high <= _RANGES[outer][1]
        wide = _FLOATS.get(outer)
        return wide is not None and "zero" in wide.specials and max(-low, high) <= min(2**wide.digits, wide.largest)
    if inner not in _FLOATS or outer not in _FLOATS:
        return False
    wide, narrow = _FLOATS[outer], _FLOATS[inner]
    return (
        wide.digits >= narrow.digits
        and wide.largest >= narrow.largest
        and wide.smallest <= narrow.smallest
        and wide.specials >= narrow.specials
    )


def widens(source: torch.dtype, target: torch.dtype) -> bool:
    """Whether this is a cast from one floating type to a larger one that holds it."""
    return source != target and source in _FLOATS and holds(target, source)


def can_skip(first: torch.dtype, middle: torch.dtype, last: torch.dtype) -> bool:
    """Whether first -> last gives the same values as first -> middle -> last."""
    if not holds(middle, first):
        return False
    if last not in _RANGES or last == torch.bool or middle not in _FLOATS:
        return True
    # Out of range, an integer wraps around, and what a float gives depends on its type. Half types go by way of fp32.
    return holds(last, first) or (first in HALF_TYPES and middle == torch.float32)


def compute_type(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if dtype in HALF_TYPES else dtype


def round_scalar(value: float, dtype: torch.dtype) -> float:
    """A Python number as eager converts it to a floating type."""
    with real_tensors():
        return torch.tensor(value, dtype=torch.float64, device="cpu").to(dtype).item()
