"""The speed rewrites change layouts and sizes inside the graph, and nothing that the user sees."""

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.fx.experimental.proxy_tensor import make_fx

from fxpasses.rewrites import products, rewrite_for_speed
from tests.backend.support import Autocast, Place, assert_like_eager

aten = torch.ops.aten
HALF = torch.float16


def calls(gm, *ops):
    return [node for node in gm.graph.nodes if node.target in ops]


def rewritten(fn, *inputs, mode="fake"):
    """Also checks that every node's metadata is what ATen really gives, and that the outputs are unchanged."""
    gm = make_fx(fn, tracing_mode=mode)(*inputs)
    rewrite_for_speed(gm, "cpu", lambda node: torch.Tag.pointwise in getattr(node.target, "tags", ()))
    gm.graph.lint()
    interpreter = torch.fx.Interpreter(gm, garbage_collect_values=False)
    torch.testing.assert_close(interpreter.run(*inputs), fn(*inputs), rtol=0, atol=0, check_stride=True)
    for node, real in interpreter.env.items():
        if mode == "fake" and isinstance(real, torch.Tensor) and node.op != "output":
            assert (real.shape, real.stride()) == (node.meta["val"].shape, node.meta["val"].stride()), node
    return gm


def integers(*shape):
    """Sums of these are exact in half precision, in any order."""
    return torch.randint(-1, 2, shape).to(HALF)


@pytest.fixture
def pad_everything(monkeypatch):
    monkeypatch.setattr(products, "MIN_WORK", 0)
    monkeypatch.setattr(products, "MIN_WORK_PER_ELEMENT", 0)


def assert_aligned(gm):
    found = calls(gm, *products.PRODUCTS)
    assert found
    for node in found:
        for matrix in (*node.args[-2:], node):
            assert max(matrix.meta["val"].stride()[-2:]) % 8 == 0, node


@pytest.mark.parametrize(
    ("fn", "shapes"),
    [
        (lambda a, b: a @ b, [(5, 13), (13, 11)]),
        (lambda a, b: a.t() @ b.t(), [(13, 5), (11, 13)]),
        (lambda a, b: (a @ b.mT).flatten(1) * 2, [(3, 5, 13), (3, 11, 13)]),
        (lambda x, w, b: F.linear(x, w, b).relu(), [(2, 5, 13), (11, 13), (11,)]),
        (lambda c, a, b: torch.addmm(c, a.t(), b, beta=2, alpha=3), [(5, 1), (13, 5), (13, 11)]),
        (lambda c, a, b: torch.addmm(c, a, b), [(), (5, 13), (13, 11)]),
        (lambda a, b: (a @ b).as_strided((7,), (3,), 2) + 1, [(5, 16), (16, 11)]),
        (lambda a, b: (a @ b).split(4, 1), [(5, 16), (16, 11)]),
    ],
)
@pytest.mark.usefixtures("pad_everything")
def test_padded_products(fn, shapes):
    assert_aligned(rewritten(fn, *[integers(*shape) for shape in shapes]))


@pytest.mark.parametrize(
    ("m", "k", "n", "dtype", "padded"),
    [
        (8192, 768, 50257, HALF, True),
        (8191, 768, 3072, HALF, False),
        (1, 768, 50257, HALF, False),
        (64, 100, 10, HALF, False),
        (8192, 768, 50257, torch.float32, False),
    ],
)
def test_only_large_misaligned_half_products_are_padded(m, k, n, dtype, padded):
    inputs = [torch.empty(shape, dtype=dtype, device="meta") for shape in ((m, k), (n, k))]
    gm = make_fx(lambda x, w: F.linear(x, w), tracing_mode="fake")(*inputs)
    rewrite_for_speed(gm, "meta", lambda node: False)
    assert bool(calls(gm, aten.constant_pad_nd.default)) == padded


@pytest.mark.usefixtures("pad_everything")
def test_a_padded_head_trains_and_its_logits_can_be_edited(fusing):
    def head(x, w):
        logits = F.linear(x, w)
        return logits, logits.log_softmax(-1)[:, 0]

    inputs = fusing.randn(16, 8, dtype=HALF, grad=True), fusing.randn(21, 8, dtype=HALF, grad=True)
    compiled = assert_like_eager(fusing.compile, head, *inputs)
    compiled(*inputs)[0].mul_(2)
    for kind in ("forward", "backward"):
        assert_aligned(fusing.graph(kind).gm)
    assert len(calls(fusing.graph("backward").gm, aten.constant_pad_nd.default)) == 1
    fusing.assert_fused("forward", "backward")


def assert_channels_last(gm):
    found = calls(gm, aten.convolution.default, aten.convolution_backward.default)
    assert found
    for node in found:
        assert all(x.meta["val"].stride(1) == 1 for x in node.args[:2])


@pytest.mark.parametrize(
    "after",
    [
        lambda y: y,
        lambda y: y.relu().view(2, -1),
        lambda y: (y.view(2, 72, -1) + 1).transpose(1, 2),
        lambda y: y.as_strided((9,), (7,), 1) * 2,
        lambda y: y[:, 1:3].cumsum(2),
        lambda y: F.max_pool2d(y, 2),
    ],
)
@pytest.mark.parametrize("mode", ["fake", "symbolic"])
def test_channels_last_is_invisible(after, mode):
    inputs = integers(2, 3, 6, 7), integers(72, 3, 3, 3), integers(72)
    gm = rewritten(lambda x, w, b: after(F.conv2d(x, w, b)), *inputs, mode=mode)
    assert_channels_last(gm)
    assert calls(gm, aten.convolution.default)[0].args[2] is None


