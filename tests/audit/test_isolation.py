import copy
import random
import threading
from collections import Counter, deque

import numpy
import pytest
import torch
from torch import nn
from torch._dynamo.eval_frame import _debug_get_cache_entry_list as cache_entries

import fxpasses
from tests.audit.models import Net


class Restless(nn.Module):
    """Changes all that it can, on both sides of a graph break."""

    def __init__(self):
        super().__init__()
        self.norm, self.calls, self.seen, self.lock = nn.BatchNorm1d(4), 0, [], threading.Lock()

    def forward(self, x):
        self.calls += 1
        y = nn.functional.dropout(self.norm(x.mul_(2).clone()))
        torch._dynamo.graph_break()
        self.seen.append(y)
        self.last = random.random()
        return y.sin()


@pytest.mark.parametrize("run", [False, True])
def test_a_closed_over_model_its_input_and_the_generators_are_as_before(run):
    model, x = Restless(), torch.randn(8, 4)
    gradient = model.norm.weight.grad = torch.ones(4)
    tensors = [x, gradient, *model.state_dict().values()]
    before, versions = copy.deepcopy(tensors), [tensor._version for tensor in tensors]
    generators = torch.get_rng_state(), random.getstate()

    assert fxpasses.audit(lambda x: model(x), x, run=run).breaks

    assert all(map(torch.equal, tensors, before))
    assert [tensor._version for tensor in tensors] == versions
    assert (model.calls, model.seen, hasattr(model, "last")) == (0, [], False)
    assert model.norm.weight.grad is gradient
    assert model.norm.bias.grad is None
    assert torch.equal(torch.get_rng_state(), generators[0])
    assert random.getstate() == generators[1]


@pytest.mark.parametrize(
    "change",
    [
        lambda t, x: setattr(t, "data", t + 1),
        lambda t, x: t.resize_(64).fill_(2),
        lambda t, x: t.unsqueeze_(0),
        lambda t, x: t.add_(x),
        lambda t, x: t.requires_grad_(),
    ],
    ids=["data", "resize", "unsqueeze", "joins_autograd", "requires_grad"],
)
def test_a_tensor_is_put_back_however_the_model_changes_it(change):
    buffer = torch.ones(4)

    def model(x):
        torch.compiler.disable(change)(buffer, x)
        return x * 2

    report = fxpasses.audit(model, torch.ones(4, requires_grad=True), run=True)
    assert [error.fxpasses for error in report.errors] == [0, 0]
    assert buffer.tolist() == [1] * 4
    assert buffer.untyped_storage().nbytes() == 16
    assert buffer.is_leaf
    assert not buffer.requires_grad


def test_a_parameter_that_the_model_freezes_is_thawed():
    layer = nn.Linear(4, 4)
    report = fxpasses.audit(lambda x: (layer.bias.requires_grad_(False), layer(x))[1], torch.ones(4), run=True)
    assert [error.name for error in report.errors] == ["output", "gradient of weight"]
    assert layer.bias.requires_grad


def test_containers_arrays_and_generators_of_the_models_own_are_put_back():
    class Slotted:
        __slots__ = ("calls", "unset")

    recent, counts, array, slotted = deque([0], 2), Counter(a=1), numpy.zeros(2), Slotted()
    python, modern, legacy = random.Random(0), numpy.random.default_rng(0), numpy.random.RandomState(0)
    generator, slotted.calls = torch.Generator().manual_seed(0), 0

    @torch.compiler.disable
    def noise():
        recent.append(1), counts.update("ab"), array.fill(1), python.random(), modern.random(), legacy.rand()
        slotted.calls += 1
        return torch.randn(4, generator=generator)

    report = fxpasses.audit(lambda x: x + noise(), torch.ones(4), run=True)
    assert "random numbers" in report.no_errors_because
    assert (list(recent), counts, array.tolist(), slotted.calls) == ([0], {"a": 1}, [0, 0], 0)
    assert python.random() == random.Random(0).random()
    assert modern.random() == numpy.random.default_rng(0).random()
    assert legacy.rand() == numpy.random.RandomState(0).rand()
    assert torch.equal(generator.get_state(), torch.Generator().manual_seed(0).get_state())


def test_the_float64_run_gives_the_parameters_back_and_a_pending_backward_survives():
    model, x = Net(), torch.randn(8, 8, requires_grad=True)
    parameters, hidden = list(model.parameters()), x.exp()
    loss = model(hidden)["loss"]
    report = fxpasses.audit(model, hidden, run=True)
    assert "gradient of input[0]" in [error.name for error in report.errors]
    assert list(map(id, model.parameters())) == list(map(id, parameters))
    loss.backward()
    assert x.grad.isfinite().all()


def test_a_model_that_fails_halfway_is_put_back():
    def failing(x):
        x.add_(1)
        raise KeyError("no such head")

    x = torch.zeros(4)
    with pytest.raises(fxpasses.GraphError, match="no such head"):
        fxpasses.audit(failing, x)
    assert not x.any()


def test_compile_caches_are_neither_filled_nor_lost():
    def inner(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    graphs = []
    compiled = torch.compile(inner, backend=lambda gm, _: graphs.append(gm) or gm.forward)
    assert len(fxpasses.audit(inner, torch.ones(5)).graphs) == 2
    assert cache_entries(inner.__code__) == []

    compiled(torch.ones(4))
    assert all(node.meta["example_value"].shape == (4,) for node in graphs[0].graph.find_nodes(op="placeholder"))
    with torch._dynamo.config.patch(recompile_limit=1):
        assert len(fxpasses.audit(compiled, torch.ones(6)).graphs) == 2
        assert len(fxpasses.audit(lambda x: compiled(x), torch.ones(7)).graphs) == 2
    assert len(cache_entries(inner.__code__)) == 1
    compiled(torch.ones(4))
    assert len(graphs) == 2
