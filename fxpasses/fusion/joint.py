"""Rewrites on the joint graph that shrink what is saved for backward."""

from __future__ import annotations

from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxpasses.fusion.lowering import arguments
from fxpasses.fusion.rules.pooling import MAX_POOL, MAX_POOL_BACKWARD
from fxpasses.fusion.support import is_fusible

aten = torch.ops.aten


def prepare_joint(gm: GraphModule, device_type: str = "cuda") -> None:
    """Where only its own backward reads a max pool's indices, save a one-byte place in the window instead."""
    for pool in gm.graph.find_nodes(op="call_function", target=aten.max_pool2d_with_indices.default):
        results = [result for result in pool.users if is_fusible(pool, device_type) and result.args[1] == 1]
        readers = [reader for result in results for reader in result.users]
        x, *window = arguments(pool)
        if not readers or not all(
            reader.target is aten.max_pool2d_with_indices_backward.default
            and arguments(reader)[2:-1] == window
            and is_fusible(reader, device_type)
            for reader in readers
        ):
            continue
        values, indices = pool.meta["val"]
        with indices.fake_mode:
            places = indices.to(torch.int8)
        pool = _replace(pool, MAX_POOL, (x, *window))
        pool.meta["val"] = (values, places)
        for result in results:
            result.meta["val"] = places
        for reader in readers:
            grad, *_, winners = arguments(reader)
            _replace(reader, MAX_POOL_BACKWARD, (grad, *window, winners))


def _replace(node: Node, target: Any, args: tuple[Any, ...]) -> Node:
    with node.graph.inserting_before(node):
        new = node.graph.call_function(target, args)
    node.replace_all_uses_with(new, propagate_meta=True)
    node.graph.erase_node(node)
    return new
