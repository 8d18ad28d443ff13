"""Loads at computed indices, and scatters of a few elements. An index out of range is an error, as in eager."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.fx import Node

from fxpasses.fusion.index import Index, Poly
from fxpasses.fusion.ir import Value, position_type, reachable, shape_of, val
from fxpasses.fusion.lowering import Site, is_tensor, lowers
from fxpasses.fusion.rules.views import replaced

aten = torch.ops.aten

MAX_SCATTERED = 8  # every element tests every index of its row


def _is_nonnegative(position: Value) -> bool:
    """Unless its arithmetic overflows."""
    known: set[Value] = set()
    for value in reachable([position]):
        keeps_sign = value.op in ("cast", "add", "minimum") and value.dtype.itemsize >= 4
        bounded = value.op == "maximum" and not known.isdisjoint(value.args)
        if bounded or (keeps_sign and known.issuperset(value.args)) or (value.op == "const" and value.attr >= 0):
            known.add(value)
    return position in known


def _lookup(site: Site, indices: Node, at: Index, extent: Poly, wrap: bool = False) -> Poly:
    # With this operator torch's decompositions, such as resampling's, vouch for their indices.
    vouched = site.node.target is aten._unsafe_index.Tensor
    b, kind = site.build, position_type(extent) if vouched else torch.int64
    position = b.cast(site.read(indices, at[len(at) - val(indices).ndim :]), kind)
    if wrap and not (vouched and _is_nonnegative(position)):
        wrapped = b.apply("add", position, b.index(extent, kind))
        position = b.apply("where", b.apply("lt", position, 0), wrapped, position)
    return site.clamped(position, extent) if vouched else site.checked(position, extent)


def _has_no_dimensions(node: Node, x: Node, *_: Any) -> str | None:
    return "it indexes a 0-dim tensor, or gives one" if 0 in (val(x).ndim, val(node).ndim) else None


@lowers(aten.gather.default, refuse=_has_no_dimensions)
def _gather(site: Site, x: Node, dim: int, indices: Node, sparse_grad: bool) -> Value:
    return site.read(x, replaced(site.index, dim, _lookup(site, indices, site.index, shape_of(x)[dim])))


@lowers(aten.index_select.default, refuse=_has_no_dimensions)
def _index_select(site: Site, x: Node, dim: int, indices: Node) -> Value:
    return site.read(x, replaced(site.index, dim, _lookup(site, indices, (site.index[dim],), shape_of(x)[dim])))


@lowers(aten.embedding.default)
def _embedding(site: Site, table: Node, indices: Node, *_: Any) -> Value:
    return site.read(table, (_lookup(site, indices, site.index[:-1], shape_of(table)[0]), site.index[-1]))


def _uses_mask(node: Node, x: Node, indices: list[Node | None]) -> str | None:
    masked = any(i is not None and val(i).dtype in (torch.bool, torch.uint8) for i in indices)
    return "it indexes with a mask" if masked else None


@lowers(aten.index.Tensor, aten._unsafe_index.Tensor, refuse=_uses_mask)
def _index(site: Site, x: Node, indices: list[Node | None]) -> Value:
    used = {d: i for d, i in enumerate(indices) if i is not None}
    rank = max(val(i).ndim for i in used.values())
    # The indices' broadcast shape stands where they stood if they are adjacent, and otherwise first.
    first = min(used) if max(used) - min(used) + 1 == len(used) else 0
    at, others = site.index[first : first + rank], iter(site.index[:first] + site.index[first + rank :])
    shape = enumerate(shape_of(x))
    return site.read(x, [_lookup(site, used[d], at, n, wrap=True) if d in used else next(others) for d, n in shape])


def _scatters_many(node: Node, base: Node, dim: int, indices: Node, *_: Any) -> str | None:
    if 0 in (val(base).ndim, val(indices).ndim):
        return "it scatters a 0-dim tensor"
    if not 0 < (shape_of(indices)[dim].constant or 0) <= MAX_SCATTERED:
        return f"it scatters more than {MAX_SCATTERED} elements into a row"
    return "it leaves rows out" if replaced(shape_of(indices), dim) != replaced(shape_of(base), dim) else None


def _scatter(adds: bool, site: Site, base: Node, dim: int, indices: Node, source: Any) -> Value:
    """The gradient of a maximum or of a gather, which then needs no tensor of zeros."""
    b, value, extent = site.build, site.operand(base), shape_of(base)[dim]
    kind = position_type(extent)
    for column in range(shape_of(indices)[dim].hint):
        at = replaced(site.index, dim, Poly.of(column))
        hit = b.apply("eq", b.index(_lookup(site, indices, at, extent), kind), b.index(site.index[dim], kind))
        new = site.read(source, at) if is_tensor(source) else site.operand(source)
        value = b.apply("where", hit, b.apply("add", value, new) if adds else new, value)
    return value


lowers(aten.scatter.src, aten.scatter.value, refuse=_scatters_many)(partial(_scatter, False))
lowers(aten.scatter_add.default, refuse=_scatters_many)(partial(_scatter, True))
