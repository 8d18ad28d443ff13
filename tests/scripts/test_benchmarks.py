"""The parts of the benchmark scripts that need no GPU."""

import argparse
import json
import os

import changing
import fit_costs
import indexing
import layers
import measure
import numpy
import plot
import pytest
import rows
import sweep
import torch
import tune
import workloads
from torch.utils._pytree import tree_leaves

from fxpasses.cuda import estimator
from fxpasses.cuda.demand import demand_of
from fxpasses.cuda.layout import layouts
from fxpasses.cuda.limits import H100
from fxpasses.cuda.planner import candidates
from fxpasses.cuda.sizes import Facts


def prepare(job):
    if job == "raises":
        raise ValueError("no good")
    return lambda: os._exit(3) if job == "dies" else {"answer": job.upper()}


def test_a_failure_or_a_crash_loses_only_its_own_row():
    assert dict(rows.run_rows(prepare, ["raises", "a", "dies", "b", "c"], processes=2, timeout=120)) == {
        "raises": {"failed": "ValueError: no good"},
        "a": {"answer": "A"},
        "dies": {"failed": "the process died with status 3"},
        "b": {"answer": "B"},
        "c": {"answer": "C"},
    }


def test_the_sweep_is_seeded_and_its_programs_run():
    drawn = sweep.draw(5, 24)
    assert [w.name for w in drawn] == [w.name for w in sweep.draw(5, 24)] != [w.name for w in sweep.draw(6, 24)]
    assert {w.family for w in drawn} == {"batch_norm", "norm", "softmax", "reduce", "pointwise"}
    for workload in drawn:
        with torch.device("meta"):
            inputs = workload.make_inputs()
        assert sweep.SMALLEST / 2 < inputs[0].nbytes < sweep.LARGEST * 2
        assert measure.tree_leaves(workload.fn(*inputs))[0].is_meta


def row(workload, backend, us):
    figures = {"gpu_us": us, "wall_us": us, "floor_us": 1.0, "input_bytes": 1e6, "moved_bytes": 3e6}
    return {"workload": workload, "family": "norm", "backend": backend, **figures}


ROWS = [row("a", "inductor", 8.0), row("a", "fxpasses", 1.0), row("b", "inductor", 2.0), row("b", "fxpasses", 4.0)]


def test_the_summary_gives_geometric_means_and_the_worst_row():
    line = list(measure.summary(ROWS, ["inductor", "fxpasses"]))[-1]
    assert (line["gpu vs inductor"], line["worst vs inductor"], line["of floor"]) == pytest.approx((2, 0.5, 0.5))


def test_the_plot_shows_bandwidth_against_size():
    (axes,) = plot.plot(ROWS).axes
    assert axes.collections[1].get_offsets().tolist() == [[1, 3], [1, 0.75]]


def test_every_layer_runs_and_reaches_the_inputs_that_get_gradients():
    every = layers.LAYERS + indexing.PROGRAMS
    assert len({layer.name for layer in every}) == len(every)
    for layer in every:
        with torch.device("meta"):
            inputs = layer.make_inputs()
            upstream = torch.empty_like(tree_leaves(layer.fn(*inputs))[0])
            results = measure.Step(layer.fn, inputs, layer.differentiable, upstream)()
        gradients = results[len(results) - layer.differentiable :]
        assert [x.shape for x in gradients] == [x.shape for x in inputs[: layer.differentiable]]


def test_changing_sizes_are_compared_with_the_same_static_ones():
    done = {("p", None): {"kernels": 3, "gpu_us": {9: 8.0, 20: 3.0}}}
    done |= {("p", 9): {"gpu_us": {9: 2.0}}, ("p", 20): {"gpu_us": {20: 3.0}}, ("q", None): {"failed": "no good"}}
    expected = {"program": "p", "kernels": 3, "time over static": pytest.approx(2), "worst": 4, "at": 9}
    assert changing.compare("p", done) == expected
    assert changing.compare("q", done) == {"program": "q", "failed": "no good"}


@pytest.mark.parametrize("dynamic", [False, True])
def test_a_trial_has_an_argument_for_each_parameter_at_each_size(dynamic, monkeypatch):
    dropped = workloads.plain("dropped", "", lambda x: torch.dropout(x, 0.1, True).sum(1), torch.half, (96, 200))
    monkeypatch.setattr(tune, "all_workloads", lambda seeds: [dropped])
    trials = list(tune.list_trials(argparse.Namespace(seeds=[], skip=[], only="", dynamic=dynamic, best=2, others=0)))
    assert len({trial.source.code for trial in trials}) == 2
    inputs = {max(n for n, pool in trial.launch[1] if pool is True) for trial in trials}
    assert inputs == {trial.demand.columns * trial.demand.rows * 2 for trial in trials}
    assert len(inputs) == (3 if dynamic else 1)
    assert dynamic or inputs == {96 * 200 * 2}


@pytest.mark.parametrize("refine", [False, True])
def test_a_fit_learns_which_plans_are_slow(refine, monkeypatch):
    monkeypatch.setattr(fit_costs, "STEPS", 150)
    trials = []
    for height in (64, 512, 4096):
        (region,) = tune.regions_of(workloads.plain("", "", lambda x: x.softmax(1), torch.half, (height, 1000)))
        demand = demand_of(region, next(layouts(region)), Facts())
        plans = list(candidates(demand, H100))
        times = estimator.estimates(demand, plans, H100)
        favourite = plans[times.index(min(times))].threads
        for plan, us in zip(plans, times, strict=True):
            trials.append(tune.Trial(str(height), demand, plan, None, None, measured={"us": us}))
            trials[-1].measured["us"] *= 1.5 if plan.threads == favourite else 1
    data = fit_costs.Measurements(trials)
    start = json.loads(estimator.FIT.read_text()) if refine else None
    fitted, predicted = data.fit(torch.ones(len(trials)), start)
    assert max(data.regrets(predicted).values()) < 1.05
    network = {name: numpy.array(numbers) for name, numbers in fitted["network"].items()}
    monkeypatch.setattr(estimator, "_fitted", lambda: (fitted["weights"], network))
    assert estimator.estimates(demand, plans, H100) == pytest.approx(predicted[-len(plans) :].exp().tolist(), rel=0.01)
