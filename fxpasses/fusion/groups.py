"""Groups of roots that share one iteration space, and when two groups can become one."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import torch
from torch.fx import Node

from fxpasses.fusion.caching import cached_property
from fxpasses.fusion.index import ZERO, Axis, Index, Poly, Quotient, axes_of, dot, extent_of, flatten
from fxpasses.fusion.ir import (
    Access,
    fastest_axis,
    lead_access,
    loads_of,
    memory_order,
    reachable,
    shape_of,
    strides_of,
    val,
)
from fxpasses.fusion.lowering import RULES, Kind, Lowering, call_of, reduced_dims

# A larger region is split. These keep a kernel within its registers and its parameter space.
MAX_MEMBERS, MAX_OPERATORS, MAX_TENSORS, MAX_REDUCTIONS = 32, 480, 48, 10
MAX_SEGMENT = 128  # kept elements that one block combines in a nested reduction
MAX_CROSSWISE = 16384  # accumulators that one block keeps for reductions across its rows
FEW_ROWS, LONG_ROW = 256, 768  # across few long rows, a second kernel costs less than partials and a grid barrier
LAUNCH_BOUND_ELEMENTS = 1 << 15  # below this, a launch costs more than any access pattern

Axes = frozenset[Axis]
Substitution = dict[Axis, Poly]


@dataclass(frozen=True)
class Member:
    """A root, placed in an iteration space. A reduction's `index` runs over its input, of which `dims` go."""

    node: Node
    index: Index
    dims: tuple[int, ...]
    result: Access
    loads: tuple[Access, ...]
    scalars: tuple[Node, ...]  # 0-dim CPU tensors
    operators: int

    @cached_property
    def span(self) -> Axes:
        return axes_of(self.index)

    @cached_property
    def reduced(self) -> Axes:
        return axes_of([self.index[d] for d in self.dims])

    @property
    def in_place(self) -> bool:
        return self.result.tensor is not self.node

    def substitute(self, axes: Substitution) -> Member:
        if self.span.isdisjoint(axes):
            return self
        result, *loads = [Access(a.tensor, a.address.substitute(axes)) for a in (self.result, *self.loads)]
        index = tuple([i.substitute(axes) for i in self.index])
        return Member(self.node, index, self.dims, result, tuple(loads), self.scalars, self.operators)


def member_for(node: Node, lowering: Lowering) -> Member:
    is_reduction = RULES[call_of(node).target].kind is Kind.REDUCTION
    source, dims = reduced_dims(node) if is_reduction else (node, [])
    index = tuple(ZERO if n == 1 else Poly.of(Axis(n)) for n in shape_of(source))
    values = reachable([lowering.compute(node, index)])
    keepdim = val(node).ndim == len(index)
    kept = [ZERO if d in dims else i for d, i in enumerate(index) if keepdim or d not in dims]
    target = node.all_input_nodes[0] if node.target is torch.ops.aten.copy_.default else node
    loads = dict.fromkeys(Access(load.tensor, load.address) for load in loads_of(values))
    scalars = tuple(v.attr for v in values if v.op == "scalar" and isinstance(v.attr, Node))
    result = Access(target, dot(kept, strides_of(target)))
    member = Member(node, index, tuple(dims), result, tuple(loads), scalars, len(values))
    # Where a reshape divides an axis evenly, make two axes of it.
    while split := next((s for load in member.loads for s in _splits(load.address) if s.keys() <= member.span), None):
        member = member.substitute(split)
    return member


def _splits(address: Poly) -> Iterator[Substitution]:
    for quotient in address.variables:
        if isinstance(quotient, Quotient):
            yield from _splits(quotient.numerator)
            for axis in quotient.numerator.variables:
                stride = quotient.numerator.stride(axis)
                if isinstance(axis, Axis) and len(stride.terms) == 1 and stride.hint > 0:
                    inner = quotient.divisor // stride
                    if not inner.variables and inner not in (ZERO, 1, axis.extent) and axis.extent.multiple_of(inner):
                        yield {axis: _split(axis, Axis(inner))}


