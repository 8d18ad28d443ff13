"""Which calls can run in a generated kernel, and why the others cannot."""

from __future__ import annotations

from collections.abc import Container
from typing import Any

import torch
from torch.fx import Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols

import fxpasses.fusion.rules  # noqa: F401
from fxpasses.fusion.lowering import RULES, Kind, arguments, call_of
from fxpasses.passes.operators import is_used_as_tuple
from fxpasses.passes.values import listed

DTYPES = frozenset(
    {torch.bool, torch.uint8, torch.int8, torch.int16, torch.int32, torch.int64}
    | {torch.float16, torch.bfloat16, torch.float32, torch.float64}
    | {torch.float8_e4m3fn, torch.float8_e5m2, torch.float8_e8m0fnu}
)
NUMBERS = (torch.SymInt, torch.SymFloat, torch.SymBool, int, float)


def is_fusible(node: Node, device_type: str = "cuda") -> bool:
    return node.op == "call_function" and why_not_fused(node, device_type) is None


def why_not_fused(node: Node, device_type: str, fusible: Container[Node] = ()) -> str | None:
    """The results of nodes known to be `fusible` are not checked again."""
    call = call_of(node)
    rule = RULES.get(call.target)
    if rule is None:
        return "no kernel is generated for this operator"
    sources = [source for source in call.all_input_nodes if source not in fusible]
    if any("val" not in n.meta for n in (call, *sources)):
        return "it has no shape metadata"
    if is_used_as_tuple(call):
        return "its results are used as a tuple"
    for result in listed(call.meta["val"]):
        if reason := _unsuitable(result) or (result.device.type != device_type and f"it runs on {result.device.type}"):
            return reason
    for source in sources:
        if reason := _unsuitable(x := source.meta["val"]):
            return reason
        # A 0-dim CPU operand of an elementwise operator is passed by value.
        if isinstance(x, torch.Tensor) and x.device.type != device_type and (x.ndim or rule.kind is not Kind.ELEMENT):
            return f"an operand is on {x.device.type}"
    if complex in map(type, call.args):
        return "it takes a complex number"
    return rule.refuse(call, *arguments(call)) if rule.refuse else None


def _unsuitable(x: Any) -> str | None:
    if isinstance(x, torch.Tensor):
        if x.layout != torch.strided or x.is_neg():
            return "a tensor is not a plain strided one"
        if x.dtype not in DTYPES:
            return f"it handles {x.dtype}"
        if type(count := x.numel()) is int and count:
            return None
        if any(isinstance(n, int) and n == 0 for n in x.shape):
            return "a tensor is empty"
    elif not isinstance(x, NUMBERS):
        return f"it handles a {type(x).__name__}"
    return "a size depends on data" if free_unbacked_symbols(x) else None
