import copy

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx import symbolic_trace
from torch.fx.experimental.proxy_tensor import make_fx

import fxpasses
from tests.backend.support import Autocast, assert_like_eager, kernel_names, small_network, step


def dynamo_graph(model, x):
    return torch._dynamo.export(model)(x).graph_module


FRONT_ENDS = {
    "symbolic_trace": lambda model, x: symbolic_trace(model),
    "make_fx": lambda model, x: make_fx(model)(x),
    "pre_dispatch": lambda model, x: make_fx(model, pre_dispatch=True)(x),
    "export": lambda model, x: torch.export.export(model, (x,)).module(),
    "core_aten": lambda model, x: torch.export.export(model, (x,)).run_decompositions().module(),
    "dynamo": dynamo_graph,
}


def scale(x, w):
    return F.silu(x) * w


def fused_scale(place):
    x, w = place.randn(4, 8), place.randn(4, 8)
    return place.fuse(symbolic_trace(scale), (x, w)), x, w


@pytest.mark.parametrize("front_end", FRONT_ENDS)
def test_every_front_end_trains(place, front_end):
    x = place.randn(32, 8, grad=True)
    model = small_network().to(place.device)
    gm = FRONT_ENDS[front_end](model, x)
    reference = copy.deepcopy(model)
    state, code = copy.deepcopy(gm.state_dict()), gm.code
    fused = place.fuse(gm, (x,))
    assert gm.code == code
    torch.testing.assert_close(gm.state_dict(), state, rtol=0, atol=0)
    assert list(fused.state_dict()) == list(state)
    torch.testing.assert_close(step(fused, [x], model)[0], step(reference, [x], reference)[0], rtol=1e-4, atol=1e-4)
    place.assert_fused("forward", "backward")


def test_an_exported_autocast_region(place):
    model, x = Autocast(small_network()).to(place.device), place.randn(32, 8)
    assert_like_eager(lambda m: place.fuse(torch.export.export(m, (x,)).module(), (x,)), model, x)


@pytest.mark.parametrize("front_end", ["symbolic_trace", "make_fx", "export"])
def test_a_written_rounding_stays_and_promotions_go(place, front_end):
    class Both(nn.Module):
        def forward(self, x):
            return (x + 2048) - 2048, (x.float() + 4096).half().float() - 4096

    x = torch.full((9,), 0.5, dtype=torch.float16, device=place.device)
    gm = FRONT_ENDS[front_end](Both(), x)
    for graph in (gm, fxpasses.optimize(gm, (x,), casts="exact")):
        promoted, written = place.fuse(graph, (x,))(x)
        assert (promoted.tolist(), written.tolist()) == ([0.5] * 9, [0.0] * 9)


def test_nested_arguments_and_results(place):
    class Nested(nn.Module):
        def forward(self, pair, gain):
            return {"sum": pair["a"] + pair["b"], "rest": [pair["a"] * gain, None]}

    pair = {"a": place.randn(5), "b": place.randn(5)}
    fused = place.fuse(torch.export.export(Nested(), (pair, 3)).module(), (pair, 3))
    torch.testing.assert_close(fused(pair, 3), Nested()(pair, 3))
    with pytest.raises(fxpasses.GraphError, match="input 2 is 4, but the module was fused for 3"):
        fused(pair, 4)
    with pytest.raises(fxpasses.GraphError, match="the arguments look like"):
        fused({"a": pair["a"]}, 3)


def test_another_shape_dtype_or_device_is_an_error(place):
    fused, x, w = fused_scale(place)
    for other in (x[:2], x.half(), x.to("meta"), 1.0):
        with pytest.raises(fxpasses.GraphError, match=r"input 0 is .*, but the module was fused for a torch\.float32"):
            fused(other, w)
    with pytest.raises(fxpasses.GraphError, match="the arguments look like"):
        fused(x)
    torch.testing.assert_close(fused(x, w), scale(x, w))


def test_another_layout_or_a_need_for_gradients_compiles_once_more(place):
    fused, x, w = fused_scale(place)
    for _ in range(2):
        assert_like_eager(lambda _: fused, scale, x, w)
        assert_like_eager(lambda _: fused, scale, place.randn(8, 4).t(), w)
        assert_like_eager(lambda _: fused, scale, place.randn(4, 8, grad=True), w)
        torch.testing.assert_close(fused(x, x), scale(x, x))
        shifted = place.randn(33)[1:].view(4, 8)
        torch.testing.assert_close(fused(shifted, w), scale(shifted, w))
    assert [graph.kind for graph in place.graphs] == ["inference", "inference", "forward", "backward"]


