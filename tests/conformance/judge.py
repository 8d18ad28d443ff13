"""Runs a function forward and backward, and judges what it gave: by eager's metadata and float64's values."""

import torch
from functorch.compile import aot_function
from torch.fx.traceback import preserve_node_meta
from torch.utils._pytree import tree_leaves

from fxpasses.options import Options
from fxpasses.pipeline.compiler import Compiler
from tests.kernels.support import TARGETS


def without_dynamo(fn, target, graphs, dynamic=False, **options):
    """The backend behind AOTAutograd alone, which takes half the time. Each compiled graph is added to `graphs`."""
    compiler = Compiler(Options(**options), TARGETS[target]() if isinstance(target, str) else target, graphs.append)
    compiled = aot_function(fn, dynamic=dynamic, **compiler.aot_options())

    def run(*inputs):
        with preserve_node_meta():  # tells a decomposition's casts from the user's
            return compiled(*inputs)

    return run


def copy_of(x, wide=False, device=None):
    """With the same strides and storage offset."""
    dtype = torch.float64 if wide and x.is_floating_point() else x.dtype
    memory = (
        x.detach()
        .as_strided([x.untyped_storage().nbytes() // x.itemsize], [1], 0)
        .to(device or x.device, dtype, copy=True)
    )
    return memory.as_strided(x.shape, x.stride(), x.storage_offset()).detach().requires_grad_(x.requires_grad)


def upstream_for(output):
    """Numbers that every float type holds."""
    steps = torch.randint(-32, 33, output.shape, generator=torch.Generator().manual_seed(output.numel()))
    return torch.empty_like(output).copy_(steps / 16)


def gradients(outputs, inputs):
    live, leaves = ([x for x in tensors if x.requires_grad] for tensors in (outputs, inputs))
    found = (
        torch.autograd.grad(live, leaves, list(map(upstream_for, live)), allow_unused=True) if live and leaves else ()
    )
    by_input = dict(zip(map(id, leaves), found, strict=False))
    return [by_input.get(id(x)) for x in inputs]


def tensors_in(tree):
    return [leaf for leaf in tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def named(outputs, grads, inputs):
    seen = {f"output {i}": x for i, x in enumerate(outputs)}
    for i, (grad, x) in enumerate(zip(grads, inputs, strict=True)):
        seen[f"input {i}"] = x
        if x.requires_grad:
            seen[f"gradient {i}"] = torch.zeros_like(x) if grad is None else grad
    return {name: x.detach() for name, x in seen.items()}


def observe(fn, inputs, wide=False):
    """The outputs, the gradients, and the inputs afterwards."""
    inputs = [copy_of(x, wide) for x in inputs]
    outputs = tensors_in(fn(*inputs))
    return named(outputs, gradients(outputs, inputs), inputs)


def layout(x):
    """The strides that address anything."""
    return [stride for n, stride in zip(x.shape, x.stride(), strict=True) if n > 1 and x.numel()]


def largest(x):
    return x.abs().nan_to_num(0, 0, 0).max().item() if x.numel() else 0.0


def disturbance(x, dtype):
    """Factors that move each element of `x` by up to an ulp of `dtype`."""
    return 1 + (2 * torch.rand(x.shape, dtype=x.dtype, device=x.device) - 1) * torch.finfo(dtype).eps


def reach(trials, exact, name):
    """How far roundings can move a result, to judge by `trials` of the float64 reference with disturbed steps."""
    return 4 * max(largest(trial[name] - exact[name]) for trial in trials)


def faults(ours, eager, exact, noise, spread=largest):
    """An element may be off by a rounding, twice the `spread` of eager's errors, and `noise(name)`."""
    if ours.keys() != eager.keys():
        return [f"it gives {list(ours)}, not {list(eager)}"]
    found = ((name, _fault(name, ours[name], want, exact[name], noise, spread)) for name, want in eager.items())
    return [f"{name} {fault}" for name, fault in found if fault]


def _fault(name, got, want, exact, noise, spread):
    if (got.dtype, got.shape, got.device) != (want.dtype, want.shape, want.device):
        return f"is {got.dtype} {list(got.shape)} on {got.device}, not {want.dtype} {list(want.shape)} on {want.device}"
    if name.startswith("output") and layout(got) != layout(want):
        return f"has strides {got.stride()}, not {want.stride()}"
    got, want = got.cpu(), want.cpu()
    if torch.equal(got, want):
        return None
    wrong = got != want
    if want.is_floating_point():
        limits, rounded = torch.finfo(want.dtype), exact.cpu().to(want.dtype).double()
        got, want, exact = got.double(), want.double(), exact.cpu().double()
        rounding = (exact.abs() + limits.tiny) * limits.eps * (1 if limits.bits < 32 else 4)
        excess = ((got - exact).abs() - 2 * spread((want - exact).abs().nan_to_num(0, 0, 0)) - rounding).where(
            exact.isfinite(), torch.inf
        )
        overflows = got.isinf() & want.isnan() & exact.isfinite()  # in eager as well, and with both signs
        wrong &= ~((excess <= 0) | (got == rounded) | overflows | (got.isnan() & (want.isnan() | exact.isnan())))
        if wrong.any():
            wrong &= ~(excess <= noise(name))
    if not wrong.any():
        return None
    at = tuple(wrong.nonzero()[0].tolist())
    values = f"{got[at].item()} at {at}, where eager has {want[at].item()} and float64 {exact[at].item()}"
    return f"is wrong in {int(wrong.sum())} of {wrong.numel()} elements: {values}"


def assert_like_eager(compiled, *inputs, fused=True):
    """For `Compiled`. The inputs keep their strides and storage offsets."""
    inputs = [copy_of(x, device=compiled.device) for x in inputs]
    eager, exact = observe(compiled.fn, inputs), observe(compiled.fn, inputs, wide=True)
    found = faults(observe(compiled.run, inputs), eager, exact, lambda name: 1e-6 * largest(exact[name]))
    assert not found, found
    if fused:
        compiled.assert_all_fused()
