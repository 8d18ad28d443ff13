"""A sum of `exp(x - c)` that waits for the maximum of x does not have to: one pass gives both."""

from __future__ import annotations

from collections.abc import Container
from dataclasses import replace

from fxpasses.fusion.builder import Builder
from fxpasses.fusion.ir import Region, Value, reachable


def without_waiting(region: Region, build: Builder, stored: Container[Value]) -> Region:
    def unrounded(value: Value) -> Value:
        """Looks through a rounding that may be removed."""
        narrow = value.args[0] if value.op == "cast" else value
        removable = narrow is not value and narrow.op == "cast" and narrow.attr and not narrow.attr.kept
        return narrow.args[0] if removable and narrow not in stored and narrow.args[0].dtype == value.dtype else value

    over_rows = [value for value in region.reductions if value.attr.axes == region.reduced]
    maxima = {value.args[0]: value for value in over_rows if value.attr.kind == "max"}
    sums = {}
    for total in over_rows:
        term = unrounded(total.args[0])
        if total.attr.kind == "sum" and term.op == "exp" and (exponent := unrounded(term.args[0])).op == "sub":
            x, shift = exponent.args
            # Any other shift may be -inf where an element is too, and the NaN of that difference would be lost.
            waits_for = [v for v in reachable([shift], lambda v: v.op == "reduce") if v.op in ("reduce", "load")]
            if waits_for == [maxima.get(x)] and shift.axes.isdisjoint(region.reduced):
                sums[total] = x, shift
    if not sums:
        return region
    replaced = {maxima[x] for x, _ in sums.values()}
    new: dict[Value, Value] = {}

    def change(value: Value, args: tuple[Value, ...]) -> Value | None:
        reduction = value.args[0] if value.op == "field" else None
        if reduction in replaced:
            return build.reduce("exp_sum", region.reduced, args[0].args[0])[0]
        if reduction in sums:
            new.update(build.rewrite(sums[reduction], change))
            x, shift = map(new.__getitem__, sums[reduction])
            maximum, total = build.reduce("exp_sum", region.reduced, x)
            return build.apply("mul", total, build.apply("exp", build.apply("sub", maximum, shift)))
        return None

    new = build.rewrite((store.value for store in region.stores), change)
    return replace(region, stores=tuple(replace(store, value=new[store.value]) for store in region.stores))


def is_softmax_sum(value: Value) -> bool:
    """Whether it is such a sum, with the maximum itself for c."""
    if value.op != "mul":
        return False
    total, scale = value.args
    if total.op != "field" or total.args[0].attr.kind != "exp_sum" or total.attr != 1 or scale.op != "exp":
        return False
    return scale.args[0].op == "sub" and len(set(scale.args[0].args)) == 1