def _split(axis: Axis, inner: Axis) -> Poly:
    return Poly.of(Axis(axis.extent // inner.extent)) * inner.extent + Poly.of(inner)


@dataclass(frozen=True)
class Group:
    members: tuple[Member, ...]  # producers first

    @cached_property
    def span(self) -> Axes:
        return frozenset().union(*(member.span for member in self.members))

    @cached_property
    def loads(self) -> list[Access]:
        return [load for member in self.members for load in member.loads]

    @cached_property
    def results(self) -> list[Access]:
        return [member.result for member in self.members]

    @cached_property
    def axes(self) -> tuple[Axis, ...]:
        ordered = dict.fromkeys(axis for m in self.members for i in m.index for axis in i.leaves)
        return memory_order(ordered, lead_access([*self.results, *self.loads]))  # type: ignore[arg-type]

    @cached_property
    def reductions(self) -> list[Member]:
        return [member for member in self.members if member.reduced]

    @cached_property
    def directions(self) -> set[Axis]:
        """The axes along which its full-size tensors are contiguous."""
        elements = extent_of(self.span).hint
        full = (a for a in (*self.results, *self.loads) if a.elements == elements)
        return set(filter(None, map(fastest_axis, full)))

    @cached_property
    def ancestors(self) -> dict[Node, set[Node]]:
        """For each member, the members it depends on."""
        found: dict[Node, set[Node]] = {}
        for member in self.members:
            direct = {load.tensor for load in member.loads if load.tensor in found}
            found[member.node] = direct.union(*(found[node] for node in direct))
        return found

    @cached_property
    def structure(self) -> tuple[Axes, Axes] | None:
        """The region's `reduced` and `segment` axes, or None if no kernel could run these members together."""
        choices = dict.fromkeys(m.reduced for m in self.reductions if m.span == self.span)
        for reduced in choices or [frozenset()]:
            segment = self._segment(reduced)
            if segment is not None:
                return reduced, segment
        return None

    def _segment(self, reduced: Axes) -> Axes | None:
        kept = self.span - reduced
        crosswise = {m.node for m in self.reductions if (m.span, m.reduced) == (self.span, kept)}
        segment = next((m.reduced for m in self.reductions if m.span != self.span), frozenset())
        allowed = {(self.span, frozenset()), (self.span, reduced)}
        if reduced:
            allowed |= {(kept, frozenset()), (kept, segment), (kept - segment, frozenset())}
        after = {m.node for m in self.members if crosswise and self.ancestors[m.node] & crosswise}
        for member in self.members:
            if member.node in after:
                waits_for = {load.tensor for load in member.loads} & self.ancestors.keys()
                if member.reduced or member.span != reduced or not waits_for <= crosswise | after:
                    return None
            elif member.node not in crosswise and (member.span, member.reduced) not in allowed:
                return None
        if crosswise:
            rows, length = (extent_of(axes).constant or 0 for axes in (kept, reduced))
            fits = 0 < length * len(crosswise) <= MAX_CROSSWISE
            pays = not 0 < rows <= FEW_ROWS or length < LONG_ROW
            return segment if fits and pays and not segment and self.axes[-1] in reduced else None
        if not segment:
            return segment
        fastest_kept = [axis for axis in self.axes if axis in kept][len(kept) - len(segment) :]
        return (
            segment if segment == set(fastest_kept) and 0 < (extent_of(segment).constant or 0) <= MAX_SEGMENT else None
        )

    def substitute(self, axes: Substitution) -> Group:
        return self if self.span.isdisjoint(axes) else Group(tuple([m.substitute(axes) for m in self.members]))


def merge(first: Group, second: Group, order: dict[Node, int]) -> Group | None:
    """One group that does the work of both, if there is one and it saves a launch or some traffic."""
    members = (*first.members, *second.members)
    tensors = {access.tensor for group in (first, second) for access in (*group.loads, *group.results)}
    if (
        len(members) > MAX_MEMBERS
        or len(tensors) > MAX_TENSORS
        or len(first.reductions) + len(second.reductions) > MAX_REDUCTIONS
        or sum(member.operators for member in members) > MAX_OPERATORS
        or not (aligned := _align(first, second))
    ):
        return None
    first, second = aligned
    merged = Group(tuple(sorted((*first.members, *second.members), key=lambda member: order[member.node])))
    written = {access.tensor: access.address for access in merged.results}
    if any(written.get(load.tensor, load.address) != load.address for load in merged.loads):
        return None  # an element would be needed by another thread than the one that computes it
    if not merged.structure or not all(_updates_safely(merged, m) for m in merged.members if m.in_place):
        return None
    if extent_of(merged.span).hint > LAUNCH_BOUND_ELEMENTS:
        reducing = [group for group in aligned if group.reductions and group.span == merged.span]
        if len(merged.directions) > max([len(group.directions) or 1 for group in reducing] or [2]):
            return None
    return merged


def _updates_safely(group: Group, update: Member) -> bool:
    """Only the thread that overwrites an element may depend on its old value."""
    readers = {m.node for m in group.members if any(load.tensor is update.result.tensor for load in m.loads)}
    affected = (m for m in group.members if m.node in readers or group.ancestors[m.node] & readers)
    return all(member.span == update.span for member in affected) or update.span == group.span


def _align(first: Group, second: Group) -> tuple[Group, Group] | None:
    """Both groups over common axes, chosen so that they touch the same elements of their common tensors."""
    # What one writes and the other reads decides first; then the largest tensors that both read.
    pairs = [(a, b) for a in first.results for b in second.loads if a.tensor is b.tensor]
    pairs += [(a, b) for a in first.loads for b in second.results if a.tensor is b.tensor]
    firsts, seconds = ({load.tensor: load for load in reversed(group.loads)} for group in (first, second))
    common = sorted(((a, seconds[t]) for t, a in firsts.items() if t in seconds), key=lambda pair: -pair[0].bytes)
    leads = (lead_access([*group.loads, *group.results]) for group in (first, second))
    if not pairs and not (common and any(4 * common[0][0].bytes >= lead.bytes for lead in leads)):
        return None
    addresses = [(a.address, b.address) for a, b in pairs + common]
    first, second = _unify(first, second, addresses)
    if not _nested(first.span, second.span):  # pair off the remaining axes in memory order
        own = [[axis for axis in a.axes if axis not in b.span] for a, b in ((first, second), (second, first))]
        first, second = _unify(first, second, [(_dense(own[0]), _dense(own[1]))])
    return (first, second) if _nested(first.span, second.span) else None


def _nested(first: Axes, second: Axes) -> bool:
    return first <= second or second <= first


def _dense(axes: list[Axis]) -> Poly:
    return flatten([Poly.of(axis) for axis in axes], [axis.extent for axis in axes])


def _unify(first: Group, second: Group, addresses: list[tuple[Poly, Poly]]) -> tuple[Group, Group]:
    ours, theirs = first.span - second.span, second.span - first.span
    steps: Substitution = {}
    while match := next(_matches(ours, theirs, addresses), None):
        axis, new = match
        ours, theirs = ((axes - {axis}) | new.axes if axis in axes else axes for axes in (ours, theirs))
        ours, theirs, step = ours - theirs, theirs - ours, {axis: new}
        steps = {old: poly.substitute(step) for old, poly in steps.items()} | step
        addresses = [(a.substitute(step), b.substitute(step)) for a, b in addresses] if ours and theirs else []
    return first.substitute(steps), second.substitute(steps)


def _matches(ours: Axes, theirs: Axes, addresses: Iterable[tuple[Poly, Poly]]) -> Iterator[tuple[Axis, Poly]]:
    """Axes with the same stride are one axis, or one is the fast part of the other."""
    for a, b in addresses:
        for x in a.variables:
            for y in b.variables:
                if x in ours and y in theirs and a.stride(x) == b.stride(y):
                    assert isinstance(x, Axis) and isinstance(y, Axis)
                    if x.extent == y.extent:
                        yield y, Poly.of(x)
                    elif x.extent.multiple_of(y.extent):
                        yield x, _split(x, y)
                    elif y.extent.multiple_of(x.extent):
                        yield y, _split(y, x)
