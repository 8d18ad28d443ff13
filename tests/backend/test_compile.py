"""torch.compile as users drive it."""

import copy
import weakref

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.checkpoint import checkpoint

import fxpasses
from tests.backend.support import Autocast, Place, assert_like_eager, small_network


def gate(x, w):
    return F.silu(x * w).sum(-1)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"mode": "max-autotune"}, "unknown mode 'max-autotune'; use one of 'default', 'reduce-overhead'"),
        ({"options": {"cast": "all"}}, "unknown option 'cast'"),
        ({"options": {"math": "fp8"}}, "unknown math mode 'fp8'"),
    ],
)
def test_bad_settings_are_named(settings, message):
    with pytest.raises(Exception, match=message):
        torch.compile(gate, backend="fxpasses", **settings)(torch.ones(2), torch.ones(2))
    if "options" in settings:
        with pytest.raises(fxpasses.OptionError, match=message):
            fxpasses.aot_options(**settings["options"])


def test_options_choose_where_rounding_happens(place):
    def fn(x):
        return (x + 2048) - 2048

    x = torch.full((9,), 0.5, dtype=torch.float16, device=place.device)
    assert place.compile(fn)(x).tolist() == [0.5] * 9
    for options in ({"casts": "exact"}, {"math": "native"}):
        assert place.compile(fn, options)(x).tolist() == fn(x).tolist() == [0.0] * 9


def test_cpu_tensors_run_in_aten_without_decompositions_in_any_mode():
    x, w = torch.randn(4, 8), torch.randn(8)
    assert torch.equal(torch.compile(gate, backend="fxpasses", mode="reduce-overhead")(x, w), gate(x, w))
    place = Place("aten")
    place.compile(gate)(x, w)
    assert place.graph("inference").gm.graph.find_nodes(op="call_function", target=torch.ops.aten.silu.default)


def test_training_under_autocast(place):
    assert_like_eager(place.compile, Autocast(small_network()).to(place.device), place.randn(32, 8))
    place.assert_fused("forward", "backward")
    assert place.graph("forward").records is place.graph("backward").records
    assert place.graph("forward").records.promotions


@pytest.mark.parametrize("context", [torch.no_grad, torch.inference_mode])
def test_inference(place, context):
    model = small_network().to(place.device)
    reference, compiled = copy.deepcopy(model), place.compile(model)
    with context():
        for _ in range(2):
            x = place.randn(32, 8)
            result = compiled(x)
            torch.testing.assert_close(result, reference(x))
    assert not result.requires_grad
    torch.testing.assert_close(model.state_dict(), reference.state_dict())
    place.assert_fused("inference")


def test_an_update_in_place_is_seen_by_autograd(place):
    x, w = place.randn(8), place.randn(8, grad=True)
    product = (x * w).sum()
    place.compile(lambda t: t.add_(1).sum())(x)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.backward()


def test_outputs_that_alias_inputs_still_do(place):
    x = place.randn(4, 6)
    same, view, fresh = place.compile(lambda t: (t, t.t(), t + 1))(x)
    assert same is x
    assert view._base is x
    torch.testing.assert_close(fresh, x + 1)


def test_overlapping_inputs_see_each_others_updates(place):
    def fn(a, b):
        a.mul_(2)
        return b + 1

    x = place.randn(8)
    y = x.clone()
    torch.testing.assert_close(place.compile(fn)(x[:6], x[2:]), fn(y[:6], y[2:]))
    torch.testing.assert_close(x, y)


def test_an_input_that_forward_overwrites_is_not_saved(place):
    def fn(x, gain):
        y = x * (gain + 1)
        gain.add_(100)
        return y

    x, gain = place.randn(64, grad=True), place.randn(64)
    expected = gain + 1
    place.compile(fn)(x, gain).sum().backward()
    torch.testing.assert_close(x.grad, expected)


def test_retain_graph_after_a_plain_backward(place):
    compiled = place.compile(lambda x, w: (x @ w).tanh().sum())
    x, w = place.randn(4, 8), place.randn(8, 8, grad=True)
    (first,) = torch.autograd.grad(compiled(x, w), w)
    loss = compiled(x, w)
    for keep in (True, False):
        assert torch.equal(torch.autograd.grad(loss, w, retain_graph=keep)[0], first)


def test_grad_scaler_skips_an_overflowing_step(place):
    model = Autocast(small_network()).to(place.device)
    compiled, x = place.compile(model), place.randn(32, 8)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.1), torch.amp.GradScaler(place.device, 2.0**40)
    changed = []
    for scale in (2.0**40, 64.0):
        before = model.inner[0].weight.detach().clone()
        optimizer.zero_grad()
        scaler.scale(compiled(x).float().square().mean()).backward()
        scaler.step(optimizer)
        assert scaler.get_scale() == scale
        scaler.update(64.0)
        changed.append(not torch.equal(before, model.inner[0].weight))
    assert changed == [False, True]
    assert all(p.isfinite().all() for p in model.parameters())
    place.assert_fused("forward", "backward")


