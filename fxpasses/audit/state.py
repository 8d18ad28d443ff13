"""Everything that running a model could change, so that it can be put back.

A deep copy would not do: it shares what a function closes over, and fails on weight norm, locks and open files.
"""

from __future__ import annotations

import inspect
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from functools import partial
from itertools import chain
from typing import Any, NamedTuple

import numpy
import torch
from torch import Tensor

from fxpasses._torch import preserve_versions, storage_key


class _Place(NamedTuple):
    """Something that can change: a variable, the items of a container, or the state of a generator."""

    read: Callable[[], Any]
    write: Callable[[Any], object]
    name: str = ""


class State:
    """The tensors, modules, generators and mutable containers that can be reached from some roots."""

    def __init__(self, *roots: Any) -> None:
        self.tensors: list[Tensor] = []
        self.modules: list[torch.nn.Module] = []
        self.generators: list[torch.Generator] = []
        self._places: list[_Place] = []  # that hold other objects
        self._numbers = [_Place(random.getstate, random.setstate), _generator_state(numpy.random)]
        pending, seen = list(reversed(roots)), {}
        while pending:
            if id(item := pending.pop()) not in seen:
                seen[id(item)] = item
                pending += reversed(self._visit(item))

    def _visit(self, item: Any) -> list[Any]:
        if isinstance(item, Tensor):
            self.tensors.append(item)
            return []
        if isinstance(item, torch.Generator):
            self.generators.append(item)
        if place := _numbers_in(item):
            self._numbers.append(place)
        if isinstance(item, dict | list | set | deque):
            self._places.append(_Place(partial(_items, item), partial(_refill, item)))
        if isinstance(item, dict | list | set | deque | tuple):
            return list(item.values() if isinstance(item, dict) else item)
        if isinstance(item, types.MethodType):
            return [item.__self__, item.__func__]
        if isinstance(item, partial):
            return [item.func, *self._add([_bound_arguments(item)]), item.keywords]
        if isinstance(item, types.FunctionType):
            return [*self._add([*_variables_of(item), _attribute(item, "__defaults__")]), item.__kwdefaults__]
        if isinstance(item, torch.nn.Module):
            self.modules.append(item)
            return [vars(item), type(item).forward]
        opaque = isinstance(item, type | types.ModuleType) or _is_library(type(item).__module__)
        if opaque and not isinstance(item, types.SimpleNamespace | torch.optim.Optimizer):
            return []
        return [getattr(item, "__dict__", None), *self._add(_slots_of(item))]

    def _add(self, places: list[_Place]) -> list[Any]:
        self._places += places
        return [place.read() for place in places]

    def variables(self) -> list[tuple[str, Any]]:
        return [(place.name, place.read()) for place in self._places if place.name]

    @contextmanager
    def preserved(self) -> Iterator[None]:
        """Afterwards attributes, tensors, gradients and random generators are as they were."""
        places = [(place, place.read()) for place in (*self._places, *self._numbers)]
        leaves = [(t, t.requires_grad, t.grad) for t in self.tensors if t.is_leaf]
        plain = [(t, t.detach()) for t in self.tensors if _has_storage(t)]
        saved = [(storage, storage.clone()) for storage in {t.untyped_storage() for t, _ in plain}]
        gpus = {t.device.index for t in self.tensors if t.is_cuda}
        gpus |= {torch.cuda.current_device()} if torch.cuda.is_initialized() else set()
        try:
            with torch.random.fork_rng(gpus), preserve_versions(tuple(t for t, _ in plain if not t.is_inference())):
                for tensor, _, _ in leaves:
                    tensor.grad = None
                yield
        finally:
            for storage, contents in saved:
                _restore_storage(storage, contents)
            for tensor, alias in plain:
                if _layout(tensor) != _layout(alias):  # by `resize_`, or an assignment to `data`
                    tensor.data = alias
            for leaf in leaves:
                _restore_leaf(*leaf)
            for place, value in places:
                place.write(value)
            torch.clear_autocast_cache()  # it may hold casts of values that have just been undone

    def substitute(self, twins: dict[int, Tensor]) -> None:
        """Replace tensors, given by their ids, wherever they are held. Leaving `preserved` undoes it."""

        def swapped(item: Any) -> Any:
            if not isinstance(item, tuple):
                return twins.get(id(item), item)
            items = list(map(swapped, item))
            return item if _same(items, item) else getattr(item, "_make", type(item))(items)

        for place in self._places:
            place.write(swapped(place.read()))


