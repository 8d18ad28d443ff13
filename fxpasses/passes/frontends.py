"""Brings a graph from any front end to ATen operators with metadata, or says what is missing."""

from __future__ import annotations

import copy
import operator
from collections.abc import Sequence
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxpasses._torch import HigherOrderOperator, OpOverload
from fxpasses.errors import GraphError
from fxpasses.passes.origins import call_name, graph_modules
from fxpasses.passes.records import copy_records
from fxpasses.passes.retracing import EXPORT_GUARDS, retrace

_MODE_SWITCHES = ("wrap_with_autocast", "wrap_with_set_grad_enabled", "_enter_autocast")


def check_graph_module(gm: object) -> None:
    if isinstance(gm, GraphModule):
        return
    if isinstance(gm, torch.export.ExportedProgram):
        fix = "pass its .module()"
    elif isinstance(gm, torch.fx.Graph):
        fix = "wrap it in a GraphModule"
    else:
        fix = "trace it first, with torch.export, make_fx or torch.fx.symbolic_trace"
    raise GraphError(f"expected a torch.fx.GraphModule, got {type(gm).__name__}; {fix}")


def copy_module(gm: GraphModule) -> GraphModule:
    """A module with graphs of its own and the same parameters and buffers."""
    new = GraphModule(gm, copy.deepcopy(gm.graph))
    new.meta = copy_records(gm.meta)
    for node in new.graph.find_nodes(op="get_attr"):
        if isinstance(body := operator.attrgetter(node.target)(gm), GraphModule):
            new.set_submodule(node.target, copy_module(body))
    return new


def to_aten(gm: GraphModule, example_inputs: Sequence[Any] | None = None, *, inline_modes: bool = False) -> GraphModule:
    """`gm` itself if it is ATen with metadata, and otherwise a new module that is.

    With `inline_modes`, autocast and no_grad regions become explicit casts and detaches.
    """
    check_graph_module(gm)
    given = None if example_inputs is None else _per_placeholder(gm, example_inputs)
    placeholders = gm.graph.find_nodes(op="placeholder")
    traced = [node.meta.get("val", node.meta.get("example_value")) for node in placeholders]
    for node, old, new in zip(placeholders, traced, given or (), strict=False):
        _check_fit(node, old, new)
    nodes = [node for module in graph_modules(gm) for node in module.graph.nodes]
    switches = inline_modes and any(n.op == "call_function" and call_name(n.target) in _MODE_SWITCHES for n in nodes)
    if not switches and all(map(_is_aten, nodes)):
        return gm
    inputs = [
        old if old is not None else given[i] if given is not None else _from_shape_prop(gm, placeholders[i])
        for i, old in enumerate(traced)
    ]
    return retrace(copy_module(gm), inputs)


def _is_aten(node: Node) -> bool:
    if node.op == "placeholder":
        return "val" in node.meta or not node.users
    if node.op != "call_function":
        return not node.op.startswith("call") or node.target == EXPORT_GUARDS
    if isinstance(node.target, OpOverload):
        return True
    if isinstance(node.target, HigherOrderOperator):
        return "val" in node.meta or not node.users
    if node.target in (operator.getitem, getattr):
        return not _gives_tensor(node.args[0])
    if call_name(node.target) == "_set_grad_enabled":  # a cast shared across it would gain or lose a gradient
        return False
    # What is left must be arithmetic on sizes, or a switch of autocast.
    known = "val" in node.meta or not node.users or call_name(node.target) in _MODE_SWITCHES
    return known and not any(map(_gives_tensor, (node, *node.all_input_nodes)))


def _gives_tensor(node: Any) -> bool:
    return not isinstance(node, Node) or node.op == "get_attr" or isinstance(node.meta.get("val"), torch.Tensor)


def _per_placeholder(gm: GraphModule, example_inputs: Sequence[Any]) -> list[Any]:
    if not isinstance(example_inputs, (list, tuple)):
        kind = type(example_inputs).__name__
        raise GraphError(f"example_inputs is a {kind}; pass a tuple with one item for each argument, such as (x,)")
    remaining = list(gm.graph.process_inputs(*example_inputs))
    count, placeholders = len(remaining), gm.graph.find_nodes(op="placeholder")
    values: list[Any] = []
    for node in placeholders:
        if node.target.startswith("**"):
            values.append({})
        elif node.target.startswith("*"):
            values.append(tuple(remaining))
            remaining = []
        elif remaining or node.args:
            values.append(remaining.pop(0) if remaining else node.args[0])
    if remaining or len(values) != len(placeholders):
        raise GraphError(
            f"the graph takes {len(placeholders)} inputs but got {count} examples; pass one for each input"
        )
    return values


def _check_fit(node: Node, traced: Any, given: Any) -> None:
    if not isinstance(traced, torch.Tensor):
        return
    if (
        isinstance(given, torch.Tensor)
        and (given.dtype, given.device.type, given.dim()) == (traced.dtype, traced.device.type, traced.dim())
        and all(a == b for a, b in zip(traced.shape, given.shape, strict=True) if type(a) is type(b) is int)
    ):
        return
    raise GraphError(
        f"input {node.name!r} was traced as {_describe(traced)} but its example is {_describe(given)}; "
        "pass matching inputs, or trace again"
    )


def _describe(value: Any) -> str:
    if isinstance(value, torch.Tensor):
        return f"{value.dtype} {list(value.shape)} on {value.device.type}"
    return f"of type {type(value).__name__}"


def _from_shape_prop(gm: GraphModule, node: Node) -> Any:
    """ShapeProp records no device, so the module's own is assumed."""
    meta = node.meta.get("tensor_meta")
    if hasattr(meta, "stride"):
        device = next((tensor.device for tensor in (*gm.parameters(), *gm.buffers())), "cpu")
        example = torch.empty_strided(meta.shape, meta.stride, dtype=meta.dtype, device=device)  # type: ignore[union-attr]
        return example.requires_grad_(meta.requires_grad)  # type: ignore[union-attr]
    if not node.users or node.args:
        return node.args[0] if node.args else None
    raise GraphError(f"input {node.name!r} has no metadata, so its type is unknown; pass example_inputs")