def test_autocast_and_gradient_mode_are_followed(place):
    model, x = nn.Sequential(nn.Linear(8, 8), nn.SiLU()).to(place.device), place.randn(4, 8)
    fused = place.fuse(symbolic_trace(model), (x,))
    assert fused(x).requires_grad
    for context in (torch.no_grad, torch.inference_mode):
        with context():
            assert not fused(x).requires_grad
    for dtype in (torch.float16, torch.bfloat16):
        with torch.autocast(place.device, dtype):
            assert fused(x).dtype == dtype


def test_inside_someone_elses_torch_compile(place):
    fused, x, w = fused_scale(place)
    compiled = torch.compile(lambda a: fused(a + 1, w) * 2, backend="eager")
    for _ in range(2):
        torch.testing.assert_close(compiled(x), scale(x + 1, w) * 2)
    place.assert_fused("inference")
    assert len(place.graphs) == 1


def test_inputs_changed_in_place(place):
    def fn(a, b):
        return a.mul_(2) + b

    both = place.randn(16)
    expected = both.clone()
    fused = place.fuse(make_fx(fn)(place.randn(8), place.randn(8)), (both[:8], both[8:]))
    assert torch.equal(both, expected)
    torch.testing.assert_close(fused(both[:8], both[8:]), fn(expected[:8], expected[8:]))
    with pytest.raises(fxpasses.GraphError, match="input 0 is changed in place and overlaps input 1"):
        fused(both[:8], both[4:12])
    assert torch.equal(both, expected)


def test_state_is_read_at_each_call_and_copies_are_independent(place):
    model, x = small_network().to(place.device), place.randn(32, 8)
    with torch.no_grad():
        fused = place.fuse(symbolic_trace(model), (x,))
        twin, before = copy.deepcopy(fused), copy.deepcopy(model)
        other = small_network().to(place.device)
        fused.load_state_dict(copy.deepcopy(other.state_dict()), assign=True)
        torch.testing.assert_close(fused(x), other(x))
        torch.testing.assert_close(fused.eval()(x), other.eval()(x))
        assert model[1].training
        torch.testing.assert_close(twin(x), before(x))
    torch.testing.assert_close(twin.state_dict(), before.state_dict())
    assert model[1].num_batches_tracked == 0


def test_constants_and_unused_or_tied_parameters_keep_the_state_dict(place):
    class Odd(nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second, self.unused = (nn.Linear(8, 8, device=place.device) for _ in range(3))
            self.second.weight = self.first.weight
            self.offset = place.randn(8)

        def forward(self, x):
            return self.second(self.first(x).tanh()) + self.offset

    model, x = Odd(), place.randn(4, 8)
    gm = torch.export.export(model, (x,)).module()
    fused = place.fuse(gm, (x,))
    assert list(fused.state_dict()) == list(gm.state_dict())
    gradients = [torch.autograd.grad(m(x).sum(), model.first.weight) for m in (fused, model)]
    torch.testing.assert_close(*gradients)


@pytest.mark.parametrize(
    ("arguments", "options", "message"),
    [
        ((nn.ReLU(), (torch.ones(2),)), {}, "expected a torch.fx.GraphModule, got ReLU"),
        ((symbolic_trace(scale), torch.ones(2)), {}, "example_inputs is a Tensor"),
        ((symbolic_trace(scale), (torch.ones(2),)), {}, "takes 2 inputs but got 1"),
        ((symbolic_trace(scale), (torch.ones(2), torch.ones(3))), {}, "cannot trace node 'mul'"),
        ((symbolic_trace(scale), (torch.ones(2), torch.ones(2))), {"casts": "none"}, "unknown casts policy"),
        ((symbolic_trace(scale), (torch.ones(2), torch.ones(2))), {"math": {"mlp": "half"}}, "submodule 'mlp'"),
    ],
)
def test_bad_input_is_named(arguments, options, message):
    with pytest.raises(fxpasses.FxPassesError, match=message):
        fxpasses.fuse(*arguments, **options)


@pytest.mark.gpu
def test_the_motivating_program_is_one_kernel():
    from workloads import batch_norm, bn_explicit_silu

    with torch.device("cuda"):
        inputs = batch_norm(bn_explicit_silu, (16, 32, 14, 14)).make_inputs()
    gm = make_fx(bn_explicit_silu)(*[t.clone() for t in inputs])
    for run in (fxpasses.fuse(gm, inputs), torch.compile(bn_explicit_silu, backend="fxpasses")):
        ours, theirs = [t.clone() for t in inputs], [t.clone() for t in inputs]
        actual, expected = run(*ours), bn_explicit_silu(*theirs)
        torch.testing.assert_close((*actual, *ours), (*expected, *theirs), rtol=4e-3, atol=4e-3)
        names = kernel_names(lambda run=run, ours=ours: run(*ours))
        assert len(names) == 1, names
        assert names[0].startswith("fxp_")
