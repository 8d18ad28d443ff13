"""Reductions. The site's index runs over the input."""

from __future__ import annotations

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch.fx import Node

from fxpasses.fusion.builder import is_narrow
from fxpasses.fusion.index import Axis, axes_of, extent_of, flatten, product
from fxpasses.fusion.ir import Value, position_type, shape_of, val
from fxpasses.fusion.lowering import Kind, Site, lowers, reduced_dims

aten = torch.ops.aten


def _reduction(whole: list[Any], along: list[Any], lower: Callable[..., Value], **traits: Any) -> None:
    lowers(*whole, kind=Kind.REDUCTION, dims=lambda *_: None, **traits)(lower)
    lowers(*along, kind=Kind.REDUCTION, dims=lambda dim, *_: dim, **traits)(lower)


def _axes(site: Site) -> frozenset[Axis]:
    return axes_of([site.index[d] for d in reduced_dims(site.node)[1]])


def _wide(dtype: torch.dtype) -> torch.dtype:
    return torch.float32 if is_narrow(dtype) else dtype


def _accumulate(kind: str, site: Site, x: Node, *_: Any) -> Value:
    """Only a sum of halves accumulates in half; for a maximum it makes no difference."""
    b = site.build
    element = site.operand(x)
    if kind != "sum" or val(x).dtype != site.dtype:
        element = b.cast(element, _wide(site.dtype))
    return b.reduce(kind, _axes(site), element)[0]


def _count(site: Site, dtype: torch.dtype) -> Value:
    count = extent_of(_axes(site))
    if count.constant is None:
        return site.build.cast(site.build.index(count), dtype)
    return site.build.const(count.constant, dtype)


def _mean(site: Site, x: Node, *_: Any) -> Value:
    b = site.build
    if is_narrow(site.dtype) and val(x).dtype == site.dtype:  # a sum in half would overflow
        return b.reduce("welford", _axes(site), site.operand(x))[1]
    total = _accumulate("sum", site, x)
    return b.apply("div", total, _count(site, total.dtype))


def _variance(site: Site, x: Node, dim: Any, correction: Any = None, *_: Any) -> Value:
    b, wide = site.build, _wide(site.dtype)
    variance, mean = b.reduce("welford", _axes(site), site.operand(x))
    if site.result == 1:
        return mean
    if correction == 0:
        return variance
    count = _count(site, wide)
    freedom = b.apply("maximum", b.apply("sub", count, site.operand(1 if correction is None else correction, wide)), 0)
    return b.apply("mul", b.cast(variance, wide), b.apply("div", count, freedom))


def _deviation(site: Site, *args: Any) -> Value:
    value = _variance(site, *args)
    return value if site.result == 1 else site.build.apply("sqrt", value)


def _truth(kind: str, site: Site, x: Node, *_: Any) -> Value:
    return site.build.reduce(kind, _axes(site), site.operand(x, torch.bool))[0]


def _extreme_position(kind: str, site: Site, x: Node, *_: Any) -> Value:
    b, dims = site.build, reduced_dims(site.node)[1]
    shape = [shape_of(x)[d] for d in dims]
    position = b.index(flatten([site.index[d] for d in dims], shape), position_type(product(shape)))
    return b.reduce(f"arg{kind}", _axes(site), site.operand(x, _wide(val(x).dtype)), position)[1]


def _extreme_and_position(kind: str, site: Site, x: Node, *_: Any) -> Value:
    return (_extreme_position if site.result == 1 else _accumulate)(kind, site, x)


_reduction([aten.sum.default], [aten.sum.dim_IntList], partial(_accumulate, "sum"))
_reduction([aten.prod.default], [aten.prod.dim_int], partial(_accumulate, "prod"))
_reduction([aten.mean.default], [aten.mean.dim], _mean)
_reduction([], [aten.var.correction, aten.var_mean.correction], _variance)
_reduction([], [aten.std.correction, aten.std_mean.correction], _deviation)
_reduction([], [aten.aminmax.default], lambda site, x, *_: _accumulate(("min", "max")[site.result], site, x))
for _kind, _logical in (("max", aten.any), ("min", aten.all)):
    _packet = getattr(aten, _kind)
    _reduction([_packet.default], [getattr(aten, f"a{_kind}").default], partial(_accumulate, _kind))
    _reduction([], [_packet.dim], partial(_extreme_and_position, _kind))
    _reduction([], [getattr(aten, f"arg{_kind}").default], partial(_extreme_position, _kind))
    _reduction([_logical.default], [_logical.dim], partial(_truth, _kind))
    _reduction(
        [],
        [_logical.dims],
        partial(_truth, _kind),
        refuse=lambda node, x, dim, keepdim: "it reduces no dimension" if dim is not None and not dim else None,
    )
