"""Gives each node its role: run in ATen, computed once as a root, or inlined into whichever roots read it."""

from __future__ import annotations

from collections import Counter, defaultdict
from functools import cache
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from fxpasses.fusion.ir import span_of, val
from fxpasses.fusion.lowering import MAX_TILE, RULES, Kind, Memo, Operation, call_of
from fxpasses.fusion.offsets import with_visible_offsets
from fxpasses.fusion.operators import OPERATORS
from fxpasses.fusion.rules.views import divides_index
from fxpasses.fusion.support import NUMBERS, why_not_fused
from fxpasses.passes.aliasing import UNSEEN_WRITE
from fxpasses.passes.values import is_static

aten = torch.ops.aten
CASTS = (aten._to_copy.default, torch.ops.prims.convert_element_type.default)

# Limits on what one root inlines. A longer chain is cut, by preference where it has a narrow type.
SOFT_DEPTH, MAX_DEPTH, MAX_OPERATORS, MAX_LEAVES = 32, 56, 192, 24
MAX_RECOMPUTED_OPERATORS = 64
# A dear table, such as rotary sines, is stored if it is too large for threads to keep and is read this often.
MIN_TABLE, MIN_TABLE_READS = 1 << 12, 1 << 20
MAX_DIVISIONS = 6  # each reshape that divides an index can double the length of its formula
MAX_VIEWS = 16  # in a row; a view is never a root, so ATen makes the next one


