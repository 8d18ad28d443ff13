"""`fuse`: a graph from any front end as a module that runs fused kernels, with no Dynamo in its calls."""

from __future__ import annotations

import copy
import threading
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.fx import GraphModule

from fxpasses._torch import adopt_state, pytree
from fxpasses.errors import GraphError
from fxpasses.options import Options
from fxpasses.passes.frontends import check_graph_module, to_aten
from fxpasses.passes.math_modes import check_submodule_names
from fxpasses.pipeline.calls import describe
from fxpasses.pipeline.compiler import Compiler
from fxpasses.pipeline.variant import MISS, Variant

MAX_VARIANTS = 16
COMPILE_LOCK = threading.RLock()  # tracing uses global state


def fuse(gm: GraphModule, example_inputs: Sequence[Any], **options: Any) -> FusedModule:
    """A new module in which the fusible regions of `gm` are CUDA kernels. It shares parameters and buffers with `gm`.

    It takes inputs with the shapes, dtypes and devices of the examples, and raises GraphError for others.
    """
    return FusedModule(gm, example_inputs, Compiler(Options.parse(options)))


class FusedModule(torch.nn.Module):
    """Compiles again when strides, the need for gradients, autocast or the training mode of a layer change."""

    def __init__(self, gm: GraphModule, example_inputs: Sequence[Any], compiler: Compiler) -> None:
        super().__init__()
        check_graph_module(gm)
        if not isinstance(example_inputs, tuple | list):
            kind = type(example_inputs).__name__
            raise GraphError(f"example_inputs is a {kind}; pass a tuple with one item for each argument, such as (x,)")
        adopt_state(self, gm)
        for name in {str(node.target).partition(".")[0] for node in gm.graph.find_nodes(op="get_attr")}:
            if not hasattr(self, name):  # a constant that is not a buffer
                setattr(self, name, getattr(gm, name))
        self.graph = copy.deepcopy(gm.graph)
        self._compiler = compiler
        leaves, self._structure = pytree.tree_flatten(tuple(example_inputs))
        self._expected = [(_essence(leaf), describe(leaf)) for leaf in leaves]
        self._only_tensors = len(leaves) if all(isinstance(item, Tensor) for item in example_inputs) else None
        self._variants: list[Variant] = []
        self._compile(tuple(example_inputs))

    def forward(self, *args: Any) -> Any:
        if is_dynamo_compiling():  # a caller's torch.compile must not trace our launches
            return torch.compiler.disable(self.forward)(*args)
        tensors = args if len(args) == self._only_tensors else self._tensors_of(args)
        for variant in self._variants:
            if (result := variant.try_call(tensors)) is not MISS:
                return result
        return self._call_slowly(args)

    def _tensors_of(self, args: tuple[Any, ...]) -> Sequence[Tensor]:
        leaves, structure = pytree.tree_flatten(args)
        if structure != self._structure:
            given, built = (pytree.tree_unflatten(["_"] * s.num_leaves, s) for s in (structure, self._structure))
            raise GraphError(f"the arguments look like {given}, but the module was fused for {built}; pass those")
        for index, (leaf, (expected, words)) in enumerate(zip(leaves, self._expected, strict=True)):
            if _essence(leaf) != expected:
                raise GraphError(
                    f"input {index} is {describe(leaf)}, but the module was fused for {words}; "
                    'fuse it again, or use torch.compile(backend="fxpasses") for inputs that vary'
                )
        return [leaf for leaf in leaves if isinstance(leaf, Tensor)]

    def _call_slowly(self, args: tuple[Any, ...]) -> Any:
        tensors = self._tensors_of(args)
        with COMPILE_LOCK:
            variant = next((v for v in self._variants if v.accepts(tensors)), None) or self._compile(args)
        return variant.call(tensors)

    def _compile(self, args: tuple[Any, ...]) -> Variant:
        with COMPILE_LOCK:
            gm = to_aten(GraphModule(self, copy.deepcopy(self.graph)), args, inline_modes=True)
            check_submodule_names(self._compiler.options.math, gm)
            variant = Variant(self, gm, args, self._compiler)
            self._variants = [variant, *self._variants[: MAX_VARIANTS - 1]]
        return variant

    def __getstate__(self) -> dict[str, Any]:
        """A copy has its own parameters, so it compiles again at its first call."""
        return {**super().__getstate__(), "_variants": []}


def _essence(leaf: Any) -> tuple[Any, ...]:
    """What may not change between calls."""
    return (leaf.dtype, leaf.shape, leaf.device) if isinstance(leaf, Tensor) else (type(leaf), leaf)