def _is_library(module: str | None) -> bool:
    """Loggers, registries and the like belong to the process, not to the model."""
    return (module or "").partition(".")[0] in {"torch", "numpy", *sys.stdlib_module_names}


def _attribute(owner: Any, attribute: str, name: str = "") -> _Place:
    return _Place(partial(getattr, owner, attribute), partial(setattr, owner, attribute), name)


def _variables_of(function: types.FunctionType) -> list[_Place]:
    closure = zip(function.__closure__ or (), function.__code__.co_freevars, strict=True)
    cells = [_attribute(cell, "cell_contents", name) for cell, name in closure if _is_filled(cell)]
    if _is_library((scope := function.__globals__).get("__name__")):
        return cells
    codes = [function.__code__]
    names: list[str] = []
    for code in codes:
        codes += filter(inspect.iscode, code.co_consts)
        names += code.co_names
    used = (name for name in dict.fromkeys(names) if name in scope)
    return cells + [_Place(partial(scope.get, name), partial(scope.__setitem__, name), name) for name in used]


def _slots_of(item: Any) -> list[_Place]:
    classes = (vars(kind) for kind in type(item).__mro__ if "__slots__" in vars(kind))
    slots = (slot for members in classes for slot in members.values() if inspect.ismemberdescriptor(slot))
    filled = (slot for slot in slots if hasattr(item, slot.__name__))
    return [_Place(partial(slot.__get__, item), partial(slot.__set__, item), slot.__name__) for slot in filled]


def _bound_arguments(call: Any) -> _Place:
    return _Place(lambda: call.args, lambda args: call.__setstate__((call.func, args, call.keywords, vars(call))))


def _generator_state(generator: Any) -> _Place:
    return _Place(generator.get_state, generator.set_state)


def _numbers_in(item: Any) -> _Place | None:
    if isinstance(item, torch.Generator | numpy.random.RandomState):
        return _generator_state(item)
    if isinstance(item, numpy.random.Generator):
        return _attribute(item.bit_generator, "state")
    if type(item) is random.Random:
        return _Place(item.getstate, item.setstate)
    if type(item) is numpy.ndarray and item.flags.writeable:
        return _Place(item.copy, partial(numpy.copyto, item))
    return None


def _items(table: Any) -> tuple[Any, ...]:
    """For a dict, keys and values in turn."""
    return tuple(chain.from_iterable(table.items()) if isinstance(table, dict) else table)


def _same(first: Iterable[Any], second: Iterable[Any]) -> bool:
    return list(map(id, first)) == list(map(id, second))


def _refill(table: Any, items: tuple[Any, ...]) -> None:
    if _same(_items(table), items):  # it may be immutable
        return
    table.clear()
    if isinstance(table, dict):
        for key, item in zip(items[::2], items[1::2], strict=True):  # a Counter's `update` would count the pairs
            table[key] = item
    else:
        (table.update if isinstance(table, set) else table.extend)(items)


def _restore_storage(storage: torch.UntypedStorage, contents: torch.UntypedStorage) -> None:
    if storage.nbytes() != contents.nbytes():
        storage.resize_(contents.nbytes())
    if not torch.equal(_as_bytes(storage), _as_bytes(contents)):  # it may be read-only
        storage.copy_(contents)


def _restore_leaf(tensor: Tensor, requires_grad: bool, gradient: Tensor | None) -> None:
    if not tensor.is_leaf:  # it was updated in place with a value that has a gradient
        with suppress(RuntimeError):  # a view cannot leave the graph
            tensor.detach_()
    if tensor.is_leaf:
        if tensor.requires_grad != requires_grad:
            tensor.requires_grad = requires_grad
        tensor.grad = gradient


def _layout(tensor: Tensor) -> tuple[Any, ...]:
    return storage_key(tensor), tensor.storage_offset(), tensor.shape, tensor.stride(), tensor.dtype


def _has_storage(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.layout is torch.strided and not tensor.is_meta


def _as_bytes(storage: torch.UntypedStorage) -> Tensor:
    return torch.empty(0, dtype=torch.uint8, device=storage.device).set_(storage)


def _is_filled(cell: types.CellType) -> bool:
    try:
        return cell.cell_contents is not cell
    except ValueError:
        return False
