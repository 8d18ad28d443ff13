"""Estimates a plan's time in microseconds."""

from __future__ import annotations

from dataclasses import dataclass

from fxpasses.cuda.demand import Demand
from fxpasses.cuda.limits import Limits
from fxpasses.cuda.plan import Plan, Team, ceil_div, is_ragged, row_vectors, shared_bytes, tile_columns, tiles


@dataclass(frozen=True)
class Costs:
    """Times are microseconds."""

    launch: float = 1.5
    cooperative: float = 1.0
    load: float = 0.7
    block_sync: float = 0.3
    cluster_sync: float = 0.6
    grid_sync: float = 1.5
    issue_rate: float = 180e3  # thread instructions a microsecond on one processor
    narrow: float = 12.0  # bytes lost to each contiguous piece


def registers(demand: Demand, plan: Plan) -> int:
    lanes = plan.vector if demand.across else 1
    fetched = max(phase.fetched for phase in demand.phases)
    if plan.in_registers:
        fetched = max(fetched, demand.held)
    state = max(phase.state for phase in demand.phases) * lanes * 0.8 + demand.crosswise * plan.items * plan.vector
    loaded = plan.unroll * max(plan.vector * fetched, 4)
    return int(16 + 2 * plan.vector + (loaded + state) / 4 + demand.invariants * lanes)


def estimate(demand: Demand, plan: Plan, limits: Limits, costs: Costs = Costs()) -> float:  # noqa: B008
    elements = demand.columns * demand.rows
    blocks = tiles(demand, plan) * plan.parts
    resident = min(
        limits.threads // plan.threads,
        limits.shared // (shared_bytes(demand, plan) + 1024),
        max(plan.resident, limits.registers // (plan.threads * registers(demand, plan)), 1),
        32,
    )
    at_once = plan.slots * plan.parts or min(blocks, resident * limits.processors)
    waves = ceil_div(blocks, at_once)
    spilled = 0 if plan.in_registers else 1 - plan.stash / plan.items
    reread = sum(phase.reread for phase in demand.phases) * spilled * elements
    missed = max(0.2, 1 - limits.l2 / 2 / max(reread / waves, 1))
    traffic = sum(phase.read + phase.written for phase in demand.phases) * elements + reread * missed
    piece = min(demand.run, tile_columns(demand, plan) if demand.across else plan.height * plan.vector * plan.items)
    piece *= demand.itemsizes[0]
    if demand.staged:
        piece = min(piece, plan.items * plan.height * demand.itemsizes[0])
    memory = traffic / limits.bandwidth * (1 + costs.narrow / piece)
    per_item = sum(phase.instructions * plan.vector + 12 + 12 * is_ragged(demand, plan.vector) for phase in demand.phases)
    syncs = sum(phase.state > 0 for phase in demand.phases)
    work = plan.threads * (plan.items * per_item + 30 + 80 * syncs + demand.invariants * plan.vector * demand.across * 4)
    compute = ceil_div(blocks, limits.processors) * work / costs.issue_rate
    wait = {Team.NONE: 0, Team.CLUSTER: costs.cluster_sync, Team.GRID: costs.grid_sync}[plan.team]
    if plan.team is Team.GRID:
        wait += plan.parts * tile_columns(demand, plan) / demand.fold * demand.state * resident / 25e3
    batches = ceil_div(plan.items, plan.unroll) * (1 + spilled * (len(demand.phases) - 1))
    latency = waves * (batches * costs.load + syncs * (costs.block_sync + wait))
    busy = min(1, blocks / limits.processors * 2)
    idle = 1 - row_vectors(demand, plan.vector) / (plan.items * plan.height * plan.parts)
    total = ((memory / busy) ** 2.5 + compute**2.5 + latency**2.5) ** 0.4 * (1 + 0.05 * idle)
    return costs.launch + costs.cooperative * (plan.slots > 0) + total + waves * syncs * wait / resident
