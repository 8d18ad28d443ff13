"""One region's device function while it is written: its names, parameters, memory and index arithmetic."""

from __future__ import annotations

import math
from collections.abc import Iterable
from functools import cache
from typing import Any

import sympy
import torch
from torch.fx import Node

from fxpasses._torch import real_tensors
from fxpasses.cuda.sizes import Bucket, Facts, ceil_div
from fxpasses.fusion.index import Axis, Poly, Quotient, Symbol
from fxpasses.fusion.ir import Value, val

_TYPES = {
    torch.bool: "bool",
    torch.uint8: "unsigned char",
    torch.int8: "signed char",
    torch.int16: "short",
    torch.int32: "int",
    torch.int64: "int64",
    torch.float16: "half",
    torch.bfloat16: "bfloat16",
    torch.float32: "float",
    torch.float64: "double",
    torch.float8_e5m2: "e5m2",
}


@cache
def c_type(dtype: torch.dtype) -> str:
    """torch releases differ on two of fp8's roundings, so eager is asked."""
    if dtype == torch.float8_e4m3fn:
        return "e4m3" if math.isnan(_rounded(1e4, dtype)) else "e4m3_saturating"
    if dtype == torch.float8_e8m0fnu:
        return "e8m0" if _rounded(1.25 * 2**-127, dtype) == 2**-127 else "e8m0_rounding_up"
    return _TYPES[dtype]


def _rounded(number: float, dtype: torch.dtype) -> float:
    with real_tensors():
        return torch.tensor(number, dtype=torch.float32, device="cpu").to(dtype).item()


def parameter_type(parameter: Node | Symbol | Poly | Value) -> str:
    if isinstance(parameter, Node):
        return f"{c_type(val(parameter).dtype)}*"
    return "double" if isinstance(parameter, Value) and parameter.dtype.is_floating_point else "int64"


def literal(number: bool | int | float, dtype: torch.dtype) -> str:
    if isinstance(number, float):
        special = {"inf": "highest<float>()", "-inf": "lowest<float>()", "nan": "__uint_as_float(0x7fc00000)"}
        text = special.get(repr(number), repr(number))
    else:
        text = str(int(number)) if abs(number) < 2**31 else f"{number % 2**64}ull"
    return f"(({c_type(dtype)}){text})"


def block(head: str, lines: Iterable[str]) -> list[str]:
    return [f"{head} {{".lstrip(), *(f"  {line}" for line in lines), "}"]


def guarded(conditions: Iterable[str | None], lines: list[str]) -> list[str]:
    condition = " && ".join(filter(None, conditions))
    return block(f"if ({condition})", lines) if condition else lines


def unrolled(count: int, lines: Iterable[str]) -> list[str]:
    return ["#pragma unroll", *block(f"for (int u = 0; u < {count}; ++u)", lines)]


def array(element: str, name: str, count: int) -> str:
    # Left undefined where an item is skipped, its registers would count as live around every enclosing loop.
    return f"{element} {name}[{count}] = {{}};"


class Reciprocal(sympy.Function):
    """What `Divisor` holds: a multiplier, and above it a shift. Together they divide any number below 2**31 exactly."""

    @classmethod
    def eval(cls, size: Any) -> Any:
        if not size.is_Integer:
            return None
        divisor = max(int(size), 1)
        shift = 31 + (divisor - 1).bit_length()
        return sympy.Integer(shift << 32 | ceil_div(1 << shift, divisor))


def _expression(size: Poly) -> Any:
    return size.evaluate(lambda symbol: symbol.expr)


class Frame:
    def __init__(self, facts: Facts, rewritten: dict[Symbol, Poly]) -> None:
        self.buckets, self.offsets, self.rewritten = dict(facts.buckets), facts.offsets, rewritten
        self.parameters: dict[Node | Symbol | Value, str] = {}
        self.shared_bytes = 0
        self.scratch_bytes = 0
        self._names = 0
        self._largest_index = 0

    @property
    def index_type(self) -> str:
        return "int" if self._largest_index < 2**30 else "int64"  # a loop counter may overshoot

    def name(self, prefix: str) -> str:
        self._names += 1
        return f"{prefix}{self._names}"

    def parameter(self, source: Node | Symbol | Value) -> str:
        return self.parameters.setdefault(source, f"p{len(self.parameters)}")

    def shared(self, element: str, size: int) -> str:
        """A pointer to `size` new bytes of shared memory."""
        offset, self.shared_bytes = self.shared_bytes, self.shared_bytes + ceil_div(size, 16) * 16
        return f"shared_at<{element}>({offset})"

    def scratch(self, element: str, size: int) -> str:
        """A pointer to `size` new bytes of global memory that belong to this launch."""
        offset, self.scratch_bytes = self.scratch_bytes, self.scratch_bytes + ceil_div(size, 256) * 256
        return f"(({element}*)(scratch + {offset}))"

    def size(self, poly: Poly) -> Poly:
        return poly.substitute(self.rewritten) if self.rewritten else poly

    def least(self, size: Poly) -> int:
        return size.evaluate(lambda symbol: self.buckets[symbol].least)

    def bound(self, poly: Poly) -> int:
        """No less than the magnitude of any partial sum."""
        totals = [0, 0]
        for (variable, symbols), factor in poly.terms.items():
            part = abs(factor) * math.prod(self.buckets[symbol].bound for symbol in symbols)
            if isinstance(variable, Quotient):
                part *= self.bound(variable.numerator) // max(self.least(variable.divisor), 1) + 1
            elif variable:
                part *= self.bound(variable.extent)
            totals[factor < 0] += part
        return max(totals)

    def pieces(self, size: Poly, piece: int, extra: int | None = None) -> Poly:
        """`(size + extra) // piece`, rounded up by default; the host computes it where it is not a constant."""
        extra = piece - 1 if extra is None else extra
        if size.constant is not None or (size.multiple_of(piece) and extra < piece):
            return (size + extra) // piece
        expr: Any = sympy.floor((_expression(size) + extra) / piece)
        symbol = Symbol(str(expr), expr, (size.hint + extra) // piece)
        self.buckets[symbol] = Bucket((self.least(size) + extra) // piece, (self.bound(size) + extra) // piece, 1)
        return Poly.of(symbol)

    def divisor(self, size: Poly) -> str:
        """For dividing an `int`. Of a size that is not a constant, the host works out the reciprocal."""
        if size.constant is not None:
            return f"(int){self.text(size)}"
        expr = Reciprocal(_expression(size))
        return f"Divisor{{{self.parameter(Symbol(str(expr), expr, int(Reciprocal(size.hint))))}}}"

    def text(self, poly: Poly | int) -> str:
        poly = Poly.of(poly)
        self._largest_index = max(self._largest_index, self.bound(poly))
        terms = []
        for (variable, symbols), factor in poly.terms.items():
            factors = [f"(I){self.parameter(symbol)}" for symbol in symbols]
            if isinstance(variable, Quotient):
                divide = "quotient" if variable.numerator.is_nonnegative else "floor_quotient"
                if max(self.bound(variable.numerator), self.bound(variable.divisor)) < 2**31:  # 64 bits are slow
                    operands = f"(int){self.text(variable.numerator)}, {self.divisor(variable.divisor)}"
                else:
                    operands = f"(I){self.text(variable.numerator)}, (I){self.text(variable.divisor)}"
                factors.append(f"(I){divide}({operands})")
            elif isinstance(variable, Axis):
                factors.append(variable.name)
            terms.append(" * ".join(factors if factor == 1 and factors else [*factors, str(factor)]))
        text = " + ".join(terms) or "0"
        return f"({text})" if " " in text else text
