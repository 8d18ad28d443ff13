"""Compiles a program for a target, and compares what it gives with eager and with float64."""

import pytest
import torch
from torch.utils._pytree import tree_leaves

from fxpasses import cuda
from fxpasses.fusion.evaluator import Evaluator
from fxpasses.options import Options
from fxpasses.pipeline.compiler import Compiler
from tests.emulator import Emulator

GPU = pytest.param("gpu", marks=pytest.mark.gpu)
TARGETS = {"evaluator": Evaluator, "emulator": Emulator, "gpu": lambda: cuda.GPU}


class Compiled:
    def __init__(self, fn, target, dynamic=False, **options):
        torch.compiler.reset()
        self.target = TARGETS[target]() if isinstance(target, str) else target
        self.device, self.fn, self.graphs = self.target.device_type, fn, []
        backend = Compiler(Options(**options), self.target, self.graphs.append)
        self.run = torch.compile(fn, backend=backend, dynamic=dynamic, fullgraph=True)

    def __call__(self, *inputs):
        return self.run(*(x.to(self.device) if isinstance(x, torch.Tensor) else x for x in inputs))

    @property
    def schedules(self):
        return [graph.program.schedule for graph in self.graphs]

    @property
    def sources(self):
        return [launcher.source for graph in self.graphs for launcher in graph.program.launchers]

    def assert_all_fused(self):
        assert self.schedules
        assert [(str(c.node.target), c.reason) for schedule in self.schedules for c in schedule.calls] == []

    def check(self, inputs):
        """Eager's dtypes and strides, and no further from float64 than eager is, but for a rounding."""
        eager = observe(self.fn, inputs, self.device)
        exact = observe(self.fn, inputs, self.device, wide=True)
        ours = observe(self.run, inputs, self.device)
        for name, want in eager.items():
            got, reference = ours[name], exact[name].double()
            assert (got.dtype, got.shape) == (want.dtype, want.shape), name
            assert not name.startswith("output") or got.stride() == want.stride(), name
            if not want.is_floating_point():
                assert torch.equal(got, want), name
                continue
            error, allowed = ((t.double() - reference).norm().item() for t in (got, want))
            slack = max(torch.finfo(want.dtype).eps * (0.5 if want.itemsize < 4 else 8), 1e-14)
            assert error <= 1.5 * allowed + slack * reference.norm().item(), name
        return ours


def observe(fn, inputs, device, wide=False):
    """The outputs, the gradients and the inputs afterwards."""
    copies = [
        x.detach().to(device, torch.float64 if wide and x.is_floating_point() else x.dtype, copy=True) for x in inputs
    ]
    copies = [copy.requires_grad_(x.requires_grad) for copy, x in zip(copies, inputs, strict=True)]
    outputs = tree_leaves(fn(*copies))
    seen = {f"output {i}": out for i, out in enumerate(outputs)}
    if leaves := [x for x in copies if x.requires_grad]:
        upstream = torch.randn(outputs[0].shape, generator=torch.Generator().manual_seed(1)).bfloat16().half()
        gradients = torch.autograd.grad(outputs[0], leaves, torch.empty_like(outputs[0]).copy_(upstream))
        seen |= {f"gradient {i}": gradient for i, gradient in enumerate(gradients)}
    return {name: x.detach() for name, x in (seen | {f"input {i}": x for i, x in enumerate(copies)}).items()}
