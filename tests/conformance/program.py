"""A random program: lines of Python over a few inputs, and its float64 reference."""

from dataclasses import dataclass, field, replace

import torch
import torch.nn.functional as F

from tests.conformance import judge

FLOATS = {"half": torch.float16, "bfloat16": torch.bfloat16, "single": torch.float32, "double": torch.float64}
NAMESPACE = {"torch": torch, "F": F, **FLOATS}
TRIALS = 3


@dataclass(frozen=True)
class Input:
    name: str
    dtype: torch.dtype
    shape: tuple
    order: tuple  # of the dimensions in memory
    gap: int  # unused elements after each of the fastest runs
    offset: int
    grad: bool

    def make(self, device="cpu"):
        generator = torch.Generator().manual_seed(int(self.name[1:]))
        shape = [self.shape[d] for d in self.order]
        padded = torch.Size(shape[:-1] + [n + self.gap for n in shape[-1:]])
        memory = torch.randn(padded.numel() + self.offset, generator=generator) + 0.2
        memory = memory if self.dtype.is_floating_point else (memory * 1000).abs()
        x = memory.to(device, self.dtype)[self.offset :].view(padded)[tuple(map(slice, shape))]
        return x.permute([self.order.index(d) for d in range(len(shape))]).detach().requires_grad_(self.grad)


@dataclass(frozen=True)
class Step:
    name: str
    expression: str
    dtype: torch.dtype
    exact: bool  # no implementation may differ from eager in any bit of it
    rounds: bool


@dataclass
class Program:
    inputs: list = field(default_factory=list)
    steps: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    dynamic: bool = False
    options: dict = field(default_factory=dict)

    @property
    def source(self):
        lines = [f"def program({', '.join(x.name for x in self.inputs)}):"]
        lines += [f"{step.name} = {step.expression}" for step in self.steps]
        return "\n    ".join([*lines, f"return {', '.join(self.outputs)},"])

    def __repr__(self):
        return "\n".join([self.source, *map(repr, self.inputs), f"dynamic={self.dynamic}, {self.options}"])

    def function(self):
        namespace = dict(NAMESPACE)
        exec(self.source, namespace)
        return namespace["program"]

    def resized(self):
        """Other sizes and storage offsets."""
        inputs = [replace(x, shape=tuple(n + 3 * (n > 1) for n in x.shape), offset=x.offset + 1) for x in self.inputs]
        return replace(self, inputs=inputs)

    def reference(self, disturbed=False):
        """The program in float64. Disturbed, each result and gradient that eager rounds is off by up to an ulp."""

        def run(*inputs):
            values = {**NAMESPACE, **dict.fromkeys(FLOATS, torch.float64)}
            values.update(zip((x.name for x in self.inputs), inputs, strict=True))
            for step in self.steps:
                x = values[step.name] = eval(step.expression, values)
                if step.rounds and step.exact:
                    x.data.copy_(x.to(step.dtype))
                elif step.rounds and disturbed:
                    x.data.mul_(judge.disturbance(x, step.dtype))
                if disturbed and x.requires_grad:
                    x.register_hook(lambda grad, dtype=step.dtype: grad * judge.disturbance(grad, dtype))
            return [values[name] for name in self.outputs]

        return run

    def faults(self, compiled, device):
        """A result may be a few times as far from float64 as the roundings in the program can move it."""
        inputs, on_device = ([x.make(place) for x in self.inputs] for place in ("cpu", device))
        exact = judge.observe(self.reference(), inputs, wide=True)

        def noise(name):
            trials = (judge.observe(self.reference(disturbed=True), inputs, wide=True) for _ in range(TRIALS))
            return judge.reach(trials, exact, name) + self._cancellation(exact)

        return judge.faults(judge.observe(compiled, on_device), judge.observe(self.function(), on_device), exact, noise)

    def _cancellation(self, exact):
        """Inside an operator: a softmax's gradient, say, can be exactly 0 in float64 and noise in float."""
        wide = all(x.dtype == torch.float64 for x in (*self.inputs, *self.steps) if x.dtype.is_floating_point)
        scale = max(judge.largest(x) for x in exact.values() if x.is_floating_point())
        return 4 * torch.finfo(torch.float64 if wide else torch.float32).eps * max(scale, 1)
