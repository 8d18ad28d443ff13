"""Makes `meta["val"]` true before a pass relies on it."""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg

from fxpasses._torch import OpOverload, has_autocast_rule, size_hint
from fxpasses.errors import GraphError, first_line
from fxpasses.passes.batch_norm_calls import batch_norm_call, eager_results
from fxpasses.passes.builder import Builder
from fxpasses.passes.dtypes import HALF_TYPES, compute_type
from fxpasses.passes.operators import Kind, kind_of
from fxpasses.passes.values import dtype_of, same_layout, signature, tensor_of

_UNREPEATABLE = (torch.Tag.dynamic_output_shape, torch.Tag.data_dependent_output)


def correct_metadata(graph: Graph, *, distrust: bool = False) -> bool:
    """Correct what fake tensors get wrong, fill in missing values, and carry the changes downstream.

    With `distrust`, infer every value again, for graphs that others have edited. Returns whether it added nodes.
    """
    build = Builder(graph)
    size = len(graph.nodes)
    traced: dict[Node, Any] = {}  # the old values of the nodes that changed
    for node in list(graph.nodes):
        if node.op == "get_attr" and "val" not in node.meta:
            constant = operator.attrgetter(node.target)(graph.owning_module)
            if isinstance(constant, torch.Tensor):
                node.meta["val"] = build.inference.like(constant)
        if node.op != "call_function":
            continue
        old = value = node.meta.get("val")
        changed = [operand for operand in node.all_input_nodes if operand in traced] if traced else []
        if old is None:
            value = _infer(build, node) if _has_result(node) else None
        elif changed and not (_is_repeatable(node) and _accepts_new_operands(build, node)):
            _restore_operands(build, node, changed, traced)
        elif changed or (distrust and _is_repeatable(node) and not has_autocast_rule(node.target)):
            value = _infer(build, node)
            retyped = any(tensor_of(n) is None or dtype_of(n) != getattr(traced[n], "dtype", None) for n in changed)
            if not retyped and has_autocast_rule(node.target) and isinstance(value, torch.Tensor):
                value = build.inference.like(value, old.dtype)  # inference runs outside the graph's autocast regions
        if (call := batch_norm_call(node)) is not None:
            value = eager_results(call, value, build.inference)
        elif kind_of(node) is Kind.POINTWISE and has_expanded_half(map(tensor_of, node.all_input_nodes)):
            value = _with_eager_strides(build, node, value)
        if value is not old and (old is None or signature(value) != signature(old)):
            node.meta["val"] = value
            node.meta.pop("tensor_meta", None)
            if old is not None:
                traced[node] = old
    return len(graph.nodes) != size


def has_expanded_half(operands: Iterable[Any]) -> bool:
    """Whether fake tensors may give a pointwise operator on these the wrong strides."""
    tensors = [operand for operand in operands if isinstance(operand, torch.Tensor) and operand.dim()]
    if len(tensors) < 2 or tensors[0].dtype not in HALF_TYPES or any(t.dtype != tensors[0].dtype for t in tensors):
        return False
    return any(size_hint(stride) == 0 for tensor in tensors for stride in tensor.stride())


def _with_eager_strides(build: Builder, node: Node, traced: Any) -> Any:
    """Fake tensors widen half operands first. That packs an expanded one, which then decides the result's layout."""

    def in_fp32(operand: Node) -> Any:
        value = tensor_of(operand)
        return operand if value is None else build.inference.like(value, compute_type(value.dtype))

    result = build.inference.result(node.target, *map_arg((node.args, node.kwargs), in_fp32))
    return traced if same_layout(result, traced) else build.inference.like(result, traced.dtype)


def _has_result(node: Node) -> bool:
    if isinstance(node.target, OpOverload):
        return bool(node.target._schema.returns)
    return node.target is operator.getitem and node.all_input_nodes[0].meta.get("val") is not None


def _is_repeatable(node: Node) -> bool:
    if isinstance(node.target, OpOverload):
        return not any(tag in node.target.tags for tag in _UNREPEATABLE) and "unbacked_bindings" not in node.meta
    return node.target is operator.getitem


def _accepts_new_operands(build: Builder, node: Node) -> bool:
    """A reshape that was traced as a view may need a copy, given the strides that eager really produces."""
    if kind_of(node) is Kind.VIEW:
        try:
            build.inference.result(node.target, node.args, node.kwargs)
        except (RuntimeError, ValueError):
            return False
    return True


def _restore_operands(build: Builder, node: Node, changed: list[Node], traced: dict[Node, Any]) -> None:
    build.before(node)
    for operand in changed:
        if isinstance(old := traced[operand], torch.Tensor):
            node.replace_input_with(operand, build.restride(build.cast(operand, old.dtype), old))


def _infer(build: Builder, node: Node) -> Any:
    try:
        return build.inference.result(node.target, node.args, node.kwargs)
    except (RuntimeError, TypeError, ValueError) as error:
        cause = first_line(error)
        raise GraphError(f"cannot infer the type of node {node.name!r} ({cause}); trace the graph again") from error
