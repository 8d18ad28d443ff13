"""Regroups reductions so that they share a kernel with what they reduce."""

from __future__ import annotations

import functools
import operator
from typing import Any

import torch
from torch.fx import GraphModule, Node

from fxpasses.passes.builder import Builder
from fxpasses.passes.operators import Kind, kind_of, named_arguments
from fxpasses.passes.values import signature, size_hint
from fxpasses.rewrites.nodes import Predicate, aten, numel, tensors, value

MAX_SEARCH = 64  # nodes
MIN_ROW = 8  # elements that are worth a partial result
MAX_TERMS = 4  # that are combined one by one
MIN_ELEMENTS = 1 << 17  # below this, an extra launch would cost more than it gains

TOTALS = {aten.sum.default: aten.sum.dim_IntList, aten.mean.default: aten.mean.dim}
COMBINERS = {
    aten.sum.dim_IntList: aten.add.Tensor,
    aten.mean.dim: aten.add.Tensor,
    aten.prod.dim_int: aten.mul.Tensor,
    aten.amax.default: aten.maximum.default,
    aten.amin.default: aten.minimum.default,
}


def regroup_reductions(gm: GraphModule, fusible: Predicate) -> None:
    """After promotion, so that partial results are as wide as the accumulators."""
    build = Builder(gm.graph)
    for node in [node for node in gm.graph.nodes if node.target in TOTALS or node.target in COMBINERS]:
        x = node.all_input_nodes[0]
        if value(x).dtype == value(node).dtype in (torch.float32, torch.float64) and fusible(node):
            build.before(node)
            (_by_rows if node.target in TOTALS else _one_by_one)(build, node, fusible)


def _sources(x: Node, fusible: Predicate) -> list[Node]:
    """The tensors from which fused operators compute `x` element by element, nearest first."""
    order, found = [x], []
    for node in order:
        if len(order) < MAX_SEARCH and kind_of(node) not in (Kind.REDUCTION, Kind.OTHER) and fusible(node):
            order += [source for source in node.all_input_nodes if source not in order and tensors(source)]
        else:
            found.append(node)
    return found


def _by_rows(build: Builder, total: Any, fusible: Predicate) -> None:
    """A loss over normalised rows: each row's part is summed in the kernel that holds that row."""
    x, shape = total.args[0], value(total.args[0]).shape
    for source in _sources(x, fusible):
        call: Any = source.args[0] if source.target is operator.getitem else source
        if kind_of(call) is not Kind.REDUCTION or signature(value(call.args[0]).shape) != signature(shape):
            continue
        if value(source).dim() == len(shape) and 1 < numel(source) <= numel(x) // MIN_ROW:
            dims = [d for d, n in enumerate(value(source).shape) if size_hint(n) == 1]
            return total.update_arg(0, build(TOTALS[total.target], x, dims))


def _one_by_one(build: Builder, node: Any, fusible: Predicate) -> None:
    """As over the coordinates of many points: a thread then takes several points, and all pairs are never stored."""
    x, call = node.args[0], named_arguments(node)
    dims = [call["dim"]] if isinstance(call["dim"], int) else call["dim"] or []
    extent = value(x).shape[dims[0]] if len(dims) == 1 and value(x).dim() else 0
    if type(extent) is not int or not 1 < extent <= MAX_TERMS:
        return
    innermost = size_hint(value(x).stride(dims[0])) == 1 and numel(x) >= MIN_ELEMENTS
    if innermost or all(MIN_ROW * numel(source) <= numel(x) for source in _sources(x, fusible)):
        terms = [build(aten.select.int, x, dims[0], i) for i in range(extent)]
        result = functools.reduce(functools.partial(build, COMBINERS[node.target]), terms)
        result = build(aten.div.Tensor, result, extent) if node.target is aten.mean.dim else result
        result = build(aten.unsqueeze.default, result, dims[0]) if call["keepdim"] else result
        build.replace(node, build.restride(result, value(node)))
