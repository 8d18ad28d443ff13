"""Spells out the types that half operators compute and accumulate in: widen, compute, narrow."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Graph, Node

from fxpasses.passes.aliasing import written_operands
from fxpasses.passes.builder import Builder
from fxpasses.passes.dtypes import HALF_TYPES, compute_type, holds, round_scalar
from fxpasses.passes.math_modes import Math, math_mode
from fxpasses.passes.operators import (
    ROUND_SCALARS,
    THRESHOLDS,
    Kind,
    is_used_as_tuple,
    kind_of,
    named_arguments,
    operator_name,
)
from fxpasses.passes.origins import Origin
from fxpasses.passes.records import PromotionRecord, Records, Site
from fxpasses.passes.values import dtype_of, listed, same_layout, tensor_of

aten = torch.ops.aten
_COMPUTING = (Kind.POINTWISE, Kind.REDUCTION, Kind.SELECT)
_SCALAR_NAMES = ("other", "self")
_MASK_NAMES = ("condition", "mask")


def promote_half_operators(
    graph: Graph, records: Records, modes: Math, promotable: Callable[[Node], bool] = lambda node: True
) -> bool:
    build = Builder(graph)
    modified = False
    for node in list(graph.nodes):
        if written_operands(node):
            build.forget_casts()
        elif kind_of(node) in _COMPUTING and _touches_half(node) and promotable(node):
            modified |= _Promotion(build, node, math_mode(modes, node)).apply(records)
    return modified


def _touches_half(node: Node) -> bool:
    values = listed(node.meta.get("val")) + [operand.meta.get("val") for operand in node.all_input_nodes]
    tensors = [value for value in values if isinstance(value, torch.Tensor)]
    if {tensor.dtype for tensor in tensors}.isdisjoint(HALF_TYPES) or not isinstance(values[0], torch.Tensor):
        return False
    if any(tensor.layout != torch.strided or tensor.is_nested or tensor.is_complex() for tensor in tensors):
        return False
    return not is_used_as_tuple(node)


class _Promotion:
    def __init__(self, build: Builder, node: Node, mode: str) -> None:
        self.build, self.node = build, node
        self.kind, self.name = kind_of(node), operator_name(node.target)
        self.arguments = named_arguments(node)
        self.operands = {
            name: value
            for name, value in self.arguments.items()
            if tensor_of(value) is not None and name not in _MASK_NAMES
        }
        self.stored = self._common_type()
        promotes = {Kind.POINTWISE: mode == "fp32", Kind.REDUCTION: mode != "half", Kind.SELECT: False}[self.kind]
        self.computed = compute_type(self.stored) if promotes else self.stored
        self.origin: Origin = "promotion" if self.arguments.get("dtype") is None else "user"

    def _common_type(self) -> torch.dtype:
        """The type that eager converts the operands to."""
        result = listed(self.node.meta["val"])[0]
        if result.is_floating_point() or self.arguments.get("dtype") is not None:
            return result.dtype
        tensors = [operand.meta["val"] for operand in self.operands.values()]
        floats = [tensor for tensor in tensors if tensor.is_floating_point()]
        # Among floating operands, those with no dimensions count only if all have none.
        dtypes = {tensor.dtype for tensor in [tensor for tensor in floats if tensor.dim()] or floats}
        return torch.promote_types(*dtypes) if len(dtypes) > 1 else dtypes.pop()

    def apply(self, records: Records) -> bool:
        node, build = self.node, self.build
        if not self._has_implicit_types() or not self._keeps_its_meaning():
            return False
        build.before(node)
        changes = {name: self._operand(value) for name, value in self.operands.items()}
        target = self._keep_meaning(changes)
        names = list(self.arguments)
        args = tuple(changes.get(name, value) for name, value in zip(names, node.args, strict=False))
        kwargs = dict(node.kwargs) | {name: changes[name] for name in names[len(args) :] if name in changes}
        if self.stored.is_floating_point:
            kwargs.pop("dtype", None)
        promoted = build.node(target, args, kwargs, self._value(target, args, kwargs))

        stored = next(
            (d for d in (self.stored, *map(dtype_of, self.operands.values())) if d in HALF_TYPES), self.stored
        )
        accumulated = self.computed if self.kind is Kind.REDUCTION else None
        records.promotions.append(PromotionRecord(Site.of(node), str(node.target), stored, self.computed, accumulated))
        if isinstance(node.meta["val"], torch.Tensor):
            self._deliver(promoted, node)
        else:
            for reader in list(node.users):
                self._deliver(build(operator.getitem, promoted, reader.args[1]), reader)
            build.graph.erase_node(node)
        return True

    def _has_implicit_types(self) -> bool:
        tensors = [operand.meta["val"] for operand in self.operands.values()]
        if self.computed in HALF_TYPES:
            tensors = [tensor for tensor in tensors if not self._is_number(tensor)]
        return any(tensor.dtype != self.computed for tensor in tensors) or (
            bool(tensors) and self.computed != self.stored
        )

    def _is_number(self, tensor: torch.Tensor) -> bool:
        """Arithmetic takes a 0-dim CPU tensor as it takes a Python number: unrounded."""
        arithmetic = self.kind is Kind.POINTWISE and self.name not in ROUND_SCALARS
        return arithmetic and tensor.dim() == 0 and tensor.device.type == "cpu"

    def _keeps_its_meaning(self) -> bool:
        if self.name.startswith("logical_") and len({dtype_of(n) for n in self.operands.values()}) > 1:
            return False  # each operand is tested in its own type
        scalars = [v for v in self.arguments.values() if tensor_of(v) is None and isinstance(v, (int, float, Node))]
        if self.name in THRESHOLDS:
            return all(not isinstance(v, Node) and round_scalar(v, self.stored) == v for v in scalars)
        return True

    def _operand(self, operand: Node) -> Node:
        """Eager converts to the common type first, which rounds an integer or a 0-dim fp32 tensor to half."""
        value = operand.meta["val"]
        unrounded = self._is_number(value)
        if unrounded and self.computed in HALF_TYPES:
            return operand
        if not unrounded and not holds(self.stored, value.dtype):
            operand = self.build.shared_cast(operand, self.stored, self.origin)
        # With dtype=float32 it is the user who widens.
        return self.build.shared_cast(
            operand, self.computed, self.origin if self.computed == self.stored else "promotion"
        )

    def _keep_meaning(self, changes: dict[str, Any]) -> Any:
        """Adjust the arguments that refer to the narrow type. Returns the operator to call."""
        target: Any = self.node.target
        if self.name == "nan_to_num":
            limits = {"posinf": torch.finfo(self.stored).max, "neginf": torch.finfo(self.stored).min}
            changes |= {name: limit for name, limit in limits.items() if self.arguments[name] is None}
        if self.arguments.get("half_to_float"):
            changes["half_to_float"] = False
        if self.arguments.get("dtype") is not None and self.stored.is_floating_point:
            changes["dtype"] = None
        if self.name not in ROUND_SCALARS or self.stored not in HALF_TYPES:
            return target
        for name in _SCALAR_NAMES:
            scalar = self.arguments[name]
            if isinstance(scalar, (int, float)):
                changes[name] = round_scalar(scalar, self.stored)
            elif name not in self.operands:  # known only at run time
                device = listed(self.node.meta["val"])[0].device
                rounded = self.build(aten.scalar_tensor.default, scalar, dtype=self.stored, device=device)
                changes[name] = self.build.cast(rounded, self.computed)
                target = target.overloadpacket.Tensor
        return target

    def _value(self, target: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        traced = self.node.meta["val"]
        wide = [tensor_of(value) for value in args]
        unmoved = all(
            new is None or old is None or same_layout(old, new)
            for old, new in zip(map(tensor_of, self.node.args), wide, strict=True)
        )
        # Widening packs an expanded or sliced operand, and only that can change the result's strides.
        if unmoved and isinstance(traced, torch.Tensor):
            return self.build.inference.like(traced, self.computed if traced.is_floating_point() else None)
        return self.build.inference.result(target, args, kwargs)

    def _deliver(self, result: Node, old: Node) -> None:
        expected = old.meta["val"]
        # The cast takes over the old value where it can, and the views of that value then stay as they are.
        kept = expected if same_layout(result.meta["val"], expected) else None
        narrowed = self.build.cast(result, expected.dtype, self.origin, kept)
        self.build.replace(old, self.build.restride(narrowed, expected))
