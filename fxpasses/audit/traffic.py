"""The bytes that a region's operators would move if each were a kernel of its own, as in eager."""

from __future__ import annotations

import math
from collections.abc import Hashable, Iterable

from torch.fx import Node

from fxpasses._torch import size_hint
from fxpasses.audit.rows import operator_label
from fxpasses.fusion import Schedule
from fxpasses.fusion.lowering import call_of
from fxpasses.passes.origins import origin_of
from fxpasses.passes.records import Site
from fxpasses.rewrites.nodes import is_view, is_widening, readers, tensors

_GATHERS = ("embedding", "gather", "index", "index_select")


def model_operator(node: Node) -> Hashable:
    """Equal for the nodes that decomposition and promotion made out of one operator of the model."""
    meta = call_of(node).meta
    calls = tuple(source.name for source in meta.get("from_node") or ())
    return str(meta.get("original_aten", node.name)), meta.get("seq_nr"), calls, Site.of(call_of(node)).backward


def is_transparent(node: Node) -> bool:
    """Eager reads through views, and widens half operands inside its kernels."""
    return is_view(node) or (is_widening(node) and origin_of(node) == "promotion")


def _stored_as(node: Node) -> Node:
    while is_transparent(node):
        node = node.all_input_nodes[0]
    return node


def _elements(node: Node) -> int:
    """Those in memory: an expanded dimension adds none."""
    layouts = (zip(tensor.shape, tensor.stride(), strict=True) for tensor in tensors(node))
    return sum(math.prod(size_hint(size) for size, stride in layout if size_hint(stride)) for layout in layouts)


def _bytes(seen: Node, stored: Node) -> int:
    return min(_elements(seen), _elements(stored)) * sum(tensor.dtype.itemsize for tensor in tensors(stored)[:1])


class UnfusedTraffic:
    """Counts each operator of one graph once, however many regions compute it. Eager recomputes nothing."""

    def __init__(self, schedule: Schedule, backward: bool) -> None:
        self.backward = backward
        self._in_aten = {model_operator(call.node) for call in schedule.calls}
        self._counted: set[Hashable] = set()

    def label(self, node: Node) -> str:
        """The operator as the model called it, not the arithmetic that it became."""
        name = operator_label(node.meta.get("original_aten", node.target))
        if name.startswith("convolution") and operator_label(node.target) == "clone":
            return "layout copy"
        return self._qualifier(node) + name

    def _qualifier(self, node: Node) -> str:
        """Empty unless it is work that eager does not do apart, such as a convolution's bias or change of layout."""
        if self.backward and not Site.of(node).backward:
            return "recomputed "
        return "part of " * (model_operator(node) in self._in_aten)

    def of(self, nodes: Iterable[Node]) -> int:
        moved: dict[Hashable, int] = {}
        for node in nodes:
            if is_transparent(node) or self._qualifier(node):
                continue
            owner = model_operator(node)
            for operand in node.all_input_nodes:
                stored = _stored_as(operand)
                if model_operator(stored) != owner:
                    key = owner, stored
                    gathered = operator_label(node.target) in _GATHERS and _elements(node) < _elements(operand)
                    moved[key] = max(moved.get(key, 0), _bytes(node if gathered else operand, stored))
            for result in node.users if isinstance(node.meta["val"], list | tuple) else [node]:
                if any(model_operator(reader) != owner for reader in readers(result, is_transparent)):
                    moved[owner, result] = _bytes(result, result)
        total = sum(size for key, size in moved.items() if key not in self._counted)
        self._counted.update(moved)
        return total
