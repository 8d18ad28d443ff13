"""Make a repeated cast once. Autocast converts an activation anew for each of q, k and v, and each copy is saved.

torch's common-subexpression pass would also merge a user's cast into autocast's, and lose its origin.
"""

from __future__ import annotations

from collections.abc import Hashable

from torch.fx import GraphModule, Node

from fxpasses._torch import storage_key
from fxpasses.passes.aliasing import written_operands
from fxpasses.passes.operators import cast_source
from fxpasses.passes.origins import origin_of
from fxpasses.passes.values import tensor_of
from fxpasses.rewrites.nodes import aten, is_view


def share_casts(gm: GraphModule) -> None:
    """Also shares equal views and drops aliases, which would hide that two readers read the same tensor."""
    results = map(tensor_of, gm.graph.output_node().all_input_nodes)
    returned = {storage_key(tensor) for tensor in results if tensor is not None}
    known: dict[Hashable, Node] = {}
    for node in list(gm.graph.nodes):
        if written_operands(node):
            known.clear()
        if (tensor := tensor_of(node)) is None:
            continue
        if is_view(node):
            origin = None
        elif cast_source(node) is not None and storage_key(tensor) not in returned:
            origin = origin_of(node)
        else:
            continue
        checkpoint = node.meta.get("recompute"), node.meta.get("ac_graph_id")
        first = known.setdefault((node.target, node.args, tuple(node.kwargs.items()), origin, checkpoint), node)
        if node.target in (aten.alias.default, aten.detach.default):
            first = node.all_input_nodes[0]
        if first is not node:
            node.replace_all_uses_with(first, delete_user_cb=lambda user: user.op != "output")
            if not node.users:
                gm.graph.erase_node(node)
