"""Gives pointwise operators eager's strides while they are traced, where fake tensors would get them wrong.

Correcting them afterwards is too late: a `contiguous()` that wrongly seemed to do nothing has left no trace.
"""

from __future__ import annotations

import itertools
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing
from torch.fx.experimental.symbolic_shapes import statically_known_true

import fxpasses.fusion.rules  # noqa: F401
from fxpasses._torch import size_hint
from fxpasses.fusion.lowering import RULES
from fxpasses.passes.metadata import has_expanded_half
from fxpasses.passes.values import dim_order, is_dense, same_layout

aten = torch.ops.aten
# Eager lays their results out as it does a product's. Fake tensors follow the steps of a formula instead.
_LIKE_PRODUCTS = """copysign floor_divide heaviside logaddexp logaddexp2 logical_and logical_or logical_xor xlogy
    special_xlog1py hardsigmoid_backward hardswish_backward hardtanh_backward logit_backward softplus_backward"""
_PACKETS = [getattr(aten, name) for name in _LIKE_PRODUCTS.split()]
_PRODUCTS = {packet.Tensor if "Tensor" in packet.overloads() else packet.default for packet in _PACKETS}
_PRODUCTS.add(aten.div.Tensor_mode)
BROADCASTING = _PRODUCTS | {
    op
    for op in RULES
    if torch.Tag.pointwise in op.tags and sum(str(argument.type) == "Tensor" for argument in op._schema.arguments) > 1
}


def laid_out_as(result: Any, expected: Any) -> Any:
    if not isinstance(result, Tensor) or not isinstance(expected, Tensor) or result.dim() != expected.dim():
        return result
    if same_layout(result, expected) or not is_dense(expected):
        return result
    order = dim_order(expected)
    packed = result.permute(order).clone(memory_format=torch.contiguous_format)
    return packed.permute([order.index(dim) for dim in range(len(order))])


def as_in_eager(op: Any, *args: Any, **kwargs: Any) -> Any:
    """Something with the layout of the operator's results. It leaves no trace."""
    with disable_proxy_modes_tracing():
        return args[0] * args[1] if op in _PRODUCTS else op(*args, **kwargs)


def with_eager_strides(op: Any, *args: Any, **kwargs: Any) -> Any:
    """The operator on operands that make it trace as eager runs, or NotImplemented where it already does."""
    operands = _unexpanded(args) if torch.Tag.pointwise in op.tags and has_expanded_half(args) else args
    if op in _PRODUCTS:
        with disable_proxy_modes_tracing():
            traced = op(*operands, **kwargs)
        if not same_layout(traced, wanted := as_in_eager(op, *operands, **kwargs)):
            operands = [laid_out_as(_broadcast(x, wanted), wanted) for x in operands]
    return NotImplemented if all(map(operator.is_, operands, args)) else op(*operands, **kwargs)


def _broadcast(x: Any, result: Tensor) -> Any:
    return x.expand(result.shape) if isinstance(x, Tensor) and x.dim() and not same_layout(x, result) else x


def _unexpanded(args: Sequence[Any]) -> Sequence[Any]:
    """So that the operator broadcasts them itself."""
    tensors = [x for x in args if isinstance(x, Tensor)]
    strides = ([size_hint(x.stride(d)) for d in _stored_dims(x)] for x in tensors)
    if all(slow > fast for each in strides for slow, fast in itertools.pairwise(each)):
        return args
    stored = {d for x in tensors for d in _stored_dims(x)}  # another operand must supply the extent that is cut

    def cut(x: Any) -> Any:
        for d in range(-x.dim(), 0) if isinstance(x, Tensor) else ():
            if d in stored and _is(x.stride(d), 0) and statically_known_true(x.size(d) > 1):
                x = x.narrow(d, 0, 1)
        return x

    return list(map(cut, args))


def _stored_dims(x: Tensor) -> list[int]:
    return [d for d in range(-x.dim(), 0) if not _is(x.stride(d), 0) and not _is(x.size(d), 1)]


def _is(size: Any, number: int) -> bool:
    return statically_known_true(size == number)
