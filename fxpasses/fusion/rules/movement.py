"""Operators that assemble a tensor from pieces. Each piece is read under a mask."""

from __future__ import annotations

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from fxpasses.fusion.index import ZERO, Index, Poly, dot, flatten, product, unflatten
from fxpasses.fusion.ir import Mask, Value, position_type, shape_of, strides_of, val
from fxpasses.fusion.lowering import Site, lowers, signed_argument, size_argument
from fxpasses.fusion.rules.views import index_at, not_a_relayout, position, replaced

aten = torch.ops.aten
MAX_PIECES = 16  # every element tests every piece's mask


def bounds(at: Poly, extent: Poly) -> Mask:
    """The conditions for `at` to lie in [0, extent), less those that always hold."""
    room = extent - 1 - at
    return (at,) if room.is_at_least_zero else (at, room)


def read_inside(site: Site, x: Node, index: Index, dims: Sequence[int], outside: Value, also: Mask = ()) -> Value:
    """An element of `x`, or `outside` where the index leaves it along `dims`."""
    mask = tuple(condition for d in dims for condition in bounds(index[d], shape_of(x)[d]))
    return site.within(mask + also, lambda inner: inner.read(x, index), outside)


def _too_many_pieces(node: Node, pieces: list[Node], dim: int) -> str | None:
    return f"it joins more than {MAX_PIECES} tensors" if len(pieces) > MAX_PIECES else None


@lowers(aten.cat.default, refuse=_too_many_pieces)
def _cat(site: Site, pieces: list[Node], dim: int) -> Value:
    value, start = site.operand(0), ZERO
    for piece in pieces:
        value = read_inside(site, piece, replaced(site.index, dim, site.index[dim] - start), [dim], value)
        start += shape_of(piece)[dim]
    return value


def _unpadded(site: Site, pad: list[Any]) -> tuple[list[Poly], range]:
    """The site's index into the tensor that is padded, and the dimensions along which it may lie outside."""
    index, dims = list(site.index), range(-1, -len(pad) // 2 - 1, -1)
    for d, before in zip(dims, pad[::2], strict=True):
        index[d] -= signed_argument(before)
    return index, dims


@lowers(aten.constant_pad_nd.default)
def _pad(site: Site, x: Node, pad: list[Any], fill: Any) -> Value:
    index, dims = _unpadded(site, pad)
    return read_inside(site, x, tuple(index), dims, site.operand(fill))


def _pad_with_own(mirrors: bool, site: Site, x: Node, pad: list[Any]) -> Value:
    b, (index, dims) = site.build, _unpadded(site, pad)
    for d in dims:
        extent = shape_of(x)[d]
        at, last = (b.index(n, position_type(extent)) for n in (index[d], extent - 1))
        if mirrors:
            at = b.apply("sub", last, b.apply("abs", b.apply("sub", last, b.apply("abs", at))))
        index[d] = site.clamped(at, extent)
    return site.read(x, index)


for _rank in (1, 2, 3):
    lowers(getattr(aten, f"reflection_pad{_rank}d").default)(partial(_pad_with_own, True))
    lowers(getattr(aten, f"replication_pad{_rank}d").default)(partial(_pad_with_own, False))


def exact_quotient(at: Poly, step: Poly | int) -> tuple[Poly, Mask]:
    """`at / step`, and the condition for it to be whole."""
    return at // step, (-(at % step),)


@lowers(aten.slice_scatter.default)
def _slice_scatter(site: Site, base: Node, piece: Node, dim: int, start: Any, end: Any, step: Any) -> Value:
    at, whole = exact_quotient(site.index[dim] - position(start, base, dim), size_argument(step))
    return read_inside(site, piece, replaced(site.index, dim, at), [dim], site.operand(base), whole)


@lowers(aten.select_scatter.default)
def _select_scatter(site: Site, base: Node, piece: Node, dim: int, at: Any) -> Value:
    distance = site.index[dim] - position(at, base, dim)
    here = (distance, -distance)
    return site.within(here, lambda inner: inner.read(piece, replaced(site.index, dim)), site.operand(base))


@lowers(
    aten.as_strided_scatter.default,
    ignores=0,
    refuse=lambda node, base, piece, *window: not_a_relayout(base, *window),
)
def _as_strided_scatter(site: Site, base: Node, piece: Node, shape: Any, strides: Any, offset: Any) -> Value:
    address = dot(site.index, strides_of(base))
    return site.read(piece, index_at(address, shape_of(piece), tuple(map(size_argument, strides))))


@lowers(aten.flip.default)
def _flip(site: Site, x: Node, dims: list[int]) -> Value:
    flipped = {d % max(val(x).ndim, 1) for d in dims}
    return site.read(x, [shape_of(x)[d] - 1 - i if d in flipped else i for d, i in enumerate(site.index)])


@lowers(aten.roll.default)
def _roll(site: Site, x: Node, shifts: Any, dims: Any) -> Value:
    shifts, dims = ([n] if isinstance(n, int | Node) else n for n in (shifts, dims))
    shape = shape_of(x) if dims else (product(shape_of(x)),)  # with no dimension, it rolls the flattened tensor
    index = list(site.index) if dims else [flatten(site.index, shape_of(x))]
    for shift, d in zip(shifts, dims or [0], strict=True):
        index[d] = (index[d] + shape[d] - size_argument(shift)) % shape[d]
    return site.read(x, index if dims else unflatten(index[0], shape_of(x)))


@lowers(aten.repeat.default, rereads=1)
def _repeat(site: Site, x: Node, repeats: Any) -> Value:
    shape = shape_of(x)
    return site.read(x, [i % n for i, n in zip(site.index[len(site.index) - len(shape) :], shape, strict=True)])


def _triangle(sign: int, site: Site, x: Node, diagonal: Any) -> Value:
    above = site.index[-1] - site.index[-2] - signed_argument(diagonal)
    return site.within((above * sign,), lambda inner: inner.operand(x), site.operand(0))


lowers(aten.triu.default)(partial(_triangle, 1))
lowers(aten.tril.default)(partial(_triangle, -1))
