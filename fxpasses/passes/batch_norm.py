"""Batch norm spelled out, with explicit casts and as few full-size operators as possible."""

from __future__ import annotations

import math
import operator
from functools import reduce
from typing import Any

import torch
from torch.fx import Graph, Node

from fxpasses._torch import size_hint
from fxpasses.passes.aliasing import written_operands
from fxpasses.passes.batch_norm_calls import BatchNormCall, batch_norm_call
from fxpasses.passes.builder import Builder
from fxpasses.passes.dtypes import HALF_TYPES, compute_type
from fxpasses.passes.math_modes import Math, math_mode
from fxpasses.passes.operators import is_used_as_tuple
from fxpasses.passes.records import PromotionRecord, Records, Site
from fxpasses.passes.values import dtype_of

aten = torch.ops.aten


def expand_batch_norms(graph: Graph, records: Records, modes: Math, *, for_fusion: bool) -> bool:
    """Fusion takes batch norm of every type, after autograd. Otherwise only half types have anything to promote."""
    build = Builder(graph)
    modified = False
    for node in list(graph.nodes):
        call = batch_norm_call(node)
        writes = written_operands(node)
        if call is not None and _can_expand(node, call) and (for_fusion or dtype_of(call.input) in HALF_TYPES):
            build.before(node)
            expansion = _Expansion(build, call, math_mode(modes, node), differentiable=not for_fusion)
            stored, computed = dtype_of(call.input), expansion.element_type
            reduces = call.training or call.gradient is not None
            records.promotions.append(
                PromotionRecord(Site.of(node), str(node.target), stored, computed, computed if reduces else None)
            )
            expansion.replace(node)
            modified = True
        if writes:
            build.forget_casts()
    return modified


def _can_expand(node: Node, call: BatchNormCall) -> bool:
    # An empty batch has no statistics, and ATen leaves the running ones alone.
    return 0 not in map(size_hint, call.input.meta["val"].shape) and not is_used_as_tuple(node)


