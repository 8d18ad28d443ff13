"""Turns a group into a region: lowers its members, chooses what waits between phases, and settles the roundings."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace
from functools import partial

import torch
from torch.fx import Node

from fxpasses.fusion.builder import Builder, is_narrow
from fxpasses.fusion.groups import Group
from fxpasses.fusion.ir import Region, Store, Value, inputs_of, lead_access, memory_order, reachable
from fxpasses.fusion.lowering import Lowering
from fxpasses.fusion.online import is_softmax_sum, without_waiting
from fxpasses.fusion.operators import OPERATORS, REDUCERS
from fxpasses.fusion.unrolling import unrolled


def build_region(group: Group, stored: Container[Node], lowering: Lowering) -> Region:
    assert group.structure is not None
    every = {}
    for member in group.members:
        value = lowering.local[member.node] = lowering.compute(member.node, member.index)
        every[member.node] = Store(member.result, value, member.span - member.reduced, member.in_place)
    stores = tuple(store for node, store in every.items() if node in stored)
    region = Region(group.axes, *group.structure, stores, (), tuple(lowering.visited))
    if region.reduced and all(value.attr.axes != region.reduced for value in region.reductions):
        # Its readers were masked out. The loops are laid out around it, so it stays.
        unread = next(m.node for m in group.reductions if (m.span, m.reduced) == (group.span, region.reduced))
        region = replace(region, stores=(*stores, every[unread]))
    if not region.reduced:  # a member that is not stored has no say in the order of the loops
        axes = memory_order(region.axes, lead_access(region.accesses))
        region = region if axes == region.axes else replace(region, axes=axes)
    roundings = list(filter(_is_rounding, region.values))
    region = without_waiting(region, lowering.build, _stored(region))
    region = _finish(region, _choose_held(region), roundings, lowering.build)
    return unrolled(region, lowering.build)


def _is_rounding(value: Value) -> bool:
    return value.op == "cast" and value.attr is not None


def _choose_held(region: Region) -> tuple[Value, ...]:
    """The fewest bytes an element from which later phases can work; among equals, those that leave least to redo."""
    if len(region.phases) < 2:
        return ()
    everywhere, reduced = frozenset(region.axes), region.reduced
    first, *later = map(inputs_of, region.phases)
    computed_first = reachable(first, lambda v: v.axes.isdisjoint(reduced))

    def outcome(chosen: set[Value]) -> tuple[tuple[int, int], dict[Value, None], list[Value]]:
        seen = set(computed_first)
        held: dict[Value, None] = {}
        redone = []
        for inputs in later:
            needed = reachable(inputs, lambda v: (v in chosen and v in seen) or v.axes.isdisjoint(reduced))
            for value in needed:
                if value in seen and value.axes == everywhere:
                    if value in chosen or value.op == "load":
                        held[value] = None
                    else:
                        redone.append(value)
            seen.update(needed)
        work = sum(OPERATORS[value.op].cost if value.op in OPERATORS else 1 for value in redone)
        return (sum(value.dtype.itemsize for value in held), work), held, redone

    chosen: set[Value] = set()
    (size, work), held, redone = outcome(chosen)
    for value in dict.fromkeys(redone):
        if value.dtype.itemsize > size or (_is_rounding(value) and value.attr.kept is False):
            continue
        cost, other, _ = outcome(chosen | {value})
        # Holding a value in half rounds it, which a few saved instructions are not worth.
        if cost < (size, work - 8 * _is_rounding(value)):
            chosen.add(value)
            (size, work), held = cost, other
    return tuple(held)


def _finish(region: Region, held: tuple[Value, ...], roundings: list[Value], build: Builder) -> Region:
    stored = _stored(region)
    _settle_roundings([*filter(_is_rounding, region.values), *roundings], stored, held)
    approximable = _approximable(region)
    removed = {value for value in region.values if _is_rounding(value) and not value.attr.kept}

    def change(removed: set[Value], value: Value, args: tuple[Value, ...]) -> Value | None:
        if value.op == "cast" and value.args[0] in removed:
            return build.cast(args[0].args[0], value.dtype)
        if value in approximable and (fast := f"fast_{value.op}") in OPERATORS:
            return build.apply("fast_div_normal" if value.op == "div" and _at_least_one(value.args[1]) else fast, *args)
        return first_sums.get(value)

    # A gradient that is rounded only to wait on chip is summed before that: parameters' gradients gain accuracy.
    first_sums: dict[Value, Value] = {}
    if late := {v for v in held if _is_rounding(v) and not (v.stage or v in stored) and _is_linear(region, v)}:
        sums = [value for value in region.reductions if value.stage == 1]
        unrounded = build.rewrite(sums, partial(change, removed | late))
        first_sums = {value: unrounded[value] for value in sums}
    new = build.rewrite((store.value for store in region.stores), partial(change, removed))
    stores = tuple(replace(store, value=new[store.value]) for store in region.stores)
    return replace(region, stores=stores, held=tuple(dict.fromkeys(new[value] for value in held)))


def _is_linear(region: Region, source: Value) -> bool:
    """Whether every result is linear in `source`, so that its readers need not agree on its last bits."""
    follows = {source}
    for value in region.values:
        if uses := [i for i, arg in enumerate(value.args) if arg in follows]:
            linear = {"mul": len(uses) == 1, "shared_mul": len(uses) == 1, "div": uses == [0], "where": 0 not in uses}
            summed = value.op == "reduce" and value.attr.kind == "sum"
            additive = value.op in ("add", "sub", "neg", "cast", "field") and value.dtype.is_floating_point
            if not (summed or additive or linear.get(value.op)):
                return False
            follows.add(value)
    return True


def _stored(region: Region) -> set[Value]:
    """Those that go to memory, or that something other than a cast reads."""
    stored = {store.value for store in region.stores}
    return stored.union(*(value.args for value in region.values if value.op != "cast"))


def _settle_roundings(roundings: list[Value], stored: set[Value], held: tuple[Value, ...]) -> None:
    """A removable rounding stays if its result goes to memory. The first region to compute it decides for all."""
    for value in roundings:
        mark = value.attr
        if value in stored and not mark.kept:
            mark.kept, mark.reason = True, "its result is stored"
        elif value in held and mark.kept is None:
            mark.kept, mark.reason = True, "its result waits on chip, in this type, between two phases of a kernel"
        elif mark.kept is None:
            mark.kept, mark.reason = False, "its result never leaves the kernel"


def _approximable(region: Region) -> set[Value]:
    """The float values of each element that the program rounds to a narrow type before anything can tell."""
    exact = {store.value for store in region.stores}
    for value in reversed(region.values):
        if value.op == "reduce":
            smooth = REDUCERS[value.attr.kind].smooth
        elif value.op in OPERATORS:
            smooth = OPERATORS[value.op].smooth
        else:
            smooth = value.op in ("cast", "field") and value.dtype.is_floating_point
        if not smooth or (value in exact and not (value.op == "cast" and is_narrow(value.dtype))):
            exact.update(value.args)
    # One value for each channel costs nothing, and forward and backward must agree on it.
    many = (value for value in region.values if len(value.axes) >= min(2, len(region.axes)))
    return {value for value in many if value not in exact and value.dtype == torch.float32}


def _at_least_one(value: Value) -> bool:
    """Whether it is `exp(x) + c` with c >= 1, as a sigmoid's denominator is, or else a softmax's."""
    operands = {arg.op: arg for arg in value.args}
    sigmoid = value.op == "add" and operands.keys() == {"exp", "const"} and operands["const"].attr >= 1
    return sigmoid or is_softmax_sum(value)
