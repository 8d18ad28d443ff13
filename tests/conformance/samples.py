"""Runs samples of torch's databases through the backend, many in one graph, and counts what became of each."""

import contextlib
import operator
import traceback
import warnings
from dataclasses import dataclass, field
from functools import cached_property

import torch
from functorch.compile import aot_function, nop
from torch.fx.traceback import annotate
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_flatten, tree_unflatten

from fxpasses.fusion import DECOMPOSITIONS
from fxpasses.fusion.lowering import RULES
from fxpasses.passes.operators import Kind, _kind, operator_name
from tests.conformance import judge

BATCH, TRIALS = 12, 12
REFUSALS = (RuntimeError, TypeError, IndexError, ValueError)
REWRITTEN = ("batch_norm", "convolution", "addmm", "mm", "bmm")
ALLOCATIONS = ("empty", "empty_like", "empty_strided", "new_empty", "lift_fresh", "zero")


def is_ours(op):
    """Whether any stage fuses, decomposes, promotes or rewrites an ATen operator, or its functional form."""
    name = operator_name(op).removesuffix("_").removesuffix("_copy") or op.name()
    packet = getattr(torch.ops.aten, name, op.overloadpacket)
    forms = [op, *(getattr(packet, overload) for overload in packet.overloads())]
    listed = name in ALLOCATIONS or name in REWRITTEN or "batch_norm" in name
    return listed or any(f in RULES or f in DECOMPOSITIONS or _kind(f) is not Kind.OTHER for f in forms)


class Dispatched(TorchDispatchMode):
    def __init__(self):
        super().__init__()
        self.operators = set()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.operators.add(op)
        return op(*args, **(kwargs or {}))


class Disturbed(TorchDispatchMode):
    """Each float64 result that `dtype` would have to round is off by up to an ulp of it."""

    def __init__(self, dtype):
        super().__init__()
        self.dtype = dtype

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        results = op(*args, **(kwargs or {}))
        for x in judge.tensors_in(results):
            if x.dtype == torch.float64 and not op.is_view:
                x.mul_(judge.disturbance(x, self.dtype).where(x != x.to(self.dtype), 1))
        return results


def with_gaps(x):
    """The same values in every other element, with the last two dimensions swapped in memory if the first is odd."""
    if x.ndim > 1 and len(x) % 2:
        return torch.stack([x.detach().mT] * 2, -1).contiguous()[..., 1].mT.requires_grad_(x.requires_grad)
    return torch.stack([x.detach()] * 2, -1)[..., 1].requires_grad_(x.requires_grad)


@dataclass
class Sample:
    """`fn` takes `tensors`, or float64 copies of them."""

    description: str
    fn: object
    tensors: list
    traits: list  # counted
    symbolic: bool = False  # its sizes are arguments of the kernels
    elementwise: bool = False  # a large element excuses no error in another
    mistraced: bool = False  # see exclusions.STRIDES_ON_CPU
    chained: bool = False  # see exclusions.CHAINS
    eager: dict = field(default_factory=dict)
    exact: dict = field(default_factory=dict)

    @staticmethod
    def of(call, arguments, dtype, strided):
        """For `call(*arguments)`, where the tensors may be anywhere in the arguments."""
        leaves, structure = tree_flatten(arguments)
        tensors = {i: with_gaps(x) if strided else x for i, x in enumerate(leaves) if isinstance(x, torch.Tensor)}

        def filled(values):
            given = dict(zip(tensors, values, strict=True))
            return tree_unflatten([given.get(i, leaf) for i, leaf in enumerate(leaves)], structure)

        description = str(filled(f"{str(x.dtype)[6:]}{list(x.shape)}/{list(x.stride())}" for x in tensors.values()))
        traits = [str(dtype), *["non-contiguous"] * strided]
        return Sample(description, lambda *values: call(*filled(values)), list(tensors.values()), traits)

    def operators(self):
        with contextlib.suppress(*REFUSALS), Dispatched() as mode:
            self.fn(*map(judge.copy_of, self.tensors))
        return mode.operators

    def __call__(self, *tensors):
        # A view alone launches nothing, so it is copied.
        return [x.clone() if x._is_view() else x for x in judge.tensors_in(self.fn(*tensors))]

    def run_in_eager(self):
        self.eager = judge.observe(self, self.tensors)
        self.exact = judge.observe(self, self.tensors, wide=True)

    def faults(self, ours):
        return judge.faults(ours, self.eager, self.exact, self.noise, abs if self.elementwise else judge.largest)

    def noise(self, name):
        """A few roundings, in the type that is computed in, of the largest number that goes in or comes out."""
        floats = [x for x in self.eager.values() if x.is_floating_point()]
        # In float64 eager is its own reference, so its error is not known and has to be allowed for.
        floor = 1e-12 if all(x.dtype == torch.float64 for x in floats) else 8 * torch.finfo(torch.float32).eps
        if self.elementwise:
            return floor * self.exact[name].cpu().abs().clamp(min=1)
        scale = max(
            [1.0, judge.largest(self.exact[name]), *(min(judge.largest(x.double()), 100) for x in self.tensors)]
        )
        return floor * scale + (judge.reach(self.disturbed, self.exact, name) if self.chained else 0)

    @cached_property
    def disturbed(self):
        """Trials with inputs off by an ulp of fp32, for cancellation inside a step, and with disturbed steps."""

        def nearby(x):
            return x.double() * judge.disturbance(x.double(), torch.float32) if x.is_floating_point() else x

        trials = [judge.observe(self, list(map(nearby, self.tensors)), wide=True) for _ in range(TRIALS)]
        with Disturbed(next(x.dtype for x in self.eager.values() if x.is_floating_point())):
            return trials + [judge.observe(self, self.tensors, wide=True) for _ in range(TRIALS)]


