"""How a compiled forward and backward behave inside autograd."""

import gc
import itertools
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch.utils.checkpoint import checkpoint

from fxpasses import cuda
from fxpasses.options import Options
from fxpasses.pipeline.backward import MAX_VARIANTS
from fxpasses.pipeline.compiler import Compiler


def head(x, w):
    logits = (x @ w).tanh() * 3
    return logits, logits.log_softmax(-1)[:, 0].mean(), logits.argmax(-1)


@pytest.fixture
def inputs(fusing):
    return fusing.randn(6, 8, grad=True), fusing.randn(8, 24, grad=True)


def tangent_sizes(graph):
    return [n.meta["val"].numel() for n in graph.gm.graph.find_nodes(op="placeholder") if "tangents" in n.name]


def test_unused_and_summed_results_need_no_whole_gradient(fusing, inputs):
    compiled = fusing.compile(head)
    losses = [
        (lambda y, loss: loss, [1]),
        (lambda y, loss: y.sum(), [1]),
        (lambda y, loss: y.sum() * 2 + loss, [1, 1]),
        (lambda y, loss: y.square().sum(), [144]),
        (lambda y, loss: y.sum(0).square().sum() + loss, [24, 1]),
    ]
    for objective, sizes in losses:
        ours, eager = (torch.autograd.grad(objective(*run(*inputs)[:2]), inputs) for run in (compiled, head))
        torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
        assert tangent_sizes(fusing.graphs[-1]) == sizes
    assert not compiled(*inputs)[2].requires_grad
    fusing.assert_fused("forward", "backward")


def test_a_gradient_is_read_in_whatever_layout_it_has(fusing, inputs):
    compiled = fusing.compile(head)
    wide = fusing.randn(6, 60)
    layouts = [wide[:, :24].t().contiguous().t(), wide[:, 1:49:2], wide[:, :1].expand(6, 24)]
    layouts += [fusing.randn(6, 25 + n)[:, 1:25] for n in range(MAX_VARIANTS)]
    for upstream in layouts:
        ours, eager = (torch.autograd.grad(run(*inputs)[0], inputs, upstream) for run in (compiled, head))
        torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
    backward = [graph for graph in fusing.graphs if graph.kind == "backward"]
    assert [len(graph.program.schedule.kernels) for graph in backward] == [1] * (MAX_VARIANTS + 1)


def test_gradients_in_any_layout_under_dynamic_sizes(fusing):
    def fn(x, w):
        logits = torch.cat([x, x[1:]]) @ w  # its size is a formula
        return logits.tanh(), logits.log_softmax(-1)[:, 0].mean()

    compiled, w = fusing.compile(fn, dynamic=True), torch.nn.Parameter(fusing.randn(8, 24))
    objectives = [
        lambda y, loss: y.square().sum() + loss,
        lambda y, loss: (y.t() @ y.detach().flip(0)).square().sum() + loss,
        lambda y, loss: loss,
        lambda y, loss: y.sum(),
        lambda y, loss: y.sum(1).square().sum() + loss,
    ]
    for rows, objective in itertools.product((6, 11, 37), objectives):
        x = fusing.randn(rows, 8, grad=True)
        ours, eager = (torch.autograd.grad(objective(*run(x, w)), (x, w)) for run in (compiled, fn))
        torch.testing.assert_close(ours, eager, rtol=1e-3, atol=1e-3)
    sizes = [[*map(str, tangent_sizes(graph))] for graph in fusing.graphs if graph.kind == "backward"]
    assert len(sizes) == 4 and sizes[1:3] == [["1"], ["1"]] and sizes[3] != sizes[0]
    fusing.assert_fused("forward", "backward")


@pytest.mark.parametrize("grad", [False, True])
def test_a_marked_size_stays_dynamic_after_a_graph_break(fusing, grad):
    def fn(x):
        y = x.sin()
        torch._dynamo.graph_break()
        return y.cos()

    compiled = fusing.compile(fn)
    for rows in (5, 7):
        x = fusing.randn(rows, 8, grad=grad)
        torch._dynamo.mark_dynamic(x, 0)
        torch.testing.assert_close(compiled(x), x.sin().cos())
    assert sum(graph.kind != "backward" for graph in fusing.graphs) == 2


