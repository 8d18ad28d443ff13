"""Gives each node its role: run in ATen, computed once as a root, or inlined into whichever roots read it."""

from __future__ import annotations

from collections import Counter
from dataclasses import dataclass
from functools import cache, reduce
from typing import Any, NamedTuple

import torch
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_symbols, free_unbacked_symbols

from fxpasses._torch import size_hint
from fxpasses.fusion.ir import span_of, val
from fxpasses.fusion.lowering import RULES, Kind, Memo, Operation, call_of, is_view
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


@dataclass(slots=True)
class _Use:
    """How a tensor is read."""

    elements: int
    readers: float = 0  # how often each element is read
    fanout: int = 0
    reach: int = 0  # the most elements of any node that inlines it
    broadcast: bool = False


class _Uses(dict[Node, _Use]):
    def __missing__(self, node: Node) -> _Use:
        use = self[node] = _Use(size_hint(val(node).numel()))
        return use


class _Tree(NamedTuple):
    leaves: frozenset[Node]
    operators: int = 0
    depth: int = 0
    dear: bool = False  # it gathers, or calls a slow function
    divisions: int = 0


def _joined(a: _Tree, b: _Tree) -> _Tree:
    depth, divisions = max(a.depth, b.depth), max(a.divisions, b.divisions)
    return _Tree(a.leaves | b.leaves, a.operators + b.operators, depth, a.dear or b.dear, divisions)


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
    def __init__(self, graph: Graph, device_type: str, memo: Memo) -> None:
        self.symbols = input_symbols(graph)
        self.reasons: dict[Node, str] = {}  # of the calls left to ATen
        self.kinds: dict[Node, Kind] = {}  # of the fused nodes
        self.numbers: set[Node] = set()  # formulas of the symbols
        self.updates: list[Node] = []  # fused copies into inputs
        self.roots: set[Node] = set()
        self.shared: set[Node] = set()  # with more than one reader, looking through casts and views
        self.leaves: dict[Node, frozenset[Node]] = {}
        self._classify(graph, device_type)
        for node in with_visible_offsets(graph, self.reasons):
            if self.kinds.pop(node, None):
                self.reasons[node] = "a view counts from the start of its result's storage"
        self._separate_updates(graph)
        self._choose_roots(graph, memo)
        self.inlined = self.kinds.keys() - self.roots  # computed again by each root that reads them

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
            elif reason := why_not_fused(node, device_type, self.kinds) or self.reasons.get(call):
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
        while call_of(node).all_input_nodes and is_view(node):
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

    def _choose_roots(self, graph: Graph, memo: Memo) -> None:
        casts = {node for node in self.kinds if node.target in CASTS}
        # Views and widening casts: storing their source is never worse.
        transparent = {node for node, kind in self.kinds.items() if kind is Kind.VIEW}
        transparent.update(cast for cast in casts if _itemsize(cast) > _itemsize(cast.all_input_nodes[0]))
        uses, updates = _Uses(), set(self.updates)
        live: list[Node] = []
        since_mutation: set[Node] = set()
        for node in reversed(graph.nodes):
            if node in self.reasons or node.op == "output":
                sources = [self.base(source) for source in node.all_input_nodes]
                if node.op != "output" and mutates(node):
                    # What is read after a mutation, but defined before it, must be computed before it.
                    sources += map(self.base, since_mutation)
                    since_mutation = set()
                for source in filter(self.kinds.__contains__, sources):
                    uses[source].fanout += 1
                    self.roots.add(source)
            elif node in self.kinds and (node in uses or node in updates):
                live.append(node)
                operation, kind = memo.operation(node), self.kinds[node]
                since_mutation.discard(node)
                since_mutation.update(operation.operands)
                if kind is Kind.REDUCTION or node in updates:
                    self.roots.add(node)
                own, inlined, view = uses[node], node not in self.roots, kind is Kind.VIEW
                passes_on = inlined and node in transparent
                for use in map(uses.__getitem__, operation.operands):
                    part = own.elements / use.elements if view and own.elements < use.elements else 1
                    use.readers += own.readers * part if passes_on else part
                    use.fanout += own.fanout if view or node in casts else 1
                    use.reach = max(use.reach, own.elements, own.reach * inlined)
                    use.broadcast |= (passes_on and own.broadcast) or 4 * use.elements <= own.elements
                rereads = _rereads(operation)
                for source in operation.operands[: rereads or node in updates]:
                    while source in transparent and (rereads or source not in casts):
                        source = memo.operation(source).operands[0]
                    self.roots.update([source] if source in self.kinds else [])
        self.shared = {node for node, use in uses.items() if use.fanout > 1}
        self._limit_inlining(live[::-1], memo, transparent, uses)

    def _limit_inlining(self, nodes: list[Node], memo: Memo, transparent: set[Node], uses: _Uses) -> None:
        trees: dict[Node, _Tree] = {}  # of the inlined nodes
        for node in nodes:
            operation = memo.operation(node)
            parts = [trees.get(x) or _Tree(frozenset([x])) for x in operation.operands]
            leaves, operators, depth, dear, divisions = reduce(_joined, parts or [_Tree(frozenset())])
            if operation.rule.window:
                operators = (operators + 2) * operation.rule.window(*operation.arguments)
            dear = dear or _is_dear(node.target)
            tree = _Tree(leaves, operators + 1, depth + 1, dear, divisions + divides_index(node))
            self.leaves[node] = leaves
            if node not in self.roots and (node in transparent or _can_inline(node, tree, uses[node])):
                trees[node] = tree
            else:
                self.roots.add(node)


def _can_inline(node: Node, tree: _Tree, use: _Use) -> bool:
    too_deep = tree.depth > (SOFT_DEPTH if _itemsize(node) < 4 else MAX_DEPTH) or tree.divisions >= MAX_DIVISIONS
    too_large = too_deep or tree.operators > MAX_OPERATORS or len(tree.leaves) > MAX_LEAVES
    repeated = tree.dear and use.broadcast and use.elements >= MIN_TABLE and use.reach >= MIN_TABLE_READS
    return not (too_large or repeated) and (use.readers <= 1 + 1e-6 or _worth_recomputing(node, tree, use))


def _itemsize(node: Node) -> int:
    return val(node).dtype.itemsize


def _rereads(operation: Operation) -> int:
    rule = operation.rule
    return 0 if rule.tiles and rule.tiles(*operation.arguments) else rule.rereads


def _is_dear(target: Any) -> bool:
    name = getattr(target, "__name__", "").partition(".")[0]
    return name in ("index", "gather", "index_select") or (name in OPERATORS and OPERATORS[name].cost >= 20)


def _worth_recomputing(node: Node, tree: _Tree, use: _Use) -> bool:
    read = sum(span_of(leaf).hint * _itemsize(leaf) for leaf in tree.leaves)
    cheap = read <= 1.25 * use.elements * _itemsize(node) or 4 * use.elements <= use.reach
    return cheap and tree.operators <= MAX_RECOMPUTED_OPERATORS
