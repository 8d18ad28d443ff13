"""Runs the example in eager, in float64 and compiled, and compares the three."""

from __future__ import annotations

import statistics
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import Tensor

from fxpasses.audit.capture import Capture
from fxpasses.audit.example import Example, named_tensors
from fxpasses.audit.progress import Announce
from fxpasses.audit.rows import Error, Overflow, type_name
from fxpasses.audit.targets import Launch, Runner
from fxpasses.audit.watching import Fault, InFloat64, OverflowWatch, first_fault
from fxpasses.errors import OptionError, first_line
from fxpasses.fusion import Kernel
from fxpasses.options import Options

TIMED_STEPS = 7
Results = dict[str, Tensor]


@dataclass
class Measurements:
    errors: list[Error] = field(default_factory=list)
    no_errors_because: str = ""
    eager_overflow: Overflow | None = None
    kernel_overflow: tuple[Kernel, Fault] | None = None
    microseconds: dict[str, float] = field(default_factory=dict)  # by the kernel's name


def measure(example: Example, options: Options, announce: Announce) -> tuple[Capture, Measurements]:
    if example.device.type not in ("cpu", "cuda"):
        raise OptionError(f"cannot run tensors on {example.device.type}; move the model to cpu or cuda, or only trace")
    measured, state = Measurements(), example.state
    leaves = [tensor for tensor in state.tensors if tensor.is_leaf and tensor.requires_grad]

    announce("running the model in eager")
    with state.preserved(), example.blamed(), torch.autograd.set_detect_anomaly(True, check_nan=False):
        generators = _generator_states(example)
        with OverflowWatch() as watch:
            eager = _results(example, example.run_eagerly(), leaves)
        if not all(map(torch.equal, generators, _generator_states(example))):
            measured.no_errors_because = "the model draws random numbers, which differ between runs; call eval() on it"
    measured.eager_overflow = watch.first

    def watched(kernel: Kernel, launch: Launch, args: tuple[Any, ...]) -> Sequence[Tensor]:
        constants = [value.attr for region in kernel.regions for value in region.values if value.op == "const"]
        results, fault = first_fault(lambda: launch(*args), [*args, *constants])
        if fault:
            measured.kernel_overflow, target.around_launch = (kernel, fault), None
        return results

    target = Runner(example.device)
    target.around_launch = watched
    capture = Capture(example, options, target, announce)
    with capture.attempt():
        compiled = capture.compiled()
        result = example.call(compiled)
        capture.finish(result)
        ours = _results(example, result, leaves)
    target.around_launch = None

    if not measured.no_errors_because:
        announce("running the model in float64")
        try:
            exact = _in_float64(example, leaves)
        except (RuntimeError, ValueError, TypeError) as error:
            measured.no_errors_because = f"the model does not run in float64 ({first_line(error)})"
        else:
            measured.errors = [_error(name, ours.get(name), x, exact.get(name)) for name, x in eager.items()]
    if example.device.type == "cuda":
        announce("timing the kernels")
        first_run = capture.pieces.copy()
        measured.microseconds = _kernel_times(example, compiled, leaves)
        capture.pieces = first_run  # a later step may have compiled again
    return capture, measured


def _generator_states(example: Example) -> list[Tensor]:
    states = [torch.get_rng_state(), *(generator.get_state() for generator in example.state.generators)]
    return states + ([torch.cuda.get_rng_state(example.device)] if example.device.type == "cuda" else [])


def _results(example: Example, result: Any, leaves: Sequence[Tensor], twins: Sequence[Tensor] = ()) -> Results:
    """The floating outputs, and the gradients for upstream ones that are the same in every run."""
    outputs = {name: x for name, x in named_tensors(result, "output") if x.is_floating_point()}
    results = {name: x.detach().clone() for name, x in outputs.items()}  # they may alias what will be put back
    live = [x for x in outputs.values() if x.requires_grad]
    # The model may have frozen some of them as it ran.
    pairs = [(leaf, twin) for leaf, twin in zip(leaves, twins or leaves, strict=True) if twin.requires_grad]
    gradients: Sequence[Tensor | None] = [twin.grad for _, twin in pairs]  # set if the model ran backward
    if live and pairs and all(gradient is None for gradient in gradients):
        generator = torch.Generator().manual_seed(0)
        upstream = [_upstream(x, generator) for x in live]
        with torch.autocast(example.device.type, enabled=False):
            gradients = torch.autograd.grad(live, [twin for _, twin in pairs], upstream, allow_unused=True)
    found = zip(pairs, gradients, strict=True)
    return results | {f"gradient of {example.name_of(leaf)}": g for (leaf, _), g in found if g is not None}


def _upstream(output: Tensor, generator: torch.Generator) -> Tensor:
    """1 for a loss. Otherwise sixteenths between -1 and 1, which every half type holds."""
    if output.dim() == 0:
        return torch.ones_like(output)
    return (torch.randint(-16, 17, output.shape, generator=generator, device="cpu") / 16).to(output)


def _in_float64(example: Example, leaves: Sequence[Tensor]) -> Results:
    with example.state.preserved():
        floats = [tensor for tensor in example.state.tensors if tensor.is_floating_point()]
        twins = {id(t): t.detach().to(torch.float64, copy=True).requires_grad_(t.requires_grad) for t in floats}
        for tensor in floats:
            vars(twins[id(tensor)]).update(vars(tensor))
        example.state.substitute(twins)
        with InFloat64():
            return _results(example, example.run_eagerly(), leaves, [twins.get(id(leaf), leaf) for leaf in leaves])


def _error(name: str, ours: Tensor | None, eager: Tensor, exact: Tensor | None) -> Error:
    """A gradient that a run does not produce is zero."""
    ours, eager64, exact = (
        (torch.zeros_like(eager) if x is None else x).to_dense().double() for x in (ours, eager, exact)
    )

    def distance(x: Tensor) -> float:
        if x.shape != exact.shape:  # a selection that depends on values
            return torch.inf
        alike = (x == exact) | (x.isnan() & exact.isnan())
        return (x - exact).masked_fill(alike, 0).norm().item()

    # The gradient of a bias that a norm cancels is zero, and every type gives only its own rounding noise.
    scale, eager_scale = (x.nan_to_num(0, 0, 0).norm().item() for x in (exact, eager64))
    absolute = scale <= 1e-6 * eager_scale
    ours_error, eager_error = (distance(x) / (1 if absolute else scale) for x in (ours, eager64))
    return Error(name, type_name(eager.dtype), ours_error, eager_error, absolute)


def _kernel_times(example: Example, compiled: Callable[..., Any], leaves: Sequence[Tensor]) -> dict[str, float]:
    """In whole steps, so that each kernel finds the caches as the model leaves them."""
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as profile:
        for _ in range(TIMED_STEPS):
            with example.state.preserved():
                _results(example, example.call(compiled), leaves)
        torch.cuda.synchronize(example.device)
    times = defaultdict(list)
    for event in profile.events() or ():
        if event.device_type == torch.autograd.DeviceType.CUDA:
            times[event.name].append(event.device_time)
    return {name: statistics.median(samples) for name, samples in times.items()}
