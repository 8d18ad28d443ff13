"""Gives one thread the same place in each of a few pieces of a pointwise region.

The pieces of a `cat` then share what they read and compute, and need no masks. Interleaved channels, as in a pixel
shuffle, come from the same vector loads.
"""

from __future__ import annotations

import math
from dataclasses import replace

import torch

from fxpasses.fusion.builder import Builder, moved_stores, substituted
from fxpasses.fusion.groups import MAX_OPERATORS
from fxpasses.fusion.index import ZERO, Axis, Poly, extent_of
from fxpasses.fusion.ir import Region, Store, Value, fastest_axis

MAX_PIECES = 4
MIN_RUN = 16  # neighbouring elements that a piece must still store


def unrolled(region: Region, build: Builder) -> Region:
    if region.reduced or not (found := _cut(region)):
        return region
    axis, count = found
    inner = Axis(axis.extent // count)
    within = ZERO if inner.extent == 1 else Poly.of(inner)
    stores = [store for i in range(count) for store in _piece(region, build, {axis: within + inner.extent * i})]
    axes = tuple(inner if a is axis else a for a in region.axes if a is not axis or within.axes)
    result = replace(region, axes=axes, stores=tuple(stores))
    return result if len(result.values) <= MAX_OPERATORS else region


def _cut(region: Region) -> tuple[Axis, int] | None:
    conditions = [condition for value in region.values if value.op == "inside" for condition in value.attr]
    elements = extent_of(region.axes).hint
    for place, axis in enumerate(region.axes):
        extent = piece = axis.extent.constant or 0
        for condition in conditions:
            if (start := (Poly.of(axis) - condition).constant) is not None:
                piece = math.gcd(piece, start)
        interleaved = (x for x in region.loads if fastest_axis(x) is axis and x.bytes >= elements)
        if 1 < extent <= MAX_PIECES and any(x.address.stride(region.axes[-1]) == extent for x in interleaved):
            piece = 1
        if 0 < piece < extent <= MAX_PIECES * piece and piece * extent_of(region.axes[place + 1 :]).hint >= MIN_RUN:
            return axis, extent // piece
    return None


def _piece(region: Region, build: Builder, moved: dict[Axis, Poly]) -> list[Store]:
    def decided(value: Value, args: tuple[Value, ...]) -> Value | None:
        if value.op == "inside":
            mask = substituted(value.attr, moved)
            if (always := all(c.is_at_least_zero for c in mask)) or any((-c - 1).is_at_least_zero for c in mask):
                return build.const(always, torch.bool)
        if value.op == "where" and args[0].op == "const":
            return args[1] if args[0].attr else args[2]
        return None

    new = build.rewrite((store.value for store in region.stores), decided, moved)
    return moved_stores(region.stores, new, moved)
