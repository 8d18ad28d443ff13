import copy
import operator

import pytest
import torch
from torch import nn
from torch.fx import symbolic_trace
from torch.fx.passes.infra.pass_manager import PassManager
from torch.fx.passes.shape_prop import ShapeProp

from fxpasses.errors import GraphError, OptionError
from fxpasses.passes import CancelCasts, PromoteHalfOps, optimize

from .helpers import (
    BF16,
    F16,
    F32,
    all_passes,
    assert_matches,
    casts,
    check,
    dynamo_graph,
    export,
    has_batch_norm,
    run,
    trace,
)


class Block(nn.Module):
    def __init__(self, **norm):
        super().__init__()
        self.conv = nn.Conv2d(3, 3, 1, bias=False).half()
        self.norm = nn.BatchNorm2d(3, **norm)
        self.act = nn.ReLU(inplace=True)

    def forward(self, x):
        y = self.norm(self.conv(x))
        y += x
        return (self.act(y).float().half() * x.sigmoid()).view(x.size(0), -1) / 2


def image(batch=6):
    return torch.randn(batch, 3, 4, 5).half()


FRONT_ENDS = {
    "symbolic_trace": lambda model, x: symbolic_trace(model),
    "make_fx": lambda model, x: trace(model, x, tracing_mode="real"),
    "pre_dispatch": lambda model, x: trace(model, x, tracing_mode="real", pre_dispatch=True),
    "export": lambda model, x: export(model, x).module(),
    "decomposed": lambda model, x: export(model, x).run_decompositions().module(),
}


def assert_trains_alike(gm, model, eager):
    """`gm` shares the tensors of `model`, which started out equal to `eager`."""
    for _ in range(2):
        x = image()
        got, want = gm(x), eager(x)
        assert_matches(got, want)
        got.sum().backward()
        want.sum().backward()
    assert_matches(list(model.buffers()), list(eager.buffers()))
    assert not any(buffer.requires_grad for buffer in model.buffers())
    for ours, theirs in zip(model.parameters(), eager.parameters(), strict=True):
        assert (ours.grad - theirs.grad).norm() <= 0.02 * theirs.grad.norm()


def assert_plain_aten(gm):
    targets = [node.target for node in gm.graph.nodes if node.op.startswith("call") and node.target != "_guards_fn"]
    assert [
        t for t in targets if t not in (operator.getitem, operator.eq) and getattr(t, "namespace", None) != "aten"
    ] == []


@pytest.mark.parametrize("training", [True, False])
@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_optimize_trains_as_eager_does_and_leaves_its_argument(front_end, training):
    model, x = Block().train(training), image()
    gm = FRONT_ENDS[front_end](model, x)
    before = str(gm.graph), [dict(node.meta) for node in gm.graph.nodes]
    optimized = optimize(gm, (x,))
    assert str(gm.graph) == before[0]
    for node, meta in zip(gm.graph.nodes, before[1], strict=True):
        assert node.meta.keys() == meta.keys() and all(node.meta[key] is meta[key] for key in meta)
    assert_plain_aten(optimized)
    assert not has_batch_norm(optimized)
    run(optimized, x)
    assert_trains_alike(optimized, model, copy.deepcopy(model))


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_each_pass_works_alone_and_is_idempotent(front_end):
    model, x = Block(), image()
    for one, changes in zip(all_passes(example_inputs=(x,)), [True, True, True, False], strict=True):
        gm, modified = one(FRONT_ENDS[front_end](model, x))
        code = gm.code
        assert modified == changes
        assert not one(gm).modified and gm.code == code
        assert_matches(gm(x), model(x))


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_pass_manager(front_end):
    model, x = Block(), image()
    manager = PassManager(all_passes(example_inputs=(x,)), steps=3, run_checks_after_each_pass=True)
    gm, modified = manager(FRONT_ENDS[front_end](model, x))
    assert modified and not has_batch_norm(gm) and not manager(gm).modified
    assert_trains_alike(gm, model, copy.deepcopy(model))


@pytest.mark.parametrize("dynamic", [False, True])
def test_dynamo_graphs_need_no_example_inputs(dynamic):
    model, graphs = Block(), []

    def backend(gm, example_inputs):
        graphs.append(PassManager(all_passes())(gm).graph_module)
        return graphs[-1].forward

    torch.compiler.reset()
    eager, compiled = copy.deepcopy(model), torch.compile(model, backend=backend, fullgraph=True, dynamic=dynamic)
    assert_trains_alike(compiled, model, eager)
    if dynamic:
        x = image(7)
        assert_matches((compiled(x), model.norm.running_var), (eager(x), eager.norm.running_var))
    assert len(graphs) == 1 and not has_batch_norm(graphs[0])


def test_cumulative_average_in_a_traced_module():
    model = Block(momentum=None)
    gm = optimize(symbolic_trace(model), (image(),))
    assert model.norm.num_batches_tracked == 0 and gm.state_dict().keys() == model.state_dict().keys()
    assert_trains_alike(gm, model, copy.deepcopy(model))


def test_shape_prop_stands_for_example_inputs():
    model, x = Block().eval(), image()
    gm = symbolic_trace(model)
    ShapeProp(gm).propagate(x)
    check(optimize(gm), model, x)


def test_another_backend_accepts_the_result():
    model = Block()
    gm = optimize(symbolic_trace(model), (image(),))
    torch.compiler.reset()
    assert_trains_alike(torch.compile(gm, backend="aot_eager", fullgraph=True), model, copy.deepcopy(model))


TRACERS = {
    "export": lambda *args: export(*args).module(),
    "pre_dispatch": lambda *args: trace(*args, pre_dispatch=True),
    "dynamo": lambda *args: dynamo_graph(*args)[0],
}


