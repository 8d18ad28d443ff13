"""Finds the results that must keep a storage offset. ATen's scatters give theirs the base's; a kernel's start at 0."""

from __future__ import annotations

import itertools
from collections.abc import Iterable

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxpasses.fusion.ir import val
from fxpasses.fusion.lowering import call_of, is_view

aten = torch.ops.aten
_SCATTERS = (aten.copy, aten.slice_scatter, aten.select_scatter, aten.diagonal_scatter, aten.as_strided_scatter)


def _is_one_of(node: Node, *packets: object) -> bool:
    return getattr(node.target, "overloadpacket", None) in packets


def with_visible_offsets(graph: Graph, in_aten: Iterable[Node]) -> set[Node]:
    """`as_strided` counts from the start of the storage, as AOTAutograd does to rebuild a returned view of an input."""
    starts = [node for node in graph.output_node().all_input_nodes if is_view(node)]
    for node in in_aten:
        if _is_one_of(node, aten.as_strided, aten.as_strided_scatter):
            starts.append(node.all_input_nodes[0])
    found: set[Node] = set()
    for node in starts:
        chain = [node]
        while node not in found and (is_view(node) or _is_one_of(node, *_SCATTERS)):
            chain.append(node := call_of(node).all_input_nodes[0])
        scatters = [link for link in chain if _is_one_of(link, *_SCATTERS)]
        # Nothing guards an input's offset, so the traced one says nothing.
        unknown = node.op == "placeholder" or node in found
        bases = (val(scatter.all_input_nodes[0]) for scatter in scatters)
        if unknown or not all(statically_known_true(base.storage_offset() == 0) for base in bases):
            found.update(scatters)
            # Since 2.14, torch adds the input's offset again unless the result is a view that autograd knows of.
            views = itertools.takewhile(is_view, chain if scatters else ())
            found.update(node for view in views for node in (view, call_of(view)))
    return found
