"""Arithmetic, casts and tensors made from nothing."""

from __future__ import annotations

from functools import partial
from typing import Any

import torch
from torch.fx import Node

from fxpasses.fusion.builder import is_narrow
from fxpasses.fusion.ir import Value, val
from fxpasses.fusion.lowering import Site, call_of, is_tensor, lowers
from fxpasses.fusion.operators import ATEN_OPERATORS, OPERATORS
from fxpasses.passes.rounding import removable_rounding

aten, prims = torch.ops.aten, torch.ops.prims
_OVERLOADS = ("default", "Tensor", "Scalar", "Tensor_Tensor", "Tensor_Scalar", "Scalar_Tensor")


def _overloads(*names: str) -> list[Any]:
    packets = [getattr(aten, name) for name in names]
    return [
        getattr(packet, overload) for packet in packets for overload in packet.overloads() if overload in _OVERLOADS
    ]


def _operands(site: Site, args: Any, packed: bool = False) -> list[Value]:
    """The operands in the type that eager computes in. A half operator that has no packed form computes in float."""
    dtype = site.dtype

    def keeps_precision(arg: Any) -> bool:
        if is_tensor(arg):
            return val(arg).device == val(site.node).device
        return not isinstance(arg, Node) and (arg == 0 or torch.finfo(dtype).tiny <= abs(arg) <= torch.finfo(dtype).max)

    if not is_narrow(dtype) or (packed and all(map(keeps_precision, args))):
        return list(map(site.operand, args))
    return [
        site.build.cast(site.operand(arg), torch.float32)
        if is_tensor(arg) and keeps_precision(arg)
        else site.operand(arg, torch.float32)
        for arg in args
    ]


def _comparison_type(args: Any) -> torch.dtype:
    def stand_in(arg: Any) -> Any:
        x = val(arg) if isinstance(arg, Node) else arg
        if isinstance(x, torch.Tensor):
            return torch.empty([1] * min(x.ndim, 1), dtype=x.dtype, device="meta")
        return {torch.SymInt: 0, torch.SymFloat: 0.0, torch.SymBool: False}.get(type(x), x)

    return torch.result_type(stand_in(args[0]), stand_in(args[-1]))


def _table_row(name: str, site: Site, *args: Any) -> Value:
    operator = OPERATORS[name]
    if operator.predicate:
        dtype = _comparison_type(args)
        return site.build.apply(name, *(site.operand(arg, dtype) for arg in args))
    if name == "mul" and site.node in site.lowering.shared:
        name = "shared_mul"
    return site.build.apply(name, *_operands(site, args, packed=operator.packed is not None))


def _out_of_range(dtype: torch.dtype, args: Any) -> str | None:
    if dtype.is_floating_point or dtype == torch.bool:
        return None
    limits = torch.iinfo(dtype)
    outside = any(isinstance(arg, int | float | torch.SymInt) and not limits.min <= arg <= limits.max for arg in args)
    return f"it compares {dtype} with a number outside that type" if outside else None


def _scalar_out_of_range(node: Node, *args: Any) -> str | None:
    return _out_of_range(_comparison_type(args), args)


def _bound_out_of_range(node: Node, *args: Any) -> str | None:
    """Eager ignores such a bound or raises. For a run-time number, the comparisons become guards."""
    may_wrap = val(node).dtype != torch.int64
    return _out_of_range(val(node).dtype, [val(arg) if may_wrap and isinstance(arg, Node) else arg for arg in args])


for _name, _operator in ATEN_OPERATORS.items():
    _refuse = _scalar_out_of_range if _operator.predicate else None
    lowers(*_overloads(_name), refuse=_refuse)(partial(_table_row, _name))
lowers(*_overloads("__lshift__"))(partial(_table_row, "bitwise_left_shift"))
lowers(*_overloads("__rshift__"))(partial(_table_row, "bitwise_right_shift"))
lowers(aten.sgn.default)(partial(_table_row, "sign"))


def _with_alpha(name: str, site: Site, x: Any, y: Any, alpha: Any) -> Value:
    if alpha == 1:
        return _table_row(name, site, x, y)
    x, y, alpha = _operands(site, (x, y, alpha))
    return site.build.apply(name, x, site.build.apply("mul", y, alpha))


lowers(aten.add.Tensor, aten.add.Scalar)(partial(_with_alpha, "add"))
lowers(aten.sub.Tensor, aten.sub.Scalar)(partial(_with_alpha, "sub"))
lowers(aten.rsub.Tensor, aten.rsub.Scalar)(lambda site, x, y, alpha: _with_alpha("sub", site, y, x, alpha))
lowers(aten.reciprocal.default)(lambda site, x: site.build.apply("div", 1, *_operands(site, [x])))


@lowers(aten.sigmoid.default)
def _sigmoid(site: Site, x: Node) -> Value:
    b = site.build
    return b.apply("div", 1, b.apply("add", b.apply("exp", b.apply("neg", *_operands(site, [x]))), 1))


@lowers(*_overloads("clamp", "clamp_min"), aten.hardtanh.default, refuse=_bound_out_of_range)
def _clamp(site: Site, x: Node, low: Any, high: Any = None) -> Value:
    bounds = {name: bound for name, bound in (("maximum", low), ("minimum", high)) if bound is not None}
    value, *limits = _operands(site, (x, *bounds.values()), packed=True)
    for name, limit in zip(bounds, limits, strict=True):
        value = site.build.apply(name, value, limit)
    return value


