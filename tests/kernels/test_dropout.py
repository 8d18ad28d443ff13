import pytest
import torch
import torch.nn.functional as F

from tests.kernels.support import GPU, Compiled

on_kernels = pytest.mark.parametrize("target", ["emulator", GPU])


def assert_only_the_seed_comes_from_aten(compiled):
    calls = [call.node.target for schedule in compiled.schedules for call in schedule.calls]
    assert calls == [torch.ops.aten.randint.low]


def drop(x, rate):
    return torch.native_dropout(x, rate, True)[0]  # what F.dropout calls on a GPU


def assert_frequency(events, probability):
    deviation = (probability * (1 - probability) / events.numel()) ** 0.5
    assert abs(events.float().mean().item() - probability) < 5 * deviation


@on_kernels
@pytest.mark.parametrize("shape", [(128, 256), (181, 183)])
def test_masks_follow_the_seed_and_the_rate_and_are_independent(target, shape):
    compiled = Compiled(lambda x: (drop(x, 0.25), drop(x, 0.25)), target)
    x = torch.full(shape, 3.0, dtype=torch.float16)
    torch.manual_seed(1)
    (first, second), (later, _) = compiled(x), compiled(x)
    torch.manual_seed(1)
    assert torch.equal(compiled(x)[0], first)
    assert first.unique().tolist() == [0, 4]
    assert_frequency(first == 0, 0.25)
    for other in (second, later, first.roll(1, 0), first.roll(1, 1), first.roll(4, 1)):
        assert_frequency((first == 0) & (other == 0), 0.25**2)
    assert_only_the_seed_comes_from_aten(compiled)


@on_kernels
def test_every_reader_and_the_gradient_see_one_mask(target):
    def fn(x):
        y = drop(x, 0.5)
        return y, y.t().contiguous(), y.sum(0)

    compiled = Compiled(fn, target)
    x = torch.ones(40, 24, device=compiled.device, requires_grad=True)
    y, transposed, sums = compiled(x)
    assert torch.equal(y.t(), transposed) and torch.equal(y.sum(0), sums)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0], y) and y.unique().tolist() == [0, 2]
    assert_only_the_seed_comes_from_aten(compiled)


@on_kernels
def test_layers_share_a_kernel_but_not_a_mask(target):
    compiled = Compiled(lambda x, w: (y := drop(x @ w, 0.5), drop(y @ w, 0.5)), target)
    first, second = compiled(torch.ones(64, 32), torch.ones(32, 32))
    assert_frequency((first == 0) & (second == 0), 0.25)
    assert len(compiled.sources) == 2 and len({source.code for source in compiled.sources}) == 1


@on_kernels
def test_rates_of_zero_and_one(target):
    compiled = Compiled(lambda x: (drop(x, 0.0), drop(x, 1.0)), target)
    kept, dropped = compiled(torch.ones(5000))
    assert kept.eq(1).all() and dropped.eq(0).all() and compiled.schedules[0].kernels


@pytest.mark.gpu
def test_a_replayed_graph_draws_fresh_masks_that_follow_the_seed():
    compiled, x = Compiled(lambda x: F.dropout(x, 0.5) * 2, "gpu"), torch.ones(1 << 16, device="cuda")
    compiled(x)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = compiled(x)
    masks = []
    for reseed in (True, False, True):
        if reseed:
            torch.manual_seed(3)
        graph.replay()
        masks.append(y == 0)
    assert torch.equal(masks[0], masks[2])
    assert_frequency(masks[0] & masks[1], 0.25)
    assert_only_the_seed_comes_from_aten(compiled)
