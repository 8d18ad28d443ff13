"""Estimates plans' times in microseconds.

The counts of `cost.py` are weighted and summed in groups; the groups that overlap combine as a soft maximum. A small
network then corrects that by a bounded factor. scripts/fit_costs.py fits both to timed plans.
"""

from __future__ import annotations

import json
import math
from collections.abc import Mapping, Sequence
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

from fxpasses.cuda.cost import Terms, registers, terms
from fxpasses.cuda.demand import Demand
from fxpasses.cuda.limits import Limits
from fxpasses.cuda.plan import Plan, Team, fast_and_slow, is_ragged, shared_bytes, tiles

FIT = Path(__file__).with_name("fitted_costs.json")
SOFTNESS = 3
MAX_CORRECTION = 0.6  # of the logarithm of the time

Counts = dict[str, dict[str, Any]]  # for each group and name, an array with one number for each plan


def estimates(demand: Demand, plans: Sequence[Plan], limits: Limits) -> list[float]:
    if not plans:
        return []
    weights, network = _fitted()
    counts = counts_of([terms(demand, plan, limits) for plan in plans])
    x = features(counts, weights, [traits(demand, plan, limits) for plan in plans])
    x = np.clip((x - network["mean"]) / network["deviation"], -5, 5)
    # einsum, since a matrix product this small is slower on BLAS's threads
    hidden = np.tanh(np.einsum("pf,hf->ph", x, network["hidden"]) + network["bias"])
    correction = np.clip(np.einsum("ph,h->p", hidden, network["output"]), -MAX_CORRECTION, MAX_CORRECTION)
    return (weighted(counts, weights) * np.exp(correction)).tolist()


@cache
def _fitted() -> tuple[dict[str, dict[str, float]], dict[str, np.ndarray]]:
    fitted = json.loads(FIT.read_text(encoding="utf-8"))
    return fitted["weights"], {name: np.array(numbers) for name, numbers in fitted["network"].items()}


def counts_of(each: Sequence[Terms]) -> Counts:
    columns = {group: np.array([list(one[group].values()) for one in each], dtype=float).T for group in each[0]}
    return {group: dict(zip(each[0][group], column, strict=True)) for group, column in columns.items()}


def weighted(counts: Counts, weights: Mapping[str, Mapping[str, Any]]) -> Any:
    time = {group: sum(weights[group][name] * n for name, n in named.items()) for group, named in counts.items()}
    return time.pop("serial") + sum(t**SOFTNESS for t in time.values()) ** (1 / SOFTNESS)


def features(counts: Counts, weights: Mapping[str, Mapping[str, float]], own: Sequence[list[float]]) -> np.ndarray:
    """Each count's share of the time, the time, and the plan's own traits."""
    time = weighted(counts, weights)
    shares = [weights[group][name] * n / time for group, named in counts.items() for name, n in named.items()]
    return np.column_stack([np.sqrt(np.minimum(shares, 2)).T, np.log(time), np.array(own, dtype=float)])


def traits(demand: Demand, plan: Plan, limits: Limits) -> list[float]:
    resident, fetched, size = max(plan.resident, 1), max(1, demand.fetched), demand.itemsizes[0]
    blocks, fast = tiles(demand, plan) * plan.parts, fast_and_slow(demand, plan)[0]
    magnitudes = (
        *(plan.vector * size, fast * plan.vector * size, plan.width, plan.height, plan.threads),
        *(plan.items, plan.unroll, plan.parts, plan.unroll * plan.vector * fetched, blocks / limits.processors),
        *(size, demand.rows, demand.run * size, math.gcd(demand.run * size, 128)),
        *(1 + demand.fetched, 1 + demand.invariants, 1 + demand.state),
        1 + sum(phase.instructions for phase in demand.phases),
    )
    return [
        *map(math.log, magnitudes),
        *(plan.team is team for team in Team),
        *(plan.stash / plan.items, bool(plan.prefetch), plan.in_registers, plan.resident),
        *(demand.across, demand.fold > 1, demand.segment > 1, len(demand.staged), demand.crosswise > 0),
        *(len(demand.phases), demand.held, is_ragged(demand, plan.vector), demand.crossed > 0),
        fast % 32 == 0 or 32 % fast == 0,
        demand.rows * demand.columns / (blocks * plan.threads * plan.items * plan.vector),  # the lanes that have work
        blocks / limits.processors / math.ceil(blocks / limits.processors),
        registers(demand, plan) * plan.threads * resident / limits.registers,
        shared_bytes(demand, plan) * resident / limits.shared,
        *demand.varying,
    ]
