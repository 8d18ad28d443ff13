"""Every kind of plan gives the right result, whether or not the cost model would choose it."""

import random

import pytest
import torch

from fxpasses.cuda import source
from fxpasses.cuda.demand import demand_of
from fxpasses.cuda.layout import layouts
from fxpasses.cuda.plan import Team, is_direct, is_ragged, tiles
from fxpasses.cuda.planner import candidates
from tests.emulator import TINY_AMPERE, TINY_HOPPER, Emulator
from tests.kernels.programs import CORE, FLOAT, randn
from tests.kernels.support import GPU, Compiled


def kind(demand, plan):
    holding = (
        "registers"
        if plan.in_registers
        else ("reread", "partly", "shared")[(plan.stash > 0) + (plan.stash == plan.items)]
    )
    shape = "direct" if is_direct(demand, plan) else "columns" if demand.across else "rows"
    rounds = 0 < plan.slots < tiles(demand, plan)
    return plan.team, holding, shape, demand.fold > 1, is_ragged(demand, plan.vector), rounds


class Forced:
    """Stands in for the planner: each compile takes a kind of plan that the region has not had yet."""

    def __init__(self, monkeypatch):
        monkeypatch.setattr(source, "choose_plan", self)
        self.random, self.turn, self.most_kinds, self.used = random.Random(0), 0, 1, set()

    def __call__(self, region, facts, limits, bundled):
        kinds = {}
        for layout in layouts(region):
            demand = demand_of(region, layout, facts)
            for plan in candidates(demand, limits):
                kinds.setdefault(kind(demand, plan), []).append((layout, demand, plan))
        self.most_kinds = max(self.most_kinds, len(kinds))
        chosen = list(kinds)[self.turn % len(kinds)]
        self.used.add(chosen)
        return self.random.choice(kinds[chosen])

    def turns(self, compiled):
        """The program is traced once. Its launchers forget their kernels, so each turn plans them again."""
        while self.turn < self.most_kinds:
            yield
            self.turn += 1
            for launcher in (launcher for graph in compiled.graphs for launcher in graph.program.launchers):
                launcher.clear()
                launcher.compiled.clear()
        assert len(self.used) >= self.most_kinds


def small(target):
    """On a tiny emulated card, small tensors get every kind of plan."""
    return Emulator(TINY_HOPPER) if target == "emulator" else target


@pytest.mark.parametrize("target", ["emulator", GPU])
@pytest.mark.parametrize("program", CORE, ids=lambda program: program.name)
def test_every_kind_of_plan(program, target, monkeypatch):
    torch.manual_seed(0)
    forced, inputs = Forced(monkeypatch), program.inputs()
    compiled = Compiled(program.fn, small(target))
    for _ in forced.turns(compiled):
        compiled.check(inputs)
        compiled.assert_all_fused()
    assert forced.used


@pytest.mark.parametrize("target", ["emulator", GPU])
@pytest.mark.parametrize("dim", [0, 1])
def test_every_kind_of_plan_sums_exponentials_of_infinities(target, dim, monkeypatch):
    torch.manual_seed(0)
    forced, x = Forced(monkeypatch), randn(7, 2051, dtype=FLOAT)
    x[0, :2050] = x[1, 1:] = x[2] = x[3, 900] = -torch.inf
    x[3, 3] = x[4, 2050] = torch.inf
    x[5, 1000] = torch.nan
    x = x if dim else x.t().contiguous()
    compiled = Compiled(lambda x: (x.softmax(dim), x.logsumexp(dim)), small(target))
    for _ in forced.turns(compiled):
        torch.testing.assert_close(compiled(x), compiled.fn(x), equal_nan=True, check_device=False)
        compiled.assert_all_fused()


@pytest.mark.parametrize("program", CORE[:4], ids=lambda program: program.name)
def test_cards_without_clusters(program):
    torch.manual_seed(0)
    emulator = Emulator(TINY_AMPERE)
    Compiled(program.fn, emulator).check(program.inputs())
    assert len(emulator.launched) == 2
    assert all(plan.team is not Team.CLUSTER for kernel in emulator.launched for plan in kernel.plans)


def test_the_emulator_finds_a_missing_barrier(monkeypatch):
    block = source.block
    monkeypatch.setattr(source, "block", lambda head, lines: block(head, (x for x in lines if "__sync" not in x)))
    with pytest.raises(RuntimeError, match="race in shared memory"):
        Compiled(lambda x: x.sum(), "emulator")(torch.randn(4096))
