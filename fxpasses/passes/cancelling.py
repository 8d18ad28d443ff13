"""Removes casts: exact ones always, and roundings that `visibility` allows, at once or by marking them for fusion."""

from __future__ import annotations

from collections.abc import Callable
from functools import cached_property

import torch
from torch.fx import Graph, Node

from fxpasses._torch import size_hint
from fxpasses.passes import rounding
from fxpasses.passes.aliasing import Aliasing, returns_operand
from fxpasses.passes.builder import KEPT, PINNED, Builder
from fxpasses.passes.dtypes import can_skip, holds, widens
from fxpasses.passes.operators import Kind, cast_source, kind_of, moved_operands
from fxpasses.passes.origins import ORIGIN, Origin, origin_of
from fxpasses.passes.records import CastRecord, Records
from fxpasses.passes.values import dtype_of, same_layout
from fxpasses.passes.visibility import reasons_to_keep

aten = torch.ops.aten
_UNSEEN = "it is part of a round trip that no reader can see"


def cancel_casts(graph: Graph, records: Records, policy: str, *, mark_only: bool) -> bool:
    modified = False
    while True:  # a removal can bring two more casts together, as in fp64 -> fp32 -> fp16 -> fp32 -> fp64
        if _Sweep(graph, records).remove_exact_casts():
            modified = True
            continue
        reasons = reasons_to_keep(graph, policy)
        _agree_with_joint_graph(reasons, decide=not mark_only)
        removable = {cast for cast, reason in reasons.items() if reason is None}
        if mark_only or not removable or not _Sweep(graph, records).remove_roundings(removable):
            break
        modified = True
    _mark_and_record(graph, records, reasons, mark=mark_only)
    return modified


def respell_casts(graph: Graph) -> None:
    """Write every cast as `_to_copy(x, dtype=...)`, the one spelling that the fusion stage knows."""
    for node in graph.nodes:
        if (source := cast_source(node)) is not None and not returns_operand(node, source):
            node.meta[ORIGIN] = origin_of(node)
            if node.target is not aten._to_copy.default:  # the graph indexes its nodes by target
                with graph.inserting_before(node):
                    plain = graph.call_function(aten._to_copy.default, (source,), {"dtype": dtype_of(node)})
                plain.meta = node.meta
                node.replace_all_uses_with(plain)
                graph.erase_node(node)
            elif node.kwargs.keys() != {"dtype"}:
                node.kwargs = {"dtype": dtype_of(node)}


def _agree_with_joint_graph(reasons: dict[Node, str | None], *, decide: bool) -> None:
    """Forward and backward each see only some of a value's readers, so an earlier decision holds for both."""
    for cast, reason in reasons.items():
        mark = rounding.removable_rounding(cast)
        if mark is None:
            reasons[cast] = cast.meta.get(KEPT) or reason
        elif decide and mark.kept is None:
            mark.kept = reason is not None
            mark.reason = "its value is stored" if mark.kept else _UNSEEN
        elif decide and mark.kept:
            reasons[cast] = mark.reason


def _mark_and_record(graph: Graph, records: Records, reasons: dict[Node, str | None], *, mark: bool) -> None:
    marks: dict[Node, rounding.Rounding] = {}  # for each moved value, the marked rounding behind it
    for node in graph.nodes:
        if node not in reasons:
            if behind := [marks[operand] for operand in moved_operands(node) if operand in marks]:
                marks[node] = behind[0]
            continue
        if mark and rounding.KEY not in node.meta:
            if reasons[node]:
                node.meta[KEPT] = reasons[node]
            else:
                node.meta[rounding.KEY] = rounding.Rounding()
        if own := rounding.removable_rounding(node):
            marks[node] = own
        decider = own or marks.get(node.all_input_nodes[0])
        why = "it may go unless its value is stored" if decider else reasons[node] or "nothing reads it"
        records.remaining_casts.append(CastRecord.of(node, why, removed=False, rounding=decider))


def _stronger(first: Origin, second: Origin) -> Origin:
    return max(first, second, key=("promotion", "autocast", "unknown", "user").index)