class _Expansion:
    """Per-channel values keep the input's rank, so that they broadcast, and are never in a half type."""

    def __init__(self, build: Builder, call: BatchNormCall, mode: str, *, differentiable: bool) -> None:
        self.build, self.call, self.differentiable = build, call, differentiable
        x = call.input.meta["val"]
        self.channel_type = compute_type(x.dtype)
        self.element_type = x.dtype if mode == "half" else self.channel_type
        self.dims = [0, *range(2, x.dim())]

    def replace(self, node: Node) -> None:
        traced = node.meta["val"]
        single = isinstance(traced, torch.Tensor)
        results = self._forward() if self.call.gradient is None else self._backward(self.call.gradient)
        readers: list[tuple[Node, Any]] = [(node, 0)] if single else [(user, user.args[1]) for user in node.users]
        for reader, index in readers:
            expected = reader.meta.get("val")
            if not reader.users:
                self.build.graph.erase_node(reader)
                continue
            position = index if single else index % len(traced)
            if self.call.functional and position >= len(traced) - 2:
                position -= len(traced)
            self.build.replace(reader, self._deliver(results.get(position), expected))
        if not single:
            self.build.graph.erase_node(node)
        self.build.drop_unused()

    def _deliver(self, result: Node | None, expected: Any) -> Node:
        build = self.build
        if not isinstance(expected, torch.Tensor):  # a gradient that was not asked for, or the index of a kernel
            return build(operator.getitem, [expected], 0)
        if result is None or size_hint(expected.numel()) == 0:  # cuDNN's workspace, or statistics in eval mode
            return build(aten.zeros.default, [0], dtype=expected.dtype, device=expected.device)
        if result.meta["val"].dim() != expected.dim():
            result = build(aten.squeeze.dims, result, self.dims)
        delivered = build.restride(build.cast(result, expected.dtype), expected)
        aliases_operand = result.target in (aten.squeeze.dims, aten.detach.default) and not self.call.training
        if delivered not in build.created or (delivered is result and aliases_operand):
            return build(aten.clone.default, delivered)
        return delivered

    def _forward(self) -> dict[int, Node | None]:
        build, call = self.build, self.call
        x = build.shared_cast(call.input, self.element_type)
        results: dict[int, Node | None] = {-2: call.running_mean, -1: call.running_var}
        if call.training:
            moments = build(aten.var_mean.correction, x, self.dims, correction=0, keepdim=True)
            var, mean = (build.cast(build(operator.getitem, moments, i), self.channel_type) for i in range(2))
            invstd = self._invstd(var)
        else:
            mean, invstd = self._running_statistics()
        y = self._elementwise(aten.mul.Tensor, self._elementwise(aten.sub.Tensor, x, mean), self._scale(invstd))
        if call.bias is not None:
            y = self._elementwise(aten.add.Tensor, y, self._per_channel(call.bias))
        results |= {0: y, 1: self._flat(mean), 2: self._flat(invstd)}
        if call.training and call.running_mean is not None:
            results[-2] = self._update(call.running_mean, self._flat(mean))
        if call.training and call.running_var is not None:
            results[-1] = self._update(call.running_var, self._unbiased(self._flat(var)))
        return results

    def _backward(self, gradient: Node) -> dict[int, Node | None]:
        build, call = self.build, self.call
        if call.training:
            mean, invstd = self._per_channel(call.saved_mean), self._per_channel(call.saved_invstd)
        else:
            mean, invstd = self._running_statistics()
        g = build.shared_cast(gradient, self.element_type)
        centred = self._elementwise(aten.sub.Tensor, build.shared_cast(call.input, self.element_type), mean)
        s1, s2 = (
            build.cast(build(aten.sum.dim_IntList, term, self.dims, True), self.channel_type)
            for term in (g, build(aten.mul.Tensor, g, centred))
        )
        weight_gradient = build(aten.mul.Tensor, s2, invstd)
        if call.training:
            count = self._count()
            k1 = build(aten.div.Tensor, s1, count)
            k2 = build(aten.div.Tensor, build(aten.mul.Tensor, weight_gradient, invstd), count)
            g = self._elementwise(aten.sub.Tensor, g, k1)
            g = build(aten.sub.Tensor, g, self._elementwise(aten.mul.Tensor, centred, k2))
        return {0: self._elementwise(aten.mul.Tensor, g, self._scale(invstd)), 1: weight_gradient, 2: s1}

    def _elementwise(self, op: Any, full: Node, per_channel: Node) -> Node:
        return self.build(op, full, self.build.cast(per_channel, self.element_type))

    def _per_channel(self, vector: Any) -> Node:
        shape = [1, -1] + [1] * (len(self.dims) - 1)
        return self.build(aten.view.default, self.build.shared_cast(vector, self.channel_type), shape)

    def _flat(self, per_channel: Node) -> Node:
        """Statistics leave batch norm without a gradient, or the running ones would join the autograd graph."""
        detached = self.build(aten.detach.default, per_channel) if self.differentiable else per_channel
        return self.build(aten.squeeze.dims, detached, self.dims)

    def _running_statistics(self) -> tuple[Node, Node]:
        return self._per_channel(self.call.running_mean), self._invstd(self._per_channel(self.call.running_var))

    def _invstd(self, var: Node) -> Node:
        return self.build(aten.rsqrt.default, self.build(aten.add.Tensor, var, self.call.eps))

    def _scale(self, invstd: Node) -> Node:
        weight = self.call.weight
        return invstd if weight is None else self.build(aten.mul.Tensor, invstd, self._per_channel(weight))

    def _count(self) -> Node | int:
        return reduce(self.build.product, [self.build.size(self.call.input, dim) for dim in self.dims])

    def _unbiased(self, var: Node) -> Node:
        build, count = self.build, self._count()
        if isinstance(count, int):
            return build(aten.mul.Tensor, var, count / (count - 1) if count > 1 else math.nan)
        return build(aten.div.Tensor, build(aten.mul.Tensor, var, count), build(operator.sub, count, 1))

    def _update(self, running: Node, batch: Node) -> Node:
        build, momentum = self.build, self.call.momentum
        rest = build(operator.sub, 1, momentum) if isinstance(momentum, Node) else 1 - momentum
        old = build.shared_cast(running, self.channel_type)
        new = build(aten.add.Tensor, build(aten.mul.Tensor, old, rest), build(aten.mul.Tensor, batch, momentum))
        # An exported graph can meet an empty batch at run time; torch.compile would trace again.
        if self.differentiable and isinstance(count := self._count(), Node):
            elements = build(aten.scalar_tensor.default, count, dtype=torch.int64, device=old.meta["val"].device)
            new = build(aten.where.self, build(aten.gt.Scalar, elements, 0), new, old)
        new = build.cast(new, dtype_of(running))
        if not self.call.functional:
            build.node(aten.copy_.default, (running, new), {}, running.meta["val"])
        return new
