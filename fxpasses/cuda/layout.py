"""The ways to see a region as a table: a thread keeps its columns and loops over rows."""

from __future__ import annotations

import itertools
from collections import Counter
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

from fxpasses.cuda.words import MAX_SURPLUS
from fxpasses.fusion.index import ONE, Axis, extent_of
from fxpasses.fusion.ir import Access, Region, Value, fastest_axis, lead_access, memory_order

MAX_FOLD = 256
SMALL_ELEMENTS = 1 << 17  # up to which strided loads cost less than the launch
MIN_STAGED_EXTENT = 8  # below this, L1 already merges the strided reads

Axes = tuple[Axis, ...]


@dataclass(frozen=True)
class Layout:
    """The columns are `kept` then `folded`, flattened. Reductions run over `folded` and `looped`."""

    kept: Axes
    folded: Axes
    looped: Axes
    across: bool  # a vector's lanes are neighbouring columns; otherwise they are neighbouring rows
    run: Axes  # the fastest axes, as far as the lead tensor has them contiguous
    staged: tuple[Value, ...] = ()  # loads that are contiguous the other way, and go through shared memory

    @property
    def columns(self) -> Axes:
        return self.kept + self.folded


def layouts(region: Region) -> Iterator[Layout]:
    if region.reduced:
        yield from _split(region, region.reduced)
        return
    transposed = _transposed(region)
    if not transposed or extent_of(region.axes).hint <= SMALL_ELEMENTS:
        yield _layout(region, (), (), region.axes, across=False)
    if transposed:
        yield transposed
        return
    for kept in _broadcast_axes(region):
        yield from _split(region, frozenset(region.axes) - kept)


def _layout(
    region: Region, kept: Axes, folded: Axes, looped: Axes, across: bool, staged: Iterable[Value] = ()
) -> Layout:
    group = kept + folded if across else looped
    lead, length, run = lead_access(region.accesses).address, ONE, list(group[-1:])
    for axis in reversed(group):
        if lead.stride(axis) != length:
            break
        length *= axis.extent
        run[:0] = [axis] * (axis not in run)
    return Layout(kept, folded, looped, across, tuple(run), tuple(staged))


def _split(region: Region, loop: frozenset[Axis]) -> Iterator[Layout]:
    kept = tuple(axis for axis in region.axes if axis not in loop)
    kept = tuple(sorted(kept, key=lambda axis: axis in region.segment))
    looped = tuple(axis for axis in region.axes if axis in loop)
    across = region.axes[-1] not in loop
    yield (layout := _layout(region, kept, (), looped, across))
    # A vector that keeps within one channel of a group norm's run needs that channel's weight only once.
    others = frozenset().union(*(value.axes for value in region.values if region.axes[-1] not in value.axes))
    pixels = tuple(itertools.takewhile(lambda axis: axis not in others, reversed(layout.run)))[::-1]
    if not across and pixels != layout.run:
        yield replace(layout, run=pixels)
    if kept and not across and not region.crosswise:
        # Short runs, as 7x7 pixels are, still make whole vectors when a block takes several of them side by side.
        folded = region.axes[max(map(region.axes.index, kept)) + 1 :]
        if len(folded) < len(looped) and 0 < (extent_of(folded).constant or 0) <= MAX_FOLD:
            yield _layout(region, kept, folded, looped[: -len(folded)], across=True)


def _broadcast_axes(region: Region) -> list[frozenset[Axis]]:
    """The axes of the most values that are broadcast. A thread that keeps to those computes each value once."""
    counts = Counter(value.axes for value in region.values if 0 < len(value.axes) < len(region.axes))
    return [axes for axes, _ in counts.most_common(2)]


def is_near(access: Access, run: Axes) -> bool:
    """Whether a vector along `run` comes from a few words of the tensor, if not from one."""
    if len(run) > 1 and 0 < (run[-1].extent.constant or 0) <= MAX_SURPLUS + 1 and fastest_axis(access) is run[-2]:
        return True
    return bool(run) and 0 < abs(access.address.stride(run[-1]).constant or 0) <= MAX_SURPLUS


def is_crossed(access: Access, run: Axes) -> bool:
    return fastest_axis(access) is not None and not is_near(access, run)


def _transposed(region: Region) -> Layout | None:
    def crosses(load: Access) -> bool:
        plain = all(isinstance(variable, Axis) for poly in (load.address, *load.mask) for variable in poly.variables)
        return plain and len(load.address.axes) == len(region.axes) and is_crossed(load, region.axes)

    crossing = [value for value in region.values if value.op == "load" and crosses(value.attr)]
    if not crossing:
        return None
    order = memory_order(region.axes, crossing[0].attr)
    looped = order[order.index(region.axes[-1]) + 1 :]
    kept = tuple(axis for axis in region.axes if axis not in looped)
    if min(extent_of(looped).hint, extent_of(kept).hint) < MIN_STAGED_EXTENT:
        return None
    staged = [value for value in crossing if fastest_axis(value.attr) is looped[-1]]
    return _layout(region, kept, (), looped, across=True, staged=staged[:3])
