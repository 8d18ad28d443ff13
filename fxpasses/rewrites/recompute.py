"""Let backward recompute an activation from the tensor that it reads anyway.

After `relu(batch_norm(x))` the result is saved for the next convolution, so a min-cut thinks it free and takes ReLU's
mask from it. But the norm's backward kernel already holds `x`, and a second tensor costs it a third more traffic.
"""

from __future__ import annotations

from torch import Tensor
from torch.fx import GraphModule, Node

from fxpasses._torch import pytree
from fxpasses.passes.operators import is_random
from fxpasses.rewrites.nodes import Predicate, aten, is_view, is_widening, numel, readers, value


def forward_nodes(joint: GraphModule, num_fwd_outputs: int) -> set[Node]:
    """What the forward outputs and the updates of inputs need."""
    needed = {n for n in pytree.tree_leaves(joint.graph.output_node().args)[:num_fwd_outputs] if isinstance(n, Node)}
    for node in reversed(joint.graph.nodes):
        updates = node.target is aten.copy_.default and node.meta.get("partitioner_tag") != "must_be_in_backward"
        if updates or node in needed:
            needed.update((node, *node.all_input_nodes))
    return needed


def recompute_activations(joint: GraphModule, num_fwd_outputs: int, fusible: Predicate) -> None:
    forward = forward_nodes(joint, num_fwd_outputs)

    def is_elementwise(node: Node) -> bool:
        plain = isinstance(value(node), Tensor) and not is_view(node) and not is_random(node)
        return plain and node.op == "call_function" and "recompute" not in node.meta and fusible(node)

    def is_stored(node: Node) -> bool:
        return not all(map(fusible, readers(node)))

    def fused_backward_readers(node: Node) -> list[Node]:
        return [user for user in node.users if user not in forward and not is_view(user) and fusible(user)]

    def chain_from_one_source(result: Node) -> list[Node]:
        """The operators that make `result` from one tensor of its size that backward reads, in order; or none."""
        chain, pending = {result}, [result]
        sources: set[Node] = set()
        while pending and len(sources) < 2:
            for source in pending.pop().all_input_nodes:
                if source in chain or numel(source) < numel(result):
                    continue
                if is_elementwise(source) and not is_stored(source):
                    chain.add(source)
                    pending.append(source)
                else:
                    sources.add(source)
        if len(sources) != 1 or any(numel(source) != numel(result) for source in sources):
            return []
        read_anyway = any(map(fused_backward_readers, sources | (chain - {result})))
        return sorted(chain) if read_anyway else []

    for result in [n for n in joint.graph.nodes if n in forward and is_elementwise(n) and is_stored(n)]:
        widened = [user for user in result.users if user in forward and is_widening(user)]
        uses = [(user, node) for node in (result, *widened) for user in fused_backward_readers(node)]
        if not uses or not (chain := chain_from_one_source(result)):
            continue
        twins: dict[Node, Node] = {}
        with joint.graph.inserting_before(min(user for user, _ in uses)):
            for node in chain + [node for node in widened if fused_backward_readers(node)]:
                twins[node] = joint.graph.node_copy(node, lambda source: twins.get(source, source))  # noqa: B023
        for user, node in uses:
            user.replace_input_with(node, twins[node])
