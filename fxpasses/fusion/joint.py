"""Rewrites on the joint graph that shrink what is saved for backward."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from fxpasses.fusion.ir import val
from fxpasses.fusion.lowering import arguments
from fxpasses.fusion.rules.pooling import WITH_PLACES
from fxpasses.fusion.support import is_fusible

_POOLS = torch.ops.aten.max_pool2d_with_indices.default, torch.ops.aten.max_pool3d_with_indices.default


def prepare_joint(gm: GraphModule, device_type: str = "cuda") -> None:
    """Where only its own backward reads a max pool's indices, save a one-byte place in the window instead."""
    # Only a kernel can read those, and backward is sure to know only the sizes that are inputs of their own.
    inputs = (node.meta.get("val") for node in gm.graph.find_nodes(op="placeholder"))
    known = free_symbols([n for n in inputs if isinstance(n, torch.SymInt)])
    for pool in [node for op in _POOLS for node in gm.graph.find_nodes(op="call_function", target=op)]:
        results = [result for result in pool.users if is_fusible(pool, device_type) and result.args[1] == 1]
        readers = [reader for result in results for reader in result.users]
        x, *window = arguments(pool)
        own = (r.target in WITH_PLACES and arguments(r)[2:-1] == window and is_fusible(r, device_type) for r in readers)
        if not (readers and all(own) and free_symbols(val(x)) <= known):
            continue
        values, indices = pool.meta["val"]
        with indices.fake_mode:
            places = indices.to(torch.int8)
        pool = _replace(pool, WITH_PLACES[pool.target], (x, *window))
        pool.meta["val"] = (values, places)
        for result in results:
            result.meta["val"] = places
        for reader in readers:
            grad, *_, winners = arguments(reader)
            _replace(reader, WITH_PLACES[reader.target], (grad, *window, winners))


def _replace(node: Node, target: Any, args: tuple[Any, ...]) -> Node:
    with node.graph.inserting_before(node):
        new = node.graph.call_function(target, args)
    node.replace_all_uses_with(new, propagate_meta=True)
    node.graph.erase_node(node)
    return new
