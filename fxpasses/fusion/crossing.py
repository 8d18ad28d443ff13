"""Transposes some of a large reduction's tensors in kernels of their own, so that all its tensors run one way.

A pointwise kernel transposes at nearly the speed of a copy. One that reduces goes element by element, which costs less
than the copy only while it reads each element once.
"""

from __future__ import annotations

from collections import Counter
from dataclasses import replace

import torch
from torch.fx import Graph

from fxpasses.fusion.builder import Builder
from fxpasses.fusion.index import Axis, Poly, extent_of, flatten, product
from fxpasses.fusion.ir import Access, Region, Store, Value, fastest_axis, memory_order, shape_of, val

MIN_ELEMENTS = 1 << 23
MIN_REDUCED = 1 << 16  # below this, a few neighbouring columns stay on chip from one phase to the next
MIN_STRIDE = 16  # below this, L1 merges the strided accesses


def uncrossed(region: Region) -> list[Region]:
    """The copies that come before, the region, and the copies that come after."""
    large = extent_of(region.reduced).hint >= MIN_REDUCED and extent_of(region.axes).hint >= MIN_ELEMENTS
    if not large or len(region.phases) < 2:
        return [region]
    whole = [access for access in reversed(region.accesses) if _is_whole(access, region.axes)]
    weights = Counter(fastest_axis(access) for access in whole for _ in range(access.dtype.itemsize))
    if len(weights) < 2 or region.axes[-1] not in weights:
        return [region]
    # Nested and crosswise reductions were admitted for this order of the axes alone.
    direction = region.axes[-1] if region.segment or region.crosswise else weights.most_common(1)[0][0]
    lead = next(access for access in whole if fastest_axis(access) is direction)
    crossed = {access for access in whole if _is_far(access, lead) and _is_far(lead, access)}
    if crossed and direction is not region.axes[-1]:
        region = replace(region, axes=memory_order(region.axes, lead))
    return _through_copies(region, crossed) if crossed else [region]


def _is_whole(access: Access, axes: tuple[Axis, ...]) -> bool:
    """Whether it visits each element of its tensor once."""
    plain = not access.mask and set(access.address.variables) == set(axes) and fastest_axis(access) is not None
    return plain and product(shape_of(access.tensor)) == extent_of(axes)


def _is_far(access: Access, other: Access) -> bool:
    fastest = fastest_axis(other)
    return fastest is not None and access.address.stride(fastest).hint >= MIN_STRIDE


def _through_copies(region: Region, crossed: set[Access]) -> list[Region]:
    build, before, stores, after = Builder(), [], [], []

    def load(access: Access) -> Value:
        return build.make("load", access.dtype, attr=access)

    def copying(source: Access, target: Access, copy: Access, in_place: bool = False) -> Region:
        store = Store(target, load(source), frozenset(region.axes), in_place)
        return Region(memory_order(region.axes, target), frozenset(), frozenset(), (store,), (), (copy.tensor,))

    def redirected(value: Value, _: object) -> Value | None:
        if value.op != "load" or value.attr not in crossed:
            return None
        copy = _copy_of(value.attr, region.axes)
        before.append(copying(value.attr, copy, copy))
        return load(copy)

    new = build.rewrite([*region.values, *region.held], redirected)
    for store in region.stores:
        if store.access in crossed:
            copy = _copy_of(store.access, region.axes)
            after.append(copying(copy, store.access, copy, store.in_place))
            stores.append(Store(copy, new[store.value], store.axes, False))
        else:
            stores.append(replace(store, value=new[store.value]))
    return [*before, replace(region, stores=tuple(stores), held=tuple(new[value] for value in region.held)), *after]


def _copy_of(access: Access, axes: tuple[Axis, ...]) -> Access:
    """A tensor that only these kernels see, so its own strides do not matter."""
    node = Graph().create_node("call_function", torch.ops.aten.clone.default, name=f"{access.tensor.name}_transposed")
    node.meta["val"] = val(access.tensor).new_empty(val(access.tensor).shape)
    return Access(node, flatten([Poly.of(axis) for axis in axes], [axis.extent for axis in axes]))
