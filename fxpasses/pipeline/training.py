"""Joins a compiled forward and backward to autograd, for graphs that need nothing of AOTAutograd's run-time wrappers.

Those handle every input and saved tensor in Python on each call, which shows in a step that is bound by the host.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

from fxpasses._torch import (
    PlainCall,
    bare_apply,
    increment_version,
    is_plain_autograd,
    keeps_graph,
    marked_dynamic,
    no_autocast,
    no_view_tracking,
    plain_tangent,
    storage_key,
)
from fxpasses.passes.values import is_dense
from fxpasses.pipeline.backward import Backward
from fxpasses.pipeline.calls import Boxed, is_tangent
from fxpasses.rewrites.nodes import value


def is_joinable(call: PlainCall, forward: GraphModule, backward: GraphModule) -> bool:
    """Whether only tensors come out, and only they and sizes go in and from one graph to the other."""
    inputs = [node for gm in (forward, backward) for node in gm.graph.find_nodes(op="placeholder")]
    values = [value(node) if isinstance(node, Node) else node for node in (*_results(forward), *inputs)]
    visible = len(call.differentiable)
    return (
        all(isinstance(x, Tensor) for x in values[:visible])
        and all(isinstance(x, torch.SymInt) or (isinstance(x, Tensor) and x.layout is torch.strided) for x in values)
        and not free_unbacked_symbols(values)
        and all(is_dense(value(node)) for node in inputs if is_tangent(node))
    )


def _results(gm: GraphModule) -> Any:
    return gm.graph.output_node().args[0]


class Training:
    """`general` is AOTAutograd's own callable. It serves calls under saved-tensor hooks or function transforms."""

    def __init__(
        self, call: PlainCall, forward: GraphModule, run_forward: Boxed, backward: Backward, general: Callable[..., Any]
    ) -> None:
        self.call, self.run_forward, self.prepare_backward, self.general = call, run_forward, backward.prepare, general
        self.backward = torch.compiler.disable(self._backward)  # it may run inside a function that Dynamo is in

        self.visible = visible = len(call.differentiable)
        self.constant = [i for i, differentiable in enumerate(call.differentiable) if not differentiable]
        self.live = [i for i in range(visible) if i not in self.constant]
        self.leaves = [i for i, gradient in enumerate(_results(backward.graph)) if gradient is not None]
        self.dynamic_dims = [(self.live[tangent], dim) for tangent, dim in backward.dynamic_dims]

        # Forward returns the saved sizes after the saved tensors, and backward takes them first.
        storages = [storage_key(value(node)) for node in _results(forward) if isinstance(value(node), Tensor)]
        self.tensors, sizes = len(storages), len(_results(forward)) - len(storages)
        # Only what the caller can reach needs autograd's check for edits. That includes a result which views it.
        inputs = [x for x in map(value, forward.graph.find_nodes(op="placeholder")) if isinstance(x, Tensor)]
        exposed = {*storages[:visible], *map(storage_key, inputs)}
        self.exposed = [i for i, storage in enumerate(storages[visible:], sizes) if storage in exposed]
        self.watched = [i for i, storage in enumerate(storages[:visible]) if storage in storages[visible:]]

    def __call__(self, *args: Any) -> Sequence[Tensor]:
        if not is_plain_autograd():
            return self.general(*args)
        increment_version([args[i] for i in self.call.mutated])
        return marked_dynamic(_apply(self, [*args], *[args[i] for i in self.leaves]), self.call)

    def forward(self, ctx: Any, args: list[Any]) -> tuple[Tensor, ...]:
        with no_autocast(), no_view_tracking():
            results = self.run_forward(args)
        ctx.training, ctx.private = self, [*results[self.tensors :], *results[self.visible : self.tensors]]
        ctx.sizes = [results[i].size(dim) for i, dim in self.dynamic_dims]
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
        variant = self.prepare_backward([plain_tangent(gradients[i]) for i in self.live], ctx.sizes, args)
        run = functools.partial(self._gradients, variant, args)
        return _Final.apply(run, *args) if torch.is_grad_enabled() else run()

    def _gradients(self, run: Boxed, args: list[Any]) -> tuple[Tensor, ...]:
        with no_autocast(), no_view_tracking():
            results = run(args)
        return tuple([results[i] for i in self.leaves])


class _Compiled(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, training: Training, args: list[Any], *leaves: Tensor) -> tuple[Tensor, ...]:
        return training.forward(ctx, args)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor | None) -> tuple[Tensor | None, ...]:
        return None, None, *ctx.training.backward(ctx, gradients)


class _Final(torch.autograd.Function):
    """Gradients that raise if they are differentiated."""

    @staticmethod
    def forward(ctx: Any, run: Callable[[], tuple[Tensor, ...]], *sources: Any) -> tuple[Tensor, ...]:
        return run()

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> None:
        raise RuntimeError("a graph compiled by fxpasses does not support double backward; run that part in eager")


_apply = bare_apply(_Compiled)
