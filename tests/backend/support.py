"""The places where the backend's tests run, and how they compare with eager."""

import copy

import torch
from torch import nn
from torch.utils._pytree import tree_leaves

from fxpasses import cuda
from fxpasses.options import Options
from fxpasses.pipeline.compiler import Compiler
from fxpasses.pipeline.fused_module import FusedModule

TOLERANCE = {torch.float16: 4e-3, torch.bfloat16: 3e-2, torch.float32: 1e-4, torch.float64: 1e-8}


class Place:
    """ "aten": CPU tensors as users meet them. "emulator": generated kernels on the CPU. "gpu": the real thing."""

    def __init__(self, name):
        self.name = name
        self.device = "cuda" if name == "gpu" else "cpu"
        self.target = cuda.GPU
        if name == "emulator":
            from tests.emulator import EMULATOR

            self.target = EMULATOR
        self.graphs = []

    def compiler(self, **options):
        return Compiler(Options(**options), self.target, self.graphs.append)

    def compile(self, fn, options=None, **settings):
        return torch.compile(fn, backend=self.compiler(**(options or {})), **settings)

    def fuse(self, gm, inputs, **options):
        return FusedModule(gm, inputs, self.compiler(**options))

    def randn(self, *shape, dtype=torch.float32, grad=False):
        return torch.randn(*shape).to(self.device, dtype).requires_grad_(grad)

    def graph(self, kind):
        (graph,) = [graph for graph in self.graphs if graph.kind == kind]
        return graph

    def assert_fused(self, *kinds):
        """Generated kernels ran in graphs of all these kinds; in ATen, such graphs were compiled without any."""
        assert self.graphs
        if self.name == "aten":
            assert all(graph.program is None for graph in self.graphs)
        fused = [g.kind for g in self.graphs if self.name == "aten" or (g.program and "fxp_" in g.program.source)]
        assert fused
        assert set(kinds) <= set(fused)


def kernel_names(call):
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        call()
        torch.cuda.synchronize()
    return [event.name for event in profile.events() if event.device_type == torch.autograd.DeviceType.CUDA]


def step(run, inputs, owner=None):
    """The outputs, the gradients of the inputs and of the owner's parameters, and its buffers."""
    inputs = [x.detach().clone().requires_grad_(x.requires_grad) for x in inputs]
    outputs = tree_leaves(run(*inputs))
    module = owner if isinstance(owner, nn.Module) else nn.Module()
    leaves = [x for x in (*inputs, *module.parameters()) if x.requires_grad]
    live = [out for out in outputs if out.requires_grad]
    generator = torch.Generator().manual_seed(1)
    upstream = [torch.randn(out.shape, generator=generator).to(out) for out in live]
    gradients = torch.autograd.grad(live, leaves, upstream) if live else ()
    return [t.detach() for t in (*outputs, *gradients, *module.buffers())], len(outputs)


def assert_like_eager(compile_, fn, *inputs):
    """Eager gives dtypes and strides. The distance from float64 is at most about eager's."""
    eager_fn, wide_fn = copy.deepcopy(fn), copy.deepcopy(fn)
    wide_fn = wide_fn.double() if isinstance(fn, nn.Module) else wide_fn
    exact, _ = step(wide_fn, [x.double() if x.is_floating_point() else x for x in inputs], wide_fn)
    eager, outputs = step(eager_fn, inputs, eager_fn)
    compiled = compile_(fn)
    ours, _ = step(compiled, inputs, fn)
    for index, (got, want, reference) in enumerate(zip(ours, eager, exact, strict=True)):
        assert (got.dtype, got.shape) == (want.dtype, want.shape), index
        assert index >= outputs or got.stride() == want.stride(), index
        error, allowed = ((t.double() - reference).norm().item() for t in (got, want))
        floor = torch.finfo(want.dtype).eps * reference.norm().item() if want.is_floating_point() else 0
        assert error <= 2 * allowed + (10 if want.dtype == torch.float32 else 1) * floor, index
    return compiled


class Autocast(nn.Module):
    def __init__(self, inner, dtype=torch.float16):
        super().__init__()
        self.inner, self.dtype = inner, dtype

    def forward(self, x):
        with torch.autocast(x.device.type, self.dtype):
            return self.inner(x)


def small_network():
    return nn.Sequential(nn.Linear(8, 16, bias=False), nn.BatchNorm1d(16), nn.SiLU(), nn.Linear(16, 4))