@pytest.mark.parametrize("summed", [False, True])
def test_the_backward_of_a_lone_result_is_compiled_with_the_forward(fusing, inputs, summed, monkeypatch):
    programs, build = [], cuda.compile_graph
    monkeypatch.setattr(cuda, "compile_graph", lambda *args: programs.append(build(*args)) or programs[-1])
    compiled = torch.compile(lambda x, w: (x @ w).tanh(), backend=Compiler(Options(), fusing.target))
    results = [compiled(*inputs), (inputs[0] @ inputs[1]).tanh()]
    assert len(programs) == 2
    ours, eager = (torch.autograd.grad((y if summed else y.square()).sum(), inputs) for y in results)
    torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
    assert len(programs) == 2 + summed and all(program.schedule.kernels for program in programs)


def test_a_summed_result_that_is_its_own_gradient(fusing, inputs):
    x, _ = inputs
    fusing.compile(lambda t: t.t() + 1)(x).sum().backward()
    assert torch.equal(x.grad.add_(1), torch.full_like(x, 2))


def test_a_gradient_that_is_negated_lazily(fusing, inputs):
    x, _ = inputs
    upstream = fusing.randn(6, 8)
    (gradient,) = torch.autograd.grad(fusing.compile(lambda t: t * 2)(x), x, torch._neg_view(upstream))
    assert torch.equal(gradient, -2 * upstream)


@pytest.mark.parametrize("dynamic", [False, True])
@pytest.mark.parametrize("edited", ["input", "result", "view of a saved tensor"])
def test_an_edit_of_what_backward_reads_is_an_error(fusing, inputs, edited, dynamic):
    def fn(x, w):
        product = x @ w
        return product.view(2, 3, -1) if "view" in edited else product, product.sin().sum()

    x, w = inputs[0] * 1, inputs[1]
    result, loss = fusing.compile(fn, dynamic=dynamic)(x, w)
    (x if edited == "input" else result).mul_(2)
    with pytest.raises(RuntimeError, match=r"modified by an in-?place operation"):
        loss.backward()


def test_a_second_backward_is_an_error(fusing, inputs):
    loss = fusing.compile(head)(*inputs)[1]
    loss.backward()
    with pytest.raises(RuntimeError, match="a second time"):
        loss.backward()


def test_double_backward_is_an_error(fusing, inputs):
    gradients = torch.autograd.grad(fusing.compile(head)(*inputs)[1], inputs, create_graph=True)
    torch.testing.assert_close(gradients, torch.autograd.grad(head(*inputs)[1], inputs))
    with pytest.raises(RuntimeError, match="double backward"):
        (gradients[0].square().sum() + inputs[1].sum()).backward()


def test_a_saved_result_is_freed_without_the_collector(fusing, inputs):
    compiled = fusing.compile(lambda x, w: (x @ w).softmax(-1))
    compiled(*inputs)
    gc.disable()
    try:
        watched = weakref.ref(compiled(*inputs))
        assert watched() is None
    finally:
        gc.enable()


def test_checkpointing_around_a_compiled_function(fusing, inputs):
    compiled, runs = fusing.compile(head), []

    def counted(*args):
        runs.append(1)
        return compiled(*args)[1]

    eager = torch.autograd.grad(head(*inputs)[1], inputs)
    torch.testing.assert_close(torch.autograd.grad(counted(*inputs), inputs), eager)
    torch.testing.assert_close(torch.autograd.grad(checkpoint(counted, *inputs, use_reentrant=False), inputs), eager)
    assert len(runs) == 3


def test_backward_inside_a_compiled_function_and_under_autocast(fusing, inputs):
    def train(x, w):
        loss = F.silu(x @ w).square().mean()
        with torch.autocast(fusing.device, torch.bfloat16):
            return torch.autograd.grad(loss, (x, w))

    expected = torch.autograd.grad(F.silu(inputs[0] @ inputs[1]).square().mean(), inputs)
    torch.testing.assert_close(fusing.compile(train)(*inputs), expected, rtol=2e-2, atol=2e-2)
    fusing.assert_fused("forward", "backward")
