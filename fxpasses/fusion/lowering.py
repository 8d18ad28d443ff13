"""Lowers FX nodes to IR values, one element at a time, by the rules in `rules/`."""

from __future__ import annotations

import operator
from collections.abc import Callable, Container
from dataclasses import dataclass, replace
from enum import Enum, auto
from functools import cache
from typing import Any, NamedTuple

import sympy
import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.experimental.symbolic_shapes import statically_known_true

from fxpasses.fusion.builder import Builder, Number
from fxpasses.fusion.index import ZERO, Index, Indirect, Poly, dot, flatten, size
from fxpasses.fusion.ir import Access, Mask, Value, shape_of, strides_of, val
from fxpasses.passes.operators import named_arguments


class Kind(Enum):
    VIEW = auto()  # an alias of its first argument
    ELEMENT = auto()  # each element is a formula of a few operand elements
    REDUCTION = auto()


@dataclass(frozen=True)
class Rule:
    """Every function takes the operator's arguments in schema order, with defaults filled in."""

    kind: Kind
    lower: Callable[..., Value]  # takes a Site first
    refuse: Callable[..., str | None] | None = None  # takes the node first; says why this call cannot fuse
    dims: Callable[..., Any] | None = None  # a reduction's `dim`
    rereads: int = 0  # of so many of its first tensors, it reads each element several times
    tiles: Callable[..., bool] | None = None  # but this call reads each once, and only a few for a result
    window: Callable[..., int] | None = None  # the places that it reads for one result, each written out
    ignores: int | None = None  # an argument whose elements it does not read


RULES: dict[Any, Rule] = {}


def lowers(*targets: Any, kind: Kind = Kind.ELEMENT, **traits: Any) -> Callable[[Callable[..., Value]], Any]:
    def register(lower: Callable[..., Value]) -> Callable[..., Value]:
        RULES.update(dict.fromkeys(targets, Rule(kind, lower, **traits)))
        return lower

    return register


def call_of(node: Node) -> Node:
    """The node that names the operator: for one of several results, the call that made them all."""
    return node.all_input_nodes[0] if node.target is operator.getitem else node


def is_view(node: Node) -> bool:
    return getattr(call_of(node).target, "is_view", False)


def arguments(call: Node) -> list[Any]:
    return list(named_arguments(call).values())


class Operation(NamedTuple):
    """A fusible node's call, read once."""

    call: Node
    rule: Rule
    dtype: torch.dtype
    arguments: list[Any]
    operands: list[Node]  # the tensors whose elements it reads, once for each mention

    @staticmethod
    def of(node: Node) -> Operation:
        call = call_of(node)
        rule, args = RULES[call.target], arguments(call)
        read = args if rule.ignores is None else [*args[: rule.ignores], *args[rule.ignores + 1 :]]
        mentioned: list[Node] = []
        map_arg(read, mentioned.append)
        return Operation(call, rule, val(node).dtype, args, list(filter(is_tensor, mentioned)))


def _units(node: Node) -> list[tuple[int, Poly]]:
    """The dimensions that broadcast, and their sizes: 1, or a formula such as `n - (n + 1) // 2` that is 1 now."""
    return [(d, size(n)) for d, n in enumerate(val(node).shape) if (n if type(n) is int else size(n).hint) == 1]


class Memo:
    """What is asked about each node many times. It holds for as long as the graph does not change."""

    def __init__(self) -> None:
        self.operation, self.units = cache(Operation.of), cache(_units)


def is_tensor(arg: Any) -> bool:
    return isinstance(arg, Node) and isinstance(val(arg), torch.Tensor)


def size_argument(arg: Node | int) -> Poly:
    return size(val(arg) if isinstance(arg, Node) else arg)


def signed_argument(arg: Node | int) -> Poly:
    """A number whose sign may change between calls, as the difference of two that are never negative."""
    n = val(arg) if isinstance(arg, Node) else arg
    return size(n) if statically_known_true(n >= 0) else size(torch.sym_max(n, 0)) - size(torch.sym_max(-n, 0))


def reduced_dims(node: Node) -> tuple[Node, list[int]]:
    """A reduction's input, and the dimensions of it that go."""
    call = call_of(node)
    source, *rest = arguments(call)
    dims = RULES[call.target].dims(*rest)  # type: ignore[misc]
    rank = val(source).ndim
    dims = [dims] if isinstance(dims, int) else dims
    return source, sorted({d % rank for d in dims or range(rank)} if rank else ())


