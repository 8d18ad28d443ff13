"""A plan says how threads and blocks share a region's table, and where values wait between phases."""

from __future__ import annotations

from dataclasses import dataclass, replace
from enum import Enum
from functools import cached_property

from fxpasses.cuda.demand import Demand
from fxpasses.cuda.sizes import ceil_div, ceil_power, floor_power


class Team(Enum):
    """How the blocks that share a tile of columns combine their partial results."""

    NONE = "independent blocks"
    CLUSTER = "cluster"
    GRID = "cooperative grid"  # every block reads all its tile's partials
    RELAY = "relaying grid"  # they share that work, at the price of a second barrier


@dataclass(frozen=True)
class Plan:
    vector: int  # lanes
    width: int  # threads across the columns
    height: int  # threads down the rows
    items: int  # vectors that a thread loops over
    unroll: int  # of which so many are loaded at once; if that is all of them, they stay in registers
    parts: int = 1  # blocks down the rows
    team: Team = Team.NONE
    stash: int = 0  # items that wait in shared memory; the others are read again
    resident: int = 0  # blocks that must fit on one processor; 0 leaves it to the compiler
    slots: int = 0  # tiles in progress at once, where blocks persist and loop over the tiles
    prefetch: bool = False  # a persistent block asks L2 for its next tile before it finishes this one

    @cached_property
    def threads(self) -> int:
        return ceil_div(self.width * self.height, 32) * 32

    @property
    def in_registers(self) -> bool:
        return self.unroll >= self.items

    def describe(self, phases: int) -> str:
        text = f"{self.width}x{self.height} threads, {self.items}x{self.vector} elements each"
        if self.team is not Team.NONE:
            text += f", {self.team.value} of {self.parts}"
        if phases > 1:
            text += ", held in registers" if self.in_registers else f", {self.stash} held in shared memory"
        return text


def is_ragged(demand: Demand, vector: int) -> bool:
    """Whether a run's first and last vectors may hang over its ends."""
    return demand.factor < vector


def row_vectors(demand: Demand, vector: int) -> int:
    if demand.across:
        return demand.rows
    if not is_ragged(demand, vector):
        return demand.rows // vector
    return demand.rows // demand.run * ((demand.run + overhang(demand, vector)) // vector)


def as_run(call: Demand, plan: Plan) -> Plan:
    """What becomes of a plan in a call whose sizes are below the bounds that it was made for."""
    if not call.varying[1]:
        return plan
    rows = max(ceil_div(row_vectors(call, plan.vector), plan.height), 1)
    parts = plan.parts if call.state else ceil_div(rows, plan.items)
    return replace(plan, parts=parts, items=max(ceil_div(rows, parts), 1 if plan.in_registers else plan.unroll + 1))


def overhang(demand: Demand, vector: int) -> int:
    """The most lanes that a run's vectors waste. A lone run starts on a vector."""
    return (vector - 1) * (1 if demand.columns * demand.rows == demand.run else 2)


def shares_vectors(demand: Demand, vector: int) -> bool:
    """Where rows start off the vector grid, a tile that reduces exactly its own columns needs one vector more."""
    return demand.state > 0 and is_ragged(demand, vector)


def lead_in(demand: Demand, vector: int) -> int:
    """A pointwise tile takes whole vectors instead, so a row of it may start this many columns early."""
    return (vector - 1) * (demand.across and not demand.state and is_ragged(demand, vector))


def tile_columns(demand: Demand, plan: Plan) -> int:
    return (plan.width - shares_vectors(demand, plan.vector)) * plan.vector if demand.across else plan.width


def tiles(demand: Demand, plan: Plan) -> int:
    span = demand.run if demand.across and is_ragged(demand, plan.vector) else demand.columns
    return demand.columns // span * ceil_div(span + lead_in(demand, plan.vector), tile_columns(demand, plan))


def fast_and_slow(demand: Demand, plan: Plan) -> tuple[int, int]:
    """A block's threads along the direction of its vectors, and along the other."""
    return (plan.width, plan.height) if demand.across else (plan.height, plan.width)


def is_direct(demand: Demand, plan: Plan) -> bool:
    """Whether each thread reduces its columns alone."""
    return demand.across and plan.height * plan.parts * demand.fold * demand.segment == 1


def result_threads(demand: Demand, plan: Plan) -> int:
    """The neighbouring threads that share the work for one of a tile's results."""
    results = tile_columns(demand, plan) // demand.fold
    return min(floor_power(plan.threads // results), 32) if demand.across else plan.height


def exchange_pitch(plan: Plan) -> int:
    return plan.height | 1  # odd, against bank conflicts


def staged_columns(demand: Demand, plan: Plan) -> int:
    return tile_columns(demand, plan) + lead_in(demand, plan.vector)


def column_words(plan: Plan, itemsize: int, skewed: bool) -> int:
    """The 16-byte words that hold one staged column's rows. If skewed, those may start anywhere in the first."""
    lanes = 16 // itemsize
    return ceil_div(plan.items * plan.height + (lanes - 1) * skewed, lanes)


def staging_pitch(words: int, plan: Plan) -> int:
    """The 16-byte words from one thread's columns to the next one's."""
    return words * plan.vector | 1  # odd, against bank conflicts


def staged_words(columns: int, words: int, plan: Plan) -> int:
    return ceil_div(columns, plan.vector) * staging_pitch(words, plan)


def crosswise_share(demand: Demand, plan: Plan) -> tuple[int, int, int]:
    """The rows whose crosswise partials a block adds up at once, the threads to each, and a row's pitch on chip."""
    wanted = max(ceil_power(ceil_div(demand.rows, plan.slots)), 8)  # a sector's worth or more
    share = min(wanted, floor_power(plan.threads))
    readers = min(plan.threads // share, plan.slots)
    return share, readers, readers | 1  # odd, against bank conflicts


def shared_bytes(demand: Demand, plan: Plan) -> int:
    """An upper bound on what the emitter allocates."""
    columns = tile_columns(demand, plan)
    total = plan.stash * plan.threads * plan.vector * demand.held
    for itemsize in demand.staged:
        total += 16 * staged_words(staged_columns(demand, plan), column_words(plan, itemsize, skewed=True), plan)
    if not is_direct(demand, plan):
        partials = plan.width * plan.vector * exchange_pitch(plan) if demand.across else plan.threads // 32
        results = columns // demand.fold
        total += demand.state * (partials + (results + 8) * plan.parts * (plan.team is Team.CLUSTER))
        total += demand.column_state * results
    if demand.crosswise:
        share, _, pitch = crosswise_share(demand, plan)
        total += demand.crosswise * (plan.width * demand.rows * (plan.width > 1) + share * pitch)
    arrays = (demand.state + demand.column_state + 2 * demand.crosswise) // 4 + demand.held
    return total + 16 * arrays  # each is padded to a multiple of 16 bytes
