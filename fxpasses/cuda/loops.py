"""A phase's loops over a thread's items, and where items wait from one phase to the next.

Items that do not all fit in registers pass through a ring of slots in shared memory. Copies into it run a whole ring
ahead of the arithmetic, and a phase leaves its last items there. The next phase starts from those and goes backwards,
so what it must read again is what L2 saw most recently.
"""

from __future__ import annotations

from dataclasses import dataclass, field

from fxpasses.cuda.demand import element_values
from fxpasses.cuda.frame import array, block, c_type, guarded, unrolled
from fxpasses.cuda.scope import Fetch, Operand, Scope
from fxpasses.cuda.staging import stage
from fxpasses.cuda.tile import Tile
from fxpasses.fusion.ir import Access, Store, Value, inputs_of, reachable

Work = list[Value | Store]
Places = dict[Value, str]  # a Packed for item `k`, the batch's number `u`


@dataclass
class _Batch:
    """`count` items, from position `first` on, that are loaded together and then computed."""

    count: int
    first: str = "0"
    beyond: str = "j >= items"  # the positions past the last
    item: str = "j"  # which item is at position `j`
    ready: Places = field(default_factory=dict)
    keeps: Places = field(default_factory=dict)
    kept: str | None = None  # whether the item stays on chip for the next phase
    once: str = "false"

    def each(self, lines: list[str]) -> list[str]:
        head = [f"const int j = {self.first} + u, k = {self.item};", f"if ({self.beyond}) break;"]
        return unrolled(self.count, head + lines)


