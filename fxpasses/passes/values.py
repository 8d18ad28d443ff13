"""The fake tensors in `meta["val"]`: reading them, comparing layouts, and inferring them cheaply for new nodes."""

from __future__ import annotations

from collections.abc import Hashable, Iterable, Sequence
from functools import cache
from typing import Any

import torch
from torch.fx import Graph, Node, map_arg
from torch.fx.node import map_aggregate

from fxpasses._torch import FakeTensor, FakeTensorMode, OpOverload, empty_fake, shape_inference, size_hint, storage_key

SYMBOLIC = (torch.SymInt, torch.SymFloat, torch.SymBool)


def tensor_of(argument: object) -> torch.Tensor | None:
    """The value of an argument, if it is a node that gives one ordinary strided tensor."""
    value = argument.meta.get("val") if isinstance(argument, Node) else None
    if isinstance(value, torch.Tensor) and value.layout == torch.strided and not value.is_nested:
        return value
    return None


def listed(value: Any) -> list[Any]:
    """The items of an argument or a result that may be one thing or several."""
    return list(value) if isinstance(value, (list, tuple)) else [value]


def dtype_of(node: Node) -> torch.dtype:
    return node.meta["val"].dtype


def is_static(tensor: torch.Tensor) -> bool:
    """Whether its sizes and strides are plain numbers."""
    return torch.SymInt not in map(type, (*tensor.shape, *tensor.stride()))


def same_strides(shape: Sequence[Any], first: Sequence[Any], second: Sequence[Any]) -> bool:
    """Whether both place every element alike, which leaves out dimensions of size one and empty tensors."""
    if torch.SymInt not in map(type, (*first, *second)) and tuple(first) == tuple(second):
        return True
    sizes = [size_hint(size) for size in shape]
    return 0 in sizes or all(
        n == 1 or size_hint(a) == size_hint(b) for n, a, b in zip(sizes, first, second, strict=True)
    )


def same_layout(first: torch.Tensor, second: torch.Tensor) -> bool:
    return same_strides(first.shape, first.stride(), second.stride())


def dense_strides(shape: Sequence[Any], order: Iterable[int]) -> list[Any]:
    """Strides without gaps; `order` lists the dimensions from outermost to innermost."""
    strides: list[Any] = [1] * len(shape)
    step = 1
    for dim in reversed(list(order)):
        strides[dim] = step
        step = step * (shape[dim] if size_hint(shape[dim]) else 1)
    return strides


def dim_order(tensor: torch.Tensor) -> list[int]:
    return sorted(range(tensor.dim()), key=lambda dim: -size_hint(tensor.stride(dim)))


def has_packed_strides(tensor: torch.Tensor, order_of: torch.Tensor) -> bool:
    """Whether it has no gaps or overlap, with its dimensions in memory in the other's order."""
    return same_strides(tensor.shape, tensor.stride(), dense_strides(tensor.shape, dim_order(order_of)))


def is_dense(tensor: torch.Tensor) -> bool:
    return tensor.layout is torch.strided and has_packed_strides(tensor, tensor)


def signature(value: Any) -> Hashable:
    """Everything about an argument that the metadata of an operator's result can depend on."""
    if isinstance(value, torch.Tensor):
        if value.layout != torch.strided or value.is_nested:
            return id(value)
        layout = (*value.shape, *value.stride())
        return value.dtype, value.device, signature(layout) if torch.SymInt in map(type, layout) else layout
    if isinstance(value, (list, tuple)):
        return tuple([item if type(item) is int else signature(item) for item in value])
    if isinstance(value, SYMBOLIC):
        return value.node.expr
    if isinstance(value, slice):
        return slice, signature((value.start, value.stop, value.step))
    return type(value).__name__, value


@cache
def _may_alias(op: OpOverload) -> bool:
    return any(result.alias_info for result in op._schema.returns) or op is torch.ops.aten._unsafe_view.default


class Inference:
    """Gives the values of new nodes. Fake dispatch is slow, so it runs once for each operator and signature."""

    def __init__(self, graph: Graph) -> None:
        values = (node.meta.get("val") for node in graph.nodes)
        mode = next((value.fake_mode for value in values if isinstance(value, FakeTensor)), None)
        self._mode = mode or FakeTensorMode()
        self._results: dict[Hashable, Any] = {}

    def like(self, tensor: torch.Tensor, dtype: torch.dtype | None = None, strides: Any = None) -> torch.Tensor:
        """A value with storage of its own, since later stages read aliasing from storages."""
        strides = tensor.stride() if strides is None else strides
        return empty_fake(self._mode, tensor.shape, strides, dtype or tensor.dtype, tensor.device)

    def cast(self, value: Node, dtype: torch.dtype) -> torch.Tensor:
        x = tensor_of(value)
        if x is not None and is_static(x) and x.is_contiguous() and x.numel():  # it keeps its strides
            return self.like(x, dtype)
        return self.result(torch.ops.aten._to_copy.default, (value,), {"dtype": dtype})

    def result(self, op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> Any:
        values, named = map_arg((tuple(args), kwargs), lambda node: node.meta.get("val"))
        if not isinstance(op, OpOverload):  # getitem, or arithmetic on sizes
            return op(*values, **named)
        key = op, signature(values), tuple(named), signature(tuple(named.values()))
        if _may_alias(op):
            return self._view(key, op, values, named)
        if (known := self._results.get(key)) is None:
            self._results[key] = result = self._run(op, values, named)
            return result
        return self._copy(known) if isinstance(known, torch.Tensor) else map_aggregate(known, self._copy)

    def _view(self, key: Hashable, op: Any, values: Any, named: Any) -> Any:
        base = values[0]
        key = key, signature(base.storage_offset()) if isinstance(base, torch.Tensor) else None
        if (known := self._results.get(key)) is not None:
            layout = known.shape, known.stride(), known.dtype, known.device
            return empty_fake(self._mode, *layout, base.untyped_storage(), known.storage_offset())
        result = self._run(op, values, named)
        plain = op.is_view and isinstance(result, torch.Tensor) and result.layout == base.layout == torch.strided
        if plain and not result.is_complex() and storage_key(result) == storage_key(base):
            self._results[key] = result
        return result

    def _copy(self, value: Any) -> Any:
        return self.like(value) if isinstance(value, torch.Tensor) else value

    def _run(self, op: Any, values: Any, named: Any) -> Any:
        def adopt(value: Any) -> Any:  # make_fx on real tensors gives every node a fake mode of its own
            return value if getattr(value, "fake_mode", None) is self._mode else self._copy(value)

        values, named = map_aggregate((values, named), adopt)
        with shape_inference(self._mode):
            return op(*values, **named)
