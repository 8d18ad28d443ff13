"""Counts what a plan spends its time on.

Memory, arithmetic and latency overlap; what is serial does not. `estimator.py` weighs the counts.
"""

from __future__ import annotations

import math

from fxpasses.cuda.demand import Demand
from fxpasses.cuda.limits import Limits
from fxpasses.cuda.plan import (
    Plan,
    Team,
    fast_and_slow,
    is_direct,
    is_ragged,
    lead_in,
    result_threads,
    shared_bytes,
    staged_columns,
    tile_columns,
    tiles,
)
from fxpasses.cuda.sizes import ceil_div

Terms = dict[str, dict[str, float]]
CLUSTER_COVERAGE = 0.91  # clusters do not pack evenly into a chip's groups of processors


def registers(demand: Demand, plan: Plan) -> int:
    """About what a thread needs if it is not to spill."""
    lanes = plan.vector if demand.across else 1
    fetched = max(demand.fetched, demand.held * plan.in_registers)
    state = max(phase.state for phase in demand.phases) * lanes * 0.8 + demand.crosswise * plan.items * plan.vector
    loaded = plan.unroll * (plan.vector * fetched if plan.vector > 2 else plan.vector * fetched + 8)  # and addresses
    return int(16 + 2 * plan.vector + (loaded + state) / 4 + demand.invariants * lanes)


