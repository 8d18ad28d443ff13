"""Views: each maps an index into the result to an index into the source."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate
from operator import mul
from typing import Any

import torch
from torch.fx import Node

from fxpasses.fusion.index import ONE, ZERO, Index, Poly, dot, flatten, product, size, total, unflatten
from fxpasses.fusion.ir import Value, shape_of, strides_of, val
from fxpasses.fusion.lowering import Kind, Site, call_of, is_view, lowers, size_argument

aten = torch.ops.aten
_RESHAPES = (aten.view.default, aten._unsafe_view.default, aten._reshape_alias.default)


def replaced(index: Sequence[Poly], dim: int, *new: Poly) -> Index:
    dim %= len(index)
    return (*index[:dim], *new, *index[dim + 1 :])


def inserted(index: Index, dim: int, new: Poly) -> Index:
    dim %= len(index) + 1
    return (*index[:dim], new, *index[dim:])


def position(arg: Node | int | None, x: Node, dim: int) -> Poly:
    """A Python index, which may count from the end, clamped as a slice clamps it. The comparisons become guards."""
    start, extent = val(arg) if isinstance(arg, Node) else arg or 0, val(x).shape[dim]
    if start < 0:
        return ZERO if -start > extent else size(extent) - size(-start)
    return size(extent if start > extent else start)


def divides_index(node: Node) -> bool:
    """Whether it is a reshape that joins dimensions of its source, so that reading it takes a division."""
    if node.target not in (*_RESHAPES, aten.as_strided.default):
        return False
    old, new = ({1, *accumulate((n.hint for n in shape_of(x)), mul)} for x in (node.all_input_nodes[0], node))
    return not old <= new


@lowers(
    *_RESHAPES,
    aten.unsqueeze.default,
    aten.squeeze.default,
    aten.squeeze.dim,
    aten.squeeze.dims,
    aten.alias.default,
    aten.detach.default,
    kind=Kind.VIEW,
)
def _reshape(site: Site, x: Node, *_: Any) -> Value:
    new = [(i, n) for i, n in zip(site.index, shape_of(site.node), strict=True) if n != 1]
    old = list(shape_of(x))
    index: list[Poly] = []
    while old:  # Regroup the shortest runs of dimensions whose sizes agree, so that the others pass untouched.
        if old[0] == 1 or (new and old[0] == new[0][1]):
            index.append(ZERO if old.pop(0) == 1 else new.pop(0)[0])
            continue
        taken, given = 1, 0
        while product(old[:taken]) != product(n for _, n in new[:given]) and (taken, given) != (len(old), len(new)):
            more = product(n for _, n in new[:given]).hint < product(old[:taken]).hint or taken == len(old)
            taken, given = (taken, given + 1) if more and given < len(new) else (taken + 1, given)
        index += unflatten(flatten([i for i, _ in new[:given]], [n for _, n in new[:given]]), old[:taken])
        old, new = old[taken:], new[given:]
    return site.read(x, index)


def _resizes_elements(node: Node, x: Node, dtype: torch.dtype) -> str | None:
    return "it changes the size of an element" if dtype.itemsize != val(x).dtype.itemsize else None


@lowers(aten.view.dtype, kind=Kind.VIEW, refuse=_resizes_elements)
def _bitcast(site: Site, x: Node, dtype: torch.dtype) -> Value:
    return site.build.make("bitcast", dtype, (site.read(x, site.index),))


@lowers(aten.permute.default, kind=Kind.VIEW)
def _permute(site: Site, x: Node, dims: Sequence[int]) -> Value:
    order = [d % len(dims) for d in dims]
    return site.read(x, [site.index[order.index(d)] for d in range(len(dims))])


@lowers(aten.transpose.int, aten.t.default, kind=Kind.VIEW)
def _transpose(site: Site, x: Node, a: int = 0, b: int = -1) -> Value:
    index = list(site.index)
    if index:
        index[a], index[b] = index[b], index[a]
    return site.read(x, index)


lowers(aten.expand.default, kind=Kind.VIEW)(lambda site, x, *_: site.operand(x))


@lowers(torch.ops.prims.broadcast_in_dim.default, kind=Kind.VIEW)
def _broadcast_in_dim(site: Site, x: Node, shape: Any, dims: Sequence[int]) -> Value:
    return site.read(x, [site.index[d] for d in dims])


@lowers(aten.slice.Tensor, kind=Kind.VIEW)
def _slice(site: Site, x: Node, dim: int, start: Any, end: Any, step: Any) -> Value:
    at = position(start, x, dim) + site.index[dim] * size_argument(step)
    return site.read(x, replaced(site.index, dim, at))


@lowers(aten.select.int, kind=Kind.VIEW)
def _select(site: Site, x: Node, dim: int, at: Any) -> Value:
    return site.read(x, inserted(site.index, dim, position(at, x, dim)))


@lowers(aten.diagonal.default, kind=Kind.VIEW)
def _diagonal(site: Site, x: Node, offset: int, first: int, second: int) -> Value:
    *others, along = site.index
    rank, rest = val(x).ndim, iter(others)
    crossed = {first % rank: along + max(-offset, 0), second % rank: along + max(offset, 0)}
    return site.read(x, [crossed[d] if d in crossed else next(rest) for d in range(rank)])


@lowers(aten.unbind.int, kind=Kind.VIEW)
def _unbind(site: Site, x: Node, dim: int) -> Value:
    return _select(site, x, dim, site.result)


@lowers(aten.split.Tensor, aten.split_with_sizes.default, aten.unsafe_split.Tensor, kind=Kind.VIEW)
def _split(site: Site, x: Node, sizes: Any, dim: int) -> Value:
    start = total(size(part.shape[dim]) for part in val(call_of(site.node))[: site.result])
    return site.read(x, replaced(site.index, dim, start + site.index[dim]))


def dense_order(shape: Index, strides: Index) -> list[int] | None:
    """The dimensions longer than 1, slowest first, if they fill their memory with no gap or overlap."""
    order = sorted((d for d, n in enumerate(shape) if n != 1), key=lambda d: -strides[d].hint)
    expected = ONE
    for d in reversed(order):
        if strides[d] != expected:
            return None
        expected *= shape[d]
    return order


def index_at(address: Poly, shape: Index, strides: Index) -> Index:
    """Which element of a dense tensor lies at `address`."""
    order = dense_order(shape, strides) or []
    found = dict(zip(order, unflatten(address, [shape[d] for d in order]), strict=True))
    return tuple(found.get(d, ZERO) for d in range(len(shape)))


def not_a_relayout(x: Node, shape: Any, strides: Any, offset: Any) -> str | None:
    """Refuses a strided window unless it covers exactly the elements of `x`."""
    shape, strides = tuple(map(size_argument, shape)), tuple(map(size_argument, strides))
    is_result = x.op == "call_function" and not is_view(x)
    if (
        (offset is None or (offset == 0 and is_result and val(x).storage_offset() == 0))
        and product(shape) == product(shape_of(x))
        and None not in (dense_order(shape, strides), dense_order(shape_of(x), strides_of(x)))
    ):
        return None
    return "its strides do not cover exactly the source's elements"


@lowers(aten.as_strided.default, kind=Kind.VIEW, refuse=lambda node, *args: not_a_relayout(*args))
def _as_strided(site: Site, x: Node, shape: Any, strides: Any, offset: Any) -> Value:
    address = dot(site.index, [size_argument(stride) for stride in strides])
    return site.read(x, index_at(address, shape_of(x), strides_of(x)))
