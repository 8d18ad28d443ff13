"""Gives each node its role: run in ATen, computed once as a root, or inlined into whichever roots read it."""

from __future__ import annotations

from collections import Counter, defaultdict
from dataclasses import dataclass
from functools import cache
from typing import Any

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from fxpasses._torch import size_hint
from fxpasses.fusion.ir import span_of, val
from fxpasses.fusion.lowering import MAX_TILE, RULES, Kind, arguments, call_of
from fxpasses.fusion.offsets import with_visible_offsets
from fxpasses.fusion.operators import OPERATORS
from fxpasses.fusion.rules.views import divides_index
from fxpasses.fusion.support import NUMBERS, why_not_fused
from fxpasses.passes.aliasing import UNSEEN_WRITE

aten = torch.ops.aten
CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)

# Limits on what one root inlines. A longer chain is cut, by preference where it has a narrow type.
SOFT_DEPTH, MAX_DEPTH, MAX_OPERATORS, MAX_LEAVES = 32, 56, 192, 24
MAX_RECOMPUTED_OPERATORS = 64
# A dear table, such as rotary sines, is stored if it is too large for threads to keep and is read this often.
MIN_TABLE, MIN_TABLE_READS = 1 << 12, 1 << 20
MAX_DIVISIONS = 6  # each reshape that divides an index can double the length of its formula
MAX_VIEWS = 16  # in a row; a view is never a root, so ATen makes the next one


@dataclass(frozen=True)
class _Tree:
    leaves: frozenset[Node]
    operators: int = 0
    depth: int = 0
    dear: bool = False  # it gathers, or calls a slow function
    divisions: int = 0


def operands(node: Node) -> list[Node]:
    """The tensors whose elements a fusible node reads, once for each mention."""
    call = call_of(node)
    found: list[Node] = []
    ignored = RULES[call.target].ignores
    for position, arg in enumerate(arguments(call)):
        if position != ignored:
            found += [item for item in (arg if isinstance(arg, list | tuple) else (arg,)) if isinstance(item, Node)]
    return [source for source in found if isinstance(val(source), torch.Tensor)]


def input_symbols(graph: Graph) -> dict[Any, tuple[Node, str | None, int]]:
    """Where each symbol's value is found: an input number, or an input tensor's size or stride."""
    found: dict[Any, tuple[Node, str | None, int]] = {}
    for node in graph.find_nodes(op="placeholder"):
        x = node.meta.get("val")
        places: list[tuple[Any, str | None, int]] = [(x, None, 0)]
        if isinstance(x, torch.Tensor) and x.layout == torch.strided:
            places = [(n, method, d) for method in ("size", "stride") for d, n in enumerate(getattr(x, method)())]
        for n, method, d in places:
            if isinstance(n, torch.SymInt | torch.SymFloat) and n.node.expr.is_Symbol:
                found.setdefault(n.node.expr, (node, method, d))
    return found


def mutates(node: Node) -> bool:
    if node.meta.get(UNSEEN_WRITE):
        return False
    schema = getattr(node.target, "_schema", None)
    return schema.is_mutable if schema else node.op != "call_function" or node.is_impure()


