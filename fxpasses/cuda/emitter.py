"""Writes any region, under any plan, as one device function."""

from __future__ import annotations

import math
from dataclasses import dataclass

from fxpasses.cuda.combine import Results, finish_crosswise, state_type
from fxpasses.cuda.demand import Demand, element_values
from fxpasses.cuda.frame import Frame, block, c_type
from fxpasses.cuda.layout import Layout
from fxpasses.cuda.plan import Plan, Team, ceil_div, shared_bytes, staging_pitch, tile_columns
from fxpasses.cuda.scope import Fetch, Operand, Scope, lane_axis
from fxpasses.cuda.sizes import Facts
from fxpasses.cuda.tile import Tile
from fxpasses.fusion.index import Axis, Poly
from fxpasses.fusion.ir import Access, Region, Store, Value

Work = list[Value | Store]


@dataclass(frozen=True)
class Function:
    plan: Plan
    frame: Frame
    blocks: Poly
    lines: list[str]


def emit(region: Region, layout: Layout, demand: Demand, plan: Plan, facts: Facts) -> Function:
    tile = Tile(region, layout, demand, plan, facts)
    lines = _Emitter(tile).body()
    assert tile.frame.shared_bytes <= shared_bytes(demand, plan)
    return Function(plan, tile.frame, tile.blocks, [f"using I = {tile.frame.index_type};", *lines])


def _unrolled(count: int, first: str, end: str, lines: list[str]) -> list[str]:
    head = f"for (int u = 0; u < {count}; ++u)"
    return ["#pragma unroll", *block(head, [f"const int k = {first}u;", f"if (k >= {end}) continue;", *lines])]


def _array(element: str, name: str, count: int) -> str:
    # Left undefined where an item is skipped, its registers would count as live around every enclosing loop.
    return f"{element} {name}[{count}] = {{}};"


