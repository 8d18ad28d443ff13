"""Gives pointwise operators eager's strides while they are traced, where fake tensors would get them wrong.

Correcting them afterwards is too late: a `contiguous()` that wrongly seemed to do nothing has left no trace.
"""

from __future__ import annotations

import itertools
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.symbolic_shapes import statically_known_true

import fxpasses.fusion.rules  # noqa: F401
from fxpasses._torch import size_hint
from fxpasses.fusion.lowering import RULES
from fxpasses.passes.metadata import has_expanded_half

BROADCASTING = [
    op
    for op in RULES
    if torch.Tag.pointwise in op.tags and sum(str(argument.type) == "Tensor" for argument in op._schema.arguments) > 1
]


def without_expansion(op: Any, *args: Any, **kwargs: Any) -> Any:
    """The operator on operands that it broadcasts itself, or NotImplemented where that changes nothing."""
    if torch.Tag.pointwise not in op.tags or not has_expanded_half(args):
        return NotImplemented
    tensors = [x for x in args if isinstance(x, Tensor)]
    strides = ([size_hint(x.stride(d)) for d in _stored_dims(x)] for x in tensors)
    if all(slow > fast for each in strides for slow, fast in itertools.pairwise(each)):
        return NotImplemented
    stored = {d for x in tensors for d in _stored_dims(x)}  # another operand must supply the extent that is cut

    def cut(x: Any) -> Any:
        for d in range(-x.dim(), 0) if isinstance(x, Tensor) else ():
            if d in stored and _is(x.stride(d), 0) and statically_known_true(x.size(d) > 1):
                x = x.narrow(d, 0, 1)
        return x

    operands = list(map(cut, args))
    return NotImplemented if all(a is b for a, b in zip(operands, args, strict=True)) else op(*operands, **kwargs)


def _stored_dims(x: Tensor) -> list[int]:
    return [d for d in range(-x.dim(), 0) if not _is(x.stride(d), 0) and not _is(x.size(d), 1)]


def _is(size: Any, number: int) -> bool:
    return statically_known_true(size == number)
