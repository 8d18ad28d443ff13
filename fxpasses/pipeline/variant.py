"""One compilation of a fused module, and the guards that say which calls it serves."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter
from torch.fx.experimental.symbolic_shapes import ShapeEnv
from torch.fx.traceback import preserve_node_meta

from fxpasses._torch import (
    FakeTensorMode,
    GlobalStateGuard,
    TracingContext,
    empty_fake,
    pytree,
    reparametrize_module,
    table_of,
    tensor_guards,
    tracing,
)
from fxpasses.errors import GraphError, first_line
from fxpasses.passes import copy_module, stamp_origins
from fxpasses.passes.operators import cast_source
from fxpasses.passes.origins import ORIGIN, graph_modules, origin_of
from fxpasses.passes.retracing import EXPORT_GUARDS
from fxpasses.pipeline.compiler import Compiler

aten = torch.ops.aten
MISS = object()


class _Flat(torch.nn.Module):
    """The graph as AOTAutograd wants it: tensors in, a flat list out, and no state."""

    def __init__(self, gm: GraphModule, args: tuple[Any, ...], state: list[str]) -> None:
        super().__init__()
        self.traced = gm, *pytree.tree_flatten(args), state
        self.result_structure: Any = None

    def forward(self, *tensors: Tensor) -> list[Any]:
        gm, leaves, structure, state = self.traced
        remaining = iter(tensors)
        args = pytree.tree_unflatten([next(remaining) if isinstance(x, Tensor) else x for x in leaves], structure)
        interpreter = Interpreter(gm)
        interpreter.extra_traceback = False
        with reparametrize_module(gm, dict(zip(state, remaining, strict=True)), tie_weights=True), preserve_node_meta():
            try:
                result = interpreter.run(*args)
            except (RuntimeError, ValueError) as error:
                cause = first_line(error)
                raise GraphError(f"the graph cannot run on these inputs ({cause}); trace it again with them") from error
        results, self.result_structure = pytree.tree_flatten(_mutable(result))
        return results


def _mutable(result: Any) -> Any:
    """FX freezes the lists and dicts in a graph."""
    if isinstance(result, list) or type(result) is tuple:
        return (list if isinstance(result, list) else tuple)(map(_mutable, result))
    if isinstance(result, torch.fx.immutable_collections.immutable_dict):
        return {key: _mutable(item) for key, item in result.items()}
    return result


def _stamped(gm: GraphModule) -> GraphModule:
    """A copy whose casts keep their origins when it is traced again, without the input checks that our guards make."""
    gm = copy_module(gm)
    for module in graph_modules(gm):
        for node in list(module.graph.nodes):
            if node.target in (EXPORT_GUARDS, aten._assert_tensor_metadata.default):
                module.graph.erase_node(node)
            elif cast_source(node) is not None:
                node.meta[ORIGIN] = origin_of(node)
            elif node.target is aten._native_batch_norm_legit_functional.default:
                # Autograd would save the running statistics, and then object to the copy_ that updates them.
                with module.graph.inserting_before(node):
                    for index in (3, 4):
                        node.update_arg(index, module.graph.call_function(aten.clone.default, (node.args[index],)))
        module.recompile()
    stamp_origins(gm)
    return gm


def _fake(tensor: Tensor, mode: FakeTensorMode) -> Tensor:
    """It aliases nothing, whatever the example did: the variant must also serve inputs that do not."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided or tensor.is_nested:
        kind = f"{type(tensor).__name__} with layout {tensor.layout}"
        raise GraphError(f'fuse takes plain tensors, not a {kind}; use torch.compile(backend="fxpasses")')
    if tensor.is_conj() or tensor.is_neg():
        raise GraphError("fuse takes plain tensors; call resolve_conj() and resolve_neg() on this one")
    fake = empty_fake(mode, tensor.shape, tensor.stride(), tensor.dtype, tensor.device)
    if tensor.is_leaf or not all(tensor.stride()):
        return fake.requires_grad_(tensor.requires_grad)
    with mode, torch.enable_grad():  # only a tensor that is no leaf may be changed in place
        return fake.copy_(fake.detach().clone().requires_grad_())


