"""Decides which roundings a program cannot see, and may therefore lose."""

from __future__ import annotations

from collections.abc import Hashable
from functools import cache
from typing import Any

import torch
from torch.fx import Graph, Node

from fxpasses.passes.aliasing import written_operands
from fxpasses.passes.builder import PINNED
from fxpasses.passes.dtypes import holds, widens
from fxpasses.passes.operators import Kind, cast_source, kind_of, moved_operands, observation, operator_name
from fxpasses.passes.origins import origin_of
from fxpasses.passes.values import dtype_of, signature

_WRITERS = {"user": "the user wrote", "autocast": "autocast made", "unknown": "the user may have written"}


def reasons_to_keep(graph: Graph, policy: str) -> dict[Node, str | None]:
    """For every cast, why it has to stay; None for a rounding that may go, together with the widenings after it."""
    reasons: dict[Node, str | None] = {}
    needs_rounded: dict[Node, str | None] = {}  # why this value's readers need it rounded
    observed: dict[Node, str | None] = {}  # the same for a widened value, whose readers take any fp32 number
    casts: dict[Node, Node] = {}  # and their sources
    moves: dict[Node, list[Node]] = {}
    for node in reversed(graph.nodes):
        if source := cast_source(node):
            casts[node] = source
        elif operands := moved_operands(node):
            moves[node] = operands
        else:
            continue
        needs = seen = "the user casts it" if node.meta.get(PINNED) and policy != "all" else None
        for reader in node.users:
            if node in moves.get(reader, ()):
                needs, seen = needs or needs_rounded[reader], seen or observed[reader]
            elif kind_of(reader) is not Kind.METADATA:
                its_need, its_view = _demands(reader, node, policy, casts, observed)
                needs, seen = needs or its_need or its_view, seen or its_view
        needs_rounded[node], observed[node] = needs, seen
        if source is not None:
            reasons[node] = _reason_of_its_own(node, source, policy) or needs
    _keep_duplicates_of_kept(graph, reasons)
    return reasons


def _reason_of_its_own(cast: Node, source: Node, policy: str) -> str | None:
    before, after, origin = dtype_of(source), dtype_of(cast), origin_of(cast)
    if before == after:
        return "its result must be a copy"
    if holds(after, before):
        return "its readers compute in the wider type"
    if not widens(after, before):
        return "it converts the value"
    if policy == "exact":
        return "the exact policy keeps every rounding"
    return f"{_WRITERS[origin]} it" if policy == "promotion" and origin != "promotion" else None


def _demands(
    reader: Node, value: Node, policy: str, casts: dict[Node, Node], observed: dict[Node, str | None]
) -> tuple[str | None, str | None]:
    """Why this reader needs the value rounded, and why it would if the value had been widened for it."""
    how = observation(reader, value)
    needs = seen = f"the value is {how}" if how else _stored_by(reader)
    if not how and policy == "all":
        seen = None
    elif not how and reader in casts and origin_of(reader) == "user":
        seen = "the user casts it"
    if casts.get(reader) is value and widens(dtype_of(value), dtype_of(reader)):
        if policy != "all" and (origin := origin_of(reader)) != "promotion":
            return f"{_WRITERS[origin]} a cast that widens it", seen
        return observed[reader], seen
    return needs or f"{operator_name(reader.target) or reader.name} reads the value as it is stored", seen


def _stored_by(reader: Node) -> str | None:
    if reader.op == "output":
        return "the value is returned"
    return "the value is written in place" if written_operands(reader) else None


def _keep_duplicates_of_kept(graph: Graph, reasons: dict[Node, str | None]) -> None:
    """torch's partitioner merges equal expressions and keeps the first node's meta, so they must share one fate."""
    if None not in reasons.values():
        return
    first: dict[Node, Node] = {}  # the earliest node that is equal
    expressions: dict[Hashable, Node] = {}

    def key(argument: object) -> Hashable:
        if isinstance(argument, Node):
            return first[argument]
        if isinstance(argument, (list, tuple)):
            return tuple(map(key, argument))
        return argument if isinstance(argument, (int, float, torch.dtype)) else signature(argument)

    for node in graph.nodes:
        first[node] = node
        if node.op == "call_function" and _is_pure(node.target):
            named = frozenset([(name, key(argument)) for name, argument in node.kwargs.items()])
            first[node] = expressions.setdefault((node.target, named, *map(key, node.args)), node)
    kept = {first[cast]: reason for cast, reason in reasons.items() if reason is not None}
    for cast, reason in reasons.items():
        if reason is None and first[cast] in kept:
            reasons[cast] = f"it equals a rounding that stays: {kept[first[cast]]}"


@cache
def _is_pure(target: Any) -> bool:
    if operator_name(target):
        return torch.Tag.nondeterministic_seeded not in target.tags
    return getattr(target, "__module__", "") == "_operator"
