"""aot_function and aot_module, with our options or with the compiler alone."""

import functools

import pytest
import torch
import torch.nn.functional as F
from functorch.compile import aot_function, aot_module

import fxpasses
from tests.backend.support import Autocast, assert_like_eager, small_network


def norm(x, w):
    return F.gelu(F.layer_norm(x, (24,), w))


def settings(place, bare):
    if place.name == "aten":
        return {"fw_compiler": fxpasses.aot_compiler} if bare else fxpasses.aot_options()
    return {"fw_compiler": place.compiler().aot_compiler} if bare else place.compiler().aot_options()


@pytest.mark.parametrize("bare", [False, True])
@pytest.mark.parametrize("grad", [False, True])
def test_function(place, bare, grad):
    inputs = place.randn(6, 24, dtype=torch.half, grad=grad), place.randn(24, dtype=torch.half, grad=grad)
    assert_like_eager(lambda fn: aot_function(fn, **settings(place, bare)), norm, *inputs)
    if place.name != "aten":
        place.assert_fused()
        assert not [call for g in place.graphs for call in g.program.schedule.calls if "norm" in str(call.node.target)]


def test_pooling_whose_sizes_backward_cannot_read(fusing):
    compile = functools.partial(aot_function, dynamic=True, **settings(fusing, bare=False))
    assert_like_eager(compile, lambda x: F.max_pool2d(x, (3, 2), ceil_mode=True), fusing.randn(2, 6, 5, grad=True))
    fusing.assert_fused("forward")


@pytest.mark.parametrize("bare", [False, True])
def test_module_with_running_statistics(place, bare):
    model = Autocast(small_network()).to(place.device)
    assert_like_eager(lambda module: aot_module(module, **settings(place, bare)), model, place.randn(32, 8))


@pytest.mark.parametrize("bare", [False, True])
def test_other_inputs_than_the_traced_ones_are_refused(fusing, bare):
    compiled, w = aot_function(norm, **settings(fusing, bare)), fusing.randn(24)
    compiled(fusing.randn(6, 24), w)
    for x in (fusing.randn(3, 24), fusing.randn(24, 6).t(), fusing.randn(6, 24, dtype=torch.half)):
        with pytest.raises(fxpasses.GraphError, match=r"input 0 is .* but the graph was compiled for"):
            compiled(x, w)


def test_symbolic_sizes_may_change_but_must_agree(fusing):
    compiled = aot_function(lambda a, b: (a * b).tanh(), dynamic=True, **settings(fusing, False))
    for n in (5, 9):
        a, b = fusing.randn(n), fusing.randn(n)
        torch.testing.assert_close(compiled(a, b), (a * b).tanh())
    with pytest.raises(fxpasses.GraphError, match="break what tracing assumed"):
        compiled(fusing.randn(9), fusing.randn(5))