def with_autocast(x, weight):
    with torch.autocast("cpu", dtype=BF16):
        hidden = (x @ weight).sigmoid() * 2
        with torch.autocast("cpu", enabled=False):
            return hidden, hidden.float() @ weight


@pytest.mark.parametrize("front_end", ["export", "pre_dispatch", "dynamo"])
def test_autocast_regions(front_end):
    inputs = torch.randn(4, 4), torch.randn(4, 4)
    gm = TRACERS[front_end](with_autocast, *inputs)
    optimized = optimize(gm, inputs)
    assert_plain_aten(optimized)
    check(optimized, with_autocast, *inputs, precision=BF16)
    gm, modified = PassManager(all_passes())(gm)
    assert modified
    assert_matches(gm(*inputs), with_autocast(*inputs), precision=BF16)


def test_the_callers_autocast_stays_out_of_a_region_that_turns_it_off():
    inputs = torch.randn(4, 4), torch.randn(4, 4)
    torch.compiler.reset()
    with torch.autocast("cpu", dtype=BF16):
        assert_matches(torch.compile(with_autocast, backend=optimize)(*inputs), with_autocast(*inputs), precision=BF16)


@pytest.mark.parametrize("front_end", ["export", "dynamo"])
def test_cond_bodies_are_rewritten(front_end):
    def fn(x):
        return torch.cond(x.sum() > 0, lambda x: x * 2 + 1, lambda x: x.float().half(), (x,))

    x = torch.rand(5).half()
    source = TRACERS[front_end](fn, x)
    before = [str(module.graph) for module in source.modules() if hasattr(module, "graph")]
    gm = optimize(source)
    assert [casts(gm.true_graph_0), casts(gm.false_graph_0)] == [[(F16, F32), (F32, F16)], []]
    assert before == [str(module.graph) for module in source.modules() if hasattr(module, "graph")]
    for value in (x, -x):
        check(gm, fn, value)


@pytest.mark.parametrize("front_end", ["export", "pre_dispatch", "dynamo"])
def test_no_grad_regions_pass_no_gradient(front_end):
    def fn(x):
        with torch.no_grad():
            scale = x * 3
        return (x * scale + x.detach(),)

    x = torch.randn(5).half().requires_grad_()
    source = TRACERS[front_end](fn, x)
    for gm in (optimize(source), PassManager(all_passes())(source).graph_module):
        assert_matches(torch.autograd.grad(gm(x)[0].sum(), x), torch.autograd.grad(fn(x)[0].sum(), x))


def test_a_custom_backward_is_refused_rather_than_lost():
    class Reverse(torch.autograd.Function):
        forward = staticmethod(lambda ctx, x: x * 1)
        backward = staticmethod(lambda ctx, gradient: -gradient)

    gm, _ = dynamo_graph(lambda x: Reverse.apply(x), torch.randn(3).half().requires_grad_())
    with pytest.raises(GraphError, match=r"autograd\.Function"):
        optimize(gm)


def test_a_retraced_graph_keeps_its_signature_and_checks_what_it_assumed():
    def fn(pair, scale=2.0):
        return {"sum": (pair[0] - pair[1]["y"]) * scale / pair[0].size(0)}

    x, y = torch.randn(4).half(), torch.randn(4).half()
    gm = optimize(symbolic_trace(fn), ((x, {"y": x}),))
    assert_matches(gm((x, {"y": y})), fn((x, {"y": y})))
    assert not PromoteHalfOps()(gm).modified
    with pytest.raises(RuntimeError, match=r"scale was traced as 2\.0"):
        gm((x, {"y": y}), 3.0)
    with pytest.raises(RuntimeError, match=r"traced with shape \[4\]"):
        gm((x[:2], {"y": y[:2]}))


X = torch.randn(3).half()


@pytest.mark.parametrize(
    "call, error, message",
    [
        (lambda gm: optimize(nn.ReLU(), (X,)), GraphError, "got ReLU; trace it first"),
        (lambda gm: optimize(gm.graph, (X,)), GraphError, "wrap it in a GraphModule"),
        (lambda gm: CancelCasts()(export(torch.sin, X)), GraphError, r"pass its \.module\(\)"),
        (lambda gm: PromoteHalfOps()(gm), GraphError, "input 'x' has no metadata.*pass example_inputs"),
        (lambda gm: optimize(gm, X), GraphError, "pass a tuple"),
        (lambda gm: optimize(gm, (X, X)), GraphError, "takes 1 inputs but got 2"),
        (lambda gm: optimize(gm, (X[:2],)), GraphError, "cannot trace node 'view'"),
        (lambda gm: optimize(trace(torch.sin, X), (X.float(),)), GraphError, "traced as torch.float16"),
        (lambda gm: optimize(gm, (X,), cast="all"), OptionError, "unknown option 'cast'; use one of 'casts'"),
        (lambda gm: CancelCasts("some"), OptionError, "unknown casts policy 'some'"),
        (lambda gm: optimize(gm, (X,), math="fp16"), OptionError, "unknown math mode 'fp16'"),
        (lambda gm: optimize(gm, (X,), math={nn.ReLU(): "half"}), OptionError, "key of type ReLU"),
        (lambda gm: optimize(gm, (X,), cuda_graphs="yes"), OptionError, "use True or False"),
    ],
)
def test_bad_input_gets_one_line_and_changes_nothing(call, error, message):
    gm = symbolic_trace(lambda x: x.view(3, 1) * 2)
    before = str(gm.graph), [dict(node.meta) for node in gm.graph.nodes]
    with pytest.raises(error, match=message) as raised:
        call(gm)
    assert "\n" not in str(raised.value)
    assert (str(gm.graph), [node.meta for node in gm.graph.nodes]) == before
