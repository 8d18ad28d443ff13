"""Max and average pooling in two dimensions, forward and backward, as unrolled windows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fxpasses.fusion.index import Index, Poly
from fxpasses.fusion.ir import Mask, Value, shape_of, val
from fxpasses.fusion.lowering import Site, lowers
from fxpasses.fusion.rules.movement import bounds, read_inside

aten = torch.ops.aten
MAX_WINDOW, MAX_TILE = 25, 4

# Max pooling that names the winner by its place in the window, in one byte, where ATen's index takes eight.
# `prepare_joint` puts them in; they only ever run as generated kernels.
_library = torch.library.Library("fxpasses", "DEF")
_WINDOW = "int[] kernel_size, int[] stride, int[] padding, int[] dilation, bool ceil_mode"
_library.define(f"max_pool(Tensor self, {_WINDOW}) -> (Tensor, Tensor)")
_library.define(f"max_pool_backward(Tensor grad, {_WINDOW}, Tensor places) -> Tensor")
MAX_POOL, MAX_POOL_BACKWARD = torch.ops.fxpasses.max_pool.default, torch.ops.fxpasses.max_pool_backward.default


def _pair(x: Any) -> tuple[int, int]:
    return (x, x) if isinstance(x, int) else (x[0], x[-1])


@dataclass(frozen=True)
class Window:
    kernel: tuple[int, int]
    stride: tuple[int, int]
    padding: tuple[int, int]

    @staticmethod
    def of(kernel: Any, stride: Any, padding: Any) -> Window:
        return Window(_pair(kernel), _pair(stride or kernel), _pair(padding))

    @property
    def overlaps(self) -> list[int]:
        """The most windows that hold one element, down and across."""
        return [-(-k // s) for k, s in zip(self.kernel, self.stride, strict=True)]

    def corner(self, output: Index) -> Index:
        return tuple(i * s - p for i, s, p in zip(output[-2:], self.stride, self.padding, strict=True))

    def inputs(self, output: Index) -> Iterator[Index]:
        top, left = self.corner(output)
        for row, column in itertools.product(*map(range, self.kernel)):
            yield (*output[:-2], top + row, left + column)

    def outputs(self, element: Index, shape: Index) -> Iterator[tuple[Index, Poly, Mask]]:
        """The windows that may hold `element`: which, its place in it, and whether it really does."""
        for back in itertools.product(*map(range, self.overlaps)):
            output, place, mask = list(element), Poly(), []
            for d in (-2, -1):
                padded, k, s = element[d] + self.padding[d], self.kernel[d], self.stride[d]
                output[d] = padded // s - back[d]
                offset = padded - output[d] * s
                place = place * k + offset
                mask += [*bounds(output[d], shape[d]), *([-offset + (k - 1)] if (back[d] + 1) * s > k else [])]
            yield tuple(output), place, tuple(mask)


def _unusual(kernel: Any, dilation: Any = 1) -> str | None:
    if any(isinstance(k, Node) for k in _pair(kernel)) or _pair(kernel)[0] * _pair(kernel)[1] > MAX_WINDOW:
        return f"its window has more than {MAX_WINDOW} elements"
    return "its window is dilated" if _pair(dilation) != (1, 1) else None


def _tiles(x: Node, kernel: Any, stride: Any, *_: Any) -> bool:
    return _pair(kernel) == _pair(stride or kernel) and _inputs(x, kernel) <= MAX_TILE


def _inputs(x: Node, kernel: Any, *_: Any) -> int:
    return math.prod(_pair(kernel))


def _outputs(grad: Node, kernel: Any, stride: Any, *_: Any) -> int:
    return math.prod(Window.of(kernel, stride, 0).overlaps)


def _not_float(x: Node) -> str | None:
    return None if val(x).dtype.is_floating_point else "it pools integers"


def _wide(x: Node) -> torch.dtype:
    return torch.promote_types(val(x).dtype, torch.float32)


@lowers(
    aten.max_pool2d_with_indices.default,
    MAX_POOL,
    rereads=1,
    tiles=_tiles,
    window=_inputs,
    refuse=lambda node, x, kernel, stride, padding, dilation, *_: _unusual(kernel, dilation) or _not_float(x),
)
def _max_pool(site: Site, x: Node, kernel: Any, stride: Any, padding: Any, *_: Any) -> Value:
    b, window = site.build, Window.of(kernel, stride, padding)
    elements = list(window.inputs(site.index))
    values = [read_inside(site, x, element, (-2, -1), b.const(-torch.inf, _wide(x))) for element in elements]
    best = values[0]
    for value in values[1:]:
        best = b.apply("maximum", best, value)
    if site.result == 0:
        return best
    # The first maximum wins, but the last NaN. Padding never does, even among elements that are all -inf.
    winner = last_nan = b.const(0, torch.int32)
    for place in reversed(range(len(elements))):
        inside = tuple(c for d in (-2, -1) for c in bounds(elements[place][d], shape_of(x)[d]))
        wins = b.select(inside, b.apply("eq", values[place], best), b.const(False, torch.bool))
        winner = b.apply("where", wins, b.const(place, torch.int32), winner)
    for place, value in enumerate(values):
        last_nan = b.apply("where", b.apply("isnan", value), b.const(place, torch.int32), last_nan)
    winner = b.apply("where", b.apply("isnan", best), last_nan, winner)
    if site.dtype != torch.int64:
        return winner
    (top, left), width = window.corner(site.index), shape_of(x)[-1]
    row, column = (b.cast(b.apply(op, winner, window.kernel[1]), torch.int64) for op in ("trunc_divide", "fmod"))
    return b.apply("add", b.apply("add", b.apply("mul", row, b.index(width)), column), b.index(top * width + left))


def _max_pool_backward(site: Site, grad: Node, kernel: Any, stride: Any, padding: Any, *rest: Any) -> Value:
    b, winners = site.build, rest[-1]
    total = zero = b.const(0, _wide(grad))
    for output, place, mask in Window.of(kernel, stride, padding).outputs(site.index, shape_of(grad)):
        if val(winners).dtype == torch.int64:
            me = b.index(site.index[-2] * shape_of(site.node)[-1] + site.index[-1])
        else:
            me = b.index(place, torch.int32)

        def share(inner: Site, output: Index = output, me: Value = me) -> Value:
            won = b.apply("eq", b.cast(inner.read(winners, output), me.dtype), me)
            return b.apply("where", won, b.cast(inner.read(grad, output), zero.dtype), zero)

        total = b.apply("add", total, site.within(mask, share, zero))
    return total


lowers(MAX_POOL_BACKWARD, rereads=2, window=_outputs)(_max_pool_backward)
lowers(
    aten.max_pool2d_with_indices_backward.default,
    rereads=2,
    window=lambda grad, x, *rest: _outputs(grad, *rest),
    ignores=1,
    refuse=lambda node, grad, x, kernel, stride, padding, dilation, *_: _unusual(kernel, dilation),
)(lambda site, grad, x, *rest: _max_pool_backward(site, grad, *rest))


def _divisor(
    site: Site, window: Window, output: Index, x: Node, ceil_mode: bool, with_padding: bool, fixed: Any
) -> Any:
    b = site.build
    if fixed is not None or not (ceil_mode or (any(window.padding) and not with_padding)):
        return b.const(fixed or window.kernel[0] * window.kernel[1], _wide(x))
    count = b.const(1, torch.int32)
    for start, k, p, n in zip(window.corner(output), window.kernel, window.padding, shape_of(x)[-2:], strict=True):
        margin = p if with_padding else 0
        first = b.apply("maximum", b.index(start, torch.int32), -margin)
        end = b.apply("minimum", b.index(start + k, torch.int32), b.index(n + margin, torch.int32))
        count = b.apply("mul", count, b.apply("sub", end, first))
    return b.cast(count, _wide(x))


@lowers(
    aten.avg_pool2d.default,
    rereads=1,
    tiles=_tiles,
    window=_inputs,
    refuse=lambda node, x, kernel, *_: _unusual(kernel) or _not_float(x),
)
def _average_pool(site: Site, x: Node, kernel: Any, stride: Any, padding: Any, *counting: Any) -> Value:
    b, window = site.build, Window.of(kernel, stride, padding)
    total = zero = b.const(0, _wide(x))
    for element in window.inputs(site.index):
        total = b.apply("add", total, read_inside(site, x, element, (-2, -1), zero))
    return b.apply("div", total, _divisor(site, window, site.index, x, *counting))


@lowers(
    aten.avg_pool2d_backward.default,
    rereads=1,
    window=lambda grad, x, *rest: _outputs(grad, *rest),
    ignores=1,
    refuse=lambda node, grad, x, kernel, *_: _unusual(kernel),
)
def _average_pool_backward(
    site: Site, grad: Node, x: Node, kernel: Any, stride: Any, padding: Any, *counting: Any
) -> Value:
    b, window = site.build, Window.of(kernel, stride, padding)
    total = zero = b.const(0, _wide(x))
    for output, _, mask in window.outputs(site.index, shape_of(grad)):

        def share(inner: Site, output: Index = output) -> Value:
            divisor = _divisor(site, window, output, x, *counting)
            return b.apply("div", b.cast(inner.read(grad, output), zero.dtype), divisor)

        total = b.apply("add", total, site.within(mask, share, zero))
    return total
