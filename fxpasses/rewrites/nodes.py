"""Questions about ATen nodes that the rewrites and the choice of saved tensors share."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.fx import Node

from fxpasses._torch import OpOverload
from fxpasses.passes.dtypes import widens
from fxpasses.passes.operators import cast_source
from fxpasses.passes.values import dtype_of, listed, size_hint

aten = torch.ops.aten
Predicate = Callable[[Node], bool]


def value(node: Any) -> Any:
    return node.meta.get("val")


def tensors(node: Node) -> list[Tensor]:
    return [result for result in listed(value(node)) if isinstance(result, Tensor)]


def on_device(node: Node, device_type: str) -> bool:
    return any(tensor.device.type == device_type for tensor in tensors(node))


def numel(node: Node) -> int:
    """Of the node's largest tensor, for the example's sizes."""
    return max((math.prod(map(size_hint, tensor.shape)) for tensor in tensors(node)), default=0)


def is_view(node: Node) -> bool:
    if node.target is operator.getitem:
        return is_view(node.all_input_nodes[0])
    return isinstance(node.target, OpOverload) and (node.target.is_view or node.target is aten._unsafe_view.default)


def is_widening(node: Node) -> bool:
    source = cast_source(node)
    return source is not None and widens(dtype_of(source), dtype_of(node))


def readers(node: Node, transparent: Predicate = is_view) -> Iterator[Node]:
    """The nodes that read this one's elements, directly or through `transparent` ones."""
    pending = [node]
    while pending:
        for user in pending.pop().users:
            if transparent(user):
                pending.append(user)
            elif user.target is not aten.sym_size.int:
                yield user