class _Sweep:
    """One pass in graph order. A cast is removed by moving it up, across views and cat, to the casts it undoes."""

    def __init__(self, graph: Graph, records: Records) -> None:
        self.graph, self.records = graph, records
        self.build = Builder(graph)
        self.modified = False
        self._meets: dict[tuple[Node, torch.dtype], bool] = {}
        self._moved: dict[tuple[Node, torch.dtype, Origin], Node] = {}
        self._orphans: dict[Node, str] = {}  # casts and moves that may have lost their last reader, and why

    @cached_property
    def aliasing(self) -> Aliasing:
        """Every edit asks it first. A sweep that finds nothing to remove, as the last one does, seldom needs it."""
        return Aliasing(self.graph)

    def remove_exact_casts(self) -> bool:
        def lossless(partner: Node, source: Node, dtype: torch.dtype) -> bool:
            return can_skip(dtype_of(source), dtype_of(partner), dtype)

        widenings: dict[tuple[Node, torch.dtype], Node] = {}
        for cast in list(self.graph.nodes):
            if (source := cast_source(cast)) is None:
                continue
            before, after = dtype_of(source), dtype_of(cast)
            if before == after:
                if returns_operand(cast, source) or self._can_stand_in(source, cast):
                    self._replace(cast, source, "it casts to the same type")
            elif self._meets_partner(source, after, lossless):
                self._bypass(cast, source, "the cast before it loses nothing")
            elif holds(after, before) and (first := widenings.setdefault((source, after), cast)) is not cast:
                if self.aliasing.version(source, first) != self.aliasing.version(source, cast):
                    widenings[source, after] = cast
                elif not self.aliasing.memory(first).writes and self._can_stand_in(first, cast):
                    first.meta[ORIGIN] = _stronger(origin_of(first), origin_of(cast))
                    self._replace(cast, first, "an equal cast comes before it")
        return self._finish()

    def remove_roundings(self, removable: set[Node]) -> bool:
        for cast in list(self.graph.nodes):
            source = cast_source(cast)
            if source is None or not widens(dtype_of(source), dtype_of(cast)):
                continue
            if self._meets_partner(source, dtype_of(cast), lambda partner, *_: partner in removable, copy_shared=True):
                self._bypass(cast, source, _UNSEEN)
        return self._finish()

    def _meets_partner(
        self,
        start: Node,
        dtype: torch.dtype,
        is_partner: Callable[[Node, Node, torch.dtype], bool],
        copy_shared: bool = False,
    ) -> bool:
        """Whether a cast of `start` to `dtype`, moved up, arrives at a cast that it can skip."""
        pending = [start]
        while pending:  # not recursive: a chain of views can be thousands long
            if (node := pending.pop(), dtype) in self._meets:
                continue
            if (source := cast_source(node)) is not None:
                meets = dtype_of(source) != dtype_of(node) and is_partner(node, source, dtype)
            elif not (operands := moved_operands(node)):
                meets = False
            elif kind_of(node) is Kind.COPY and not copy_shared and len(self._readers(node)) > 1:
                meets = False  # a copy that others read too would have to be made twice
            elif unseen := [operand for operand in operands if (operand, dtype) not in self._meets]:
                pending += [node, *unseen]
                continue
            else:
                meets = any(self._meets[operand, dtype] for operand in operands)
            self._meets[node, dtype] = meets and not self.aliasing.memory(node).writes
        return self._meets[start, dtype]

    def _bypass(self, cast: Node, source: Node, why: str) -> None:
        dtype, origin = dtype_of(cast), origin_of(cast)
        pending = [source]
        while pending:
            node = pending[-1]
            operands = [
                n for n in moved_operands(node) if self._meets[n, dtype] and (n, dtype, origin) not in self._moved
            ]
            if operands:
                pending += operands
                continue
            if (pending.pop(), dtype, origin) not in self._moved:
                self._moved[node, dtype, origin] = self._in_type(node, dtype, origin)
                self._orphans[node] = why if cast_source(node) is None else _partner_reason(node, why)
        value = self._moved[source, dtype, origin]
        self.build.before(cast)
        if not self._can_stand_in(value, cast):
            value = self.build(aten.clone.default, value)
        value = self.build.restride(value, cast.meta["val"])
        self._register(cast)
        self._replace(cast, value, why)

    def _in_type(self, node: Node, dtype: torch.dtype, origin: Origin) -> Node:
        """The value of a partner cast or a move, in another type, computed at the same point in the program."""
        build = self.build
        build.before(node)
        if (source := cast_source(node)) is not None:
            origin = _stronger(origin, origin_of(node))
            value = build.cast(source, dtype, origin)
            if value is source and not self._reads_alike(source, node):
                value = build(aten.clone.default, source)
            if origin != "promotion" and holds(dtype_of(node), dtype_of(source)):
                source.meta[PINNED] = True
        else:
            operands = [
                self._moved.get((n, dtype, origin)) or build.cast(n, dtype, origin) for n in moved_operands(node)
            ]
            first = operands if isinstance(node.args[0], (list, tuple)) else operands[0]
            value = build(node.target, first, *node.args[1:], **node.kwargs)
        self._register(node)
        return value

    def _reads_alike(self, value: Node, copy: Node) -> bool:
        return same_layout(value.meta["val"], copy.meta["val"]) and not self.aliasing.written_after(value, copy)

    def _can_stand_in(self, value: Node, copy: Node) -> bool:
        # as_strided counts from the start of the storage.
        at_start = size_hint(value.meta["val"].storage_offset()) == 0 or not self._read_by_offset(copy)
        return at_start and self._reads_alike(value, copy) and self.aliasing.can_stand_in(value, copy)

    def _read_by_offset(self, value: Node) -> bool:
        pending = [value]
        while pending:
            readers = pending.pop().users
            if any(reader.op == "output" or "as_strided" in str(reader.target) for reader in readers):
                return True
            pending += [reader for reader in readers if kind_of(reader) is Kind.VIEW]
        return False

    def _register(self, anchor: Node) -> None:
        for node in self.build.created:
            self.aliasing.add(node, self.aliasing.position[anchor])

    def _replace(self, cast: Node, value: Node, why: str) -> None:
        self.records.removed_casts.append(CastRecord.of(cast, why, removed=True))
        self.aliasing.merge(cast, value)
        self.build.replace(cast, value)
        self.modified = True

    @staticmethod
    def _readers(node: Node) -> list[Node]:
        """Its users, less the checks of metadata that export puts before each cast."""
        return [user for user in node.users if user.target is not aten._assert_tensor_metadata.default]

    def _finish(self) -> bool:
        for node in reversed(self.graph.nodes) if self._orphans else ():
            if (node in self._orphans or kind_of(node) is Kind.VIEW) and not self._readers(node):
                if cast_source(node) is not None:
                    self.records.removed_casts.append(CastRecord.of(node, self._orphans[node], removed=True))
                for dead in (*node.users, node):
                    self.graph.erase_node(dead)
        return self.modified


def _partner_reason(partner: Node, why: str) -> str:
    lossless = holds(dtype_of(partner), dtype_of(partner.all_input_nodes[0]))
    return "it loses nothing, and is only cast again" if lossless else why