def _distinct(tensors: Sequence[Tensor]) -> list[Tensor]:
    """torch's guards reject one object passed twice."""
    seen: dict[int, int] = {}
    return [t if seen.setdefault(id(t), i) == i else _twin(t) for i, t in enumerate(tensors)]


def _twin(tensor: Tensor) -> Tensor:
    return tensor.detach().as_subclass(type(tensor)).requires_grad_(tensor.requires_grad)


def _packer(structure: Any) -> Callable[[Any], Any]:
    if structure.is_leaf():
        return lambda results: results[0]
    if structure.type in (tuple, list) and structure.num_nodes == structure.num_leaves + 1:
        return structure.type
    return lambda results: pytree.tree_unflatten(results, structure)


class Variant:
    def __init__(self, root: torch.nn.Module, gm: GraphModule, args: tuple[Any, ...], compiler: Compiler) -> None:
        gm = _stamped(gm)
        state = dict(gm.named_parameters()) | dict(gm.named_buffers())
        slots = {name: slot for name in state if (slot := table_of(root, name))}  # the rest came from tracing
        self.slots = list(slots.values())  # read at each call, since .to() and load_state_dict may replace tensors
        self.constants = [tensor for name, tensor in state.items() if name not in slots]
        layers: list[tuple[Any, Any]] = [(table_of(root, name), layer) for name, layer in root.named_modules() if name]
        self.layers = [(*slot, layer, layer.training) for slot, layer in layers if slot]
        tensors = self._with_state([leaf for leaf in pytree.tree_leaves(args) if isinstance(leaf, Tensor)])
        resident = range(len(tensors) - len(state), len(tensors))

        flat = _Flat(gm, args, [*slots, *(name for name in state if name not in slots)])
        mode = FakeTensorMode(shape_env=ShapeEnv(), allow_non_fake_inputs=True)
        context = TracingContext(mode)
        with tracing(context):
            self.run = compiler.compile_module(flat, [_fake(tensor, mode) for tensor in tensors], resident)
        inputs = context.fw_metadata.input_info  # type: ignore[union-attr]
        self.mutated = [index for index, info in enumerate(inputs) if info.mutates_data]
        self.pack = _packer(flat.result_structure)
        self.same_tensors = tensor_guards(_distinct(tensors))
        self.same_modes = GlobalStateGuard().check

    def _with_state(self, tensors: Sequence[Tensor]) -> list[Tensor]:
        return [*tensors, *[table[key] for table, key in self.slots], *self.constants]

    def _same_layers(self) -> bool:
        return all(
            table.get(key) is layer and layer.training == training for table, key, layer, training in self.layers
        )

    def try_call(self, tensors: Sequence[Tensor]) -> Any:
        """The path of nearly every call. Gives MISS if anything is out of the ordinary."""
        if self.layers and not self._same_layers():
            return MISS
        if self.slots or self.constants:
            tensors = self._with_state(tensors)
        if not (self.same_tensors(*tensors) and self.same_modes()):
            return MISS
        if self.mutated and len({t.untyped_storage() for t in tensors}) < len(tensors):
            return MISS
        return self.pack(self.run(*tensors))

    def accepts(self, tensors: Sequence[Tensor]) -> bool:
        return self._same_layers() and self.same_modes() and self.same_tensors(*_distinct(self._with_state(tensors)))

    def call(self, tensors: Sequence[Tensor]) -> Any:
        tensors = self._with_state(tensors)
        spans = [*map(_span, tensors)] if self.mutated else []
        for written in self.mutated:
            for other, span in enumerate(spans):
                shared = other != written and tensors[other].device == tensors[written].device
                if shared and max(span.start, spans[written].start) < min(span.stop, spans[written].stop):
                    raise GraphError(f"input {written} is changed in place and overlaps input {other}; clone one")
        return self.pack(self.run(*tensors))


def _span(tensor: Tensor) -> range:
    """The addresses from its first byte to its last."""
    elements = 1 + sum((n - 1) * stride for n, stride in zip(tensor.shape, tensor.stride(), strict=True))
    return range(tensor.data_ptr(), tensor.data_ptr() + (elements * tensor.element_size() if tensor.numel() else 0))