class Loops:
    def __init__(self, tile: Tile, invariants: Scope, accumulators: dict[Value, str]) -> None:
        self.tile, self.frame, self.region, self.plan = tile, tile.frame, tile.region, tile.plan
        self.invariants, self.accumulators = invariants, accumulators
        self.held: Places = {}
        self.staged: dict[Value, str] = {}
        self.fetched: dict[Value, tuple[str, Fetch]] = {}  # loads in registers
        self.stored: dict[Value, Access] = {}  # held values that are cheaper to read back than to compute again

    def phase(self, work: Work) -> None:
        at_hand = self.region.held_among(element_values(work, self.tile.layout, self.held))
        new = [value for value in at_hand if value not in self.held]
        if self.plan.in_registers:
            places = {value: self.register_place(value) for value in new if value.op != "load"}
            batch = _Batch(self.plan.items, beyond=self.tile.lacks_item, ready=self.held, keeps=places)
            self.run(work, batch, self.tile.lines)
        else:
            places = {value: self.ring_place(value) for value in new if self.plan.stash}
            self.ring(work, places)
        self.held.update(places)
        stores = {item.value: item.access for item in work if isinstance(item, Store)}
        self.stored |= {value: stores[value] for value in self.region.held if value in stores and value.op != "load"}

    def packed(self, value: Value) -> str:
        return f"Packed<{c_type(value.dtype)}, {self.plan.vector}>"

    def register_place(self, value: Value) -> str:
        name = self.frame.name("h")
        self.tile.lines.append(array(self.packed(value), name, self.plan.items))
        return f"{name}[u]"

    def ring_place(self, value: Value) -> str:
        plan = self.plan
        slots = self.frame.shared(self.packed(value), plan.stash * plan.threads * plan.vector * value.dtype.itemsize)
        return f"{slots}[{'k' if plan.stash == plan.items else f'k % {plan.stash}u'} * {plan.threads} + thread]"

    def ring(self, work: Work, new: Places) -> None:
        plan, phases, size = self.plan, self.region.phases, self.plan.stash
        overflows, is_last = size < plan.items, work is phases[-1]
        item = "items - 1 - j" if overflows and phases.index(work) % 2 else "j"
        kept = f"j >= items - {size}" if overflows else None
        once = "false" if not (overflows and self.region.held) else "true" if is_last else str(kept)
        keeps = {} if is_last else self.held | new
        landed, copies = self.landing(self.loads(work, {}, keeps), self.held | new, once)

        def copy(position: str, condition: str | None = None) -> list[str]:
            """One group for each position, even an empty one, since waiting counts groups."""
            body = guarded([condition, "j < items"], ["do {", *copies, "} while (false);"])
            return [f"const int j = {position}, k = {item};", *body, "commit_copies();"]

        def loop(start: int, end: str, ready: Places, keeps: Places, lands: bool) -> None:
            count = plan.unroll if lands or self.loads(work, ready, keeps) else min(plan.unroll, 2)
            self.fetched = {}
            body = [f"await_copies<{size - count}>();"] * lands
            self.run(work, _Batch(count, "first_item", f"j >= {end}", item, ready, keeps, kept, once), body)
            if landed and overflows:
                body += unrolled(count, copy(f"first_item + {size} + u", f"j - {size} < {end}"))
            elif lands:
                body += ["commit_copies();"] * count
            head = f"for (int first_item = {start}; first_item < {end}; first_item += {count})"
            self.tile.lines += ["#pragma unroll 1", *block(head, body)]

        if self.held:
            loop(0, f"min(items, {size})", self.held, {} if is_last else new, lands=False)
        elif landed:
            self.tile.lines += ["#pragma unroll 4", *block(f"for (int u = 0; u < {size}; ++u)", copy("u"))]
        if overflows or not self.held:
            keeps = {value: place for value, place in keeps.items() if landed.get(value) != place}
            loop(size if self.held else 0, "items", landed, keeps, lands=bool(landed))

    def streams(self, loads: dict[Value, Access], scope: Scope) -> dict[Value, Fetch]:
        """The full-size loads whose addresses wait for nothing."""
        full = (value for value in loads if len(value.axes) == len(self.region.axes))
        return {value: scope.fetch(loads[value]) for value in full if value in self.stored or not value.args}

    def prefetch(self, work: Work) -> None:
        """Keeps memory busy while this tile combines its results and writes."""
        scope = self.tile.item(lambda scope, value: None, "false")
        fetches = self.streams({v: v.attr for v in element_values(work, self.tile.layout) if v.op == "load"}, scope)
        scope.lines += [f"prefetch({fetch.address});" for fetch in fetches.values() if fetch.address]
        loop = block("for (int k = 0; k < items; ++k)", scope.lines)
        head = f"if (const I next = tile + {self.plan.slots}; next < {self.frame.text(self.tile.count)})"
        self.tile.lines += block(head, ["const I tile = next;", *self.tile.placement, *loop])

    def landing(self, loads: dict[Value, Access], places: Places, once: str) -> tuple[Places, list[str]]:
        """The loads that are copied straight into the ring: to their own slots, or to those of computed values."""
        scope = self.tile.item(lambda scope, value: None, once)
        copies = {value: fetch.copy for value, fetch in self.streams(loads, scope).items() if fetch.copy}
        free = {value: place for value, place in places.items() if value not in copies}
        landed = {}
        for value, statement in copies.items():
            host = next((other for other in free if other.dtype == value.dtype), None)
            if place := places.get(value) or (host and free.pop(host)):
                landed[value] = place
                scope.lines.append(statement.replace("{}", place))
        return landed, scope.lines

    def loads(self, work: Work, ready: Places, keeps: Places) -> dict[Value, Access]:
        def at_hand(value: Value) -> bool:
            return value in ready or value in self.tile.layout.staged or value.axes.isdisjoint(self.tile.layout.looped)

        needed = reachable([*inputs_of(work), *keeps], lambda value: at_hand(value) or value in self.stored)
        return {
            v: self.stored.get(v, v.attr) for v in needed if (v.op == "load" or v in self.stored) and not at_hand(v)
        }

    def run(self, work: Work, batch: _Batch, lines: list[str]) -> None:
        tile, looped = self.tile, frozenset(self.tile.layout.looped)

        def provide(scope: Scope, value: Value) -> Operand | None:
            if value.axes.isdisjoint(looped):
                return self.invariants.value(value)
            if value in batch.ready:
                return scope.bind(
                    f"{batch.ready[value]}.{'unpack()' if scope.lanes > 1 else 'get(0)'}", scope.lanes > 1
                )
            if value in self.staged:
                return scope.define(value.dtype, self.staged[value], scope.lanes > 1)
            if value in self.fetched:
                name, fetch = self.fetched[value]
                return scope.bind(f"{name}[u]{fetch.unpack}", fetch.varies)
            return None

        loader = tile.item(provide, batch.once)
        loads = {v: a for v, a in self.loads(work, batch.ready, batch.keeps).items() if v not in self.fetched}
        for value, access in loads.items():
            fetch, name = loader.fetch(access), self.frame.name("f")
            lines.append(array(fetch.type, name, batch.count))
            loader.lines.append(fetch.statement.replace("{}", f"{name}[u]"))
            self.fetched[value] = name, fetch
        lines += batch.each(loader.lines) if loads else []
        if tile.layout.staged:
            self.staged = stage(tile, lines)
        scope = tile.item(provide, batch.once)
        for item in work:
            if isinstance(item, Store):
                scope.store(item.access, item.value, [])
                continue
            accumulator, args = self.accumulators[item], ", ".join(scope.vector(arg) for arg in item.args)
            if not (tile.layout.across or item in self.region.crosswise):
                args = f"{'lanes' if tile.ragged else f'EVERY_LANE<{self.plan.vector}>'}, {args}"
            scope.lines.append(f"{accumulator}.add({args});")
        # Last, since a slot may hold a load that these values need.
        writes = [f"{place} = pack({scope.vector(value)});" for value, place in batch.keeps.items()]
        lines += batch.each(scope.lines + (guarded([batch.kept], writes) if writes else []))
