"""A model with its example inputs: checked, named, and called without touching the caller's tensors."""

from __future__ import annotations

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import fields, is_dataclass
from typing import Any

import torch
from torch import Tensor
from torch.fx import GraphModule, Interpreter
from torch.fx.traceback import preserve_node_meta

from fxpasses._torch import pytree, uncompiled
from fxpasses.audit.state import State
from fxpasses.errors import GraphError, OptionError, first_line


class Example:
    def __init__(self, model: Any, args: Sequence[Any], kwargs: Mapping[str, Any] | None) -> None:
        if not isinstance(kwargs, Mapping | None):
            raise OptionError(f"kwargs is a {type(kwargs).__name__}; pass a dict of the model's keyword arguments")
        if isinstance(model, torch.export.ExportedProgram):
            if not (args or kwargs):
                if model.example_inputs is None:
                    raise GraphError("the exported program holds no example inputs; pass them to fxpasses.audit")
                args, kwargs = model.example_inputs
            model = model.module()
        if not callable(model) or isinstance(model, type):
            kind = "a class" if isinstance(model, type) else f"a {type(model).__name__}"
            raise GraphError(f"cannot audit {kind}; pass a module, a function or an exported program")
        self.model = uncompiled(model)
        self.title = getattr(self.model, "__name__", type(self.model).__name__)
        self.args, self.kwargs = pytree.tree_map_only(Tensor, _Aliases(), (list(args), dict(kwargs or {})))
        self.state = State(self.args, self.kwargs, self.model)
        if any(map(torch.nn.parameter.is_lazy, self.state.tensors)):
            raise GraphError("the model has lazy parameters, which an audit would initialise; call it once first")
        if isinstance(self.model, GraphModule):  # `fuse` takes no keywords
            with self.blamed():
                bound = inspect.signature(self.model.forward).bind(*self.args, **self.kwargs)
            self.args[:] = bound.args
            self.kwargs.clear()
        devices = [tensor.device for tensor in self.state.tensors] or [torch.get_default_device()]
        self.device = next((device for device in devices if device.type != "cpu"), devices[0])
        self.names = self._tensor_names()

    def _tensor_names(self) -> dict[int, str]:
        named = [*named_tensors(self.args, "input"), *named_tensors(self.kwargs, "input")]
        # Parents come before their children, and the first name wins.
        named += [pair for module in self.state.modules for pair in module.named_parameters()]
        named += [pair for module in self.state.modules for pair in module.named_buffers()]
        named += self.state.variables()
        return {id(tensor): name for name, tensor in reversed(named)}

    def name_of(self, tensor: Tensor) -> str:
        return self.names.get(id(tensor)) or f"a tensor of shape {list(tensor.shape)}"

    def call(self, function: Callable[..., Any]) -> Any:
        args, kwargs = pytree.tree_map_only(Tensor, _writable, (self.args, self.kwargs))
        return function(*args, **kwargs)

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Turns the model's own failure into one line."""
        try:
            yield
        except Exception as error:
            cause = first_line(error)
            raise GraphError(f"{self.title} fails on these inputs ({cause}); pass inputs that it accepts") from error

    def run_eagerly(self) -> Any:
        """Interpreted, a graph's operators report the source lines that they were traced from."""
        is_graph = isinstance(self.model, GraphModule)
        with torch.compiler.set_stance("force_eager"), preserve_node_meta() if is_graph else nullcontext():
            return self.call(Interpreter(self.model).run if is_graph else self.model)


class _Aliases(dict[int, Tensor]):
    """Tensors of our own on the same memory, so that autograd history is neither followed nor changed."""

    def __call__(self, tensor: Tensor) -> Tensor:
        if id(tensor) not in self:
            alias = self[id(tensor)] = tensor.detach().requires_grad_(tensor.requires_grad)
            vars(alias).update(vars(tensor), was_leaf=tensor.is_leaf)  # with the marks of dynamic sizes
        return self[id(tensor)]


def _writable(tensor: Tensor) -> Tensor:
    """Only a tensor that is no leaf may be changed in place."""
    return tensor if getattr(tensor, "was_leaf", True) else tensor.clone()


def named_tensors(tree: Any, prefix: str) -> list[tuple[str, Tensor]]:
    """The tensors in nested containers, with names like output['logits']."""
    if isinstance(tree, Tensor):
        return [(prefix, tree)]
    children: list[tuple[str, Any]] = []
    if isinstance(tree, Mapping):
        children = [(f"[{key!r}]", item) for key, item in tree.items()]
    elif isinstance(tree, list | tuple):
        children = [(f"[{index}]", item) for index, item in enumerate(tree)]
    elif is_dataclass(tree) and not isinstance(tree, type):
        children = [(f".{field.name}", getattr(tree, field.name)) for field in fields(tree)]
    return [pair for key, item in children for pair in named_tensors(item, prefix + key)]
