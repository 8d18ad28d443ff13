"""Index arithmetic: integer polynomials that are affine in the loop variables.

There is no remainder: `p % d` is `p - d * (p // d)`, so a reshape that is undone cancels by plain addition.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import TYPE_CHECKING, Any

import sympy
import torch

from fxpasses._torch import FloorDiv
from fxpasses.fusion.caching import cached_property

if TYPE_CHECKING:
    from fxpasses.fusion.ir import Value


@dataclass(frozen=True, order=True)
class Symbol:
    """A factor of a size that is known only at run time. It is never negative."""

    name: str
    expr: Any = field(compare=False)
    hint: int = field(compare=False)


@dataclass(frozen=True, eq=False)
class Axis:
    """A loop variable in [0, extent)."""

    extent: Poly
    name: str = ""


@dataclass(frozen=True)
class Quotient:
    numerator: Poly
    divisor: Poly


@dataclass(frozen=True)
class Indirect:
    """A computed index, already checked to lie in [0, extent)."""

    value: Value
    extent: Poly


Variable = Axis | Quotient | Indirect
Term = tuple[Variable | None, tuple[Symbol, ...]]
_CONSTANT: Term = (None, ())


class Poly:
    """A sum of terms `integer * symbols * variable`. A size is a single term without a variable."""

    def __init__(self, terms: Mapping[Term, int] = {}) -> None:
        """No factor is zero. `_collect` takes terms that may repeat or cancel."""
        self.terms = terms
        self.constant = terms.get(_CONSTANT) if len(terms) == 1 else None if terms else 0

    @staticmethod
    def of(x: Poly | Variable | Symbol | int) -> Poly:
        if isinstance(x, Poly):
            return x
        if isinstance(x, int):
            return _constant(x)
        return Poly({(None, (x,)) if isinstance(x, Symbol) else (x, ()): 1})

    @cached_property
    def _hash(self) -> int:
        return hash(frozenset(self.terms.items()))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return self.terms == other.terms if isinstance(other, Poly) else self.constant == other

    def __add__(self, other: Poly | int) -> Poly:
        other = Poly.of(other)
        if self.constant is not None and other.constant is not None:
            return _constant(self.constant + other.constant)
        if not (self.terms and other.terms):
            return self if self.terms else other
        return _collect([*self.terms.items(), *other.terms.items()])

    def __neg__(self) -> Poly:
        return self * -1

    def __sub__(self, other: Poly | int) -> Poly:
        return self + other * -1

    def __mul__(self, other: Poly | int) -> Poly:
        other = Poly.of(other)
        if self.constant is not None and other.constant is not None:
            return _constant(self.constant * other.constant)
        return self if other.constant == 1 else _collect(self._times(other))

    def _times(self, other: Poly) -> list[tuple[Term, int]]:
        if (number := other.constant) is not None:
            return [(term, factor * number) for term, factor in self.terms.items()]
        assert not (self.variables and other.variables), "an index is affine in its variables"
        return [
            ((v or w, tuple(sorted(s + t))), a * b)
            for (v, s), a in self.terms.items()
            for (w, t), b in other.terms.items()
        ]

    __radd__, __rmul__ = __add__, __mul__

    def __floordiv__(self, other: Poly | int) -> Poly:
        divisor = Poly.of(other)
        if divisor.constant == 1:
            return self
        whole, rest = self._split(divisor)
        if rest.is_below(divisor):
            return whole
        for variable in rest.variables:
            step = _gcd(rest.stride(variable), divisor)
            coarse, fine = rest._split(step)
            if step != 1 and fine.is_below(step):
                return whole + coarse // (divisor // step)
        inner = rest.variables[0] if len(rest.variables) == 1 else None
        if isinstance(inner, Quotient) and rest == Poly.of(inner):
            return whole + inner.numerator // (inner.divisor * divisor)
        return whole + Poly.of(Quotient(rest, divisor))

    def __mod__(self, other: Poly | int) -> Poly:
        return self - (self // other) * other

    def _split(self, divisor: Poly) -> tuple[Poly, Poly]:
        """`whole` and `rest` with `self == whole * divisor + rest`."""
        (((_, symbols), number),) = divisor.terms.items()
        whole, rest = [], []
        for (variable, own), factor in self.terms.items():
            left = _without(own, symbols)
            if left is not None and (factor % number == 0 or (variable, own) == _CONSTANT):
                whole.append(((variable, left), factor // number))
                factor %= number
            rest.append(((variable, own), factor))
        return _collect(whole), _collect(rest)

    def is_below(self, size: Poly) -> bool:
        """Whether this provably lies in [0, size)."""
        if not self.terms:
            return True
        high = self.upper_bound
        return self.is_nonnegative and high is not None and (size - 1 - high).is_nonnegative

    @property
    def is_at_least_zero(self) -> bool:
        """Like `is_nonnegative`, but it also uses the variables' extents."""
        deficit = (-self).upper_bound
        return deficit is not None and (-deficit).is_nonnegative

    def multiple_of(self, size: Poly | int) -> bool:
        return not self._split(Poly.of(size))[1].terms

    @cached_property
    def is_nonnegative(self) -> bool:
        return all(factor > 0 for factor in self.terms.values()) and all(
            v.numerator.is_nonnegative for v in self.variables if isinstance(v, Quotient)
        )

    @cached_property
    def upper_bound(self) -> Poly | None:
        """The largest value, given that no variable is negative; None where it has no closed form."""
        parts = []
        for (variable, symbols), factor in self.terms.items():
            part = Poly({(None, symbols): factor})
            if isinstance(variable, Quotient):
                high = variable.numerator.upper_bound
                if high is None or not variable.numerator.is_nonnegative or (high // variable.divisor).variables:
                    return None
                part *= high // variable.divisor
            elif variable:
                part *= variable.extent - 1
            if factor > 0 or not variable:
                parts.append(part)
        return total(parts)

    @cached_property
    def variables(self) -> tuple[Variable, ...]:
        return tuple(dict.fromkeys(variable for variable, _ in self.terms if variable))

    @cached_property
    def leaves(self) -> tuple[Axis | Indirect, ...]:
        """The variables, looking inside quotients."""
        found: list[Axis | Indirect] = []
        for v, _ in self.terms:
            if v:
                found += v.numerator.leaves if isinstance(v, Quotient) else (v,)
        return tuple(dict.fromkeys(found))

    @cached_property
    def axes(self) -> frozenset[Axis]:
        found: set[Axis] = set()
        for v, _ in self.terms:
            if isinstance(v, Axis):
                found.add(v)
            elif v:
                found |= v.numerator.axes if isinstance(v, Quotient) else v.value.axes
        return frozenset(found)

    def stride(self, variable: Variable) -> Poly:
        return Poly({(None, symbols): factor for (v, symbols), factor in self.terms.items() if v == variable})

    def substitute(self, replacements: Mapping[Any, Poly]) -> Poly:
        """Replace axes, indirect indices and symbols, and simplify again."""
        terms, changed = [], False
        for term, factor in self.terms.items():
            variable, symbols = term
            if isinstance(variable, Quotient):
                part = variable.numerator.substitute(replacements) // variable.divisor.substitute(replacements)
            elif variable in replacements:
                part = replacements[variable]
            elif symbols:
                part = Poly.of(variable or 1)
            else:
                terms.append((term, factor))
                continue
            for symbol in symbols:
                part *= replacements.get(symbol, Poly.of(symbol))
            if len(self.terms) == 1:
                return part * factor
            terms += part._times(_constant(factor))
            changed = True
        return _collect(terms) if changed else self

    def evaluate(self, lookup: Callable[[Any], Any]) -> Any:
        """The value, given that of each symbol, axis and indirect index: numbers or tensors."""
        result = 0
        for (variable, symbols), factor in self.terms.items():
            part = factor * math.prod(map(lookup, symbols))
            if isinstance(variable, Quotient):
                part = part * (variable.numerator.evaluate(lookup) // variable.divisor.evaluate(lookup))
            elif variable:
                part = part * lookup(variable)
            result = result + part
        return result

    @cached_property
    def hint(self) -> int:
        """A size's value for the example inputs."""
        return self.evaluate(lambda symbol: symbol.hint) if self.constant is None else self.constant


def _collect(terms: Iterable[tuple[Term, int]]) -> Poly:
    sums: dict[Term, int] = {}
    for term, factor in terms:
        sums[term] = sums.get(term, 0) + factor
    return Poly({term: factor for term, factor in sums.items() if factor} if 0 in sums.values() else sums)


@lru_cache(maxsize=4096)
def _constant(n: int) -> Poly:
    return _collect([(_CONSTANT, n)])


ZERO, ONE = Poly.of(0), Poly.of(1)
Index = tuple[Poly, ...]


def total(parts: Iterable[Poly]) -> Poly:
    return _collect([term for part in parts for term in part.terms.items()])


def product(sizes: Iterable[Poly]) -> Poly:
    return math.prod(sizes, start=ONE)


def axes_of(polys: Iterable[Poly]) -> frozenset[Axis]:
    return frozenset().union(*[poly.axes for poly in polys])


def extent_of(axes: Iterable[Axis]) -> Poly:
    return product(axis.extent for axis in axes)


def dot(index: Sequence[Poly], strides: Sequence[Poly]) -> Poly:
    return _collect([term for i, stride in zip(index, strides, strict=True) for term in i._times(stride)])


def flatten(index: Sequence[Poly], shape: Sequence[Poly]) -> Poly:
    return dot(index, [product(shape[d + 1 :]) for d in range(len(shape))])


def unflatten(flat: Poly, shape: Sequence[Poly]) -> Index:
    index, outer = [], ZERO
    for d, size in enumerate(shape):
        quotient = outer if size == 1 else flat // product(shape[d + 1 :])
        index.append(quotient - outer * size)
        outer = quotient
    return tuple(index)


def size(n: int | torch.SymInt) -> Poly:
    """A traced size, stride or offset as a single term."""
    if isinstance(n, int):
        return _constant(n)
    return _factorise(n.node.expr, n.node.shape_env)


@lru_cache(maxsize=1024)
def _factorise(expr: Any, shape_env: Any) -> Poly:
    expr = expr.replace(FloorDiv, lambda a, b: a / b if (a / b).is_integer else FloorDiv(a, b))  # as in n**2 // n
    number, factors = sympy.factor(expr).as_coeff_mul()
    powers = [factor.as_base_exp() for factor in factors]
    vanishes = expr.xreplace(shape_env.backed_var_to_val) == 0  # then the example does not show its factors' signs
    if vanishes or not (number.is_Integer and all(n.is_Integer and n > 0 for _, n in powers)):
        number, powers = 1, [(expr, 1)]
    result = Poly.of(int(number))
    for base, n in powers:
        hint = int(base.xreplace(shape_env.backed_var_to_val))
        sign = -1 if hint < 0 else 1
        result *= product([Poly.of(Symbol(str(base * sign), base * sign, abs(hint))) * sign] * n)
    return result


def _without(symbols: tuple[Symbol, ...], factors: tuple[Symbol, ...]) -> tuple[Symbol, ...] | None:
    left = list(symbols)
    for factor in factors:
        if factor not in left:
            return None
        left.remove(factor)
    return tuple(left)


def _gcd(a: Poly, b: Poly) -> Poly:
    number = math.gcd(*a.terms.values(), *b.terms.values())
    common: tuple[Symbol, ...] = ()
    for symbol in next(iter(b.terms))[1]:
        if all(_without(symbols, (*common, symbol)) is not None for _, symbols in a.terms):
            common += (symbol,)
    return Poly({(None, common): number})
