"""Programs that compilers have got wrong: outputs, gradients, inputs and buffers, against eager."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from tests.backend import cases
from tests.backend.support import TOLERANCE, kernel_names

NOTHING_TO_FUSE = (cases.batch_norm_empty_batch,)


def observe(case, device, compile_):
    torch.manual_seed(0)
    fn, args = case(device)
    outs = tree_leaves(compile_(fn)(*args))
    seen = {f"output {i}": out for i, out in enumerate(outs)}
    if live := [out for out in outs if out.requires_grad]:
        leaves = [*args, *(fn.parameters() if isinstance(fn, torch.nn.Module) else ())]
        generator = torch.Generator().manual_seed(1)
        torch.autograd.backward(live, [(torch.rand(o.shape, generator=generator) + 0.5).to(o) for o in live])
        seen |= {f"gradient {i}": leaf.grad for i, leaf in enumerate(leaves) if leaf.requires_grad}
    seen |= {f"input {i}": arg for i, arg in enumerate(args)}
    if isinstance(fn, torch.nn.Module):
        seen |= dict(fn.named_buffers())
    return {name: tensor.detach() for name, tensor in seen.items()}


@pytest.mark.parametrize("case", cases.CASES, ids=lambda case: case.__name__)
def test_matches_eager(case, place):
    expected, actual = observe(case, place.device, lambda fn: fn), observe(case, place.device, place.compile)
    for name, want in expected.items():
        tolerance = TOLERANCE.get(want.dtype, 0)
        if name.startswith("gradient"):  # no more accurate than the output it came through
            tolerance = max(tolerance, TOLERANCE[expected["output 0"].dtype])
        torch.testing.assert_close(
            actual[name],
            want,
            rtol=tolerance,
            atol=tolerance,
            equal_nan=True,
            check_stride=want.numel() > 0,
            msg=lambda text, name=name: f"{name}: {text}",
        )
    if case not in NOTHING_TO_FUSE:
        place.assert_fused()


@pytest.mark.gpu
def test_the_registered_backend_launches_generated_kernels():
    fn, args = cases.batch_norm_half_input_float_module("cuda")
    compiled = torch.compile(fn, backend="fxpasses")
    compiled(*args)
    names = kernel_names(lambda: compiled(*args))
    assert names
    assert all(name.startswith("fxp_") for name in names), names
