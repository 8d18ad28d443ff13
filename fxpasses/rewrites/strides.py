"""Change the layout of some values while everything that can see strides still sees the traced ones."""

from __future__ import annotations

import operator
from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.fx import GraphModule, Node

from fxpasses._torch import pytree, storage_key
from fxpasses.passes.builder import Builder
from fxpasses.passes.operators import Kind, kind_of, operator_name
from fxpasses.passes.values import is_dense, same_layout
from fxpasses.rewrites.nodes import Predicate, aten, is_view, tensors, value

Rewrite = Callable[[Builder, Any], Node | None]


class Relayout:
    """One sweep in which `rewrite` may replace a node by an equal one with other strides, and its readers adapt.

    Views and the operators that `takes_any_layout` accepts pass the new layout on. Others get a copy in the old one.
    """

    def __init__(self, gm: GraphModule, rewrite: Rewrite, takes_any_layout: Predicate) -> None:
        self.graph, self.rewrite, self.takes_any_layout = gm.graph, rewrite, takes_any_layout
        self.build = Builder(gm.graph)
        self.traced: dict[Node, Any] = {}  # the old values of the nodes that moved
        self.moved_views: set[Node] = set()
        self.restored: dict[Node, Node] = {}

    def run(self) -> None:
        for node in list(self.graph.nodes):
            self.build.before(node)
            moved = [source for source in node.all_input_nodes if source in self.traced]
            if replacement := self.rewrite(self.build, node):
                self._note(replacement, value(node))
                node.replace_all_uses_with(replacement)
                self.graph.erase_node(node)
            elif moved and self._adapts(node):
                old, node.meta["val"] = value(node), self.build.inference.result(node.target, node.args, node.kwargs)
                node.meta.pop("tensor_meta", None)
                self._note(node, old)
                if is_view(node):  # it moves with its base even if its own strides stay
                    self.traced[node] = old
                    self.moved_views.add(node)
            else:
                for source in moved:
                    node.replace_input_with(source, self._restore(source, node))

    def _note(self, node: Node, old: Any) -> None:
        pairs = zip(pytree.tree_leaves(old), pytree.tree_leaves(value(node)), strict=True)
        if any(isinstance(a, Tensor) and isinstance(b, Tensor) and not same_layout(a, b) for a, b in pairs):
            self.traced[node] = old

    def _adapts(self, node: Node) -> bool:
        if node.target in (aten.view.default, aten._unsafe_view.default):
            reshaped = self.build.inference.result(aten.reshape.default, node.args, {})
            return storage_key(reshaped) == storage_key(value(node.args[0]))
        name = operator_name(node.target)
        if node.target is operator.getitem or kind_of(node) is Kind.VIEW or name == "sym_size":
            return True
        if not name or is_view(node) or "stride" in name:
            return False
        return self.takes_any_layout(node) and all(map(is_dense, tensors(node)))

    def _restore(self, node: Node, reader: Node) -> Node:
        if node not in self.restored:
            base = self._restore(node.all_input_nodes[0], reader) if node in self.moved_views else None
            self.build.before(reader, provenance=node)
            if base is None:
                self.restored[node] = self.build.restride(node, self.traced[node])
            else:
                self.restored[node] = self.build(node.target, base, *node.args[1:], **node.kwargs)
        return self.restored[node]