lowers(*_overloads("clamp_max"), refuse=_bound_out_of_range)(lambda site, x, high: _clamp(site, x, None, high))
lowers(aten.relu.default)(lambda site, x: _clamp(site, x, 0))


@lowers(aten.div.Tensor, aten.div.Scalar, aten.div.Tensor_mode, aten.div.Scalar_mode)
def _divide(site: Site, x: Any, y: Any, rounding_mode: str | None = None) -> Value:
    if rounding_mode is None and isinstance(y, int | float) and 1e-30 < abs(y) < 1e30:
        return _table_row("mul", site, x, 1 / y)  # as eager does on CUDA
    return _table_row({None: "div", "floor": "floor_divide", "trunc": "trunc_divide"}[rounding_mode], site, x, y)


@lowers(aten.pow.Tensor_Scalar)
def _power(site: Site, base: Node, exponent: Any) -> Value:
    b, (x,) = site.build, _operands(site, [base], packed=exponent == 2)
    if exponent in (1, 2, 3, -1, -2):
        power = x
        for _ in range(int(abs(exponent)) - 1):
            power = b.apply("shared_mul" if site.node in site.lowering.shared else "mul", power, x)
        return power if exponent > 0 else b.apply("div", 1, power)
    if exponent in (0.5, -0.5):
        return b.apply("sqrt" if exponent > 0 else "rsqrt", x)
    return _table_row("pow", site, base, exponent)


@lowers(aten.round.decimals)
def _round(site: Site, source: Node, decimals: int) -> Value:
    b, (x, scale) = site.build, _operands(site, (source, 10.0 ** abs(decimals)))
    there, back = ("mul", "div") if decimals >= 0 else ("div", "mul")
    return b.apply(back, b.apply("round", b.apply(there, x, scale)), scale)


def _logical(name: str, site: Site, *args: Node) -> Value:
    return site.build.apply(name, *(site.operand(arg, torch.bool) for arg in args))


for _name in ("and", "or", "xor", "not"):
    lowers(getattr(aten, f"logical_{_name}").default)(partial(_logical, f"bitwise_{_name}"))


@lowers(aten.where.self)
def _where(site: Site, condition: Node, x: Any, y: Any) -> Value:
    return site.build.apply("where", site.operand(condition, torch.bool), site.operand(x), site.operand(y))


lowers(aten.masked_fill.Scalar, aten.masked_fill.Tensor)(lambda site, x, mask, fill: _where(site, mask, fill, x))


def _changes_device(node: Node, source: Node, *_: Any) -> str | None:
    return "it moves a tensor between devices" if val(source).device != val(node).device else None


@lowers(
    aten._to_copy.default,
    prims.convert_element_type.default,
    aten.clone.default,
    aten.lift_fresh_copy.default,
    refuse=_changes_device,
)
def _cast(site: Site, x: Node, *_: Any) -> Value:
    return site.build.cast(site.lowering.read(x, site.index, site.mask), site.dtype, removable_rounding(site.node))


lowers(aten.copy.default, aten.copy_.default, aten.fill.Scalar, aten.fill.Tensor, aten.full_like.default, ignores=0)(
    lambda site, _, source, *__: site.operand(source)
)
lowers(aten.new_full.default, ignores=0)(lambda site, _, __, number, *___: site.operand(number))
lowers(aten.full.default)(lambda site, _, number, *__: site.operand(number))
lowers(aten.scalar_tensor.default)(lambda site, number, *_: site.operand(number))
for _name, _number in (("zeros", 0), ("ones", 1)):
    _lower = partial(lambda number, site, *_: site.operand(number), _number)
    lowers(getattr(aten, _name).default)(_lower)
    lowers(getattr(aten, f"{_name}_like").default, getattr(aten, f"new_{_name}").default, ignores=0)(_lower)
lowers(aten._efficientzerotensor.default)(lambda site, *_: site.operand(0))  # ATen's has no memory for a kernel to read


@lowers(aten.arange.start_step)
def _arange(site: Site, start: Any, end: Any, step: Any, *_: Any) -> Value:
    b, dtype = site.build, torch.float64 if site.dtype.is_floating_point else torch.int64
    if start == 0 and step == 1:
        return b.index(site.index[0], torch.int32 if site.dtype == torch.int32 else torch.int64)
    offset = b.apply("mul", b.cast(b.index(site.index[0]), dtype), site.operand(step, dtype))
    return b.apply("add", offset, site.operand(start, dtype))


lowers(aten.arange.default)(lambda site, end, *_: _arange(site, 0, end, 1))
lowers(aten.arange.start)(lambda site, start, end, *_: _arange(site, start, end, 1))
lowers(prims.iota.default)(lambda site, _, start, step, *__: _arange(site, start, None, step))


def _variable_rate(node: Node, x: Node, p: Any, train: Any) -> str | None:
    return "its rate is known only at run time" if isinstance(p, Node) else None


@lowers(aten.native_dropout.default, refuse=_variable_rate)
def _dropout(site: Site, x: Node, p: float, train: bool | None) -> Value:
    b, p = site.build, 0.0 if train is False else p
    # Reading the mask's own node, where there is one, puts both results in one region.
    mask = next((user for user in call_of(site.node).users if user.args[1] == 1), None)
    keep = b.apply("ge", site.uniform(), p) if mask is None or site.result == 1 else site.read(mask, site.index)
    if site.result == 1:
        return keep
    value, scale = _operands(site, (x, 1 / (1 - p) if p < 1 else 0.0))
    return b.apply("mul", b.apply("mul", value, b.cast(keep, value.dtype)), scale)