@pytest.mark.parametrize(("outputs", "groups", "dtype"), [(16, 1, HALF), (72, 2, HALF), (72, 1, torch.float32)])
def test_convolutions_that_would_not_gain_keep_their_layout(outputs, groups, dtype):
    inputs = integers(2, 4, 6, 6).to(dtype), integers(outputs, 4 // groups, 3, 3).to(dtype)
    assert not calls(rewritten(lambda x, w: F.conv2d(x, w, groups=groups), *inputs), aten.clone.default)


def test_an_nchw_network_trains_in_channels_last(fusing):
    layers = nn.Conv2d(3, 72, 3), nn.GroupNorm(4, 72), nn.SiLU(), nn.ConvTranspose2d(72, 8, 2, stride=2)
    model = Autocast(nn.Sequential(*layers)).to(fusing.device)
    assert_like_eager(fusing.compile, model, fusing.randn(2, 3, 6, 6, grad=True))
    for kind in ("forward", "backward"):
        assert_channels_last(fusing.graph(kind).gm)
    assert not any(n.args[-1][2] for n in calls(fusing.graph("backward").gm, aten.convolution_backward.default))
    fusing.assert_fused("forward", "backward")


def test_batch_norm_and_pooling_stay_in_channels_last(fusing):
    layers = nn.Conv2d(3, 72, 3), nn.BatchNorm2d(72), nn.SiLU(), nn.AvgPool2d(2), nn.Conv2d(72, 8, 3)
    model = Autocast(nn.Sequential(*layers)).to(fusing.device)
    assert_like_eager(fusing.compile, model, fusing.randn(4, 3, 10, 10))
    tensors = [t.meta["val"] for g in fusing.graphs for region in g.program.schedule.regions for t in region.tensors]
    activations = [x for x in tensors if x.shape[:2] == (4, 72)]
    assert activations
    assert all(x.stride(1) == 1 for x in activations)


@pytest.mark.parametrize("dynamic_batch", [False, True])
@pytest.mark.parametrize("layout", [torch.contiguous_format, torch.channels_last])
def test_pointwise_convolutions_are_products(fusing, layout, dynamic_batch):
    squeeze = nn.AdaptiveAvgPool2d(1), nn.Conv2d(72, 6, 1), nn.SiLU(), nn.Conv2d(6, 5, 1)
    model = nn.Sequential(nn.Conv2d(8, 72, 1), nn.SiLU(), nn.Conv2d(72, 72, 1, bias=False), *squeeze)
    x = fusing.randn(4, 8, 5, 3, dtype=HALF).contiguous(memory_format=layout).requires_grad_()

    def compile_(model):
        compiled = fusing.compile(model)
        return lambda x: (dynamic_batch and torch._dynamo.mark_dynamic(x, 0)) or compiled(x)

    assert_like_eager(compile_, model.to(fusing.device, HALF, memory_format=layout), x)
    for kind, count in (("forward", 4), ("backward", 8)):
        assert [call.node.target for call in fusing.graph(kind).program.schedule.calls] == [aten.mm.default] * count


@pytest.mark.parametrize(
    ("channels", "settings"), [(8, {"stride": 2}), (8, {"padding": 1}), (8, {"groups": 8}), (6, {})], ids=str
)
def test_other_convolutions_are_not_products(channels, settings):
    inputs = integers(2, channels, 4, 4), integers(72, channels // settings.get("groups", 1), 1, 1)
    assert calls(rewritten(lambda x, w: F.conv2d(x, w, **settings), *inputs), aten.convolution.default)


def test_a_mask_of_queries_is_taken_out_of_attention(fusing):
    def attend(q, k, v, keep):
        mask = (keep > 0)[:, None, :, None].expand(-1, 1, -1, k.shape[2])
        return F.scaled_dot_product_attention(q, k, v, mask).view(2, -1)

    inputs = [fusing.randn(2, 3, 16, 8, dtype=HALF, grad=True) for _ in range(3)]
    assert_like_eager(fusing.compile, attend, *inputs, fusing.randn(2, 16))
    (call,) = [c for c in fusing.graph("forward").program.schedule.calls if "attention" in str(c.node.target)]
    assert len(call.node.all_input_nodes) == 3


def test_equal_casts_are_made_once_unless_returned():
    def fn(x, w):
        return x.half() @ w, x.half() @ w.t(), x.half(), x.half()

    gm = rewritten(fn, integers(8, 8).float(), integers(8, 8))
    assert len(calls(gm, aten._to_copy.default)) == 3


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_interpolation_stays_whole_for_any_sizes(place, mode):
    def fn(x, like):
        return F.interpolate(x, like.shape[-2:], mode=mode).sin() + F.interpolate(x, scale_factor=1.5, mode=mode).sum()

    compiled = place.compile(fn, dynamic=True)
    for n in (5, 7):
        assert_like_eager(lambda _: compiled, fn, place.randn(n, 3, n + 1, 4, grad=True), place.randn(2 * n + 1, 13))
    whole = calls(place.graph("backward").gm, getattr(aten, f"upsample_{mode}2d_backward").default)
    assert len(whole) == (0 if mode == "bilinear" and place.name != "aten" else 2)


@pytest.mark.parametrize("mode", ["nearest", "bilinear"])
def test_a_scale_that_leaves_the_size_as_it_is(place, mode):
    assert_like_eager(place.compile, lambda x: F.interpolate(x, scale_factor=1.1, mode=mode), place.randn(2, 3, 5, 6))


def test_bytes_are_blended_as_in_eager():
    def fn(image):
        return F.interpolate(image + 1, scale_factor=1.7, mode="bilinear")

    image, place = torch.randint(200, (2, 3, 4, 4), dtype=torch.uint8), Place("emulator")
    assert torch.equal(place.compile(fn)(image), fn(image))
    place.assert_fused("inference")
