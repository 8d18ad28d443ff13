"""Everything that running a model could change, so that it can be put back.

A deep copy would not do: it shares what a function closes over, and fails on weight norm, locks and open files.
"""

from __future__ import annotations

import functools
import inspect
import random
import sys
import types
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import numpy
import torch
from torch import Tensor

from fxpasses._torch import preserve_versions


class State:
    """The tensors, modules and mutable containers that can be reached from some roots."""

    def __init__(self, *roots: Any) -> None:
        self.tensors: list[Tensor] = []
        self.modules: list[torch.nn.Module] = []
        self._tables: list[Any] = []  # dicts, lists and sets
        self._variables: list[tuple[Any, str]] = []  # a closure's cell, or a module's globals, and the name
        pending, seen = list(reversed(roots)), {}
        while pending:
            if id(item := pending.pop()) not in seen:
                seen[id(item)] = item
                pending += reversed(self._visit(item))

    def _visit(self, item: Any) -> list[Any]:
        if isinstance(item, Tensor):
            self.tensors.append(item)
            return []
        if isinstance(item, dict | list | set):
            self._tables.append(item)
        if isinstance(item, dict | list | set | tuple):
            return list(item.values() if isinstance(item, dict) else item)
        if isinstance(item, types.MethodType):
            return [item.__self__, item.__func__]
        if isinstance(item, functools.partial):
            return [item.func, item.args, item.keywords]
        if isinstance(item, types.FunctionType):
            variables = _variables_of(item)
            self._variables += variables
            return [*map(_read, variables), item.__defaults__, item.__kwdefaults__]
        if isinstance(item, torch.nn.Module):
            self.modules.append(item)
            return [vars(item), type(item).forward]
        opaque = isinstance(item, type | types.ModuleType) or _is_library(type(item).__module__)
        holds_state = isinstance(item, types.SimpleNamespace | torch.optim.Optimizer) or not opaque
        return [vars(item)] if holds_state and hasattr(item, "__dict__") else []

    def variables(self) -> list[tuple[str, Any]]:
        return [(variable[1], _read(variable)) for variable in self._variables]

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Afterwards attributes, tensors' contents, gradients and random generators are as they were."""
        tables = [(table, list(table.items() if isinstance(table, dict) else table)) for table in self._tables]
        variables = [(variable, _read(variable)) for variable in self._variables]
        gradients = [(t, t.grad) for t in self.tensors if t.is_leaf and t.requires_grad]
        plain = [t for t in self.tensors if _has_storage(t)]
        saved = [(storage, storage.clone()) for storage in {t.untyped_storage() for t in plain}]
        gpus = {t.device.index for t in self.tensors if t.is_cuda}
        gpus |= {torch.cuda.current_device()} if torch.cuda.is_initialized() else set()
        python_random, numpy_random = random.getstate(), numpy.random.get_state()
        try:
            with torch.random.fork_rng(gpus), preserve_versions(tuple(t for t in plain if not t.is_inference())):
                for tensor, _ in gradients:
                    tensor.grad = None
                yield
        finally:
            for storage, contents in saved:
                if not torch.equal(_as_bytes(storage), _as_bytes(contents)):  # it may be read-only
                    storage.copy_(contents)
            for table, items in tables:
                _refill(table, items)
            for variable, value in variables:
                _write(variable, value)
            for tensor, gradient in gradients:
                tensor.grad = gradient
            torch.clear_autocast_cache()  # it may hold casts of values that have just been undone
            random.setstate(python_random)
            numpy.random.set_state(numpy_random)

    def substitute(self, twins: dict[int, Tensor]) -> None:
        """Replace tensors, given by their ids, wherever they are held. Leaving `preserved` undoes it."""
        for table in self._tables:
            if not isinstance(table, set):
                for key, item in list(table.items() if isinstance(table, dict) else enumerate(table)):
                    if id(item) in twins:
                        table[key] = twins[id(item)]
        for variable in self._variables:
            _write(variable, twins.get(id(_read(variable)), _read(variable)))


def _is_library(module: str | None) -> bool:
    """Loggers, registries and the like belong to the process, not to the model."""
    return (module or "").partition(".")[0] in {"torch", "numpy", *sys.stdlib_module_names}


def _variables_of(function: types.FunctionType) -> list[tuple[Any, str]]:
    closure = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
    cells: list[tuple[Any, str]] = [(cell, name) for cell, name in closure if _is_filled(cell)]
    if _is_library(function.__globals__.get("__name__")):
        return cells
    codes = [function.__code__]
    names: list[str] = []
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        names += code.co_names
    return cells + [(function.__globals__, name) for name in dict.fromkeys(names) if name in function.__globals__]


def _read(variable: tuple[Any, str]) -> Any:
    holder, name = variable
    return holder[name] if isinstance(holder, dict) else holder.cell_contents


def _write(variable: tuple[Any, str], value: Any) -> None:
    holder, name = variable
    if isinstance(holder, dict):
        holder[name] = value
    else:
        holder.cell_contents = value


def _refill(table: Any, items: list[Any]) -> None:
    if isinstance(table, dict):
        if [(id(key), id(item)) for key, item in table.items()] != [(id(key), id(item)) for key, item in items]:
            table.clear()
            table.update(items)
    elif list(map(id, table)) != list(map(id, items)):
        table.clear()
        (table.extend if isinstance(table, list) else table.update)(items)


def _has_storage(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _is_filled(cell: types.CellType) -> bool:
    try:
        return cell.cell_contents is not cell
    except ValueError:
        return False
