"""Combines the threads' partial results: through warps, the block, a cluster or the grid."""

from __future__ import annotations

from fxpasses.cuda.demand import state_bytes
from fxpasses.cuda.frame import block, c_type, guarded
from fxpasses.cuda.plan import Team, crosswise_share, exchange_pitch, is_direct, result_threads, tile_columns
from fxpasses.cuda.scope import Operand, Scope
from fxpasses.cuda.sizes import ceil_div, ceil_power, floor_power
from fxpasses.cuda.tile import Tile
from fxpasses.fusion.index import Poly
from fxpasses.fusion.ir import Value
from fxpasses.fusion.operators import REDUCERS


def state_type(reduction: Value) -> str:
    return f"{REDUCERS[reduction.attr.kind].cuda}<{', '.join(c_type(arg.dtype) for arg in reduction.args)}>"


def _gather(threads: int, count: int, partial: str) -> str:
    return f"combine_partials<{min(threads, ceil_power(count))}, {count}>([&](int i) {{ return {partial}; }})"


class Results:
    """What belongs to a kept column. A group of neighbouring threads computes each: `slot` of the tile's."""

    def __init__(self, tile: Tile) -> None:
        self.tile, self.lines = tile, tile.lines
        layout, plan = tile.layout, tile.plan
        self.direct = is_direct(tile.demand, plan)
        self.slots = tile_columns(tile.demand, plan) // tile.demand.fold
        self.owner = tile.valid
        coordinates, lane = tile.column, tile.lane if self.direct else Poly()
        if not self.direct:
            self.members = result_threads(tile.demand, plan)
            self.threads = min(self.members, 32)
            kept = tile.extent(layout.kept)
            self.first, self.end = (
                f"({column}) / {tile.demand.fold}" for column in (tile.first_column, tile.end_column)
            )
            position = f"{self.first} + slot"
            self.lines += [
                f"const int member = threadIdx.x % {self.members};",
                f"const int slot = min((int)(threadIdx.x / {self.members}), {self.slots - 1});",
                f"const bool has_slot = thread < {self.slots * self.members};",
                f"const bool owner = has_slot && member == 0 && {position} < {self.end};",
            ]
            self.owner = "owner"
            column = tile.clamped("column", position, kept, False, self.lines)
            coordinates = tile.coordinates(layout.kept, column) if layout.across else coordinates
        self.scope = tile.scope(self.lines, coordinates, lane, provide=self._nested, answers=self.owner)

    def combine(self, accumulators: dict[Value, str]) -> None:
        """Makes the reductions' results known to `scope`. All share each barrier."""
        tile, plan = self.tile, self.tile.plan
        if self.direct:
            for value, name in accumulators.items():
                state = tile.frame.name("s")
                each = self.scope.each(f"{state}[l] = {name}.result(l);")
                self.lines.append(f"Vec<{state_type(value)}, {plan.vector}> {state}; {each}")
                self.scope.known[value] = Operand(state, True) if plan.vector > 1 else Operand(f"{state}[0]")
            return
        states = self._in_block(accumulators)
        if plan.team is not Team.NONE:
            states = (self._in_cluster if plan.team is Team.CLUSTER else self._in_grid)(states)
        self.scope.known.update(states)

    def _bind(self, expressions: dict[Value, str]) -> dict[Value, Operand]:
        return {value: self.scope.bind(expression, False) for value, expression in expressions.items()}

    def _shared(self, reduction: Value, count: int) -> str:
        return self.tile.frame.shared(state_type(reduction), state_bytes(reduction) * count)

    def _in_block(self, accumulators: dict[Value, str]) -> dict[Value, Operand]:
        plan, fold, gathers = self.tile.plan, self.tile.demand.fold, {}
        if self.tile.layout.across:
            pitch, lanes = exchange_pitch(plan), plan.vector
            for value, name in accumulators.items():
                exchange = self._shared(value, lanes * plan.width * pitch)
                at = f"{exchange}[({{0}} % {lanes} * {plan.width} + {{0}} / {lanes}) * {pitch} + {{1}}]"
                offset = f"unsigned({self.tile.offset})"
                write = f"if ({offset} < {self.slots * fold}) {at.format(offset, 'ty')} = {name}.result(l);"
                self.lines += guarded([f"ty < {plan.height}"], [f"FXP_EACH({lanes}) {write}"])
                column = f"(slot * {fold}u + i / {plan.height}u)" if fold > 1 else "unsigned(slot)"
                gathers[value] = _gather(self.threads, fold * plan.height, at.format(column, f"i % {plan.height}u"))
        else:
            states = self._bind({v: f"combine_threads<{self.threads}>({a}.result())" for v, a in accumulators.items()})
            if (warps := plan.height // 32) <= 1:
                return states
            for value, state in states.items():
                exchange = self._shared(value, plan.threads // 32)
                self.lines.append(f"if (thread % 32 == 0) {exchange}[thread / 32] = {state};")
                gathers[value] = _gather(32, warps, f"{exchange}[slot * {warps} + i]")
        self.lines.append("__syncthreads();")
        return self._bind(gathers)

    def _in_cluster(self, states: dict[Value, Operand]) -> dict[Value, Operand]:
        """Each block writes to all the others, so that none has to outlive another's read."""
        plan, sends, gathers = self.tile.plan, [], {}
        for value, state in states.items():
            words = ceil_div(state_bytes(value) * self.slots, 16) | 1  # odd, against bank conflicts
            shares = self.tile.frame.shared("uint4", 16 * words * plan.parts)
            share = f"(({state_type(value)}*)({shares} + {{}} * {words}))[slot]"
            self.lines.append(f"if (has_slot && member == 0) {share.format('part')} = {state};")
            sends.append(f"send_to_cluster<{plan.parts}, {words}, {plan.threads}>({shares}, part);")
            gathers[value] = _gather(self.threads, plan.parts, share.format("i"))
        if not any(value.op == "reduce" and value.attr.axes == self.tile.region.reduced for value in self.scope.known):
            self.lines.append("cluster_wait();  // for every block to have started")
        self.lines += ["__syncthreads();", *sends, "cluster_arrive(), cluster_wait();"]
        return self._bind(gathers)

    def _in_grid(self, states: dict[Value, Operand]) -> dict[Value, Operand]:
        tile, parts, relays, gathers = self.tile, self.tile.plan.parts, [], {}
        columns = tile.demand.columns // tile.demand.fold
        for value, state in states.items():
            partials = tile.frame.scratch(state_type(value), state_bytes(value) * columns * parts)
            self.lines.append(f"if (owner) {partials}[column * {parts} + part] = {state};")
            gathers[value] = _gather(self.threads, parts, f"{partials}[column * {parts} + i]")
            if tile.plan.team is Team.RELAY:
                totals = tile.frame.scratch(state_type(value), state_bytes(value) * columns)
                total = tile.frame.name("s")
                relays.append(f"const auto {total} = {_gather(32, parts, f'{partials}[mine * {parts} + i]')};")
                relays.append(f"if (thread % 32 == 0) {totals}[mine] = {total};")
                gathers[value] = f"{totals}[column]"
        self.lines.append("grid_sync();")
        if relays:  # each warp of the team combines a few columns for all
            end = f"min((I)({self.first} + {self.slots}), (I)({self.end}))"
            first, step = f"{self.first} + part + thread / 32 * {parts}", tile.plan.threads // 32 * parts
            relays.sort(key=lambda line: line.startswith("if"))  # all loads before any store
            self.lines += [*block(f"for (I mine = {first}; mine < {end}; mine += {step})", relays), "grid_sync();"]
        return self._bind(gathers)

    def _nested(self, value: Value) -> Operand | None:
        """A reduction over the segment: neighbouring slots."""
        if value.op != "reduce":
            return None
        segment, exchange = self.tile.demand.segment, self._shared(value, self.slots)
        args = ", ".join(str(self.scope.value(arg)) for arg in value.args)
        self._share(f"{exchange}[slot] = {state_type(value)}::of({args});")
        # A skewed tile may have spare slots after its last segment.
        first = f"min(slot / {segment}, {self.slots // segment - 1}) * {segment}"
        return self.scope.bind(_gather(self.threads, segment, f"{exchange}[{first} + i]"), False)

    def _share(self, statement: str) -> None:
        self.lines += [f"if (has_slot && member == 0) {statement}", "__syncthreads();"]

    def publish(self, value: Value, lanes: Scope) -> Operand:
        """Hands a column's value to the threads whose lanes lie in that column."""
        values = self.tile.frame.shared(c_type(value.dtype), value.dtype.itemsize * self.slots)
        self._share(f"{values}[slot] = {self.scope.value(value)};")
        slot = f"unsigned({self.tile.offset}) / {self.tile.demand.fold}"
        slot = f"min({slot}, {self.slots - 1}u)" if self.tile.ragged else slot
        return lanes.define(value.dtype, f"{values}[{slot}]", lanes.lanes > 1)

    def store(self) -> None:
        kept, segment = frozenset(self.tile.layout.kept), self.tile.demand.segment
        for store in self.tile.region.stores:
            if store.axes <= kept:
                first = f"slot % {segment} == 0" if store.axes != kept else None
                self.scope.store(store.access, store.value, [self.owner, "part == 0", first])


def finish_crosswise(tile: Tile, accumulators: dict[Value, str]) -> list[str]:
    """After its last tile, each block leaves one partial for each row; past a barrier, all blocks add them up."""
    plan, frame, rows = tile.plan, tile.frame, tile.demand.rows
    lines, merges, partials = [], [], {}
    for value, name in accumulators.items():
        partials[value] = frame.scratch(state_type(value), state_bytes(value) * rows * plan.slots)
        target = mine = f"({partials[value]} + block * {rows})"
        if plan.width > 1:
            target = frame.shared(state_type(value), state_bytes(value) * rows * plan.width)
            merge = f"for (int i = 1; i < {plan.width}; ++i) state.merge({target}[i * {rows} + row]);"
            head = f"for (int row = thread; row < {rows}; row += {plan.threads})"
            merges += block(head, [f"auto state = {target}[row];", merge, f"{mine}[row] = state;"])
        at = f"(ty + k * {plan.height}) * {plan.vector}"
        lines += ["#pragma unroll", f"for (int k = 0; k < {plan.items}; ++k)"]
        lines += [f"  if (tx < {plan.width} && {at} < {rows}) store_results({target} + tx * {rows} + {at}, {name}[k]);"]
    return [*lines, *["__syncthreads();"] * bool(merges), *merges, "grid_sync();", *_add_up(tile, partials)]


def _add_up(tile: Tile, partials: dict[Value, str]) -> list[str]:
    """Each block takes a share of the rows. Neighbouring threads read neighbouring rows, and then transpose."""
    plan, rows = tile.plan, tile.demand.rows
    share, readers, pitch = crosswise_share(tile.demand, plan)
    threads = min(floor_power(readers), 32)
    body = [f"const int reader = thread / {share}, source = min(first + thread % {share}, {rows - 1});"]
    body.append(f"const int mine = min(thread / {threads}, {share - 1});")
    reads, gathers = [], {}
    for value, array in partials.items():
        exchange = tile.frame.shared(state_type(value), state_bytes(value) * share * pitch)
        slot = f"(i * {readers} + reader)"
        partial = f"{slot} < {plan.slots} ? {array}[{slot} * {rows} + source] : {state_type(value)}::identity()"
        subtotal = _gather(1, ceil_div(plan.slots, readers), partial)
        reads.append(f"{exchange}[thread % {share} * {pitch} + reader] = {subtotal};")
        gathers[value] = _gather(threads, readers, f"{exchange}[mine * {pitch} + i]")
    body += [*guarded([f"reader < {readers}"], reads), "__syncthreads();"]
    row = tile.clamped("row", "first + mine", Poly.of(rows), False, body)
    scope = tile.scope(body, tile.coordinates(tile.layout.looped, row))
    scope.known.update((value, scope.bind(gather, False)) for value, gather in gathers.items())
    for store in tile.region.stores:
        if store.axes == tile.region.reduced:
            scope.store(store.access, store.value, [f"thread == mine * {threads} && first + mine < {rows}"])
    step = plan.slots * share
    head = f"for (int first = block * {share}; first < {rows}; first += {step})"
    return block(head, body + ["__syncthreads();"] * (step < rows))
