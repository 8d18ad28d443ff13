"""Where each thread stands in the region's table, and the scopes that follow from it."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from fxpasses.cuda.demand import Demand
from fxpasses.cuda.frame import Frame, block
from fxpasses.cuda.layout import Layout
from fxpasses.cuda.plan import Plan, Team, fast_and_slow, is_ragged, lead_in, overhang, tile_columns
from fxpasses.cuda.scope import Operand, Scope, lane_axis
from fxpasses.cuda.sizes import Facts
from fxpasses.fusion.index import ONE, ZERO, Axis, Indirect, Poly, extent_of, unflatten
from fxpasses.fusion.ir import Access, Region, Value, lead_access

STRIP = 16  # tiles that a transposing kernel finishes together, so that it reads and writes neighbouring memory


class Tile:
    """The code for one tile of columns. It may use `block`, `thread`, `tile`, `part`, `tx`, `ty` and `items`."""

    def __init__(self, region: Region, layout: Layout, demand: Demand, plan: Plan, facts: Facts) -> None:
        self.region, self.layout, self.demand, self.plan = region, layout, demand, plan
        self.ragged = is_ragged(demand, plan.vector)
        rewritten, facts = facts.exposing(extent_of(layout.run), 1 if self.ragged else plan.vector)
        self.frame = frame = Frame(facts, rewritten)
        self.written = {store.access.tensor for store in region.stores}
        self.lane = lane_axis(plan.vector)
        self.lines: list[str] = []

        self.columns = self.extent(layout.columns)
        # Tiles whose vectors are skewed start afresh with each run.
        self.span = layout.run if self.ragged and layout.across else layout.columns
        self.batch = layout.columns[: len(layout.columns) - len(self.span)]
        size = tile_columns(demand, plan)
        self.tiles_in_span = frame.pieces(self.extent(self.span), size, size - 1 + lead_in(demand, plan.vector))
        self.count = self.extent(self.batch) * self.tiles_in_span
        if self.ragged and not layout.across:
            self.run_vectors = frame.pieces(self.extent(layout.run), plan.vector, overhang(demand, plan.vector))
            self.rows = self.extent(layout.looped[: -len(layout.run)]) * self.run_vectors
        else:
            self.rows = self.extent(layout.looped) // (1 if layout.across else plan.vector)
        # A team's blocks take turns down the rows, which balances them. Independent blocks take a stretch each.
        self.interleaved = plan.team is not Team.NONE
        self.parts = Poly.of(plan.parts) if demand.state else frame.pieces(self.rows, plan.items * plan.height)
        self.step = plan.height * (plan.parts if self.interleaved else 1)
        self.blocks = (Poly.of(plan.slots) if plan.slots else self.count) * self.parts
        self.in_strips = bool(layout.staged) and self.parts != 1 and frame.bound(self.count) > 8 * STRIP
        if self.in_strips:
            self.blocks = frame.pieces(self.count, STRIP) * STRIP * self.parts
        self.valid = self._place_thread()
        self.placement = self.lines.copy()

    def extent(self, axes: Sequence[Axis]) -> Poly:
        return self.frame.size(extent_of(axes))

    def coordinates(self, axes: Sequence[Axis], flat: Poly) -> dict[Any, Poly]:
        return dict(zip(axes, unflatten(flat, [self.extent([axis]) for axis in axes]), strict=True))

    def scope(self, lines: list[str], coordinates: dict[Any, Poly], lane: Poly = ZERO, **traits: Any) -> Scope:
        return Scope(self.frame, lines, coordinates, lane, written=self.written, **traits)

    def clamped(self, name: str, position: str, extent: Poly, exact: bool, lines: list[str]) -> Poly:
        """Defines a coordinate. A thread beyond the edge repeats the last one, so that its loads stay in bounds."""
        last = self.frame.text(extent - 1)
        lines.append(f"const I {name} = {position if exact else f'min((I)({position}), (I){last})'};")
        return ZERO if extent == 1 else Poly.of(Axis(extent, name))

    def _place_thread(self) -> str | None:
        plan, text, across = self.plan, self.frame.text, self.layout.across
        stretch = plan.height * (1 if self.interleaved else plan.items)
        self.lines.append(f"const I origin = part * {stretch} + ty;")
        self.origin = Poly.of(Axis(Poly.of(stretch * plan.parts + plan.threads), "origin"))
        self.offset = "tx" if plan.vector == 1 else f"tx * {plan.vector} + l"  # a lane's column in the tile
        if across and self.ragged:
            exact, inside = False, self._skew()
        else:
            units = self.columns // (plan.vector if across else 1)
            exact = units.multiple_of(plan.width) and (not plan.slots or self.count.multiple_of(plan.slots))
            exact &= (not plan.slots or self.count.constant is not None) and plan.threads == plan.width * plan.height
            unit = self.clamped("unit", f"tile * {plan.width} + tx", units, exact, self.lines)
            self.column = self.coordinates(self.layout.columns, unit * plan.vector + self.lane if across else unit)
            inside = f"tile * {plan.width} + tx < {text(units)}"
            self.first_column, self.end_column = f"tile * {tile_columns(self.demand, plan)}", text(self.columns)
        if not exact:
            self.lines.append(f"const bool valid = thread < {plan.width * plan.height} && {inside};")
        items = str(plan.items)
        if self.rows != plan.items * plan.height * plan.parts:
            left = f"quotient((I)({text(self.rows + (self.step - 1))} - origin), (I){self.step})"
            items = f"origin < {text(self.rows)} ? min({left}, (I){plan.items}) : 0"
        self.lines.append(f"const int items = {items if exact else f'!valid ? 0 : {items}'};")
        return None if exact else "valid"

    @property
    def lacks_item(self) -> str:
        """Tests `j`. Items that every size of the bucket has then share one branch and their address arithmetic."""
        shares_all_rows = self.interleaved or self.parts == ONE
        sure = self.frame.least(self.rows) // self.step if shares_all_rows and self.rows.constant is None else 0
        return f"j < {sure} ? !{self.valid or 'true'} : j >= items" if sure else "j >= items"

    def _skew(self) -> str:
        """A thread's rows are a whole number of vectors apart, so the same lanes hang over its tile in all of them."""
        plan, text, size = self.plan, self.frame.text, tile_columns(self.demand, self.plan)
        span, pieces = self.extent(self.span), text(self.tiles_in_span)
        batch = self.clamped("batch", f"quotient(tile, (I){pieces})", self.extent(self.batch), False, self.lines)
        self.lines.append(f"const I piece = tile - batch * {pieces};")
        piece = Poly.of(Axis(Poly.of(self.frame.bound(self.tiles_in_span) + plan.slots), "piece"))
        early = lead_in(self.demand, plan.vector)
        self.first_column, self.end_column = text(batch * span + piece * size - early), text((batch + 1) * span)
        self.column = self.coordinates(self.batch, batch)
        shift = self._misalignment(self.column | self.coordinates(self.layout.looped, self.origin))
        start = Poly.of(Axis(Poly.of(plan.width), "tx")) * plan.vector - shift
        self.column |= self.coordinates(self.span, piece * size + start + self.lane)
        room = f"min((I){text(span - piece * size)}, (I){size}) - start"
        # A pointwise tile also takes the lanes before its first column, unless they are before the run.
        before = "start" if self.demand.state else "piece == 0 ? start : 0"
        self.lines.append(f"const int start = {text(start)};")
        self.lines.append(f"const Lanes lanes = lanes_in_run<{plan.vector}, I>({before}, {room});")
        self.offset = f"start + {early} + l"
        return "lanes"

    def prologue(self) -> list[str]:
        plan, text = self.plan, self.frame.text
        fast, _ = fast_and_slow(self.demand, plan)
        tx, ty = ("%", "/") if self.layout.across else ("/", "%")
        lines = ["const int thread = threadIdx.x;", f"__builtin_assume(threadIdx.x < {plan.threads});"]
        lines.append(f"const int tx = threadIdx.x {tx} {fast}, ty = threadIdx.x {ty} {fast};")
        if self.in_strips:
            lines.append(self._split_block("part", "strip", self.parts, f"(block / {STRIP}u)"))
            lines.append(f"const I first_tile = strip * {STRIP} + block % {STRIP}u;")
            return [*lines, f"if (first_tile >= {text(self.count)}) return;"]
        # Neighbouring blocks take neighbouring memory, but a cluster's blocks must be consecutive.
        if self.layout.across and plan.team is not Team.CLUSTER:
            return [*lines, self._split_block("first_tile", "part", Poly.of(plan.slots) if plan.slots else self.count)]
        if self.count == ONE:
            return [*lines, "const I first_tile = 0, part = block;"]
        return [*lines, self._split_block("part", "first_tile", self.parts)]

    def _split_block(self, fast: str, slow: str, size: Poly, n: str = "block") -> str:
        text = f"(unsigned){self.frame.text(size)}"
        if size.constant is not None:  # a remainder shows the compiler its range
            return f"const I {slow} = {n} / {text}, {fast} = {n} % {text};"
        return f"const I {slow} = quotient((int){n}, {self.frame.divisor(size)}), {fast} = {n} - {slow} * {text};"

    def loop(self) -> list[str]:
        """The tile's lines, once or for each tile that a persistent block takes."""
        if not self.plan.slots or self.count == self.plan.slots:
            return block("", ["const I tile = first_tile;", *self.lines])
        # Every block must reach a grid barrier equally often, even one that has run out of tiles.
        position = "tile - first_tile" if self.plan.team is not Team.NONE else "tile"
        head = f"for (I tile = first_tile; {position} < {self.frame.text(self.count)}; tile += {self.plan.slots})"
        reuses_shared = self.layout.across or self.plan.height > 32 or self.region.segment
        return block(head, self.lines + ["__syncthreads();"] * bool(reuses_shared))

    def item(self, provide: Callable[[Scope, Value], Operand | None], once: str) -> Scope:
        """The scope of the thread's vector number `k`."""
        layout, plan, text = self.layout, self.plan, self.frame.text
        lines = [f"const I row = origin + k * (I){self.step};"]
        row = ZERO if self.rows == 1 else Poly.of(Axis(self.rows, "row"))
        coordinates, k = dict(self.column), Poly.of(Axis(Poly.of(plan.items), "(I)k"))
        parts = {row: (self.origin, k * self.step), k: (ZERO, k), self.lane: (ZERO, self.lane)}
        unrolled = {axis: split for poly, split in parts.items() for axis in poly.variables if plan.in_registers}
        if self.ragged and layout.across:
            row = self.origin + k * self.step
            coordinates |= self.coordinates(layout.looped, row)
        elif self.ragged:
            coordinates |= self.coordinates(layout.looped[: -len(layout.run)], row // self.run_vectors)
            start = row % self.run_vectors * plan.vector - self._misalignment(coordinates)
            coordinates |= self.coordinates(layout.run, start + self.lane)
            ends = f"{'0' if start.is_nonnegative else 'start'}, {text(self.extent(layout.run))} - start"
            lines += [f"const I start = {text(start)};", f"const Lanes lanes = lanes_in_run<{plan.vector}, I>({ends});"]
            lines.append("if (!lanes) continue;")
        else:
            coordinates |= self.coordinates(layout.looped, row if layout.across else row * plan.vector + self.lane)
        scope = self.scope(lines, coordinates, self.lane, once=once, ragged=self.ragged, unrolled=unrolled)
        scope.provide = lambda value: provide(scope, value)
        return scope

    def _misalignment(self, coordinates: dict[Any, Poly]) -> Poly:
        if overhang(self.demand, 2) == 1:
            return ZERO
        return self.misalignment(lead_access(self.region.accesses), self.layout.run, coordinates, self.plan.vector)

    def misalignment(self, access: Access, run: Sequence[Axis], coordinates: dict[Any, Poly], lanes: int) -> Poly:
        """How far into one of the tensor's vectors a run starts."""
        if any(isinstance(leaf, Indirect) for leaf in access.address.leaves) or access.address.stride(run[-1]) != 1:
            return ZERO
        start = access.address.substitute(self.frame.rewritten | coordinates | dict.fromkeys(run, ZERO))
        return (start + self.frame.offsets.get(access.tensor, 0)) % lanes
