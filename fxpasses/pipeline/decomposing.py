"""The fusion stage's decompositions, applied only on the target's device and without changing any strides."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter
from torch.fx.experimental.proxy_tensor import disable_proxy_modes_tracing, make_fx
from torch.fx.traceback import preserve_node_meta

from fxpasses import fusion
from fxpasses._torch import pytree, shape_inference
from fxpasses.fusion.decompositions import MISTRACED
from fxpasses.fusion.expanded import BROADCASTING, without_expansion
from fxpasses.passes.values import dim_order, same_layout
from fxpasses.rewrites.nodes import is_dense, tensors, value


def _laid_out_as(result: Any, expected: Any) -> Any:
    if not isinstance(result, Tensor) or not isinstance(expected, Tensor) or result.dim() != expected.dim():
        return result
    if same_layout(result, expected) or not is_dense(expected):
        return result
    order = dim_order(expected)
    packed = result.permute(order).clone(memory_format=torch.contiguous_format)
    return packed.permute([order.index(dim) for dim in range(len(order))])


def _apply(op: Any, decomposition: Callable[..., Any] | None, device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    devices = [kwargs["device"]] if kwargs.get("device") else []
    devices += [leaf.device for leaf in pytree.tree_leaves(args) if isinstance(leaf, Tensor)]
    if not any(torch.device(device).type == device_type for device in devices):
        return NotImplemented
    if (results := without_expansion(op, *args, **kwargs)) is not NotImplemented or decomposition is None:
        return results
    results = decomposition(*args, **kwargs)
    if results is NotImplemented or op in MISTRACED or any(r.alias_info for r in op._schema.returns):
        return results
    with disable_proxy_modes_tracing():
        expected = op(*args, **kwargs)
    if isinstance(results, tuple | list):
        return (list if isinstance(results, list) else tuple)(map(_laid_out_as, results, expected))
    return _laid_out_as(results, expected)


@functools.cache
def decompositions_for(device_type: str) -> dict[Any, Callable[..., Any]]:
    rules = dict.fromkeys(BROADCASTING) | fusion.DECOMPOSITIONS
    return {op: functools.partial(_apply, op, rule, device_type) for op, rule in rules.items()}


def decompose(gm: GraphModule, device_type: str) -> GraphModule:
    """For a graph that someone else's pipeline traced without our table."""
    table = decompositions_for(device_type)
    if not any(node.target in fusion.DECOMPOSITIONS for node in gm.graph.nodes):
        return gm
    inputs = gm.graph.find_nodes(op="placeholder")
    mode = next(tensor.fake_mode for node in gm.graph.nodes for tensor in tensors(node))  # type: ignore[attr-defined]
    with shape_inference(mode), preserve_node_meta():
        decomposed = make_fx(lambda *args: Interpreter(gm).run(*args), table)(*map(value, inputs))
    for new, old in zip(decomposed.graph.find_nodes(op="placeholder"), inputs, strict=True):
        new.target = old.target  # a tangent is known by its name
    return decomposed