def run_samples(samples, target, search, most=None):
    """Returns what went wrong. It takes one batch at least, and stops when its time is spent."""
    failures, batch, taken = [], [], 0
    with warnings.catch_warnings(action="ignore"), torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
        for sample in samples:
            try:
                sample.run_in_eager()
            except REFUSALS:
                search.counts["refused by eager"] += 1
                continue
            batch.append(sample)
            taken += 1
            if sample.symbolic or len(batch) == BATCH or taken == most or (len(batch) >= 3 and not search.has_time):
                failures += _run_batch(batch, target, search.counts)
                batch = []
                if taken == most or not search.has_time:
                    break
        return failures + _run_batch(batch, target, search.counts)


def _together(batch):
    def fn(*tensors):
        rest, results = iter(tensors), []
        for number, sample in enumerate(batch):
            with annotate({"sample": number}):
                results.append(sample(*(next(rest) for _ in sample.tensors)))
        return results

    return fn


def _observe_batch(run, batch):
    inputs = [[judge.copy_of(x) for x in sample.tensors] for sample in batch]
    outputs = run(*judge.tensors_in(inputs))
    grads = iter(judge.gradients(judge.tensors_in(outputs), judge.tensors_in(inputs)))
    return [judge.named(out, [next(grads) for _ in own], own) for out, own in zip(outputs, inputs, strict=True)]


def _run_batch(batch, target, counts):
    if not batch:
        return []
    graphs, failures = [], []
    try:
        results = _observe_batch(judge.without_dynamo(_together(batch), target, graphs, batch[0].symbolic), batch)
    except Exception:
        if len(batch) > 1:
            half = len(batch) // 2
            failures = _run_batch(batch[:half], target, counts) + _run_batch(batch[half:], target, counts)
            return failures or ([] if any(map(_untraceable, batch)) else [f"only in a batch: {traceback.format_exc()}"])
        if _untraceable(batch[0]):
            counts["not traceable by torch"] += 1
            return []
        counts["failed"] += 1
        return [f"{batch[0].description}: {traceback.format_exc(-5)}"]
    for number, (sample, ours) in enumerate(zip(batch, results, strict=True)):
        faults = sample.faults(ours)
        if sample.mistraced and any("has strides" in fault for fault in faults):
            counts["with traced strides that are not eager's"] += 1
            ours = {name: torch.empty_like(sample.eager[name], dtype=x.dtype).copy_(x) for name, x in ours.items()}
            faults = sample.faults(ours)
        failures += [f"{sample.description}: {fault}" for fault in faults]
        counts.update(["failed"] if faults else _outcome(number, graphs))
        counts.update(f"samples: {trait}" for trait in sample.traits)
        counts["samples: with backward"] += any(name.startswith("gradient") for name in ours)
    return failures


def _untraceable(sample):
    """Whether AOTAutograd fails on it with no backend at all."""
    if not hasattr(sample, "untraceable"):
        try:
            traced = aot_function(
                _together([sample]), nop, keep_inference_input_mutations=True, dynamic=sample.symbolic
            )
            _observe_batch(traced, [sample])
            sample.untraceable = False
        except Exception:
            sample.untraceable = True
    return sample.untraceable


def _outcome(number, graphs):
    def its(node):
        return node.meta.get("custom", {}).get("sample") == number and node.target is not operator.getitem

    schedules = [graph.program.schedule for graph in graphs if graph.program]
    left = {f"left: {c.node.target}, as {c.reason}" for s in schedules for c in s.calls if its(c.node)}
    if any(its(node) for s in schedules for region in s.regions for node in region.nodes):
        return [*left, "partly fused" if left else "fused"]
    return [*left, "left to ATen" if left else "needed no work"]
