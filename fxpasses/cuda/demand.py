"""A region under one layout, reduced to the numbers that decide its plan."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import dataclass
from functools import cached_property

from fxpasses.cuda.layout import Layout, is_crossed, is_near
from fxpasses.cuda.sizes import Facts
from fxpasses.fusion.index import Axis, extent_of
from fxpasses.fusion.ir import Region, Store, Value, bytes_touched, fastest_axis, inputs_of, lead_access, reachable
from fxpasses.fusion.operators import OPERATORS, REDUCERS


@dataclass(frozen=True)
class Phase:
    """Sizes are bytes for each element."""

    read: float  # for the first time
    reread: float  # for elements that are not held on chip
    written: float
    fetched: float  # everything loaded, broadcast operands too
    instructions: float
    state: int  # of the reductions that end the phase


@dataclass(frozen=True)
class Demand:
    across: bool
    columns: int
    rows: int
    run: int  # elements that the lead tensor has contiguous
    factor: int  # the widest vector that divides the run
    varying: tuple[bool, ...]  # whether the columns, the rows and the run are only bounds on run-time sizes
    segment: int
    fold: int
    itemsizes: tuple[int, int, int]  # of the full-size tensors: the lead's, the least and the greatest
    phases: tuple[Phase, ...]
    held: int
    staged: tuple[int, ...]  # the item size of each operand that passes through shared memory
    crosswise: int  # bytes of state for each row
    column_state: int  # bytes of shared memory for each column's nested reductions and results
    invariants: int  # values that a thread keeps for each of its columns
    crossed: int  # bytes of the full-size tensors that are contiguous along another axis, and not staged
    widest_store: int  # bytes of an element
    column_bytes: int  # that a pointwise region loads once for a column, not for each element
    series: bool  # whether an element may take a loop whose length depends on data

    @cached_property
    def fetched(self) -> float:
        return max(phase.fetched for phase in self.phases)

    @cached_property
    def state(self) -> int:
        return sum(phase.state for phase in self.phases)


def state_bytes(reduction: Value) -> int:
    """No less than the size of its CUDA struct."""
    return REDUCERS[reduction.attr.kind].words * max(4, *(arg.dtype.itemsize for arg in reduction.args))


def element_values(work: list[Value | Store], layout: Layout, ready: Container[Value] = ()) -> list[Value]:
    """What a phase computes for each element, given the values that are `ready`."""
    looped = frozenset(layout.looped)
    values = reachable(inputs_of(work), lambda value: value in ready or value.axes.isdisjoint(looped))
    return [value for value in values if value not in ready and not value.axes.isdisjoint(looped)]


def demand_of(region: Region, layout: Layout, facts: Facts) -> Demand:
    elements = extent_of(region.axes).hint
    lead = lead_access(region.accesses)
    large = [access for access in region.accesses if 4 * access.bytes >= elements * access.dtype.itemsize]
    sizes, staged = [access.dtype.itemsize for access in large] or [4], {value.attr for value in layout.staged}
    lanes = _lane_axes(layout, facts, 16 // min(sizes))
    phases, invariants = [], 0
    seen: set[Value] = set()
    for work in region.phases:
        values = element_values(work, layout, seen.intersection(region.held))
        loads = [value for value in element_values(work, layout) if value.op == "load"]
        reductions = [item for item in work if isinstance(item, Value)]
        instructions = sum(_instructions(value, lanes, layout) for value in values)
        phases.append(
            Phase(
                read=_traffic([load for load in loads if load not in seen], elements),
                reread=_traffic([load for load in loads if load in seen], elements),
                written=sum(item.access.dtype.itemsize for item in work if isinstance(item, Store)),
                fetched=sum(load.dtype.itemsize if load.axes & lanes else 0.5 for load in loads),
                instructions=instructions + sum(REDUCERS[item.attr.kind].cost for item in reductions),
                state=sum(state_bytes(item) for item in reductions if item not in region.crosswise),
            )
        )
        operands = {arg for value in values for arg in value.args}
        invariants = max(invariants, sum(bool(x.axes) and x.axes.isdisjoint(layout.looped) for x in operands))
        seen.update(values, loads, region.held_among(values))
    results = [v for v in region.values if v.op != "reduce" and (v.stage or v.axes) and v.axes <= set(layout.kept)]
    used = {arg for value in region.values if not value.axes <= set(layout.kept) for arg in value.args}
    used.update(inputs_of([item for work in region.phases for item in work]))
    nested = [value for value in region.reductions if value.attr.axes == region.segment]
    per_column = [load for load in region.loads if load.address.axes <= set(layout.kept) and not region.reduced]
    return Demand(
        across=layout.across,
        columns=facts.bound(extent_of(layout.columns)),
        rows=facts.bound(extent_of(layout.looped)),
        run=facts.bound(extent_of(layout.run)),
        factor=facts.factor(extent_of(layout.run)),
        varying=tuple(extent_of(axes).constant is None for axes in (layout.columns, layout.looped, layout.run)),
        segment=extent_of(region.segment).hint,
        fold=extent_of(layout.folded).hint,
        itemsizes=(lead.dtype.itemsize, min(sizes), max(sizes)),
        phases=tuple(phases),
        held=sum(value.dtype.itemsize for value in region.held),
        staged=tuple(value.dtype.itemsize for value in layout.staged),
        crosswise=sum(map(state_bytes, region.crosswise)),
        column_state=sum(map(state_bytes, nested)) + sum(max(v.dtype.itemsize, 4) for v in results if v in used),
        invariants=invariants,
        crossed=sum(a.dtype.itemsize for a in large if a not in staged and is_crossed(a, layout.run)),
        widest_store=max(store.access.dtype.itemsize for store in region.stores),
        column_bytes=bytes_touched(per_column),
        series=any(value.op == "series" for value in region.values),
    )


def _lane_axes(layout: Layout, facts: Facts, width: int) -> frozenset[Axis]:
    """The axes that change within one vector."""
    group = layout.columns if layout.across else layout.looped
    for first in reversed(range(len(group))):
        if facts.factor(extent_of(group[first:])) >= width or group[first:] == layout.run:
            return frozenset(group[first:])
    return frozenset(group)


def _traffic(loads: list[Value], elements: int) -> float:
    return round(bytes_touched(load.attr for load in loads) / elements, 2)


def _instructions(value: Value, lanes: frozenset[Axis], layout: Layout) -> float:
    cost: float = OPERATORS[value.op].cost if value.op in OPERATORS else {"random": 18}.get(value.op, 1)
    if value.op == "load":
        if value.axes.isdisjoint(lanes) or value in layout.staged:
            cost = 4
        elif fastest_axis(value.attr) in lanes and lanes <= value.axes:
            cost = value.dtype.itemsize / 4
        else:
            cost = 2 if is_near(value.attr, layout.run) else 8
    return cost if value.axes & lanes else cost / 8
