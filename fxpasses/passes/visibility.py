"""Decides which roundings a program cannot see, and may therefore lose."""

from __future__ import annotations

from collections.abc import Hashable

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
    for node in reversed(graph.nodes):
        source = cast_source(node)
        if source is None and not moved_operands(node):
            continue
        needs_rounded[node] = observed[node] = (
            "the user casts it" if node.meta.get(PINNED) and policy != "all" else None
        )
        for reader in node.users:
            if kind_of(reader) is Kind.METADATA:
                continue
            if node in moved_operands(reader):
                needs, seen = needs_rounded[reader], observed[reader]
            else:
                seen = _seen_by(reader, node, policy)
                needs = _needed_by(reader, node, policy, observed) or seen
            needs_rounded[node], observed[node] = needs_rounded[node] or needs, observed[node] or seen
        if source is not None:
            reasons[node] = _reason_of_its_own(node, source, policy) or needs_rounded[node]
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


def _seen_by(reader: Node, value: Node, policy: str) -> str | None:
    if how := observation(reader, value):
        return f"the value is {how}"
    if policy == "all":
        return None
    if cast_source(reader) is not None and origin_of(reader) == "user":
        return "the user casts it"
    return _stored_by(reader)


def _stored_by(reader: Node) -> str | None:
    if reader.op == "output":
        return "the value is returned"
    return "the value is written in place" if written_operands(reader) else None


def _needed_by(reader: Node, value: Node, policy: str, observed: dict[Node, str | None]) -> str | None:
    if cast_source(reader) is value and widens(dtype_of(value), dtype_of(reader)):
        origin = origin_of(reader)
        if policy != "all" and origin != "promotion":
            return f"{_WRITERS[origin]} a cast that widens it"
        return observed[reader]
    if how := observation(reader, value):
        return f"the value is {how}"
    return _stored_by(reader) or f"{operator_name(reader.target) or reader.name} reads the value as it is stored"


def _keep_duplicates_of_kept(graph: Graph, reasons: dict[Node, str | None]) -> None:
    """torch's partitioner merges equal expressions and keeps the first node's meta, so they must share one fate."""
    if None not in reasons.values():
        return
    number: dict[Node, int] = {}
    numbers: dict[Hashable, int] = {}

    def key(argument: object) -> Hashable:
        if isinstance(argument, Node):
            return (number[argument],)
        if isinstance(argument, (list, tuple)):
            return tuple(map(key, argument))
        return argument if isinstance(argument, (int, float)) else signature(argument)

    for node in graph.nodes:
        pure = operator_name(node.target) and torch.Tag.nondeterministic_seeded not in node.target.tags
        if node.op == "call_function" and (pure or getattr(node.target, "__module__", "") == "_operator"):
            expression: Hashable = node.target, key(node.args), key(sorted(node.kwargs.items()))
        else:
            expression = node
        number[node] = numbers.setdefault(expression, len(numbers))
    kept = {number[cast]: reason for cast, reason in reasons.items() if reason is not None}
    for cast, reason in reasons.items():
        if reason is None and number[cast] in kept:
            reasons[cast] = f"it equals a rounding that stays: {kept[number[cast]]}"
