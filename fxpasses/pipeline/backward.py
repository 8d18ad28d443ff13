"""A backward graph, compiled for the gradients that really arrive.

AOTAutograd would copy one that is absent, expanded or permuted into the traced layout. Here that is fused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Node

from fxpasses._torch import empty_fake, size_hint
from fxpasses.cuda.program import restrided
from fxpasses.passes import copy_module
from fxpasses.passes.builder import Builder
from fxpasses.passes.values import dense_strides, dim_order, is_static
from fxpasses.pipeline.calls import Boxed, is_tangent
from fxpasses.rewrites.nodes import aten, value

MAX_VARIANTS = 8  # past these, gradients are copied into the traced layout

# A tangent's strides, or None if it is absent. Under dynamic sizes they tell only which dimensions are expanded.
Layout = tuple[int, ...] | None


class _Tangent:
    def __init__(self, node: Node) -> None:
        self.static, self.order = is_static(value(node)), dim_order(value(node))
        self.traced = value(node).stride() if self.static else (1,) * len(self.order)

    def layout(self, given: Tensor) -> tuple[int, ...]:
        return given.stride() if self.static else tuple([min(stride, 1) for stride in given.stride()])

    def packed(self, given: Tensor) -> Tensor:
        return restrided(given, tuple(dense_strides(given.shape, self.order)))

    def argument(self, given: Tensor) -> Tensor:
        if not all(strides := given.stride()):
            given = given[tuple(slice(None if stride else 1) for stride in strides)]
        return given if self.static else self.packed(given)


class Backward:
    def __init__(self, graph: GraphModule, compile_graph: Callable[[GraphModule], Boxed]) -> None:
        self.graph, self.compile_graph = graph, compile_graph
        self.variants: dict[tuple[Layout, ...], Boxed] = {}
        self.tangents = list(map(_Tangent, _tangents(graph)))
        self.traced = tuple(tangent.traced for tangent in self.tangents)
        shapes = enumerate(value(node).shape for node in _tangents(graph))
        self.dynamic_dims = [(i, d) for i, shape in shapes for d, n in enumerate(shape) if isinstance(n, torch.SymInt)]

    def prepare(self, gradients: Sequence[Tensor | None], sizes: Sequence[int], args: list[Any]) -> Boxed:
        """The variant for these gradients. What it takes after the saved values is added to `args`."""
        pairs = list(zip(self.tangents, gradients, strict=True))
        layouts = tuple([None if given is None else tangent.layout(given) for tangent, given in pairs])
        if layouts not in self.variants and len(self.variants) >= MAX_VARIANTS:
            layouts = tuple([None if given is None else tangent.traced for tangent, given in pairs])
            pairs = [(tangent, tangent.packed(given)) for tangent, given in pairs if given is not None]
        args += [tangent.argument(given) for tangent, given in pairs if given is not None]
        args += sizes if layouts != self.traced else ()
        return self.variant(layouts)

    def variant(self, layouts: tuple[Layout, ...]) -> Boxed:
        if layouts not in self.variants:
            self.variants[layouts] = self.compile_graph(self._specialised(layouts))
        return self.variants[layouts]

    def _specialised(self, layouts: tuple[Layout, ...]) -> GraphModule:
        gm = copy_module(self.graph)
        nodes, start = _tangents(gm), next(node for node in gm.graph.nodes if node.op != "placeholder")
        with gm.graph.inserting_before(start):
            for i, dim in self.dynamic_dims if layouts != self.traced else ():  # a tangent may no longer show them
                gm.graph.placeholder(f"size_{i}_{dim}").meta["val"] = value(nodes[i]).shape[dim]
        build = Builder(gm.graph)
        build.before(start)
        for node, tangent, layout in zip(nodes, self.tangents, layouts, strict=True):
            if layout == tangent.traced:
                continue
            traced, readers = value(node), list(node.users)
            sizes = [build.size(node, dim) for dim in range(traced.dim())]
            if layout is None:
                source = build(aten.zeros.default, [], dtype=traced.dtype, device=traced.device)
            else:
                shape = [n if stride else min(size_hint(n), 1) for n, stride in zip(traced.shape, layout, strict=True)]
                strides = layout if tangent.static else dense_strides(shape, tangent.order)
                node.meta["val"] = empty_fake(traced.fake_mode, shape, strides, traced.dtype, traced.device)
                source = node
            whole = build.restride(build(aten.expand.default, source, sizes), traced)
            for reader in readers:
                reader.replace_input_with(node, whole)
            if layout is None:
                gm.graph.erase_node(node)
        gm.recompile()
        return gm


def _tangents(gm: GraphModule) -> list[Node]:
    return list(filter(is_tangent, gm.graph.find_nodes(op="placeholder")))