class Seeds:
    """The one random number that a graph draws from torch's generator; each dropout has its own stream under it."""

    def __init__(self) -> None:
        self.nodes: dict[torch.device, Node] = {}
        self.streams: dict[Node, int] = {}

    def of(self, device: torch.device) -> Node:
        if device not in self.nodes:
            limits: Any = (-(2**63), 2**63 - 1, [])
            node = Graph().call_function(torch.ops.aten.randint.low, limits, {"dtype": torch.int64, "device": device})
            node.meta["val"] = torch.empty((), dtype=torch.int64, device="meta")
            self.nodes[device] = node
        return self.nodes[device]


class Lowering:
    """Computes the nodes that are `inlined`, and loads the others, unless it was told that they are `local`."""

    def __init__(
        self, inlined: Container[Node], shared: Container[Node], memo: Memo, seeds: Seeds, device_type: str
    ) -> None:
        self.build, self.memo = Builder(), memo
        self.inlined, self.shared, self.seeds, self.device_type = inlined, shared, seeds, device_type
        self.local: dict[Node, Value] = {}
        self.visited: dict[Node, None] = {}
        self._read: dict[tuple[Node, Index, Mask], list[Value]] = {}

    def read(self, node: Node, index: Index, mask: Mask = ()) -> Value:
        if node in self.local:
            return self.local[node]
        if not (known := self._read.setdefault((node, index, mask), [])):  # hashing an index is dear: do it once
            if node in self.inlined:
                known.append(self.compute(node, index, mask))
            elif val(node).device.type != self.device_type:
                known.append(self.build.make("scalar", val(node).dtype, attr=node))
            else:
                known.append(self.load(Access(node, dot(index, strides_of(node)), mask)))
        return known[0]

    def load(self, access: Access) -> Value:
        return self.build.make("load", access.dtype, attr=access)

    def compute(self, node: Node, index: Index, mask: Mask = ()) -> Value:
        """One element of `node`. A reduction takes an index into its input."""
        call, rule, dtype, args, _ = self.memo.operation(node)
        value = rule.lower(Site(self, self.build, node, dtype, index, mask), *args)
        self.visited[call] = None
        return self.build.cast(value, dtype)


@dataclass(slots=True)
class Site:
    """The element that a rule is asked for. Where `mask` is false it is not used, and `index` may be out of range."""

    lowering: Lowering
    build: Builder
    node: Node
    dtype: torch.dtype
    index: Index
    mask: Mask

    @property
    def result(self) -> Any:
        """Which of the operator's results this is."""
        return self.node.args[1] if self.node.target is operator.getitem else 0

    def read(self, node: Node, index: Any) -> Value:
        index = list(index)
        for d, n in self.lowering.memo.units(node):
            index[d] = ZERO if n.constant else index[d] % n
        return self.lowering.read(node, tuple(index), self.mask)

    def operand(self, arg: Node | Number, dtype: torch.dtype | None = None) -> Value:
        """A tensor broadcast to this element, a run-time number or a constant."""
        dtype = dtype or self.dtype
        if not isinstance(arg, Node):
            return self.build.const(arg, dtype)
        x = val(arg)
        if isinstance(x, torch.Tensor):
            return self.build.cast(self.read(arg, self.index[len(self.index) - x.ndim :]), dtype)
        if isinstance(x, Number):
            return self.build.const(x, dtype)
        own = torch.float64 if isinstance(x, torch.SymFloat) else torch.int64
        return self.build.cast(self.build.make("scalar", own, attr=(x.node.expr, x.node.hint)), dtype)

    def within(self, mask: Mask, inside: Callable[[Site], Value], outside: Value) -> Value:
        """`inside`'s value where `mask` holds; it loads nothing elsewhere."""
        mask = tuple(condition for condition in mask if not condition.is_nonnegative)
        value = inside(replace(self, mask=self.mask + mask))
        return self.build.select(mask, self.build.cast(value, outside.dtype), outside)

    def checked(self, position: Value, extent: Poly) -> Poly:
        value = self.build.make("checked", torch.int64, (position,), (extent, self.mask))
        return Poly.of(Indirect(value, extent))

    def clamped(self, position: Value, extent: Poly) -> Poly:
        b = self.build
        below = b.apply("minimum", position, b.index(extent - 1, position.dtype))
        return Poly.of(Indirect(b.apply("maximum", below, 0), extent))

    def uniform(self) -> Value:
        seeds = self.lowering.seeds
        seed = self.lowering.load(Access(seeds.of(val(self.node).device), ZERO))
        number = seeds.streams.setdefault(call_of(self.node), len(seeds.streams))
        stream = self.build.make("scalar", torch.int64, attr=(sympy.Integer(number), number))  # so layers share kernels
        # Counting in memory order lets the elements of one vector share a block of random bits.
        order = sorted(range(len(self.index)), key=lambda d: -strides_of(self.node)[d].hint)
        position = flatten([self.index[d] for d in order], [shape_of(self.node)[d] for d in order])
        return self.build.make("random", torch.float32, (seed, stream), position)