def terms(demand: Demand, plan: Plan, limits: Limits) -> Terms:
    blocks, shared = tiles(demand, plan) * plan.parts, shared_bytes(demand, plan) + 1024
    needed = registers(demand, plan)
    resident = max(plan.resident, limits.registers // (plan.threads * needed), 1)
    resident = min(resident, limits.threads // plan.threads, limits.shared // shared, 32)
    processors = limits.processors * (CLUSTER_COVERAGE if plan.team is Team.CLUSTER and plan.parts > 2 else 1)
    together = plan.parts if plan.team is Team.CLUSTER else 1
    at_once = plan.slots * plan.parts or min(blocks, max(int(resident * processors) // together, 1) * together)
    waves, crowd = ceil_div(blocks, at_once), math.ceil(at_once / processors)
    # The blocks that the busiest processor runs. Where they are many and short, the scheduler evens them out.
    busiest = waves * crowd if plan.slots or waves < 2 else math.ceil(blocks / processors)
    syncs = sum(phase.state > 0 for phase in demand.phases)
    spilled = 0 if plan.in_registers else max(1 - plan.stash / plan.items, 0)
    lanes = plan.vector if demand.across else 1
    columns = tile_columns(demand, plan)

    elements = demand.columns * demand.rows / limits.bandwidth
    read = sum(phase.read for phase in demand.phases) * elements
    if demand.column_bytes > limits.l2 / 4:  # blocks that are far apart in time each read them from memory
        read += demand.column_bytes / limits.bandwidth * (plan.parts if demand.across else 1)
    written = sum(phase.written for phase in demand.phases) * elements
    reread = sum(phase.reread for phase in demand.phases) * spilled * elements
    uncached = reread * max(0, 1 - limits.l2 / 2.5 / max(reread * limits.bandwidth * at_once / blocks, 1))
    traffic = read + written + uncached
    pieces, lines, misaligned = _fragments(demand, plan)
    small_l1 = shared * crowd > limits.shared * 0.87
    lands = plan.stash > 0 and plan.vector * demand.itemsizes[0] >= 16

    instructions = sum(phase.instructions for phase in demand.phases) * plan.vector
    instructions += sum(phase.instructions for phase in demand.phases[:-1]) * plan.vector * spilled * 0.5
    broadcast = sum(max(phase.fetched - phase.read - phase.reread, 0) for phase in demand.phases)
    threads = busiest * plan.threads / 1e5
    work = threads * plan.items * instructions
    partials = columns // demand.fold * plan.parts * demand.state / 1e4
    exposed = waves / (1 if plan.slots else min(crowd, waves))  # other blocks hide a wait, once they are out of step
    batches = 1 if lands else ceil_div(plan.items, plan.unroll) * (1 + spilled * (len(demand.phases) - 1))
    over = max(0, needed * plan.threads * max(plan.resident, 1) / limits.registers - 0.95)
    exchanged = demand.state * lanes * (not is_direct(demand, plan))
    gathered = demand.fold * plan.height / result_threads(demand, plan) if exchanged and demand.across else 0
    fast, slow = fast_and_slow(demand, plan)
    crossed = demand.crossed * elements * (1 + spilled * (len(demand.phases) > 1))
    stretch = min(plan.items * plan.height, demand.rows)  # of a staged operand, in one block
    staged = sum(demand.staged) * elements
    staged_pieces = len(demand.staged) * elements * 128 / stretch * (stretch < demand.rows)
    staged_words = sum(stretch * size / 16 + (demand.rows * size % 16 > 0) for size in demand.staged)
    return {
        "serial": {
            "launch": 1,
            "block waits": exposed * syncs,
            "grid barriers": waves * syncs * (plan.team in (Team.GRID, Team.RELAY)),
            "idle rounds": (waves - 1) * (plan.slots > 0 and plan.parts > 1),
            "relays": waves * syncs * (plan.team is Team.RELAY),
            "arrivals": waves * at_once / 100 * (plan.slots > 0),
            "cluster barriers": exposed * syncs * (plan.team is Team.CLUSTER),
            "cluster partials": busiest * partials * (plan.team is Team.CLUSTER),
            "grid partials": busiest * partials * (plan.team is Team.GRID),
            "partials in turn": waves * partials / plan.threads * 100 * (plan.team is Team.GRID),
            "crosswise": float(demand.crosswise > 0),
            "crosswise partials": demand.crosswise * demand.rows * plan.slots / 1e6,
            "exchange": threads * exchanged * exposed / waves,
            "exchange in turn": exposed * exchanged * columns * plan.height / plan.threads / lanes / 100,
            "code": plan.unroll * instructions / 1000,
            "lockstep arithmetic": work * (syncs > 0) / (1 if plan.slots or waves < 2 else crowd),
            "ramp": (read + written) / waves * (waves > 1),
            "spills": over * threads * plan.items,
            "gathers in turn": exposed * gathered * demand.state / 100,
        },
        "memory": {
            "read": read,
            "written": written,
            "reread": reread,
            "uncached": uncached,
            "persistent": traffic * (plan.items > 16),
            "pieces": traffic * pieces,
            "lines": (read + reread) * lines,
            "lines through a small L1": (read + reread) * lines * (small_l1 and not lands),
            "small L1": (read + reread) * (small_l1 and not lands),
            "written lines": written * lines,
            "misaligned": (read + reread) * misaligned,
            "written misaligned": written * misaligned,
            "crossed": crossed * max(0, 32 / (slow * demand.itemsizes[0]) - 1),
            "crossed through a small L1": crossed * small_l1,
            "staged pieces": staged_pieces,
            "staged misaligned pieces": staged_pieces * (math.gcd(stretch, demand.rows) * demand.itemsizes[0] % 32 > 0),
            "staged early columns": staged * lead_in(demand, plan.vector) / columns,
            "ragged edges": written * is_ragged(demand, plan.vector) * (1 / fast if demand.across else 0),
            "narrow vectors": traffic * max(0, 8 / (plan.vector * demand.itemsizes[0]) - 1),
            "uneven": traffic * max(0, busiest * limits.processors / blocks - 1),
        },
        "arithmetic": {
            "instructions": work,
            "items": threads * plan.items * len(demand.phases),
            "broadcast bytes": threads * plan.items * plan.vector * broadcast,
            "ragged items": threads * plan.items * len(demand.phases) * is_ragged(demand, plan.vector),
            "threads": threads,
            "staged words": busiest * staged_words * staged_columns(demand, plan) / 1e5,
            "staged reads": threads * plan.items * plan.vector * len(demand.staged) * min(max(plan.width / 8, 1), 4),
            "invariants": threads * demand.invariants * lanes,
            "combines": threads * demand.state,
            "blocks": busiest,
            "crossed requests": crossed * min(fast, 32) / 32 * busiest * limits.processors / blocks,
            "line requests": (read + written + reread) * lines * busiest * limits.processors / blocks,
        },
        "latency": {
            "batches": waves * batches * (0.5 if plan.prefetch else 1),
            "waits": waves * syncs,
            "cluster waits": waves * syncs * (plan.team is Team.CLUSTER),
            "instructions in turn": waves * plan.items * instructions / 1000,
            "items in turn": waves * plan.items * len(demand.phases) / 10,
        },
    }


def _fragments(demand: Demand, plan: Plan) -> tuple[float, float, float]:
    """For each 128 bytes: the separate pieces that a block touches, and the extra lines and half lines a warp does."""
    size = demand.itemsizes[0]
    if demand.across:
        columns = tile_columns(demand, plan)
        whole = demand.run == demand.columns <= columns or (demand.staged and columns % demand.run == 0)
        piece = request = 4096 if whole else min(demand.run, columns) * size
        grid = math.gcd(piece, demand.run * size, 128)
    else:
        adjacent = demand.run == demand.rows and plan.height * plan.vector >= demand.run
        request = 4096 if adjacent else min(demand.run, plan.height * plan.vector) * size
        piece = 4096 if demand.run == demand.rows else demand.run * size
        grid = math.gcd(demand.run * size, 128) if piece < 4096 else 128
    return 128 / piece, max(0, (request + 128 - grid) / request - 1, 128 / request - 1), max(0, 64 - grid) / piece
