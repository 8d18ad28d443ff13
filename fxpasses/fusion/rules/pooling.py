"""Max and average pooling in two and three dimensions, forward and backward, as unrolled windows."""

from __future__ import annotations

import itertools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.fx import Node

from fxpasses.fusion.index import Index, Poly, flatten
from fxpasses.fusion.ir import Mask, Value, shape_of, val
from fxpasses.fusion.lowering import Site, lowers
from fxpasses.fusion.rules.movement import bounds, read_inside
from fxpasses.passes.values import listed

aten = torch.ops.aten
MAX_WINDOW, MAX_TILE = 27, 8

# Max pooling that names the winner by its place in the window, in one byte, where ATen's index takes eight.
# `prepare_joint` puts them in; they only ever run as generated kernels.
_library = torch.library.Library("fxpasses", "DEF")
_WINDOW = "int[] kernel_size, int[] stride, int[] padding, int[] dilation, bool ceil_mode"
WITH_PLACES: dict[Any, Any] = {}  # for each of ATen's operators


@dataclass(frozen=True)
class Window:
    kernel: tuple[int, ...]
    stride: tuple[int, ...]
    padding: tuple[int, ...]

    @staticmethod
    def of(rank: int, kernel: Any, stride: Any, padding: Any) -> Window:
        each = map(listed, (kernel, stride or kernel, padding))
        return Window(*(tuple(x * (rank // len(x))) for x in each))

    @property
    def dims(self) -> range:
        return range(-len(self.kernel), 0)

    @property
    def size(self) -> int:
        return math.prod(self.kernel)

    @property
    def overlaps(self) -> list[int]:
        """The most windows that hold one element, along each dimension."""
        return [-(-k // s) for k, s in zip(self.kernel, self.stride, strict=True)]

    def corner(self, output: Index) -> Index:
        return tuple(output[d] * self.stride[d] - self.padding[d] for d in self.dims)

    def inputs(self, output: Index) -> Iterator[Index]:
        corner = self.corner(output)
        for offset in itertools.product(*map(range, self.kernel)):
            yield (*output[: self.dims[0]], *(corner[d] + offset[d] for d in self.dims))

    def outputs(self, element: Index, shape: Index) -> Iterator[tuple[Index, Poly, Mask]]:
        """The windows that may hold `element`: which, its place in it, and whether it really does."""
        for back in itertools.product(*map(range, self.overlaps)):
            output, place, mask = list(element), Poly(), []
            for d in self.dims:
                padded, k, s = element[d] + self.padding[d], self.kernel[d], self.stride[d]
                output[d] = padded // s - back[d]
                offset = padded - output[d] * s
                place = place * k + offset
                mask += [*bounds(output[d], shape[d]), *([-offset + (k - 1)] if (back[d] + 1) * s > k else [])]
            yield tuple(output), place, tuple(mask)

    def position(self, element: Index, shape: Index) -> Poly:
        """An element's index as ATen counts it."""
        return flatten(element[self.dims[0] :], shape[self.dims[0] :])


def _wide(x: Node) -> torch.dtype:
    return torch.promote_types(val(x).dtype, torch.float32)


def _max_pool(site: Site, x: Node, window: Window, *_: Any) -> Value:
    b, elements = site.build, list(window.inputs(site.index))
    values = [read_inside(site, x, element, window.dims, b.const(-torch.inf, _wide(x))) for element in elements]
    best = values[0]
    for value in values[1:]:
        best = b.apply("maximum", best, value)
    if site.result == 0:
        return best
    # The first maximum wins, but the last NaN. Padding never does, even among elements that are all -inf.
    winner = last_nan = b.const(0, torch.int32)
    for place in reversed(range(len(elements))):
        inside = tuple(c for d in window.dims for c in bounds(elements[place][d], shape_of(x)[d]))
        wins = b.select(inside, b.apply("eq", values[place], best), b.const(False, torch.bool))
        winner = b.apply("where", wins, b.const(place, torch.int32), winner)
    for place, value in enumerate(values):
        last_nan = b.apply("where", b.apply("isnan", value), b.const(place, torch.int32), last_nan)
    winner = b.apply("where", b.apply("isnan", best), last_nan, winner)
    if site.dtype != torch.int64:
        return winner
    position, stride = b.index(window.position(elements[0], shape_of(x))), Poly.of(1)
    for d in reversed(window.dims):
        offset, winner = (b.apply(op, winner, window.kernel[d]) for op in ("fmod", "trunc_divide"))
        position = b.apply("add", position, b.apply("mul", b.cast(offset, torch.int64), b.index(stride)))
        stride *= shape_of(x)[d]
    return position


def _max_pool_backward(site: Site, grad: Node, window: Window, *rest: Any) -> Value:
    b, winners = site.build, rest[-1]
    total = zero = b.const(0, _wide(grad))
    for output, place, mask in window.outputs(site.index, shape_of(grad)):
        if val(winners).dtype == torch.int64:
            me = b.index(window.position(site.index, shape_of(site.node)))
        else:
            me = b.index(place, torch.int32)

        def share(inner: Site, output: Index = output, me: Value = me) -> Value:
            won = b.apply("eq", b.cast(inner.read(winners, output), me.dtype), me)
            return b.apply("where", won, b.cast(inner.read(grad, output), zero.dtype), zero)

        total = b.apply("add", total, site.within(mask, share, zero))
    return total


def _divisor(
    site: Site, window: Window, output: Index, x: Node, ceil_mode: bool, with_padding: bool, fixed: Any
) -> Any:
    b = site.build
    if fixed is not None or not (ceil_mode or (any(window.padding) and not with_padding)):
        return b.const(fixed or window.size, _wide(x))
    count = b.const(1, torch.int32)
    for d, start in zip(window.dims, window.corner(output), strict=True):
        margin = window.padding[d] if with_padding else 0
        first = b.apply("maximum", b.index(start, torch.int32), -margin)
        ends = start + window.kernel[d], shape_of(x)[d] + margin
        end = b.apply("minimum", *(b.index(n, torch.int32) for n in ends))
        count = b.apply("mul", count, b.apply("sub", end, first))
    return b.cast(count, _wide(x))


def _average_pool(site: Site, x: Node, window: Window, *counting: Any) -> Value:
    b = site.build
    total = zero = b.const(0, _wide(x))
    for element in window.inputs(site.index):
        total = b.apply("add", total, read_inside(site, x, element, window.dims, zero))
    return b.apply("div", total, _divisor(site, window, site.index, x, *counting))


def _average_pool_backward(site: Site, grad: Node, window: Window, *counting: Any) -> Value:
    b = site.build
    total = zero = b.const(0, _wide(grad))
    for output, _, mask in window.outputs(site.index, shape_of(grad)):

        def share(inner: Site, output: Index = output) -> Value:
            divisor = _divisor(site, window, output, site.node, *counting)
            return b.apply("div", b.cast(inner.read(grad, output), zero.dtype), divisor)

        total = b.apply("add", total, site.within(mask, share, zero))
    return total


def _register(op: Any, rank: int, lower: Callable[..., Value]) -> None:
    """`lower` takes the first tensor, the window, and the arguments after the window's."""
    names = [argument.name for argument in op._schema.arguments]
    at, backward = names.index("kernel_size"), "backward" in op.name()

    def window(*args: Any) -> Window:
        return Window.of(rank, *args[at : at + 3])

    def refuse(node: Node, *args: Any) -> str | None:
        if not all(isinstance(n, int) for n in window(*args).kernel) or window(*args).size > MAX_WINDOW:
            return f"its window has more than {MAX_WINDOW} elements"
        if "dilation" in names and set(listed(args[at + 3])) != {1}:
            return "its window is dilated"
        return None if val(args[0]).dtype.is_floating_point else "it pools integers"

    def tiles(*args: Any) -> bool:
        return window(*args).kernel == window(*args).stride and window(*args).size <= MAX_TILE

    lowers(
        op,
        refuse=refuse,
        rereads=2,  # a gradient and its winners
        tiles=None if backward else tiles,
        window=lambda *args: math.prod(window(*args).overlaps) if backward else window(*args).size,
        ignores=1 if at == 2 else None,  # ATen's gradients take the input only for its shape
    )(lambda site, *args: lower(site, args[0], window(*args), *args[at + 3 :]))


for _rank in (2, 3):
    _library.define(f"max_pool{_rank}d(Tensor self, {_WINDOW}) -> (Tensor, Tensor)")
    _library.define(f"max_pool{_rank}d_backward(Tensor grad, {_WINDOW}, Tensor places) -> Tensor")
    for _end, _max, _average in (
        ("", _max_pool, _average_pool),
        ("_backward", _max_pool_backward, _average_pool_backward),
    ):
        _with_indices = getattr(aten, f"max_pool{_rank}d_with_indices{_end}").default
        WITH_PLACES[_with_indices] = getattr(torch.ops.fxpasses, f"max_pool{_rank}d{_end}").default
        _register(_with_indices, _rank, _max)
        _register(WITH_PLACES[_with_indices], _rank, _max)
        _register(getattr(aten, f"avg_pool{_rank}d{_end}").default, _rank, _average)
