"""The fusion stage's decompositions, applied only on the target's device and without changing any strides."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.traceback import preserve_node_meta

from fxpasses import fusion
from fxpasses._torch import pytree, shape_inference
from fxpasses.fusion.decompositions import MISTRACED
from fxpasses.fusion.eager_strides import BROADCASTING, as_in_eager, laid_out_as, with_eager_strides
from fxpasses.rewrites.nodes import tensors, value


def _apply(op: Any, decomposition: Callable[..., Any] | None, device_type: str, /, *args: Any, **kwargs: Any) -> Any:
    devices = [kwargs["device"]] if kwargs.get("device") else []
    devices += [leaf.device for leaf in pytree.tree_leaves(args) if isinstance(leaf, Tensor)]
    if not any(torch.device(device).type == device_type for device in devices):
        return NotImplemented
    if (results := with_eager_strides(op, *args, **kwargs)) is not NotImplemented or decomposition is None:
        return results
    results = decomposition(*args, **kwargs)
    if results is NotImplemented or op in MISTRACED or any(r.alias_info for r in op._schema.returns):
        return results
    expected = as_in_eager(op, *args, **kwargs)
    if isinstance(results, tuple | list):
        return (list if isinstance(results, list) else tuple)(map(laid_out_as, results, expected))
    return laid_out_as(results, expected)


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
