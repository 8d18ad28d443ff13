"""Takes out of attention a mask that is the same for every key, as transformers makes when nothing is padded.

No fused attention kernel accepts its stride of 0, so ATen would store all the scores, in fp32.
"""

from __future__ import annotations

import torch
import torch.nn.functional as F
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxpasses.passes.dtypes import HALF_TYPES

_PARAMETERS = ("query", "key", "value", "attn_mask", "dropout_p", "is_causal")


def lift_query_masks(gm: GraphModule, device_type: str) -> None:
    """For Dynamo's graph, before ATen has chosen a kernel. A query that may see no key gives zeros."""
    graph = gm.graph
    for node in graph.find_nodes(op="call_function", target=F.scaled_dot_product_attention):
        arguments = dict(zip(_PARAMETERS, node.args, strict=False)) | node.kwargs
        mask, result = arguments.pop("attn_mask", None), node.meta.get("example_value")
        if not isinstance(mask, Node) or arguments.get("is_causal") or result is None or result.is_nested:
            continue
        example = mask.meta["example_value"]
        if (
            (example.dtype, result.device.type) == (torch.bool, device_type)
            and result.dtype in HALF_TYPES
            and result.is_contiguous()
            and example.dim() > 1
            and statically_known_true(example.stride(-1) == 0)
        ):
            with graph.inserting_before(node):
                unmasked = graph.call_function(node.target, (), arguments)
                sees_keys = graph.call_method("narrow", (mask, -1, 0, 1))
                zeroed = graph.call_function(torch.where, (sees_keys, unmasked, 0))
                packed = graph.call_method("contiguous", (zeroed,))
            for new in (unmasked, sees_keys, zeroed, packed):
                new.meta = node.meta.copy()
            node.replace_all_uses_with(packed)
            graph.erase_node(node)
    gm.recompile()
