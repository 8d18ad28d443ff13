"""What forward saves for backward."""

import torch
import torch.nn.functional as F
from torch import nn

from fxpasses.rewrites.nodes import readers
from tests.backend.support import Autocast, assert_like_eager

HALF = torch.float16
ROWS = 64


def saved_activations(place):
    """The backward graph's inputs that have a row for each of the input's."""
    inputs = place.graph("backward").gm.graph.find_nodes(op="placeholder")
    saved = [node for node in inputs if not node.name.startswith("tangents")]
    return [node for node in saved if node.meta["val"].shape[:1] == (ROWS,) and node.meta["val"].numel() > ROWS]


def dtypes(nodes):
    return [node.meta["val"].dtype for node in nodes]


def test_batch_norm_and_activation_save_only_the_half_input(emulator):
    model = nn.Sequential(nn.BatchNorm1d(16), nn.SiLU())
    assert_like_eager(emulator.compile, model, emulator.randn(ROWS, 16, dtype=HALF, grad=True))
    (saved,) = saved_activations(emulator)
    assert saved.name.startswith("primals")


def test_cross_entropy_saves_only_the_half_logits(emulator):
    def loss(x, target):
        return F.cross_entropy(x.to(torch.promote_types(x.dtype, torch.float32)), target)

    assert_like_eager(
        emulator.compile, loss, emulator.randn(ROWS, 21, dtype=HALF, grad=True), torch.randint(21, (ROWS,))
    )
    assert dtypes(saved_activations(emulator)) == [HALF]


def test_no_widened_copy_is_saved(place):
    def fn(x, y):
        return torch.tanh(x * y) * x

    assert_like_eager(place.compile, fn, *(place.randn(ROWS, 16, dtype=HALF, grad=True) for _ in range(2)))
    assert set(dtypes(saved_activations(place))) == {HALF}


def test_relu_mask_comes_from_the_norms_input(emulator):
    layers = nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.ReLU(), nn.Linear(16, 4, bias=False)
    assert_like_eager(emulator.compile, Autocast(nn.Sequential(*layers)), emulator.randn(ROWS, 8))
    saved = saved_activations(emulator)
    assert dtypes(saved) == [HALF] * 3
    read_by_kernels = [n for n in saved if any(r.target is not torch.ops.aten.mm.default for r in readers(n))]
    assert [node.name for node in read_by_kernels] == ["mm"]


def test_a_residual_stream_is_saved_and_not_summed_again(emulator):
    def fn(x, w):
        for _ in range(4):
            x = x + F.layer_norm(x, (16,)).to(w.dtype) @ w
        return x

    assert_like_eager(
        emulator.compile, fn, emulator.randn(ROWS, 16, grad=True), emulator.randn(16, 16, dtype=HALF, grad=True)
    )
    assert dtypes(saved_activations(emulator)).count(torch.float32) == 4
    assert not [node for node in saved_activations(emulator) if node.name.startswith("mm")]


def test_pooling_is_not_repeated_for_its_winners(emulator):
    def pyramid(x):
        once = F.max_pool2d(x, 5, 1, 2)
        return torch.cat([x, once, F.max_pool2d(once, 5, 1, 2)], 1)

    assert_like_eager(emulator.compile, pyramid, emulator.randn(ROWS, 2, 6, 8, dtype=HALF, grad=True))
    assert dtypes(saved_activations(emulator)) == [torch.int8] * 2
    emulator.assert_fused("forward", "backward")
