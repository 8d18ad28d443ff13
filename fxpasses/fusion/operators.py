"""The scalar operators and reducers. A row gives the CUDA expression, the torch equivalent and the type rule."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch


@dataclass(frozen=True)
class Operator:
    """In `cuda`, {0} is the first operand and {f} is the suffix of float's math functions."""

    cuda: str
    evaluate: Callable[..., torch.Tensor]
    integer: str | None = None  # for integers and bool, where `cuda` would not do
    packed: str | None = None  # the function that works on two halves at once
    predicate: bool = False  # the result is bool
    smooth: bool = True  # a tiny error in an operand stays tiny in the result
    cost: int = 1  # roughly, in instructions


def _math(name: str, arity: int = 1, cuda: str | None = None, **traits: Any) -> tuple[str, Operator]:
    operands = ", ".join(f"{{{i}}}" for i in range(arity))
    return name, Operator(f"{cuda or name}{{f}}({operands})", getattr(torch, name), **traits)


def _infix(name: str, sign: str, **traits: Any) -> tuple[str, Operator]:
    return name, Operator(f"{{0}} {sign} {{1}}", getattr(torch, name), **traits)


def _helper(name: str, **traits: Any) -> tuple[str, Operator]:
    return name, Operator(f"fxp::{name}({{0}}, {{1}})", getattr(torch, name), **traits)


_TRANSCENDENTAL = (
    "expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh asinh acosh atanh erf erfc erfinv lgamma"
)
_ORDERINGS = {"lt": "<", "le": "<=", "gt": ">", "ge": ">="}
_OPAQUE = "fxp::opaque({0})"  # an integer that is tested for order; ptx.cuh says why

# These are ATen operators too, under the same names.
ATEN_OPERATORS: dict[str, Operator] = dict(
    [
        *(_math(name, cost=20) for name in _TRANSCENDENTAL.split()),
        *(_math(name, cost=8) for name in ("exp", "exp2", "sqrt", "rsqrt")),
        *(_math(name, integer="{0}", smooth=False) for name in ("floor", "ceil", "trunc")),
        *(_math(name, 2, cost=30, smooth=False) for name in ("atan2", "hypot")),
        _math("round", cuda="rint", integer="{0}", smooth=False),
        _math("abs", cuda="fabs", integer=_OPAQUE + " < 0 ? -{0} : {0}"),
        _math("copysign", 2, smooth=False),
        _math("fmax", 2, integer="fxp::maximum({0}, {1})"),
        _math("fmin", 2, integer="fxp::minimum({0}, {1})"),
        _math("fmod", 2, integer="fxp::truncated_remainder({0}, {1})", smooth=False, cost=30),
        _math("pow", 2, integer="fxp::integer_power({0}, {1})", smooth=False, cost=60),
        _infix("add", "+", packed="add"),
        _infix("sub", "-", packed="sub"),
        _infix("mul", "*", packed="mul"),
        _infix("div", "/", cost=10),
        _infix("eq", "==", predicate=True, smooth=False),
        _infix("ne", "!=", predicate=True, smooth=False),
        *(
            _infix(name, sign, integer=f"{_OPAQUE} {sign} {{1}}", predicate=True, smooth=False)
            for name, sign in _ORDERINGS.items()
        ),
        _infix("bitwise_and", "&"),
        _infix("bitwise_or", "|"),
        _infix("bitwise_xor", "^"),
        _helper("maximum", packed="maximum"),
        _helper("minimum", packed="minimum"),
        _helper("floor_divide", smooth=False, cost=40),
        _helper("remainder", smooth=False, cost=30),
        _helper("bitwise_left_shift"),
        _helper("bitwise_right_shift"),
        ("neg", Operator("-{0}", torch.neg, packed="neg")),
        ("sign", Operator("({0} > 0) - ({0} < 0)", torch.sign, smooth=False, cost=3)),
        ("bitwise_not", Operator("fxp::invert({0})", torch.bitwise_not)),
        ("isnan", Operator("{0} != {0}", torch.isnan, predicate=True)),
        ("isinf", Operator("isinf({0})", torch.isinf, integer="false", predicate=True, smooth=False)),
        ("signbit", Operator("signbit({0})", torch.signbit, integer=_OPAQUE + " < 0", predicate=True, smooth=False)),
    ]
)

OPERATORS: dict[str, Operator] = {
    **ATEN_OPERATORS,
    "where": Operator("{0} ? {1} : {2}", torch.where),
    "trunc_divide": Operator(
        "trunc{f}({0} / {1})",
        partial(torch.div, rounding_mode="trunc"),
        integer="fxp::truncated_quotient({0}, {1})",
        smooth=False,
        cost=20,
    ),
    # A product with a second reader: contracted into an FMA, its readers would see different numbers.
    "shared_mul": Operator("fxp::rounded_product({0}, {1})", torch.mul, integer="{0} * {1}", packed="mul"),
    # Good to about 1e-5 of the result: for results that are rounded to half.
    **{
        f"fast_{name}": Operator(f"fxp::fast_{name}({{0}})", getattr(torch, name), cost=cost)
        for name, cost in (("exp", 3), ("expm1", 8), ("log1p", 8), ("tanh", 10))
    },
    "fast_div": Operator("fxp::fast_divide({0}, {1})", torch.div, cost=4),
    "fast_div_normal": Operator("{0} * fxp::fast_reciprocal({1})", torch.div, cost=3),
}


@dataclass(frozen=True)
class Reducer:
    """`evaluate` reduces its operands' last dimension and gives one tensor for each of the CUDA struct's `fields`."""

    cuda: str
    evaluate: Callable[..., tuple[torch.Tensor, ...]]
    fields: tuple[str, ...] = ("value",)
    smooth: bool = True
    words: int = field(default=1, kw_only=True)  # members of the struct
    cost: int = field(default=1, kw_only=True)


def _arg(extreme: Callable[..., Any]) -> Callable[..., tuple[torch.Tensor, ...]]:
    def evaluate(x: torch.Tensor, position: torch.Tensor) -> tuple[torch.Tensor, ...]:
        best = extreme(x, -1, keepdim=True).values
        hit = (x == best) | x.isnan()
        return best.squeeze(-1), position.masked_fill(~hit, torch.iinfo(position.dtype).max).amin(-1)

    return evaluate


def _exp_sum(x: torch.Tensor) -> tuple[torch.Tensor, ...]:
    maximum = x.amax(-1, keepdim=True)
    return maximum.squeeze(-1), torch.where(x == maximum, 1, (x - maximum).exp()).sum(-1)


REDUCERS: dict[str, Reducer] = {
    "exp_sum": Reducer("ExpSum", _exp_sum, ("value", "total()"), words=2, cost=7),
    "sum": Reducer("Sum", lambda x: (x.sum(-1, dtype=x.dtype),)),
    "prod": Reducer("Product", lambda x: (x.prod(-1, dtype=x.dtype),)),
    "max": Reducer("Max", lambda x: (x.amax(-1),)),
    "min": Reducer("Min", lambda x: (x.amin(-1),)),
    "welford": Reducer(
        "Welford", lambda x: torch.var_mean(x, -1, correction=0), ("variance()", "mean"), words=3, cost=4
    ),
    "argmax": Reducer("ArgMax", _arg(torch.max), ("value", "position"), smooth=False, words=2, cost=7),
    "argmin": Reducer("ArgMin", _arg(torch.min), ("value", "position"), smooth=False, words=2, cost=7),
}