class _Emitter:
    def __init__(self, tile: Tile) -> None:
        self.tile, self.frame, self.region, self.plan = tile, tile.frame, tile.region, tile.plan
        self.looped, self.kept = frozenset(tile.layout.looped), frozenset(tile.layout.kept)
        self.results = Results(tile) if self.region.reduced else None
        if self.results and (self.results.direct or not tile.layout.across):
            self.invariants = self.results.scope
        else:
            lane = tile.lane if tile.layout.across else Poly()
            self.invariants = tile.scope(tile.lines, tile.column, lane, provide=self.published)
        self.accumulators: dict[Value, str] = {}
        self.held: dict[Value, str] = {}  # where item k's value waits
        self.staged: dict[Value, str] = {}
        self.in_registers: dict[Value, tuple[str, Fetch]] = {}
        self.stored: dict[Value, Access] = {}
        self.past_first_phase = False

    def body(self) -> list[str]:
        tile, plan = self.tile, self.plan
        before = tile.prologue() + ["cluster_announce();"] * (plan.team is Team.CLUSTER)
        crosswise = {value: self.frame.name("a") for value in self.region.crosswise}
        before += [f"EachLane<{state_type(v)}, {plan.vector}> {name}[{plan.items}];" for v, name in crosswise.items()]
        self.accumulators.update((value, f"{name}[u]") for value, name in crosswise.items())
        if self.results:  # start the columns' loads now, so that nothing waits for them after a barrier
            for value in self.region.values:
                if value.op == "load" and not value.args and value.axes <= self.kept:
                    self.results.scope.value(value)
        for work in self.region.phases:
            self.phase(work)
        if self.results:
            self.results.store()
        return before + tile.loop() + (finish_crosswise(tile, crosswise) if crosswise else [])

    def published(self, value: Value) -> Operand | None:
        if self.results and self.past_first_phase and value.axes <= self.kept and (value.stage or value.axes):
            return self.results.publish(value, self.invariants)
        return None

    def phase(self, work: Work) -> None:
        tile, plan = self.tile, self.plan
        reductions = {v: self.frame.name("a") for v in work if isinstance(v, Value) and v not in self.accumulators}
        kind = "EachLane" if tile.layout.across else "AllLanes"
        tile.lines += [f"{kind}<{state_type(value)}, {plan.vector}> {name};" for value, name in reductions.items()]
        self.accumulators.update(reductions)
        at_hand = self.region.held_among(element_values(work, tile.layout, self.held))
        new = [value for value in at_hand if value not in self.held]
        if plan.in_registers:
            slots = {value: self.slot(value) for value in new if value.op != "load"}
            self.batch(work, self.held, slots, self.in_registers, plan.items, "", "items", tile.lines, False)
        else:
            slots = {value: self.slot(value) for value in new if plan.stash}
            self.loops(work, slots)
        self.held.update(slots)
        self.stored.update((item.value, item.access) for item in work if isinstance(item, Store))
        self.past_first_phase = True
        if self.results and reductions:
            self.results.combine(reductions)

    def slot(self, value: Value) -> str:
        plan, packed = self.plan, f"Packed<{c_type(value.dtype)}, {self.plan.vector}>"
        if plan.in_registers:
            name = self.frame.name("h")
            self.tile.lines.append(_array(packed, name, plan.items))
            return f"{name}[u]"
        size = plan.stash * plan.threads * plan.vector * value.dtype.itemsize
        return f"{self.frame.shared(packed, size)}[k * {plan.threads} + thread]"

    def loops(self, work: Work, slots: dict[Value, str]) -> None:
        """The items that do not fit on chip come last in one phase and first in the next, backwards, so L2 has them."""
        plan, number = self.plan, self.region.phases.index(work)
        rereads = bool(self.region.held) and plan.stash < plan.items
        loops = []
        for start, stop, on_chip in ((0, plan.stash, True), (plan.stash, plan.items, False)):
            if start == stop:
                continue
            end = "items" if stop == plan.items else f"fxp::minimum(items, {stop})"
            loads = any(value.op == "load" for value in element_values(work, self.tile.layout, self.held))
            unroll = min(plan.unroll, stop - start) if loads or not on_chip else min(2, stop - start)
            head = f"for (int k0 = {start}; k0 < {end}; k0 += {unroll})"
            if number % 2 and not on_chip:
                last = f"{start} + (items - {start - unroll + 1}) / {unroll} * {unroll} - {unroll}"
                head = f"for (int k0 = {last}; k0 >= {start}; k0 -= {unroll})"
            streaming = rereads and (on_chip or work is self.region.phases[-1])
            body: list[str] = []
            held, new = (self.held, slots) if on_chip else ({}, {})
            self.batch(work, held, new, {}, unroll, "k0 + ", end, body, streaming)
            loops.append(["#pragma unroll 1", *block(head, body)])
        for loop in reversed(loops) if number % 2 else loops:
            self.tile.lines += loop

    def batch(
        self,
        work: Work,
        held: dict[Value, str],
        slots: dict[Value, str],
        fetched: dict[Value, tuple[str, Fetch]],
        count: int,
        first: str,
        end: str,
        lines: list[str],
        streaming: bool,
    ) -> None:
        """Loads `count` items, then computes them. It reads the values that are `held`, and fills `slots`."""

        def provide(scope: Scope, value: Value) -> Operand | None:
            if value.axes.isdisjoint(self.looped):
                return self.invariants.value(value)
            if value in held:
                return scope.bind(f"{held[value]}.{'unpack()' if scope.lanes > 1 else 'get(0)'}", scope.lanes > 1)
            if value in self.staged:
                return scope.define(value.dtype, self.staged[value], scope.lanes > 1)
            if value in fetched:
                name, fetch = fetched[value]
                return scope.bind(f"{name}[u]{fetch.unpack}", fetch.varies)
            return None

        # A value that an earlier phase stored is cheaper to read back than to compute again.
        outputs = {v: self.stored[v] for v in self.region.held if v in self.stored and v not in held and v.op != "load"}
        needed = element_values(work, self.tile.layout, held.keys() | outputs.keys())
        loads = {value: value.attr for value in needed if value.op == "load" and value not in self.tile.layout.staged}
        loads |= {value: outputs[value] for value in element_values(work, self.tile.layout, held) if value in outputs}
        loader = self.tile.item(provide, streaming)
        for value, access in loads.items():
            if value not in fetched:
                fetch, name = loader.fetch(access), self.frame.name("f")
                lines.append(_array(fetch.type, name, count))
                loader.lines.append(fetch.statement.replace("{}", f"{name}[u]"))
                fetched[value] = name, fetch
        lines += _unrolled(count, first, end, loader.lines) if loads else []
        if self.tile.layout.staged:
            self.stage(lines)
        scope = self.tile.item(provide, streaming)
        for value, slot in slots.items():
            scope.lines.append(f"{slot} = pack({scope.vector(value)});")
        for item in work:
            if isinstance(item, Store):
                scope.store(item.access, item.value, [])
                continue
            args = [scope.vector(arg) for arg in item.args]
            if not self.tile.layout.across and item not in self.region.crosswise:
                args[:0] = ["first", "last"] if self.tile.ragged else ["0", str(self.plan.vector)]
            scope.lines.append(f"{self.accumulators[item]}.add({', '.join(args)});")
        lines += _unrolled(count, first, end, scope.lines)

    def stage(self, lines: list[str]) -> None:
        """Reads the transposed operands along their own fast axis, into shared memory."""
        tile, plan, text = self.tile, self.plan, self.frame.text
        columns, rows = tile_columns(tile.demand, plan), plan.items * plan.height
        lanes = math.gcd(rows, 16 // tile.layout.staged[0].dtype.itemsize, *tile.rows.terms.values())
        lane, vectors = lane_axis(lanes), rows // lanes
        place = [
            f"const int i = thread + k * {plan.threads}, x = i / {vectors}u, y = i % {vectors}u;",
            f"const I column = tile * {columns} + x, row = part * {vectors} + y;",
            f"if (x >= {columns} || column >= {text(tile.columns)} || row >= {text(tile.rows // lanes)}) continue;",
        ]
        coordinates = tile.coordinates(tile.layout.columns, Poly.of(Axis(tile.columns, "column")))
        coordinates |= tile.coordinates(tile.layout.looped, Poly.of(Axis(tile.rows // lanes, "row")) * lanes + lane)
        loader, writer = (tile.scope(list(place), coordinates, lane) for _ in range(2))
        count = ceil_div(columns * vectors, plan.threads)
        for value in tile.layout.staged:
            pitch, fetch, name = staging_pitch(plan, value.dtype.itemsize), loader.fetch(value.attr), self.frame.name("f")
            shared = self.frame.shared(c_type(value.dtype), columns * pitch * value.dtype.itemsize)
            lines.append(_array(fetch.type, name, count))
            loader.lines.append(fetch.statement.replace("{}", f"{name}[u]"))
            element = writer.bind(f"{name}[u]{fetch.unpack}", fetch.varies)
            writer.lines.append(writer.each(f"{shared}[x * {pitch} + y * {lanes} + l] = {element};"))
            column = f"tx * {plan.vector} + l" if plan.vector > 1 else "tx"
            self.staged[value] = f"{shared}[({column}) * {pitch} + k * {plan.height} + ty]"
        for scope in (loader, writer):
            lines += _unrolled(count, "", str(count), scope.lines)
        lines.append("__syncthreads();")