def test_checkpointing_recomputes_the_products(place):
    def fn(x, a, b):
        return checkpoint(lambda t: F.gelu(F.gelu(t @ a) @ b), x, use_reentrant=False)

    inputs = [place.randn(*shape, dtype=torch.float16, grad=True) for shape in ((16, 8), (8, 32), (32, 8))]
    assert_like_eager(place.compile, fn, *inputs)
    saved = place.graph("forward").gm.graph.output_node().args[0][1:]
    assert {node.op for node in saved} == {"placeholder"}
    place.assert_fused("forward", "backward")


def test_checkpointed_dropout_uses_one_mask(place):
    x = torch.ones(512, device=place.device, requires_grad=True)
    y = place.compile(lambda t: checkpoint(lambda u: F.dropout(u * 3, 0.5), t, use_reentrant=False))(x)
    y.sum().backward()
    assert set(y.tolist()) == {0.0, 6.0}
    assert torch.equal(x.grad, y)


def test_graph_breaks(place):
    def fn(x, w):
        y = F.silu(x * w)
        torch._dynamo.graph_break()
        return F.layer_norm(y, (24,)) * w

    assert_like_eager(place.compile, fn, place.randn(6, 24, dtype=torch.half, grad=True), place.randn(24, grad=True))
    assert [graph.kind for graph in place.graphs] == ["forward", "forward", "backward", "backward"]
    place.assert_fused("forward", "backward")


@pytest.mark.parametrize("dynamic", [True, None])
def test_changing_shapes_do_not_compile_again(place, dynamic):
    compiled = place.compile(gate, dynamic=dynamic)
    for rows in (5, 6, 7, 33):
        inputs = place.randn(rows, 24, dtype=torch.half, grad=True), place.randn(24, dtype=torch.half, grad=True)
        assert_like_eager(lambda _: compiled, gate, *inputs)
    assert len(place.graphs) == (2 if dynamic else 4)
    place.assert_fused("forward", "backward")


@pytest.mark.parametrize(("marked", "graphs"), [(False, 4), (True, 2)])
def test_a_weight_s_size_is_fixed_until_it_changes(fusing, marked, graphs):
    def norm(x, w):
        return F.layer_norm(x, w.shape, w)

    compiled = fusing.compile(norm, dynamic=True)
    for rows, width in [(5, 24), (7, 24), (7, 40), (9, 48), (9, 24)]:
        x, w = fusing.randn(rows, width, grad=True), fusing.randn(width, grad=True)
        if marked:
            torch._dynamo.mark_dynamic(w, 0)
        ours, eager = (torch.autograd.grad(run(x, w).sin().sum(), (x, w)) for run in (compiled, norm))
        torch.testing.assert_close(ours, eager, rtol=1e-4, atol=1e-4)
    assert len(fusing.graphs) == graphs
    assert len(fusing.graphs[1].program.schedule.kernels) == (2 if marked else 1)


def test_a_changing_python_float(place):
    compiled, x = place.compile(lambda t, gain: (t * gain).tanh()), place.randn(16, grad=True)
    for gain in (0.5, 1.5, 2.5):
        (gradient,) = torch.autograd.grad(compiled(x, gain).sum(), x)
        torch.testing.assert_close(gradient, gain * (1 - (x * gain).tanh() ** 2))


@pytest.mark.parametrize("layer", [nn.Softmax(1), nn.LayerNorm(5)], ids=lambda m: type(m).__name__)
def test_decomposed_operators_keep_eagers_strides(fusing, layer):
    x = fusing.randn(2, 4, 3, 5).contiguous(memory_format=torch.channels_last)
    with torch.no_grad():
        assert_like_eager(fusing.compile, layer.to(fusing.device), x)
    fusing.assert_fused("inference")


def test_the_first_call_s_inputs_are_not_kept(place):
    compiled, x = place.compile(gate), place.randn(4, 8, grad=True) * 2
    compiled(x, x + 1)
    watched = weakref.ref(x)
    del x
    assert watched() is None
    place.assert_fused("forward")


def test_a_returned_view_of_an_updated_input_that_has_a_gradient_and_an_offset(place):
    def fn(x):
        return x.mul_(2).view(len(x), -1)[1:]

    compiled, leaf = place.compile(fn, dynamic=True), place.randn(33, grad=True)
    ours, eager = (run((leaf * 1)[3:].view(5, 6)) for run in (compiled, fn))
    torch.testing.assert_close(ours, eager)
    torch.testing.assert_close(*(torch.autograd.grad(result.square().sum(), leaf) for result in (ours, eager)))


def test_compiled_autograd(fusing):
    x = fusing.randn(4, 8, grad=True)
    with torch._dynamo.compiled_autograd._enable(fusing.compile):
        x.sin().sum().backward()
    torch.testing.assert_close(x.grad, x.cos())
    fusing.assert_fused("inference")