class _Tree(NamedTuple):
    leaves: frozenset[Node]
    operators: int = 0
    depth: int = 0
    dear: bool = False  # it gathers, or calls a slow function
    divisions: int = 0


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
        self.memo = Memo()
        self._classify(graph, device_type)
        for node in with_visible_offsets(graph, self.reasons):
            if self.kinds.pop(node, None):
                self.reasons[node] = "a view counts from the start of its result's storage"
        self._separate_updates(graph)
        self._casts = {node for node in self.kinds if node.target in CASTS}
        # Views and widening casts: storing their source is never worse.
        self._transparent = {node for node, kind in self.kinds.items() if kind is Kind.VIEW} | {
            node for node in self._casts if val(node).dtype.itemsize > val(self._source(node)).dtype.itemsize
        }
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
        is_known = cache(self._is_known)
        for node in graph.nodes:
            if not node.op.startswith("call"):
                continue
            x = node.meta.get("val")
            if isinstance(x, NUMBERS) and not free_unbacked_symbols(x) and is_known(node):
                self.numbers.add(node)
                continue
            call = call_of(node)
            if call is not node and call in self.kinds and "val" in node.meta:
                self.kinds[node] = self.kinds[call]
            elif reason := why_not_fused(node, device_type) or self.reasons.get(call):
                self.reasons[node] = reason
            elif not all(map(is_known, (node, *node.all_input_nodes))):
                self.reasons[node] = "a size cannot be read from the inputs"
            elif RULES[node.target].kind is Kind.VIEW and len(self._chain(node.all_input_nodes[0])) > MAX_VIEWS:
                self.reasons[node] = f"it follows {MAX_VIEWS} other views"
            else:
                self.kinds[node] = RULES[node.target].kind

    def _is_known(self, node: Node) -> bool:
        x = val(node)
        if isinstance(x, torch.Tensor) and is_static(x) and type(x.storage_offset()) is int:
            return True
        return all(symbol in self.symbols for symbol in free_symbols(x))

    def _storage(self, node: Node) -> Node:
        while call_of(node).all_input_nodes and getattr(call_of(node).target, "is_view", False):
            node = call_of(node).all_input_nodes[0]
        return node

    def _separate_updates(self, graph: Graph) -> None:
        """A copy into an input fuses if it can wait until the end: nothing that follows sees or changes its tensors."""
        if not (copies := graph.find_nodes(op="call_function", target=aten.copy_.default)):
            return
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

    def _source(self, node: Node) -> Node:
        return self.memo.operation(node).operands[0]

    def _choose_roots(self, graph: Graph) -> None:
        readers: dict[Node, float] = defaultdict(float)  # how often each element is read
        fanout: dict[Node, int] = defaultdict(int)
        reach: dict[Node, int] = defaultdict(int)  # the most elements of any node that inlines it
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
                for source in sources:
                    fanout[source] += 1
                self.roots.update(source for source in sources if source in self.kinds)
            elif node in live and node in self.kinds:
                since_mutation.discard(node)
                operation = self.memo.operation(node)
                rule = operation.rule
                if rule.kind is Kind.REDUCTION or node.target is aten.copy_.default:
                    self.roots.add(node)
                inlined = node not in self.roots
                own_elements = self.memo.elements(node)
                elements = max(own_elements, reach[node] * inlined)
                passes_on = inlined and node in broadcast and node in self._transparent
                own_readers = readers[node] if inlined and node in self._transparent else 1
                own_fanout = fanout[node] if rule.kind is Kind.VIEW or node in self._casts else 1
                for position, source in enumerate(operation.operands):
                    live.add(source)
                    since_mutation.add(source)
                    part = own_elements / self.memo.elements(source) if rule.kind is Kind.VIEW else 1
                    readers[source] += own_readers * min(part, 1)
                    fanout[source] += own_fanout
                    reach[source] = max(reach[source], elements)
                    if passes_on or 4 * self.memo.elements(source) <= own_elements:
                        broadcast.add(source)
                    if position == 0 and ((rereads := _rereads(operation)) or node.target is aten.copy_.default):
                        while source in self._transparent and (rereads or source not in self._casts):
                            source = self._source(source)
                        self.roots.update([source] if source in self.kinds else [])
        self.shared = {node for node, count in fanout.items() if count > 1}
        nodes = [node for node in graph.nodes if node in live and node in self.kinds]
        self._limit_inlining(nodes, readers, reach, broadcast)

    def _limit_inlining(
        self, nodes: list[Node], readers: dict[Node, float], reach: dict[Node, int], broadcast: set[Node]
    ) -> None:
        trees: dict[Node, _Tree] = {}
        for node in nodes:
            operation = self.memo.operation(node)
            leaves: frozenset[Node] = frozenset()
            operators, depth, dear, divisions = 0, 0, _is_dear(node.target), 0
            for source in operation.operands:
                part = _Tree(frozenset([source])) if source in self else trees[source]
                leaves, operators, dear = leaves | part.leaves, operators + part.operators, dear or part.dear
                depth, divisions = max(depth, part.depth), max(divisions, part.divisions)
            operators *= MAX_TILE if operation.rule.tiles else 1
            tree = trees[node] = _Tree(leaves, operators + 1, depth + 1, dear, divisions + divides_index(node))
            self.leaves[node] = tree.leaves
            if node in self._transparent:
                continue
            too_deep = tree.depth > (SOFT_DEPTH if val(node).dtype.itemsize < 4 else MAX_DEPTH)
            too_deep |= tree.divisions >= MAX_DIVISIONS
            too_large = too_deep or tree.operators > MAX_OPERATORS or len(tree.leaves) > MAX_LEAVES
            elements = self.memo.elements(node)
            repeated = tree.dear and node in broadcast and elements >= MIN_TABLE and reach[node] >= MIN_TABLE_READS
            wasteful = readers[node] > 1 + 1e-6 and not _worth_recomputing(node, tree, elements, reach[node])
            if too_large or repeated or wasteful:
                self.roots.add(node)


def _rereads(operation: Operation) -> bool:
    rule = operation.rule
    return rule.rereads and not (rule.tiles and rule.tiles(*operation.arguments))


def _is_dear(target: Any) -> bool:
    name = getattr(target, "__name__", "").partition(".")[0]
    return name in ("index", "gather", "index_select") or (name in OPERATORS and OPERATORS[name].cost >= 20)


def _worth_recomputing(node: Node, tree: _Tree, elements: int, reach: int) -> bool:
    read = sum(span_of(leaf).hint * val(leaf).dtype.itemsize for leaf in tree.leaves)
    cheap = read <= 1.25 * elements * val(node).dtype.itemsize or 4 * elements <= reach
    return cheap and tree.operators <= MAX_RECOMPUTED_OPERATORS