class Roles:
    def __init__(self, graph: Graph, device_type: str) -> None:
        self.symbols = input_symbols(graph)
        self.reasons: dict[Node, str] = {}  # of the calls left to ATen
        self.kinds: dict[Node, Kind] = {}  # of the fused nodes
        self.numbers: set[Node] = set()  # formulas of the symbols
        self.updates: list[Node] = []  # fused copies into inputs
        self.roots: set[Node] = set()
        self.shared: set[Node] = set()  # with more than one reader, looking through casts and views
        self.leaves: dict[Node, frozenset[Node]] = {}
        self._operands = cache(operands)
        self._classify(graph, device_type)
        for node in with_visible_offsets(graph, self.reasons):
            if self.kinds.pop(node, None):
                self.reasons[node] = "a view counts from the start of its result's storage"
        self._separate_updates(graph)
        self._choose_roots(graph)

    def __contains__(self, node: object) -> bool:
        """Whether a reader finds the node in memory, unless both end up in one region."""
        return node in self.roots or node not in self.kinds

    def base(self, node: Node) -> Node:
        """The node that a chain of folded views starts from."""
        return self._chain(node)[-1]

    def _chain(self, node: Node) -> list[Node]:
        chain = [node]
        while self.kinds.get(chain[-1]) is Kind.VIEW:
            chain.append(call_of(chain[-1]).all_input_nodes[0])
        return chain

    def _classify(self, graph: Graph, device_type: str) -> None:
        for node in graph.nodes:
            if not node.op.startswith("call"):
                continue
            x = node.meta.get("val")
            if isinstance(x, NUMBERS) and not free_unbacked_symbols(x) and self._is_known(node):
                self.numbers.add(node)
                continue
            call = call_of(node)
            if call is not node and call in self.kinds and "val" in node.meta:
                self.kinds[node] = self.kinds[call]
            elif reason := why_not_fused(node, device_type) or self.reasons.get(call):
                self.reasons[node] = reason
            elif not all(map(self._is_known, (node, *node.all_input_nodes))):
                self.reasons[node] = "a size cannot be read from the inputs"
            elif RULES[node.target].kind is Kind.VIEW and len(self._chain(node.all_input_nodes[0])) > MAX_VIEWS:
                self.reasons[node] = f"it follows {MAX_VIEWS} other views"
            else:
                self.kinds[node] = RULES[node.target].kind

    def _is_known(self, node: Node) -> bool:
        x = val(node)
        if isinstance(x, torch.Tensor) and set(map(type, (*x.shape, *x.stride(), x.storage_offset()))) == {int}:
            return True
        return all(symbol in self.symbols for symbol in free_symbols(x))

    def _storage(self, node: Node) -> Node:
        while call_of(node).all_input_nodes and getattr(call_of(node).target, "is_view", False):
            node = call_of(node).all_input_nodes[0]
        return node

    def _separate_updates(self, graph: Graph) -> None:
        """A copy into an input fuses if it can wait until the end: nothing that follows sees or changes its tensors."""
        copies = graph.find_nodes(op="call_function", target=aten.copy_.default)
        written = Counter(self._storage(copy.args[0]) for copy in copies)
        aliased = {self._storage(node) for node in self.reasons if self._storage(node) is not node}
        seen_later: set[Node] = set()
        mutation_follows = False
        for node in reversed(graph.nodes):
            if node.target is aten.copy_.default and node in self.kinds:
                target, source = node.args[:2]
                if (
                    not (node.users or mutation_follows or target in seen_later or target in aliased)
                    and (target.op, written[target]) == ("placeholder", 1)
                    and isinstance(source, Node)
                    and self._storage(source) not in written
                ):
                    self.updates.append(node)
                    continue
                del self.kinds[node]
                self.reasons[node] = "it updates a tensor that other operators can see"
            if node in self.reasons and mutates(node):
                mutation_follows = True
            if node.op != "output" and self.kinds.get(node) is not Kind.VIEW:
                seen_later.update(map(self._storage, node.all_input_nodes))
        self.updates.reverse()

    def _is_cast(self, node: Node) -> bool:
        return node in self.kinds and node.target in CASTS

    def _is_transparent(self, node: Node) -> bool:
        """Views and widening casts: storing their source is never worse."""
        widens = self._is_cast(node) and val(node).dtype.itemsize > val(self._operands(node)[0]).dtype.itemsize
        return widens or self.kinds.get(node) is Kind.VIEW

    def _choose_roots(self, graph: Graph) -> None:
        readers: dict[Node, float] = defaultdict(float)  # how often each element is read
        fanout: Counter[Node] = Counter()
        reach: Counter[Node] = Counter()  # the most elements of any node that inlines it
        broadcast: set[Node] = set()
        live: set[Node] = set(self.updates)
        since_mutation: set[Node] = set()
        for node in reversed(graph.nodes):
            if node in self.reasons or node.op == "output":
                sources = [self.base(source) for source in node.all_input_nodes]
                if node.op != "output" and mutates(node):
                    # What is read after a mutation, but defined before it, must be computed before it.
                    sources += map(self.base, since_mutation)
                    since_mutation = set()
                live.update(sources)
                fanout.update(sources)
                self.roots.update(source for source in sources if source in self.kinds)
            elif node in live and node in self.kinds:
                since_mutation.discard(node)
                rule = RULES[call_of(node).target]
                if rule.kind is Kind.REDUCTION or node.target is aten.copy_.default:
                    self.roots.add(node)
                inlined = node not in self.roots
                own_elements = size_hint(val(node).numel())
                elements = max(own_elements, reach[node] * inlined)
                passes_on = inlined and node in broadcast and self._is_transparent(node)
                own_readers = readers[node] if inlined and self._is_transparent(node) else 1
                own_fanout = fanout[node] if rule.kind is Kind.VIEW or self._is_cast(node) else 1
                for position, source in enumerate(self._operands(node)):
                    live.add(source)
                    since_mutation.add(source)
                    part = own_elements / size_hint(val(source).numel()) if rule.kind is Kind.VIEW else 1
                    readers[source] += own_readers * min(part, 1)
                    fanout[source] += own_fanout
                    reach[source] = max(reach[source], elements)
                    if passes_on or 4 * size_hint(val(source).numel()) <= own_elements:
                        broadcast.add(source)
                    if position == 0 and ((rereads := _rereads(node)) or node.target is aten.copy_.default):
                        while self._is_transparent(source) and (rereads or not self._is_cast(source)):
                            source = self._operands(source)[0]
                        self.roots.update([source] if source in self.kinds else [])
        self.shared = {node for node, count in fanout.items() if count > 1}
        nodes = [node for node in graph.nodes if node in live and node in self.kinds]
        self._limit_inlining(nodes, readers, reach, broadcast)

    def _limit_inlining(
        self, nodes: list[Node], readers: dict[Node, float], reach: Counter[Node], broadcast: set[Node]
    ) -> None:
        trees: dict[Node, _Tree] = {}
        for node in nodes:
            parts = [_Tree(frozenset([x])) if x in self else trees[x] for x in self._operands(node)]
            tree = trees[node] = _Tree(
                frozenset().union(*(part.leaves for part in parts)),
                1 + sum(part.operators for part in parts) * (MAX_TILE if RULES[call_of(node).target].tiles else 1),
                1 + max((part.depth for part in parts), default=0),
                _is_dear(node) or any(part.dear for part in parts),
                divides_index(node) + max((part.divisions for part in parts), default=0),
            )
            self.leaves[node] = tree.leaves
            if self._is_transparent(node):
                continue
            too_deep = tree.depth > (SOFT_DEPTH if val(node).dtype.itemsize < 4 else MAX_DEPTH)
            too_deep |= tree.divisions >= MAX_DIVISIONS
            too_large = too_deep or tree.operators > MAX_OPERATORS or len(tree.leaves) > MAX_LEAVES
            elements = size_hint(val(node).numel())
            repeated = tree.dear and node in broadcast and elements >= MIN_TABLE and reach[node] >= MIN_TABLE_READS
            if too_large or repeated or (readers[node] > 1 + 1e-6 and not _worth_recomputing(node, tree, reach[node])):
                self.roots.add(node)


def _rereads(node: Node) -> bool:
    rule = RULES[call_of(node).target]
    return rule.rereads and not (rule.tiles and rule.tiles(*arguments(call_of(node))))


def _is_dear(node: Node) -> bool:
    name = getattr(node.target, "__name__", "").partition(".")[0]
    return name in ("index", "gather", "index_select") or (name in OPERATORS and OPERATORS[name].cost >= 20)


def _worth_recomputing(node: Node, tree: _Tree, reach: int) -> bool:
    elements = size_hint(val(node).numel())
    read = sum(span_of(leaf).hint * val(leaf).dtype.itemsize for leaf in tree.leaves)
    cheap = read <= 1.25 * elements * val(node).dtype.itemsize or 4 * elements <= reach
    return cheap and tree.operators <= MAX_RECOMPUTED_OPERATORS
