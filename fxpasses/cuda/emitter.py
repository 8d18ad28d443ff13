"""Writes any region, under any plan, as one device function."""

from __future__ import annotations

from dataclasses import dataclass

from fxpasses.cuda.combine import Results, finish_crosswise, state_type
from fxpasses.cuda.demand import Demand
from fxpasses.cuda.frame import Frame
from fxpasses.cuda.layout import Layout
from fxpasses.cuda.loops import Loops
from fxpasses.cuda.plan import Plan, Team, shared_bytes
from fxpasses.cuda.scope import Operand
from fxpasses.cuda.sizes import Facts
from fxpasses.cuda.tile import Tile
from fxpasses.fusion.index import Poly
from fxpasses.fusion.ir import Region, Value


@dataclass(frozen=True)
class Function:
    plan: Plan
    frame: Frame
    blocks: Poly
    lines: list[str]


def emit(region: Region, layout: Layout, demand: Demand, plan: Plan, facts: Facts) -> Function:
    tile = Tile(region, layout, demand, plan, facts)
    lines = _Emitter(tile).body()
    if any(value.op == "checked" for value in region.values):
        lines = ["bool out_of_range = false;", *lines, "if (out_of_range) report_bad_index();"]
    assert tile.frame.shared_bytes <= shared_bytes(demand, plan)
    return Function(plan, tile.frame, tile.blocks, [f"using I = {tile.frame.index_type};", *lines])


class _Emitter:
    def __init__(self, tile: Tile) -> None:
        self.tile, self.frame, self.region, self.plan = tile, tile.frame, tile.region, tile.plan
        self.kept = frozenset(tile.layout.kept)
        self.results = Results(tile) if self.region.reduced else None
        if self.results and (self.results.direct or not tile.layout.across):
            self.invariants = self.results.scope
        else:
            lane = tile.lane if tile.layout.across else Poly()
            traits = {"provide": self.published, "ragged": tile.ragged and tile.layout.across, "answers": tile.valid}
            self.invariants = tile.scope(tile.lines, tile.column, lane, **traits)
        self.past_first_phase = False

    def body(self) -> list[str]:
        tile, plan = self.tile, self.plan
        before = tile.prologue() + ["cluster_announce();"] * (plan.team is Team.CLUSTER)
        crosswise = {value: self.frame.name("a") for value in self.region.crosswise}
        before += [f"EachLane<{state_type(v)}, {plan.vector}> {name}[{plan.items}];" for v, name in crosswise.items()]
        loops = Loops(tile, self.invariants, {value: f"{name}[u]" for value, name in crosswise.items()})
        if self.results:  # start the columns' loads now, so that nothing waits for them after a barrier
            for value in self.region.values:
                if value.op == "load" and not value.args and value.axes <= self.kept:
                    self.results.scope.value(value)
        kind = "EachLane" if tile.layout.across else "AllLanes"
        for work in self.region.phases:
            reductions = {v: self.frame.name("a") for v in work if isinstance(v, Value) and v not in crosswise}
            tile.lines += [f"{kind}<{state_type(value)}, {plan.vector}> {name};" for value, name in reductions.items()]
            loops.accumulators.update(reductions)
            loops.phase(work)
            if plan.prefetch and not self.past_first_phase:
                loops.prefetch(work)
            self.past_first_phase = True
            if self.results and reductions:
                self.results.combine(reductions)
        if self.results:
            self.results.store()
        return before + tile.loop() + (finish_crosswise(tile, crosswise) if crosswise else [])

    def published(self, value: Value) -> Operand | None:
        if self.results and value.axes <= self.kept and (value.stage or (value.axes and self.past_first_phase)):
            return self.results.publish(value, self.invariants)
        return None
