"""Which values share memory and when it is written, so that no rewrite moves a read past a mutation."""

from __future__ import annotations

import operator
from bisect import bisect_left
from dataclasses import dataclass, field
from functools import cache
from typing import Any

import torch
from torch.fx import Graph, GraphModule, Node

from fxpasses._torch import OpOverload, storage_key
from fxpasses.passes.operators import Kind, cast_source, kind_of, named_arguments, operator_name
from fxpasses.passes.values import dtype_of, listed, tensor_of

# Training updates the running statistics although these schemas declare no mutation.
UNDECLARED_WRITERS = (
    "batch_norm",
    "native_batch_norm",
    "cudnn_batch_norm",
    "miopen_batch_norm",
    "_batch_norm_impl_index",
)
# Set on an in-place operator that is the only user of the tensor it writes, so that no read has to be ordered with it.
UNSEEN_WRITE = "fxpasses_unseen_write"
_DROPOUTS = ("dropout", "feature_dropout", "alpha_dropout", "feature_alpha_dropout")


def _nodes(argument: Any) -> list[Node]:
    return [item for item in listed(argument) if isinstance(item, Node)]


@cache
def _annotated(op: OpOverload, written: bool) -> list[str]:
    if written and operator_name(op) in (*UNDECLARED_WRITERS, "instance_norm"):
        return ["running_mean", "running_var"]
    return [a.name for a in op._schema.arguments if a.alias_info and (a.alias_info.is_write or not written)]


def written_operands(node: Node) -> list[Node]:
    if node.op != "call_function" or node.target is operator.getitem:
        return []
    if isinstance(node.target, OpOverload):
        names = _annotated(node.target, True)
        arguments = named_arguments(node) if names else {}
        if arguments.get("training") is False and operator_name(node.target) in UNDECLARED_WRITERS:
            return []
        return [operand for name in names for operand in _nodes(arguments[name])]
    owner = node.graph.owning_module
    attributes = [getattr(owner, str(n.target), None) for n in node.all_input_nodes if n.op == "get_attr"]
    bodies = [body for body in attributes if isinstance(body, GraphModule)]
    if bodies and not any(written_operands(inner) for body in bodies for inner in body.graph.nodes):
        return []
    return [operand for operand in node.all_input_nodes if tensor_of(operand) is not None]


def _aliased_operands(node: Node) -> list[Node]:
    if node.op != "call_function":
        return []
    if node.target is operator.getitem and isinstance((results := node.all_input_nodes[0]).target, OpOverload):
        return [results] if _aliased_operands(results) else []
    if not isinstance(node.target, OpOverload):
        return [n for n in node.all_input_nodes if isinstance(n.meta.get("val"), (torch.Tensor, list, tuple))]
    source = cast_source(node)
    if source is not None:
        return [source] if returns_operand(node, source) else []
    # Dropout that drops nothing returns its operand, though its traced value is a copy.
    if kind_of(node) is Kind.VIEW or operator_name(node.target) in _DROPOUTS:
        return _nodes(node.args[0])
    names = _annotated(node.target, False)
    arguments = named_arguments(node) if names else {}
    return [operand for name in names for operand in _nodes(arguments[name])]


def returns_operand(cast: Node, source: Node) -> bool:
    """`x.to(x.dtype)` is x itself, whereas `_to_copy` always copies."""
    if operator_name(cast.target) not in ("to", "type_as") or dtype_of(cast) != dtype_of(source):
        return False
    arguments = named_arguments(cast)
    return not arguments.get("copy") and arguments.get("memory_format") in (None, torch.preserve_format)


@dataclass(eq=False)
class Memory:
    """The memory behind a set of values that may alias."""

    external: bool = False  # an input or a constant
    returned: bool = False
    writes: list[int] = field(default_factory=list)  # positions, ascending
    merged_into: Memory | None = None


class Aliasing:
    def __init__(self, graph: Graph) -> None:
        self.position: dict[Node, int] = {}
        self._memory: dict[Node, Memory] = {}
        storages: dict[int, Node] = {}
        for position, node in enumerate(graph.nodes):
            self.add(node, position)
            # Composite operators can return an operand without declaring it, as einsum does.
            if (value := tensor_of(node)) is not None:
                self.merge(node, storages.setdefault(storage_key(value), node))
            for operand in written_operands(node):
                self.memory(operand).writes.append(position)
        for operand in graph.output_node().all_input_nodes:
            self.memory(operand).returned = True

    def add(self, node: Node, position: int) -> None:
        self.position[node] = position
        self._memory[node] = Memory(external=node.op in ("placeholder", "get_attr"))
        for operand in _aliased_operands(node):
            self.merge(node, operand)

    def memory(self, node: Node) -> Memory:
        memory = self._memory[node]
        while memory.merged_into is not None:
            memory = memory.merged_into
        self._memory[node] = memory
        return memory

    def merge(self, node: Node, into: Node) -> None:
        old, kept = self.memory(node), self.memory(into)
        if old is not kept:
            old.merged_into = kept
            kept.external |= old.external
            kept.returned |= old.returned
            if old.writes:
                kept.writes = sorted(kept.writes + old.writes)

    def version(self, value: Node, reader: Node) -> int:
        """How many times the value has been written when `reader` runs."""
        return bisect_left(self.memory(value).writes, self.position[reader])

    def written_after(self, value: Node, reader: Node) -> bool:
        return self.version(value, reader) < len(self.memory(value).writes)

    def can_stand_in(self, value: Node, copy: Node) -> bool:
        """Whether the readers of `copy` can read `value` instead, with no one able to tell."""
        original, duplicate = self.memory(value), self.memory(copy)
        if duplicate.writes or self.written_after(value, copy):
            return False
        return not (duplicate.returned and (original.external or original.returned))
