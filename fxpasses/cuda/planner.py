"""Lists the plans that a device can run for a demand, and takes the one that the cost model likes best."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import lru_cache
from statistics import geometric_mean

from fxpasses.cuda.cost import registers
from fxpasses.cuda.demand import Demand, demand_of
from fxpasses.cuda.estimator import estimates
from fxpasses.cuda.layout import SMALL_ELEMENTS, Layout, layouts
from fxpasses.cuda.limits import Limits
from fxpasses.cuda.plan import (
    Plan,
    Team,
    as_run,
    fast_and_slow,
    is_direct,
    is_ragged,
    lead_in,
    row_vectors,
    shared_bytes,
    shares_vectors,
    tile_columns,
    tiles,
)
from fxpasses.cuda.sizes import Facts, ceil_div
from fxpasses.fusion.index import extent_of
from fxpasses.fusion.ir import Region

BUNDLE_THREADS = 256
MAX_REGISTER_ITEMS = 16
MAX_REGISTER_BYTES = 320  # of loads that a thread holds at once
MAX_STASH = 60  # the hardware counts no more copies in flight
L1_BYTES = 32 << 10  # left to L1 by some plans: loads into registers wait in it
BLOCK_BYTES = 40 << 10  # more than this for each block, and idle processors would have helped
BATCH_BYTES = 128  # of loads in flight for each thread, where it loops
FINALISTS = 24  # plans that are judged at every sampled size, and not only the first


def choose_plan(region: Region, facts: Facts, limits: Limits, bundled: bool = False) -> tuple[Layout, Demand, Plan]:
    """The regions of a bundle must agree on the size of a block."""
    options = []
    for layout in layouts(region):
        demand = demand_of(region, layout, facts)
        if best := _best(demand, sampled_calls(region, layout, demand, facts), limits, bundled):
            options.append((best[0], layout, demand, best[1]))
    return min(options, key=lambda option: option[0])[1:]


def sampled_calls(region: Region, layout: Layout, demand: Demand, facts: Facts) -> tuple[Demand, ...]:
    """A plan must fit the bounds of run-time sizes, but its time counts at the sizes that calls will bring."""
    if not any(demand.varying):
        return (demand,)
    samples = facts.samples(extent_of(layout.run), max(_vectors(demand)))
    return tuple(demand_of(region, layout, sample) for sample in samples)


def ranked(calls: Sequence[Demand], plans: Sequence[Plan], limits: Limits) -> list[tuple[float, Plan]]:
    """Each plan after its estimated time, the fastest first."""
    times = zip(*(estimates(call, [as_run(call, plan) for plan in plans], limits) for call in calls), strict=True)
    return sorted(zip(map(geometric_mean, times), plans, strict=True), key=lambda pair: pair[0])


@lru_cache(maxsize=4096)
def _best(demand: Demand, calls: Sequence[Demand], limits: Limits, bundled: bool) -> tuple[float, Plan] | None:
    plans = [plan for plan in candidates(demand, limits) if not bundled or plan.threads == BUNDLE_THREADS]
    if len(calls) > 1:
        plans = [plan for _, plan in ranked(calls[:1], plans, limits)[:FINALISTS]]
    return next(iter(ranked(calls, plans, limits)), None)


def candidates(demand: Demand, limits: Limits) -> Iterator[Plan]:
    spread = _reducing_plans if demand.state else _pointwise_plans
    blocks = [
        Plan(vector, *shape, 1, 1) for vector in _vectors(demand) for shape in dict.fromkeys(_blocks(demand, vector))
    ]
    if demand.crossed and demand.state:
        blocks = [block for block in blocks if _suits_both_directions(demand, block)] or blocks
    for block in blocks:
        for plan in dict.fromkeys(spread(demand, block, limits)):
            if (shared_bytes(demand, plan) + 1024) * max(plan.resident, 1) <= limits.shared:
                yield plan


def _suits_both_directions(demand: Demand, block: Plan) -> bool:
    """A warp's load of a tensor that is contiguous the other way touches a line for each of the fast threads."""
    fast, slow = fast_and_slow(demand, block)
    extent = demand.rows if demand.across else demand.columns
    small = demand.columns * demand.rows <= SMALL_ELEMENTS
    most = max(8, 512 // extent)  # a block of few columns still needs its threads
    return small or extent < 16 or bool(demand.crosswise) or (4 <= fast <= most and slow >= min(32, extent))


def _vectors(demand: Demand) -> list[int]:
    _, narrowest, widest = demand.itemsizes
    full = min(16 // narrowest, 32 // widest)
    if not demand.state:  # each of two stores for one vector would fill half of every sector
        full = min(full, 16 // demand.widest_store)
    whole = min(full, demand.factor)
    skews = demand.run % (demand.segment * demand.fold) == 0
    ragged = [full] if (skews or not demand.across) and not demand.crosswise and demand.run >= 2 * full else []
    last_resort = [1] if demand.state and demand.segment * demand.fold > 32 else []  # a single lane fits any segment
    halved = [] if demand.series else [max(whole // 2, 1)]
    return list(dict.fromkeys([*ragged, whole, *halved, *last_resort]))


def _blocks(demand: Demand, vector: int) -> Iterator[tuple[int, int]]:
    rows = row_vectors(demand, vector)
    group = demand.segment * demand.fold
    for threads in (128, 256, 512, 1024) if demand.state else (128, 256):
        if not demand.across:
            heights = [1, 2, 4, 8, 16, 32, 64, 128, 256, 512, 1024]
            heights += [ceil_div(rows, 32 * items) * 32 for items in (1, 2, 3, 4) if demand.state]
            for height in heights:
                width = min(threads // height // group * group, demand.columns)
                few = rows <= MAX_REGISTER_ITEMS * height or height >= min(32, threads // group // 2) or demand.crossed
                if width and few and (height < 2 * rows or width * height == BUNDLE_THREADS):
                    yield width, height
            continue
        step = group // math.gcd(group, vector)
        skewed, spare = is_ragged(demand, vector), shares_vectors(demand, vector)
        total = ceil_div(demand.run + lead_in(demand, vector) if skewed else demand.columns, vector)
        run = ceil_div(demand.run, vector)
        for target in (2, 4, 8, 16, 32, 64, 128, threads // vector, threads):
            # Equal tiles leave no thread idle in the last one, and whole runs are whole stretches of memory.
            widths = [target - spare, ceil_div(total, ceil_div(total, max(target - spare, 1)))]
            for width in widths + [target // run * run] * (bool(demand.staged) and run < target and not skewed):
                width = min(ceil_div(width, step) * step, total) + spare
                height = min(threads // width, max(rows, vector) if demand.state else threads)
                if height := height - height % vector * skewed:
                    yield width, height
        if demand.state and group == 1 and not skewed:
            yield min(threads, total), 1


def _pointwise_plans(demand: Demand, block: Plan, limits: Limits) -> Iterator[Plan]:
    rows = ceil_div(row_vectors(demand, block.vector), block.height)
    for items in (1, 2) if demand.series else (1, 2, 4, 8, 16):  # a long series in each would run one after another
        items = ceil_div(rows, ceil_div(rows, items))
        unroll, parts = items if demand.staged else _unroll(demand, block.vector, items), ceil_div(rows, items)
        if items == 1 or unroll * block.vector * demand.phases[0].fetched <= MAX_REGISTER_BYTES:
            yield (plan := replace(block, items=items, unroll=unroll, parts=parts))
            if demand.staged:  # no taller than its share of the rows
                step = block.vector if is_ragged(demand, block.vector) else 1
                yield replace(plan, height=ceil_div(demand.rows, parts * items * step) * step)


def _unroll(demand: Demand, vector: int, items: int) -> int:
    fetched = vector * max(demand.fetched, 1)
    most = int(max(1, min(BATCH_BYTES // fetched, 16 if vector < 4 else 8)))
    return ceil_div(items, ceil_div(items, most))


def _reducing_plans(demand: Demand, block: Plan, limits: Limits) -> Iterator[Plan]:
    if tile_columns(demand, block) // demand.fold > block.threads and not is_direct(demand, block):
        return  # the results of a tile take a thread each
    block = replace(block, items=ceil_div(row_vectors(demand, block.vector), block.height))
    residents = [n for n in (1, 2, 3, 4) if 384 <= n * block.threads <= limits.threads] or [8]
    if demand.crosswise:
        return (yield from _crosswise_plans(demand, block, residents, limits))
    count, size = tiles(demand, block), demand.columns * demand.rows * demand.itemsizes[0]
    # The rest leaves out what was never near the best when measured; listing it would only cost compile time.
    enough = min(limits.processors / 2.5, size / BLOCK_BYTES)
    yield from _holding(demand, block, residents if count >= enough else residents[:1], limits)
    piece = tile_columns(demand, block) * demand.itemsizes[0]
    narrow = demand.across and piece < 64 and count > 1 and size > limits.l2 / 6
    needless = count > 2 * limits.processors and size / count < limits.shared / 4
    if block.threads < 128 or (demand.across and block.height == 1) or narrow or needless:
        return
    filling = {resident * limits.processors // count for resident in (1, 2)}
    for parts in sorted({2, 4, 8, 16} | filling) if block.threads <= 512 else ():
        plan = replace(block, items=ceil_div(block.items, max(parts, 1)), parts=parts, team=Team.CLUSTER)
        slight = plan.items < 4 and count * parts > 2.3 * limits.processors
        holds = 2 * parts * limits.shared > size / demand.itemsizes[0] / count * demand.held
        if 1 < parts <= min(limits.cluster, block.items) and count * parts >= enough and holds and not slight:
            yield from _holding(demand, plan, residents, limits)
    for resident in [n for n in residents if n <= 2] or residents[: count < enough]:
        yield from _grid_plans(demand, block, resident, limits)


def _crosswise_plans(demand: Demand, block: Plan, residents: list[int], limits: Limits) -> Iterator[Plan]:
    count = tiles(demand, block)
    if block.items <= max(4, 32 // block.vector) and not is_ragged(demand, block.vector):
        for resident in residents:
            slots = ceil_div(count, ceil_div(count, resident * limits.processors))
            plan = replace(block, unroll=block.items, resident=resident, slots=slots, prefetch=slots < count)
            if resident == residents[0] or _has_registers(demand, plan, limits):
                yield plan


def _grid_plans(demand: Demand, block: Plan, resident: int, limits: Limits) -> Iterator[Plan]:
    # Several rounds, each over fewer tiles, can hold on chip what one round could not.
    needed = ceil_div(demand.columns * demand.rows * demand.held, int(limits.processors * limits.shared * 0.8))
    for slots in {ceil_div(tiles(demand, block), rounds or 1) for rounds in (1, needed // 2, needed)}:
        if (parts := min(resident * limits.processors // slots, block.items)) > 1:
            partials = parts * tile_columns(demand, block) // demand.fold * demand.state
            teams = [Team.GRID] * (partials < limits.shared / 3) + [Team.RELAY] * (partials > limits.shared / 8)
            for team in teams:
                plan = replace(block, items=ceil_div(block.items, parts), parts=parts, team=team, slots=slots)
                yield from _holding(demand, plan, [resident], limits)


def _holding(demand: Demand, plan: Plan, residents: list[int], limits: Limits) -> Iterator[Plan]:
    """The ways for a thread to keep its items from one phase to the next."""
    pinned = residents[0] if plan.slots else 0
    fetched = plan.items * plan.vector * max(demand.held, demand.fetched)
    if plan.items == 1 or (plan.items <= MAX_REGISTER_ITEMS and fetched <= MAX_REGISTER_BYTES):
        whole = replace(plan, unroll=plan.items, resident=pinned)
        if _has_registers(demand, whole, limits) or (plan.items == 1 and not pinned):
            yield whole
            if plan.items <= 4:
                return
    if plan.items == 1:
        return
    most = min(_unroll(demand, plan.vector, plan.items), ceil_div(plan.items, 2))
    for resident in residents if demand.held else [pinned]:
        options = (replace(plan, unroll=unroll, resident=resident) for unroll in (most, ceil_div(most, 2), 1))
        looping = next((option for option in options if _has_registers(demand, option, limits)), None)
        if looping and demand.held:
            yield from _rings(demand, looping, limits)
        elif looping:
            # Left to itself, the compiler may aim for the most threads and then load one item at a time.
            fitting = limits.registers // (plan.threads * (registers(demand, looping) + 12))
            yield replace(looping, resident=pinned or max(min(fitting, limits.threads // plan.threads), 1))
        elif plan.team is Team.NONE and resident in (0, residents[0]):
            yield replace(plan, unroll=1)  # it may spill, but it runs


def _rings(demand: Demand, plan: Plan, limits: Limits) -> Iterator[Plan]:
    # Loads that are copied straight into the ring need neither a deep unroll nor room in L1.
    copied = plan.vector * demand.itemsizes[0] >= 16
    only_copied = copied and demand.fetched <= demand.held and demand.phases[-1].read == 0
    for shared in (limits.shared, limits.shared - L1_BYTES)[: 2 - only_copied]:
        room = shared // plan.resident - 1024 - shared_bytes(demand, plan)
        stash = min(plan.items, MAX_STASH, max(room, 0) // (plan.threads * plan.vector * demand.held))
        for unroll in [2] * copied + [plan.unroll] * (not only_copied):
            yield replace(plan, stash=stash, unroll=min(unroll, plan.unroll, stash or unroll))


def _has_registers(demand: Demand, plan: Plan, limits: Limits) -> bool:
    return registers(demand, plan) <= min(255, limits.registers // (plan.threads * max(plan.resident, 1)))
