"""Joins a compiled forward and backward to autograd, for graphs that need nothing of AOTAutograd's run-time wrappers.

Those handle every input and saved tensor in Python on each call, which shows in a step that is bound by the host.
They also copy a gradient that is absent, expanded or permuted into the traced layout; here backward is compiled for it.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxpasses._torch import (
    PlainCall,
    bare_apply,
    empty_fake,
    increment_version,
    is_plain_autograd,
    keeps_graph,
    no_autocast,
    no_view_tracking,
    plain_tangent,
    storage_key,
)
from fxpasses.cuda.program import restrided
from fxpasses.passes import copy_module
from fxpasses.passes.builder import Builder
from fxpasses.passes.values import is_dense
from fxpasses.pipeline.calls import Boxed, is_tangent
from fxpasses.rewrites.nodes import aten, value

MAX_VARIANTS = 8  # past these, gradients are copied into the traced layout

Strides = tuple[int, ...] | None  # of a tangent; None if it is absent


def is_static(forward: GraphModule, backward: GraphModule) -> bool:
    """Whether only tensors of fixed sizes pass in and out, and from one graph to the other."""
    inputs = [node for gm in (forward, backward) for node in gm.graph.find_nodes(op="placeholder")]
    values = [value(node) if isinstance(node, Node) else node for node in (*inputs, *_results(forward))]
    return (
        all(isinstance(x, Tensor) and x.layout is torch.strided for x in values)
        and all(type(n) is int for x in values for n in (*x.shape, *x.stride()))
        and all(is_dense(value(node)) for node in inputs if is_tangent(node))
    )


def _results(gm: GraphModule) -> Any:
    return gm.graph.output_node().args[0]


class Training:
    """`general` is AOTAutograd's own callable. It serves calls under saved-tensor hooks or function transforms."""

    def __init__(
        self,
        call: PlainCall,
        forward: GraphModule,
        run_forward: Boxed,
        backward: GraphModule,
        compile_backward: Callable[[GraphModule], Boxed],
        general: Callable[..., Any],
    ) -> None:
        self.call, self.run_forward, self.general = call, run_forward, general
        self.graph, self.compile_backward = backward, compile_backward
        self.variants: dict[tuple[Strides, ...], Boxed] = {}
        self.backward = torch.compiler.disable(self._backward)  # it may run inside a function that Dynamo is in

        self.visible = visible = len(call.differentiable)
        self.constant = [i for i, differentiable in enumerate(call.differentiable) if not differentiable]
        self.live = [i for i in range(visible) if i not in self.constant]
        self.leaves = [i for i, gradient in enumerate(_results(backward)) if gradient is not None]
        self.strides = [
            value(node).stride() for node in backward.graph.find_nodes(op="placeholder") if is_tangent(node)
        ]

        # Only what the caller can reach needs autograd's check for edits. That includes a result which views it.
        storages = [storage_key(value(node)) for node in _results(forward)]
        exposed = {*storages[:visible], *(storage_key(value(x)) for x in forward.graph.find_nodes(op="placeholder"))}
        self.exposed = [i for i, storage in enumerate(storages[visible:]) if storage in exposed]
        self.watched = [i for i, storage in enumerate(storages[:visible]) if storage in storages[visible:]]

    def __call__(self, *args: Tensor) -> Sequence[Tensor]:
        if not is_plain_autograd():
            return self.general(*args)
        increment_version([args[i] for i in self.call.mutated])
        return _apply(self, [*args], *[args[i] for i in self.leaves])

    def forward(self, ctx: Any, args: list[Tensor]) -> tuple[Tensor, ...]:
        with no_autocast(), no_view_tracking():
            results = self.run_forward(args)
        ctx.training, ctx.private = self, list(results[self.visible :])
        ctx.save_for_backward(*[ctx.private[i] for i in self.exposed], *[results[i] for i in self.watched])
        for i in self.exposed:
            ctx.private[i] = None
        ctx.mark_non_differentiable(*[results[i] for i in self.constant])
        ctx.set_materialize_grads(False)
        return tuple(results[: self.visible])

    def _backward(self, ctx: Any, gradients: Sequence[Tensor | None]) -> Sequence[Tensor]:
        args = list(ctx.private)
        for i, tensor in zip(self.exposed, ctx.saved_tensors, strict=False):
            args[i] = tensor
        if not keeps_graph():  # so that each tensor is freed after its last use
            ctx.private.clear()
            ctx.maybe_clear_saved_tensors()
        tangents = [plain_tangent(gradients[i]) for i in self.live]
        layouts = tuple([None if tangent is None else tangent.stride() for tangent in tangents])
        if layouts not in self.variants and len(self.variants) >= MAX_VARIANTS:
            tangents = [t if t is None else restrided(t, s) for t, s in zip(tangents, self.strides, strict=True)]
            layouts = tuple([None if t is None else s for t, s in zip(tangents, self.strides, strict=True)])
        if layouts not in self.variants:
            self.variants[layouts] = self.compile_backward(_specialised(self.graph, layouts))
        args += [_unexpanded(tangent) for tangent in tangents if tangent is not None]
        run = functools.partial(self._gradients, self.variants[layouts], args)
        return _Final.apply(run, *args) if torch.is_grad_enabled() else run()

    def _gradients(self, run: Boxed, args: list[Tensor]) -> tuple[Tensor, ...]:
        with no_autocast(), no_view_tracking():
            results = run(args)
        return tuple([results[i] for i in self.leaves])


def _unexpanded(tensor: Tensor) -> Tensor:
    strides = tensor.stride()
    return tensor if all(strides) else tensor[tuple(slice(None if stride else 1) for stride in strides)]


def _specialised(backward: GraphModule, layouts: Sequence[Strides]) -> GraphModule:
    """A copy that brings the tangents into the traced layout itself, so that this fuses into their readers."""
    gm = copy_module(backward)
    build, inputs = Builder(gm.graph), gm.graph.find_nodes(op="placeholder")
    build.before(next(node for node in gm.graph.nodes if node.op != "placeholder"))
    for node, strides in zip(filter(is_tangent, inputs), layouts, strict=True):
        traced, readers = value(node), list(node.users)
        if strides is None:
            source = build(aten.zeros.default, [], dtype=traced.dtype, device=traced.device)
        elif strides != traced.stride():
            shape = [n if stride else min(n, 1) for n, stride in zip(traced.shape, strides, strict=True)]
            source, node.meta["val"] = node, empty_fake(traced.fake_mode, shape, strides, traced.dtype, traced.device)
        else:
            continue
        whole = build.restride(build(aten.expand.default, source, list(traced.shape)), traced)
        for reader in readers:
            reader.replace_input_with(node, whole)
        if strides is None:
            gm.graph.erase_node(node)
    gm.recompile()
    return gm


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, training: Training, args: list[Tensor], *leaves: Tensor) -> tuple[Tensor, ...]:
        return training.forward(ctx, args)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.training.backward(ctx, gradients)


class _Final(torch.autograd.Function):
    """Gradients that raise if they are differentiated."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], tuple[Tensor, ...]], *sources: Tensor) -> tuple[Tensor, ...]:
        return run()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("a graph compiled by fxpasses does not support double backward; run that part in eager")


_apply = bare_apply(_Compiled)
