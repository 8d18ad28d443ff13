"""Adds ATen nodes to a graph with true metadata, without tracing."""

from __future__ import annotations

import operator
import re
from functools import cache
from typing import Any

import torch
from torch.fx import Graph, Node

from fxpasses.passes import rounding
from fxpasses.passes.operators import Kind, kind_of
from fxpasses.passes.origins import ORIGIN, Origin
from fxpasses.passes.values import Inference, dense_strides, dim_order, dtype_of, same_layout, same_strides, signature

aten = torch.ops.aten

# Set on a value that the user cast, where those casts have since been removed as exact.
PINNED = "fxpasses_pinned"
# Why a cast was not marked as removable.
KEPT = "fxpasses_kept"
# These describe one node's value, not where it came from.
_NOT_INHERITED = frozenset(
    ("val", "tensor_meta", "example_value", "unbacked_bindings", "eager_input_vals", rounding.KEY, ORIGIN, PINNED, KEPT)
)
_CHANNELS_LAST = {torch.channels_last: [0, 2, 3, 1], torch.channels_last_3d: [0, 2, 3, 4, 1]}


@cache
def _name_for(op: Any) -> str:
    """The name that FX would work out again for each node."""
    return re.sub(r"(?<=[a-z])(?=[A-Z])|\.", "_", op.__name__).lower()


class Builder:
    """Inserts before one node at a time, which must be visited in graph order, and inherits that node's provenance."""

    def __init__(self, graph: Graph) -> None:
        self.graph = graph
        self.inference = Inference(graph)
        self.created: list[Node] = []  # since the last call of `before`
        self._anchor = graph.output_node()
        self._provenance: dict[str, Any] = {}
        self._casts: dict[tuple[Node, torch.dtype, Origin], Node] = {}
        inputs = graph.find_nodes(op="placeholder")
        self._sizes = {signature(n.meta["val"]): n for n in inputs if isinstance(n.meta.get("val"), torch.SymInt)}

    def before(self, anchor: Node, provenance: Node | None = None) -> None:
        self._anchor, self.created = anchor, []
        self._provenance = {k: v for k, v in (provenance or anchor).meta.items() if k not in _NOT_INHERITED}
        # A checkpoint's order to save the result must not save the fp32 steps that lead to it.
        if getattr(self._provenance.get("recompute"), "name", "").endswith("SAVE"):
            del self._provenance["recompute"]

    def node(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any], value: Any) -> Node:
        with self.graph.inserting_before(self._anchor):
            node = self.graph.create_node("call_function", op, args, kwargs, _name_for(op))
        node.meta.update(self._provenance, val=value)
        self.created.append(node)
        return node

    def __call__(self, op: Any, *args: Any, **kwargs: Any) -> Node:
        return self.node(op, args, kwargs, self.inference.result(op, args, kwargs))

    def cast(self, value: Node, dtype: torch.dtype, origin: Origin = "promotion", result: Any = None) -> Node:
        """A cast with a result of its own, which is inferred unless given, or the value itself if it has that type."""
        if dtype_of(value) == dtype:
            return value
        result = self.inference.cast(value, dtype) if result is None else result
        node = self.node(aten._to_copy.default, (value,), {"dtype": dtype}, result)
        node.meta[ORIGIN] = origin
        return node

    def shared_cast(self, value: Node, dtype: torch.dtype, origin: Origin = "promotion") -> Node:
        """A cast for reading only, shared by all readers until `forget_casts`."""
        key = value, dtype, origin
        if key not in self._casts:
            self._casts[key] = self.cast(value, dtype, origin)
        return self._casts[key]

    def forget_casts(self) -> None:
        self._casts.clear()

    def size(self, tensor: Node, dim: int) -> Node | int:
        size = tensor.meta["val"].shape[dim]
        if not isinstance(size, torch.SymInt):
            return size
        return self._sizes.get(signature(size)) or self.node(aten.sym_size.int, (tensor, dim), {}, size)

    def product(self, first: Node | int, second: Node | int) -> Node | int:
        if isinstance(first, int) and isinstance(second, int):
            return first * second
        return second if first == 1 else first if second == 1 else self(operator.mul, first, second)

    def restride(self, value: Node, like: torch.Tensor) -> Node:
        """The value with its dimensions in the same order in memory as `like`, copied only if it has to be."""
        if same_layout(value.meta["val"], like):
            return value
        order = dim_order(like)
        for memory_format, known in {torch.contiguous_format: sorted(order), **_CHANNELS_LAST}.items():
            if len(known) == len(order) and same_strides(like.shape, like.stride(), dense_strides(like.shape, known)):
                return self(aten.clone.default, value, memory_format=memory_format)
        packed = self(
            aten.clone.default, self(aten.permute.default, value, order), memory_format=torch.contiguous_format
        )
        return self(aten.permute.default, packed, [order.index(dim) for dim in range(len(order))])

    def replace(self, old: Node, new: Node) -> None:
        """Give the readers of `old` an equal value, and erase it."""
        moved = new.meta.get("val") is not old.meta.get("val")
        views = [user for user in old.users if moved and kind_of(user) is Kind.VIEW]
        old.replace_all_uses_with(new)
        for key in (PINNED, "recompute") if new in self.created else (PINNED,):
            if key in old.meta:
                new.meta[key] = old.meta[key]
        self.graph.erase_node(old)
        while views:  # they alias other storage now
            view = views.pop()
            view.meta["val"] = self.inference.result(view.target, view.args, view.kwargs)
            views += [user for user in view.users if kind_of(user) is Kind.VIEW]

    def drop_unused(self) -> None:
        """Erase what was built for results that turned out to have no readers."""
        for node in reversed(self.created):
            if not node.users and node.target is not aten.copy_.default:
                if ORIGIN in node.meta:
                    self._casts.pop((node.all_input_nodes[0], dtype_of(node), node.meta[ORIGIN]), None)
                self.graph.erase_node(node)
