"""The gradient of linear and cubic resampling."""

import pytest
import torch
import torch.nn.functional as F

from tests.kernels.programs import FLOAT, HALF, randn
from tests.kernels.support import GPU, Compiled

CASES = [
    ("linear", (2, 3, 37), {"scale_factor": 2.7}),
    ("linear", (2, 3, 50), {"size": 7}),
    ("bilinear", (2, 8, 5, 6), {"scale_factor": 2}),
    ("bilinear", (2, 3, 4, 5), {"size": (33, 40)}),
    ("bilinear", (2, 3, 1, 9), {"size": (6, 1)}),
    ("bilinear", (2, 3, 12, 9), {"scale_factor": (0.6, 1)}),
    ("bicubic", (2, 3, 2, 11), {"size": (9, 17)}),
    ("bicubic", (1, 2, 19, 6), {"scale_factor": (0.3, 3)}),
    ("trilinear", (2, 4, 3, 4, 5), {"size": (5, 4, 11)}),
]


@pytest.mark.parametrize("target", ["evaluator", GPU])
@pytest.mark.parametrize("corners", [False, True])
@pytest.mark.parametrize(("mode", "shape", "settings"), CASES)
def test_gradient(mode, shape, settings, corners, target):
    torch.manual_seed(0)
    compiled = Compiled(lambda x: F.interpolate(x, mode=mode, align_corners=corners, **settings), target)
    compiled.check([randn(*shape, dtype=torch.float64, grad=True)])
    compiled.assert_all_fused()


@pytest.mark.parametrize("target", ["emulator", GPU])
@pytest.mark.parametrize(("dtype", "nhwc"), [(HALF, True), (FLOAT, False)])
def test_any_sizes_share_a_graph(dtype, nhwc, target):
    torch.manual_seed(0)
    compiled = Compiled(lambda x, y: F.interpolate(x, y.shape[2:], mode="bilinear") * y, target, dynamic=True)
    for small, large in ((5, 6), (11, 24)), ((7, 4), (40, 9)), ((13, 12), (9, 15)):
        seen = compiled.check([randn(2, 16, *size, dtype=dtype, grad=True, nhwc=nhwc) for size in (small, large)])
        assert (seen["gradient 0"].stride(1) == 1) == nhwc
    assert len(compiled.graphs) == 2
    compiled.assert_all_fused()


def test_an_infinity_reaches_only_the_inputs_that_it_blends():
    compiled, x = Compiled(lambda x: F.interpolate(x, 21, mode="linear"), "evaluator"), torch.randn(1, 1, 8)
    upstream = torch.ones(1, 1, 21).index_fill(2, torch.tensor([3, 20]), torch.inf)
    (gradient,) = torch.autograd.grad(compiled(x.requires_grad_()), x, upstream)
    assert gradient.flatten().isinf().nonzero().flatten().tolist() == [0, 1, 7]
    assert not gradient.isnan().any()
