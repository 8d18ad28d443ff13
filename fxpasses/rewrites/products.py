"""Pad large half-precision matrix products with zeros, so that every row starts on a 16-byte boundary.

cuBLAS has only much slower kernels for the others. The padding and the slice that undoes it fuse with their neighbours.
"""

from __future__ import annotations

from typing import Any

from torch.fx import GraphModule, Node

from fxpasses.passes.builder import Builder
from fxpasses.passes.dtypes import HALF_TYPES
from fxpasses.passes.values import size_hint
from fxpasses.rewrites.nodes import Predicate, aten, value
from fxpasses.rewrites.strides import Relayout

PRODUCTS = (aten.mm.default, aten.bmm.default, aten.addmm.default)
ALIGNMENT = 8  # elements
MIN_WORK = 1 << 30  # multiply-adds that outweigh extra launches
MIN_WORK_PER_ELEMENT = 128  # and that outweigh copying the operands


def _padding(node: Any, device_type: str) -> tuple[int, int, int]:
    """What to add to M, K and N. Only an extent that is contiguous in some operand needs alignment."""
    a, b = map(value, node.args[-2:])
    if a.dtype not in HALF_TYPES or a.device.type != device_type:
        return 0, 0, 0
    extents = (*a.shape[-2:], b.shape[-1])
    m, k, n = map(size_hint, extents)
    work = size_hint(a.numel()) * n
    if work < MIN_WORK or m * k * n < MIN_WORK_PER_ELEMENT * (m * k + k * n + m * n):
        return 0, 0, 0
    a_by_rows, b_by_rows = (size_hint(t.stride(-1)) == 1 for t in (a, b))
    contiguous = (not a_by_rows, a_by_rows or not b_by_rows, True)
    m, k, n = (-e % ALIGNMENT if c and isinstance(e, int) else 0 for e, c in zip(extents, contiguous, strict=True))
    return m, k, n


def _transposes_matrices(node: Any) -> bool:
    rank = value(node).dim()
    if node.target is aten.permute.default:
        return [d % rank for d in node.args[1]] == [*range(rank - 2), rank - 1, rank - 2]
    if node.target is aten.transpose.int:
        return {d % rank for d in node.args[1:]} == {rank - 2, rank - 1}
    return node.target is aten.t.default and rank == 2


def pad_products(gm: GraphModule, device_type: str, fusible: Predicate) -> None:
    copies: dict[tuple[Node, int, int], Node] = {}  # one serves a matrix and its transpose

    def padded(build: Builder, source: Any, rows: int, columns: int) -> Node:
        if not rows and not columns:
            return source
        if _transposes_matrices(source):
            return build(aten.transpose.int, padded(build, source.args[0], columns, rows), -2, -1)
        if (source, rows, columns) not in copies:
            pads = [0, columns, 0, rows][: 2 * value(source).dim()]
            copies[source, rows, columns] = build(aten.constant_pad_nd.default, source, pads, 0.0)
        return copies[source, rows, columns]

    def rewrite(build: Builder, node: Any) -> Node | None:
        m, k, n = _padding(node, device_type) if node.target in PRODUCTS else (0, 0, 0)
        if not (m or k or n):
            return None
        *biases, a, b = node.args
        for index, bias in enumerate(biases):
            rows, columns = (size_hint(e) != 1 for e in (1, 1, *value(bias).shape)[-2:])
            biases[index] = padded(build, bias, m * rows, n * columns)
        result = build(node.target, *biases, padded(build, a, m, k), padded(build, b, k, n), **node.kwargs)
        for dim, extra in ((-2, m), (-1, n)):
            if extra:
                result = build(aten.slice.Tensor, result, value(node).dim() + dim, 0, value(node).shape[dim])
        return result

    Relayout(gm, rewrite, fusible).run()
