"""Makes IR values, each distinct one once."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch

from fxpasses.fusion.index import Axis, Indirect, Poly, axes_of
from fxpasses.fusion.ir import Access, Mask, Reduction, Store, Value, reachable
from fxpasses.fusion.operators import OPERATORS
from fxpasses.passes.dtypes import HALF_TYPES

Number = bool | int | float
_NO_AXES: frozenset[Axis] = frozenset()


def is_narrow(dtype: torch.dtype) -> bool:
    return dtype.is_floating_point and dtype.itemsize < 4


class Builder:
    def __init__(self) -> None:
        self._values: dict[Any, Value] = {}

    def make(self, op: str, dtype: torch.dtype, args: tuple[Value, ...] = (), attr: Any = None) -> Value:
        key = (op, dtype, args, repr(attr) if op == "const" else attr)  # repr tells -0.0 from 0.0
        if (value := self._values.get(key)) is None:
            axes, stage = _NO_AXES, 0
            if attr is not None and (polys := polys_of(attr)):
                args += tuple([leaf.value for leaf in _indirect_indices(polys)])
                axes = axes_of(polys)
            for arg in args:
                axes = arg.axes if axes <= arg.axes else axes | arg.axes
                stage = arg.stage if arg.stage > stage else stage
            if op == "reduce":
                axes, stage = axes - attr.axes, stage + 1
            value = self._values[key] = Value(op, dtype, args, attr, axes, stage)
        return value

    def const(self, number: Number, dtype: torch.dtype) -> Value:
        if is_narrow(dtype):
            return self.cast(self.const(number, torch.float32), dtype)
        kind = float if dtype.is_floating_point else bool if dtype == torch.bool else int
        return self.make("const", dtype, attr=kind(number))

    def index(self, poly: Poly, dtype: torch.dtype = torch.int64) -> Value:
        return self.make("index", dtype, attr=poly)

    def cast(self, value: Value, dtype: torch.dtype, rounding: Any = None) -> Value:
        if value.dtype == dtype:
            return value
        if value.op == "where" and dtype in (torch.float32, torch.float64) and _selects_rounding(value):
            # Widening each branch lets it meet a removable rounding, across a concatenation.
            return self.apply("where", value.args[0], *(self.cast(arg, dtype) for arg in value.args[1:]))
        return self.make("cast", dtype, (value,), rounding)

    def apply(self, op: str, *operands: Value | Number) -> Value:
        """Operands have one type, but for `where`'s condition; numbers take that type."""
        dtype = [x.dtype for x in operands if isinstance(x, Value)][-1]
        args = tuple([x if isinstance(x, Value) else self.const(x, dtype) for x in operands])
        operator = OPERATORS[op]
        result = torch.bool if operator.predicate else dtype
        if is_narrow(dtype) and op != "where" and not (operator.packed and dtype in HALF_TYPES):
            return self.cast(self.apply(op, *(self.cast(arg, torch.float32) for arg in args)), result)
        if op in ("mul", "shared_mul"):
            for factor, other in (args, args[::-1]):
                if factor.op == "const" and factor.attr == 1:
                    return other
        return self.make(op, result, args)

    def select(self, mask: Mask, inside: Value, outside: Value) -> Value:
        return self.apply("where", self.make("inside", torch.bool, attr=mask), inside, outside) if mask else inside

    def reduce(self, kind: str, axes: frozenset[Axis], *args: Value) -> list[Value]:
        """The reducer's fields."""
        x = args[0]
        if not axes:
            return [self.apply("sub", x, x), x] if kind == "welford" else list(args)
        state = self.make("reduce", x.dtype, args, Reduction(kind, axes))
        dtypes = [x.dtype] * 2 if kind in ("welford", "exp_sum") else [arg.dtype for arg in args]
        return [self.make("field", dtype, (state,), i) for i, dtype in enumerate(dtypes)]

    def rewrite(
        self,
        roots: Iterable[Value],
        change: Callable[[Value, tuple[Value, ...]], Value | None],
        variables: Mapping[Any, Poly] | None = None,
    ) -> dict[Value, Value]:
        """Rebuild what `roots` depend on, with other axes and symbols if `variables` gives any.

        `change` gets a value and its new operands, and may give a replacement.
        """
        new: dict[Value, Value] = {}
        variables = variables or {}
        for value in reachable(roots):
            args, attr = tuple([new[arg] for arg in value.args]), value.attr
            if attr is not None and (indirect := _indirect_indices(polys_of(attr))):
                moved = {x: Poly.of(Indirect(new[x.value], x.extent.substitute(variables))) for x in indirect}
                args, attr = args[: -len(indirect)], substituted(attr, {**variables, **moved})
            elif variables:
                attr = substituted(attr, variables)
            new[value] = change(value, args) or self.make(value.op, value.dtype, args, attr)
        return new


def moved_stores(stores: Iterable[Store], new: Mapping[Value, Value], moved: Mapping[Any, Poly]) -> list[Store]:
    return [Store(substituted(s.access, moved), new[s.value], substituted(s.axes, moved), s.in_place) for s in stores]


def _selects_rounding(value: Value) -> bool:
    if value.op == "where":
        return any(map(_selects_rounding, value.args[1:]))
    return value.op == "cast" and value.attr is not None


def _indirect_indices(polys: list[Poly]) -> list[Indirect]:
    return [leaf for poly in polys for leaf in poly.leaves if isinstance(leaf, Indirect)]


def polys_of(attr: Any) -> list[Poly]:
    if isinstance(attr, Access):
        return [attr.address, *attr.mask]
    if isinstance(attr, tuple):
        return [poly for item in attr for poly in polys_of(item)]
    return [attr] if isinstance(attr, Poly) else []


def substituted(attr: Any, moved: Mapping[Any, Poly]) -> Any:
    if isinstance(attr, Reduction):
        return Reduction(attr.kind, substituted(attr.axes, moved))
    if isinstance(attr, frozenset):
        return axes_of(Poly.of(axis).substitute(moved) for axis in attr)
    if isinstance(attr, Access):
        mask = tuple(condition for condition in substituted(attr.mask, moved) if not condition.is_at_least_zero)
        return Access(attr.tensor, attr.address.substitute(moved), mask)
    if isinstance(attr, tuple):
        return tuple(substituted(item, moved) for item in attr)
    return attr.substitute(moved) if isinstance(attr, Poly) else attr
