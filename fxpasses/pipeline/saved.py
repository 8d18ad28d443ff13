"""Choose what forward saves for backward: the cut of the joint graph that moves the fewest bytes.

torch's min-cut weighs a value by its distance from backward in nodes, which explicit casts distort, and knows only
Inductor's operators. So its partitioner runs here with these costs in place of its own.
"""

from __future__ import annotations

import operator
from collections.abc import Iterable
from typing import Any

import networkx
import torch
from torch import Tensor
from torch.fx import Graph, Node
from torch.utils.checkpoint import CheckpointPolicy

from fxpasses.fusion.lowering import RULES
from fxpasses.passes.operators import is_random
from fxpasses.passes.origins import origin_of
from fxpasses.rewrites.nodes import Predicate, aten, is_view, is_widening, numel, readers, value

RECOMPUTE = (CheckpointPolicy.MUST_RECOMPUTE, CheckpointPolicy.PREFER_RECOMPUTE)
BYTE = 16  # costs are in sixteenths of a byte; recomputing a node costs one, which only breaks ties
LAST_RESORT = 1 << 60
SOURCE, SINK = "forward", "backward"


class Costs:
    """None stands for impossible."""

    def __init__(self, graph: Graph, forward: set[Node], fusible: Predicate) -> None:
        self.forward = forward
        calls = [node for node in graph.nodes if node.op == "call_function"]
        self.fused = {n for n in calls if fusible(n.all_input_nodes[0] if n.target is operator.getitem else n)}
        # These are never saved, since what they come from is no larger.
        self.transparent = {node for node in calls if is_view(node) or self._only_widens(node)}
        self.overwritten = {node.args[0] for node in forward if node.target is aten.copy_.default}
        # How many library calls lie before a node. Nodes at different depths are in different kernels.
        self.depth: dict[Node, int] = {}
        for node in graph.nodes:
            library = node.op == "call_function" and node not in self.fused and not is_view(node) and numel(node) > 0
            self.depth[node] = library + max((self.depth[n] for n in node.all_input_nodes), default=0)

    def _only_widens(self, node: Node) -> bool:
        return is_widening(node) and (origin_of(node) == "promotion" or self.fused.issuperset(readers(node)))

    def _readers(self, node: Node) -> Iterable[Node]:
        return readers(node, self.transparent.__contains__)

    def _is_stored(self, node: Node) -> bool:
        """Whether forward writes this value to memory even if it is not saved."""
        later = (r for r in self._readers(node) if r in self.forward or r.op == "output")
        return node not in self.fused or any(r not in self.fused or self.depth[r] > self.depth[node] for r in later)

    def to_save(self, node: Node) -> int | None:
        result = value(node)
        if result is None or isinstance(result, tuple | list):
            return None
        if node in self.transparent or node.meta.get("recompute") in RECOMPUTE:
            return None
        if node in self.overwritten or isinstance(result, torch.SymFloat):
            return LAST_RESORT
        if self._is_stored(node):
            return 1 + _size(node)
        # A mask loses a tie with the tensor that it tests, since beside pooling it would need a kernel of its own.
        return 1 + 2 * _size(node) + (_size(node) // 8 if getattr(result, "dtype", None) == torch.bool else 0)

    def to_recompute(self, node: Node) -> int | None:
        if node.op == "placeholder":
            return None
        policy = node.meta.get("recompute")
        free = node.op == "get_attr" or node.target is operator.getitem or isinstance(value(node), torch.SymFloat)
        if free or policy in RECOMPUTE or node in self.transparent or node not in self.forward:
            return 0
        reduces = numel(node) < max(map(numel, node.all_input_nodes), default=0)
        reduces |= node.target in RULES and bool(RULES[node.target].window)  # pooling does too, even at stride 1
        if policy is CheckpointPolicy.MUST_SAVE or node not in self.fused or is_random(node) or reduces:
            return None
        if any(r not in self.forward and r not in self.fused and r.op != "output" for r in self._readers(node)):
            return None  # backward would have to write it out again
        # A residual stream: redoing a sum whose term an earlier kernel made would also redo, or reread, that term.
        earlier = [n for n in node.all_input_nodes if self.depth[n] < self.depth[node]]
        return 1 + sum(_size(n) for n in earlier if numel(n) == numel(node))


def _size(node: Node) -> int:
    return BYTE * numel(node) * value(node).element_size() if isinstance(value(node), Tensor) else 0


def choose_saved(
    graph: Graph, forward: Iterable[Node], backward: Iterable[Node], gradients: Iterable[Node], fusible: Predicate
) -> list[Node]:
    """`forward` is what the forward outputs need, and `backward` what depends on a tangent."""
    costs, backward = Costs(graph, set(forward), fusible), set(backward)
    flow: Any = networkx.DiGraph()
    flow.add_nodes_from((SOURCE, SINK))

    def connect(start: object, end: object, capacity: int | None = None) -> None:
        flow.add_edge(start, end, **({} if capacity is None else {"capacity": capacity}))

    for node in set(gradients) - backward:
        connect((node.name, "available"), SINK)
    candidates = []
    for node in reversed(graph.nodes):
        if node.op == "output":
            continue
        computed, available = SINK if node in backward else (node.name, "computed"), (node.name, "available")
        if node not in backward:
            if available not in flow:
                continue
            candidates.append(node)
            connect(computed, available, costs.to_save(node))
            if (cost := costs.to_recompute(node)) != 0:
                connect(SOURCE, computed, cost)
            if cost is None:
                continue
        for source in node.all_input_nodes:
            if source not in backward:
                connect((source.name, "available"), computed)
    _, (before, _) = networkx.minimum_cut(flow, SOURCE, SINK, flow_func=networkx.algorithms.flow.boykov_kolmogorov)
    return [n for n in reversed(candidates) if (n.name, "computed") in before and (n.name, "available") not in before]
