"""Random programs against eager and float64. Through real kernels, each region takes a plan of a random kind."""

import contextlib
import random
import traceback
from dataclasses import replace

import pytest
import torch
from hypothesis import HealthCheck, Phase, given, seed, settings
from torch._dispatch.python import enable_python_dispatcher
from torch._subclasses import FakeTensorMode

from fxpasses.cuda.planner import choose_plan
from fxpasses.rewrites import in_place
from tests.conformance import judge
from tests.conformance.databases import DEVICES, SEARCH_TARGETS
from tests.conformance.strategies import programs
from tests.kernels.support import Compiled
from tests.kernels.test_plans import Forced

PARTS, PROGRAMS_IN_A_PART = 128, 24
UNTIMED = settings(database=None, deadline=None, phases=[Phase.generate], suppress_health_check=list(HealthCheck))


class AnyPlan(Forced):
    """Half of the regions get only the plans of a card without clusters."""

    def __call__(self, region, facts, limits, bundled):
        if bundled:
            return choose_plan(region, facts, limits, bundled)
        self.turn = self.random.randrange(1 << 20)
        return super().__call__(region, facts, self.random.choice([limits, replace(limits, architecture=80)]), bundled)


def check(program, target, counts):
    if program.dynamic:
        compiled = Compiled(program.function(), target, dynamic=True, **program.options)
        run, graphs = compiled.run, compiled.graphs
    else:
        graphs = []
        run = judge.without_dynamo(program.function(), target, graphs, **program.options)
    calls = [program]
    if program.dynamic and _runs_in_eager(program.resized()):
        calls.append(program.resized())
        counts["run again with other sizes"] += 1
    faults = _faults(calls, run, target)
    if faults and all("has strides" in fault for fault in faults) and _is_mistraced(program, DEVICES[target]):
        counts["with traced strides that are not eager's"] += 1
        faults = []
    schedules = [graph.program.schedule for graph in graphs if graph.program]
    counts["kernels"] += sum(len(schedule.kernels) for schedule in schedules)
    left = {f"left: {call.node.target}, as {call.reason}" for schedule in schedules for call in schedule.calls}
    counts.update([*left, "partly fused" if left else "fused", *["dynamic"] * program.dynamic])
    counts["with backward"] += any(graph.kind == "backward" for graph in graphs)
    return faults if any(schedule.kernels for schedule in schedules) else [*faults, "no kernel was generated"]


def _faults(calls, run, target):
    return [f"call {n}, {fault}" for n, program in enumerate(calls) for fault in program.faults(run, DEVICES[target])]


def _is_mistraced(program, device):
    """Fake tensors may give a dimension of size 1 another stride, from which a later operator takes its layout."""
    real = [x.make(device) for x in program.inputs]
    with FakeTensorMode() as mode, enable_python_dispatcher():
        traced = torch.func.functionalize(program.function())(*map(mode.from_tensor, real))
    return [*map(judge.layout, traced)] != [*map(judge.layout, program.function()(*real))]


def _runs_in_eager(program):
    """Sizes that were equal by chance, or a multiple of another, may be so no longer."""
    with contextlib.suppress(RuntimeError, IndexError):
        return all(x.isfinite().all() for x in program.function()(*(x.make() for x in program.inputs)))
    return False


def draw_programs(count, number):
    """Distinct ones. Hypothesis follows a program with near copies, so most are passed over."""
    drawn = {}

    @seed(number)
    @settings(UNTIMED, max_examples=4 * count)
    @given(programs())
    def collect(program):
        drawn[program.source] = program

    collect()
    return random.Random(number).sample(list(drawn.values()), min(count, len(drawn)))


def run_programs(count, part, target, search, monkeypatch):
    failures, plans = [], AnyPlan(monkeypatch)
    plans.random.seed(part)
    for program in draw_programs(count, search.seed * PARTS + part):
        monkeypatch.setattr(in_place, "MIN_ELEMENTS", plans.random.choice([0, 1 << 18]))
        try:
            faults = check(program, target, search.counts)
        except Exception:
            faults = [traceback.format_exc(-6)]
        search.counts.update(["programs", *["failed"] * bool(faults)])
        failures += ["\n".join([repr(program), *faults])] * bool(faults)
        if not search.has_time:
            break
    search.counts.update(f"plan: {' '.join(map(str, kind))}" for kind in plans.used)
    assert not failures, "\n\n".join(failures)


@pytest.mark.parametrize(("target", "count"), [("evaluator", 40), ("emulator", 5)])
def test_a_few_programs(target, count, search, monkeypatch):
    run_programs(count, PARTS - count, target, search, monkeypatch)


@pytest.mark.search
@pytest.mark.parametrize("target", SEARCH_TARGETS)
@pytest.mark.parametrize("part", range(PARTS))
def test_random_programs(part, target, search, monkeypatch):
    run_programs(PROGRAMS_IN_A_PART, part, target, search, monkeypatch)
