"""A region: a short SSA program over one iteration space."""

from __future__ import annotations

import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from operator import mul
from typing import Any

import torch
from torch.fx import Node

from fxpasses.fusion.caching import cached_property
from fxpasses.fusion.index import Axis, Index, Poly, size, total
from fxpasses.passes.values import is_static

Mask = tuple[Poly, ...]  # true where none of them is negative


def val(node: Node) -> Any:
    return node.meta["val"]


def shape_of(node: Node) -> Index:
    return tuple(map(size, val(node).shape))


def strides_of(node: Node) -> Index:
    return tuple(map(size, val(node).stride()))


def position_type(extent: Poly) -> torch.dtype:
    return torch.int32 if 0 < (extent.constant or 0) < 2**30 else torch.int64


def span_of(node: Node) -> Poly:
    """The number of elements from a tensor's first to its last in memory."""
    x = val(node)
    if is_static(x):
        return Poly.of(sum(map(mul, x.shape, x.stride())) - sum(x.stride()) + 1)
    return total((n - 1) * stride for n, stride in zip(shape_of(node), strides_of(node), strict=True)) + 1


@dataclass(frozen=True)
class Access:
    """One element of a tensor in memory, counted from the tensor's first. Where the mask is false, a load gives 0."""

    tensor: Node
    address: Poly
    mask: Mask = ()

    @property
    def dtype(self) -> torch.dtype:
        return val(self.tensor).dtype

    @cached_property
    def elements(self) -> int:
        """How many the whole iteration space touches."""
        return min(math.prod([axis.extent.hint for axis in self.address.axes]), span_of(self.tensor).hint)

    @property
    def bytes(self) -> int:
        return self.elements * self.dtype.itemsize


@dataclass(frozen=True)
class Reduction:
    kind: str
    axes: frozenset[Axis]


@dataclass(eq=False, slots=True)  # never changed, but a frozen one takes several times as long to make
class Value:
    """`op` is a row of the operator table, or one of these, with `attr`:

    const    a number                     scalar   a 0-dim CPU tensor, or (sympy expression, example)
    index    a Poly                       inside   a Mask
    load     an Access                    random   (stream, position): uniform in [0, 1) from the seed in args[0]
    cast     None, or a removable Rounding         bitcast  None
    reduce   a Reduction                  field    which result of the reduction in args[0]
    checked  (extent, mask): args[0] as an index, an error where it is out of range
    series   (Access, stride, count): the sum of `count` elements, `stride` apart

    Values used as indirect indices in `attr` come last in `args`.
    """

    op: str
    dtype: torch.dtype
    args: tuple[Value, ...]
    attr: Any
    axes: frozenset[Axis]  # those it varies along
    stage: int  # how many reductions, one after the other, it waits for


def loads_of(values: Iterable[Value]) -> list[Access]:
    return [value.attr if value.op == "load" else value.attr[0] for value in values if value.op in ("load", "series")]


def term_of(series: Value, number: Poly) -> Access:
    """Past the last term, its mask is false."""
    first, stride, count = series.attr
    return Access(first.tensor, first.address + number * stride, (*first.mask, count - number - 1))


@dataclass(frozen=True)
class Store:
    access: Access
    value: Value
    axes: frozenset[Axis]
    in_place: bool


@dataclass(frozen=True, eq=False)
class Region:
    """Every reduction runs over `reduced`, over `segment`, or, if nothing but stores wait for it, over all the rest."""

    axes: tuple[Axis, ...]  # slowest in memory first
    reduced: frozenset[Axis]
    segment: frozenset[Axis]  # the fastest of the kept axes
    stores: tuple[Store, ...]
    held: tuple[Value, ...]  # what a later pass over the elements needs from an earlier one
    nodes: tuple[Node, ...] = field(repr=False)

    @cached_property
    def values(self) -> list[Value]:
        return reachable(store.value for store in self.stores)

    @cached_property
    def loads(self) -> list[Access]:
        return loads_of(self.values)

    @cached_property
    def accesses(self) -> list[Access]:
        return [*(store.access for store in self.stores), *self.loads]

    @cached_property
    def tensors(self) -> list[Node]:
        return list(dict.fromkeys(access.tensor for access in self.accesses))

    @cached_property
    def scalars(self) -> list[Value]:
        return [value for value in self.values if value.op == "scalar"]

    @cached_property
    def reductions(self) -> list[Value]:
        return [value for value in self.values if value.op == "reduce"]

    @cached_property
    def crosswise(self) -> list[Value]:
        """The reductions over the kept axes, such as a layer norm's weight gradient."""
        return [value for value in self.reductions if value.attr.axes not in (self.reduced, self.segment)]

    @cached_property
    def phases(self) -> list[list[Value | Store]]:
        """The reductions fed and the stores made by each pass over the elements."""
        work: list[tuple[int, Value | Store]]
        work = [(value.stage - 1, value) for value in self.reductions if value.attr.axes != self.segment]
        stores = [store for store in self.stores if len(store.axes) == len(self.axes)]
        last = max([stage for stage, _ in work] + [store.value.stage for store in stores])
        # A tensor that is updated in place must keep its old values until the last pass has read them.
        work += [(last if store.in_place else store.value.stage, store) for store in stores]
        return [[item for at, item in work if at == stage] for stage in sorted({at for at, _ in work})]

    def held_among(self, computed: Iterable[Value]) -> list[Value]:
        """The held values that a phase has at hand if it computes these: they, and their narrowed copies."""
        at_hand = set(computed)
        return [value for value in self.held if value in at_hand or (value.op == "cast" and value.args[0] in at_hand)]

    @cached_property
    def bytes(self) -> int:
        """The least memory traffic: each tensor read once and written once."""
        return bytes_touched(self.loads) + bytes_touched(store.access for store in self.stores)


def bytes_touched(accesses: Iterable[Access]) -> int:
    """Windows and pieces of one tensor add up to no more than all of it."""
    sums: Counter[Node] = Counter()
    for access in accesses:
        sums[access.tensor] += access.bytes
    return sum(min(size, span_of(tensor).hint * val(tensor).dtype.itemsize) for tensor, size in sums.items())


def inputs_of(work: Iterable[Value | Store]) -> list[Value]:
    """The values that a phase consumes."""
    return [value for item in work for value in ((item.value,) if isinstance(item, Store) else item.args)]


def reachable(roots: Iterable[Value], stop: Callable[[Value], bool] | None = None) -> list[Value]:
    """The values that `roots` depend on, operands first. Those where `stop` holds are listed but not looked into."""
    order: dict[Value, None] = {}
    stack: list[tuple[Any, Iterator[Value]]] = [(None, iter(roots))]
    while stack:
        for value in stack[-1][1]:
            if value in order:
                continue
            if value.args and not (stop and stop(value)):
                stack.append((value, iter(value.args)))
                break
            order[value] = None
        else:
            order[stack.pop()[0]] = None
    return list(order)[:-1]


def lead_access(accesses: Iterable[Access]) -> Access:
    """The access that sets the order of the loops: the first of those that cover the most elements."""
    return max(accesses, key=lambda access: access.elements)


def memory_order(axes: Iterable[Axis], lead: Access) -> tuple[Axis, ...]:
    def stride(axis: Axis) -> float:
        return abs(lead.address.stride(axis).hint) or (1 if axis in lead.address.axes else float("inf"))

    return tuple(sorted(axes, key=stride, reverse=True))


def fastest_axis(access: Access) -> Axis | None:
    """The axis along which consecutive elements are adjacent."""
    address = access.address
    return next((v for v in address.variables if isinstance(v, Axis) and address.stride(v) == 1), None)
