"""What a kernel may assume of run-time sizes and pointers. Calls that agree on it share one kernel."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from torch.fx import Node

from fxpasses.fusion.builder import Builder, moved_stores, polys_of, substituted
from fxpasses.fusion.index import Axis, Poly, Quotient, Symbol
from fxpasses.fusion.ir import Region, span_of

WIDEST_VECTOR = 16
SAMPLED = (1 / 2, 1 / 6, 5 / 6)  # how far through a bucket its plan is judged


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)


def floor_power(n: int) -> int:
    return 1 << max(n, 1).bit_length() - 1


def ceil_power(n: int) -> int:
    return floor_power(2 * n - 1)


@dataclass(frozen=True)
class Bucket:
    """A symbol's value is from `least` to `bound`, and a multiple of `factor`."""

    least: int
    bound: int
    factor: int

    @staticmethod
    def around(n: int) -> Bucket:
        half = floor_power(n - 1)
        return Bucket(half + 1 if half > 1 else 0, 2 * half, math.gcd(n, WIDEST_VECTOR))

    def sample(self, fraction: float, step: int) -> int:
        """An odd multiple of `step`, about that far through."""
        multiple = int(self.least + fraction * (self.bound - self.least)) // step
        return min((multiple | 1) * step, self.bound)


@dataclass(frozen=True)
class Facts:
    buckets: Mapping[Symbol, Bucket] = field(default_factory=dict)
    offsets: Mapping[Node, int] = field(default_factory=dict)  # elements past a 16-byte boundary, where not 0

    @staticmethod
    def around(values: Mapping[Symbol, int], offsets: Mapping[Node, int] | None = None) -> Facts:
        """`dynamic=True` also makes symbols of sizes that never change, so of several, those as traced are exact."""
        buckets = {}
        for symbol, n in values.items():
            exact = len(values) > 1 and n == symbol.hint and n > 1
            buckets[symbol] = Bucket(n, n, math.gcd(n, WIDEST_VECTOR)) if exact else Bucket.around(n)
        return Facts(buckets, offsets or {})

    def at(self, values: Mapping[Symbol, int]) -> Facts:
        """Those of one call to the kernel that was written for these."""
        return Facts({symbol: Bucket(n, n, self.buckets[symbol].factor) for symbol, n in values.items()}, self.offsets)

    def samples(self, run: Poly, width: int) -> list[Facts]:
        """Aligned only as far as vectors along `run` need, or factors that change no code would change the plan."""
        steps = {
            symbol: math.gcd(*multiple.terms.values()) for symbol, multiple in self.exposing(run, width)[0].items()
        }
        return [
            self.at({symbol: bucket.sample(fraction, steps.get(symbol, 1)) for symbol, bucket in self.buckets.items()})
            for fraction in SAMPLED
        ]

    def bound(self, size: Poly) -> int:
        return size.evaluate(lambda symbol: self.buckets[symbol].bound)

    def factor(self, size: Poly) -> int:
        """The largest vector width that surely divides a size."""
        return math.gcd(size.evaluate(lambda symbol: self.buckets[symbol].factor), WIDEST_VECTOR)

    def exposing(self, size: Poly, width: int) -> tuple[dict[Symbol, Poly], Facts]:
        """Symbols rewritten as multiples of new ones, as far as it takes to show that `width` divides `size`."""
        rewritten, buckets = {}, dict(self.buckets)
        for symbol in dict.fromkeys(symbols_of(size)):
            missing = width // math.gcd(*size.terms.values(), width)
            bucket = self.buckets[symbol]
            if (step := math.gcd(missing, bucket.factor)) > 1:
                smaller = Symbol(f"({symbol.name})/{step}", symbol.expr / step, symbol.hint // step)
                rewritten[symbol] = Poly.of(smaller) * step
                buckets[smaller] = Bucket(ceil_div(bucket.least, step), bucket.bound // step, bucket.factor // step)
                size = size.substitute(rewritten)
        return rewritten, Facts(buckets, self.offsets)


def with_constants(region: Region, facts: Facts) -> Region:
    """The region with numbers in place of the symbols whose values are known."""
    known: dict[Any, Poly] = {symbol: Poly.of(b.bound) for symbol, b in facts.buckets.items() if b.least == b.bound}
    if not known:
        return region
    axes = {axis: Axis(axis.extent.substitute(known)) for axis in region.axes}
    known |= {old: Poly.of(new) for old, new in axes.items()}
    roots = [*(store.value for store in region.stores), *region.held]
    new = Builder().rewrite(roots, lambda value, _: value if value.op == "scalar" else None, known)
    stores = tuple(moved_stores(region.stores, new, known))
    held = tuple(dict.fromkeys(new[value] for value in region.held))
    reduced, segment = substituted((region.reduced, region.segment), known)
    return Region(tuple(axes.values()), reduced, segment, stores, held, region.nodes)


def symbols_of(poly: Poly) -> Iterator[Symbol]:
    for variable, symbols in poly.terms:
        yield from symbols
        if isinstance(variable, Quotient):
            yield from symbols_of(variable.numerator + variable.divisor)
        elif variable:
            yield from symbols_of(variable.extent)


def region_symbols(region: Region) -> list[Symbol]:
    polys = [axis.extent for axis in region.axes] + [span_of(tensor) for tensor in region.tensors]
    polys += [store.access.address for store in region.stores]
    polys += [poly for value in region.values for poly in polys_of(value.attr)]
    return list(dict.fromkeys(symbol for poly in polys for symbol in symbols_of(poly)))


def evaluate(size: Poly, bound: Mapping[Any, Any]) -> int:
    return size.evaluate(lambda symbol: int(symbol.expr.xreplace(bound)))
