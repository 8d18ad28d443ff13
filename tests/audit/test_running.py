from collections import namedtuple
from dataclasses import dataclass
from functools import partial

import pytest
import torch
from torch import nn

import fxpasses
from tests.audit.models import net


def test_errors_are_against_float64_without_the_models_casts():
    x = torch.randn(256)
    (error,) = fxpasses.audit(lambda x: x.half().exp().log(), x, run=True).errors
    exact = x.double().exp().log()
    eager, fused = x.half().exp().log(), x.half().float().exp().log().half()
    assert error.eager == pytest.approx(((eager - exact).norm() / exact.norm()).item())
    assert error.fxpasses == pytest.approx(((fused - exact).norm() / exact.norm()).item())
    assert error.fxpasses < error.eager


def test_every_output_and_gradient_has_an_error(report):
    assert [error.name for error in report.errors] == [output.name for output in report.outputs]
    assert [error.name for error in report.errors if error.absolute] == ["gradient of first.bias"]
    assert all(0 < error.fxpasses < 0.02 and 0 < error.eager < 0.02 for error in report.errors)
    assert report.overflows == report.times == []


def test_a_masks_infinity_is_no_overflow_until_it_makes_a_nan():
    def attend(x, mask):
        scores = x.masked_fill(mask, -torch.inf) * 2
        return scores.softmax(-1)

    x, mask = torch.randn(4, 8).half(), torch.ones(4, 8, dtype=torch.bool)
    assert fxpasses.audit(attend, x, mask.triu(1), run=True).overflows == []
    eager, ours = fxpasses.audit(attend, x, mask, run=True).overflows
    assert (eager.operator, eager.value, eager.place.code) == ("softmax", "NaN", "return scores.softmax(-1)")
    assert (ours.run, ours.value) == ("fxpasses", "NaN")


def test_an_overflow_in_backward_names_the_forward_line():
    def steep(x):
        y = x.float()
        return (y * 1e6).sum()

    report = fxpasses.audit(steep, torch.randn(8).half().requires_grad_(), run=True)
    eager, ours = report.overflows
    assert (eager.graph, eager.operator, eager.place.code) == ("backward", "cast", "y = x.float()")
    assert ours.graph == "backward"
    assert "First fp16 inf in eager: cast, backward, at test_running.py" in str(report)


def test_an_overflow_that_only_half_math_has():
    x = torch.tensor([300.0, -300.0]).half().repeat(8)
    report = fxpasses.audit(lambda x: x.std(), x, run=True, math="half")
    assert [(first.run, first.operator) for first in report.overflows] == [("fxpasses", "region 1 (std)")]


@pytest.mark.parametrize(
    ("model", "why"),
    [(nn.Dropout(), "random numbers"), (lambda x: x.view(torch.int16).view(torch.float16) * 2, "bits of a float")],
)
def test_it_says_why_there_are_no_errors(model, why):
    report = fxpasses.audit(model, torch.randn(64).half(), run=True)
    assert report.errors == []
    assert why in str(report)


@pytest.mark.gpu
def test_kernels_are_timed_and_planned_as_they_run():
    model, (x,), kwargs = net()
    model, x, generator = model.cuda(), x.cuda(), torch.cuda.get_rng_state()
    report = fxpasses.audit(model, x, kwargs=kwargs, run=True)
    assert sorted(n for time in report.times for n in time.regions) == [region.number for region in report.regions]
    assert all(time.microseconds > 0 and time.share_of_peak > 0 for time in report.times)
    assert report.errors
    assert all(error.fxpasses < 0.02 for error in report.errors)
    assert "of peak" in report.table("times")
    assert "peak bandwidth" in str(report)
    assert torch.equal(generator, torch.cuda.get_rng_state())
    assert model.norm.num_batches_tracked == 0
    assert fxpasses.audit(model, x, kwargs=kwargs).regions == report.regions


@pytest.mark.gpu
def test_plans_use_the_limits_that_the_backend_reads():
    from fxpasses.audit.targets import Planner
    from fxpasses.cuda.gpu import gpu

    device = torch.device("cuda", 0)
    assert Planner(device).limits == gpu(device).limits


def test_a_cond_is_watched_and_widened():
    def branching(x):
        return torch.cond(x.sum() > 0, lambda y: y.half().float(), lambda y: y.cos(), (x,))

    (error,) = fxpasses.audit(branching, torch.rand(64), run=True).errors
    assert 1e-5 < error.eager == error.fxpasses < 1e-3


def test_a_training_step_is_measured_and_undone():
    model = nn.Linear(8, 8).half()
    optimizer, weight = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9), model.weight.detach().clone()

    def step(x):
        loss = model(x).square().mean()
        loss.backward()
        optimizer.step()
        return loss

    report = fxpasses.audit(step, torch.randn(4, 8).half(), run=True)
    assert [error.name for error in report.errors] == ["output", "gradient of weight", "gradient of bias"]
    assert torch.equal(model.weight, weight)
    assert (model.weight.grad, len(optimizer.state)) == (None, 0)


@dataclass(frozen=True, slots=True)
class Slotted:
    w: torch.Tensor


@pytest.mark.parametrize(
    "held",
    [
        lambda w: (lambda x, state: x * state[0][0].sin(), [((w,),)]),
        lambda w: (lambda x, state: x * state.w.sin(), [namedtuple("Named", "w")(w)]),
        lambda w: (lambda x, state: x * state.w.sin(), [Slotted(w)]),
        lambda w: (partial(lambda w, x: x * w.sin(), w), []),
        lambda w: (lambda x, w=w: x * w.sin(), []),
    ],
    ids=["tuple", "namedtuple", "slots", "partial", "default"],
)
def test_the_error_of_a_gradient_does_not_depend_on_what_holds_the_tensor(held):
    x, w = torch.randn(64).half(), torch.randn(64).half().requires_grad_()
    _, expected = fxpasses.audit(lambda x, w: x * w.sin(), x, w, run=True).errors
    model, rest = held(w)
    _, error = fxpasses.audit(model, x, *rest, run=True).errors
    assert (error.fxpasses, error.eager, error.absolute) == (expected.fxpasses, expected.eager, False)
