"""Two ways to run a model in eager: looking for the first overflow, and with every float widened to float64."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.fx.traceback import format_stack

from fxpasses._torch import HigherOrderOperator, TorchDispatchMode, pytree, running_backward_node
from fxpasses.audit import example
from fxpasses.audit.rows import Overflow, Place, operator_label, type_name
from fxpasses.errors import GraphError
from fxpasses.passes.dtypes import HALF_TYPES
from fxpasses.passes.records import Site

Fault = tuple[str, str]  # a dtype, and "inf" or "NaN"


def _is_float(x: Any) -> bool:
    return isinstance(x, Tensor) and x.is_floating_point() and x.layout is torch.strided and x.itemsize > 1


def _is_view(op: Any) -> bool:
    return getattr(op, "is_view", False) and operator_label(op) != "to"  # which only may return its operand


def _specials(values: Sequence[Any]) -> set[str]:
    found = set()
    for x in values:
        if _is_float(x) and not x.isfinite().all():
            found |= {"NaN" if x.isnan().any() else "inf"}
        elif isinstance(x, float) and not math.isfinite(x):
            found.add("NaN" if math.isnan(x) else "inf")
    return found


def first_fault(call: Callable[[], Any], operands: Sequence[Any]) -> tuple[Any, Fault | None]:
    """An infinity that was handed in, as a mask's is, counts only once it turns into NaN."""
    given = _specials(operands)
    result = call()
    for x in pytree.tree_leaves(result):
        if _is_float(x) and x.dtype in HALF_TYPES and "NaN" not in given and (new := _specials([x]) - given):
            return result, (type_name(x.dtype), new.pop())
    return result, None


class OverflowWatch(TorchDispatchMode):
    """Under anomaly detection it also knows the source line of a backward operator."""

    supports_higher_order_operators = True

    def __init__(self) -> None:
        super().__init__()
        self.first: Overflow | None = None

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, operator_label(op)
        if self.first or _is_view(op) or "empty" in name or name == "resize_":
            return op(*args, **kwargs)
        overwrites = name in ("copy_", "fill_", "zero_")  # what was there may be uninitialised
        operands = pytree.tree_leaves((args[overwrites:], [x for key, x in kwargs.items() if key != "out"]))
        result, fault = first_fault(lambda: op(*args, **kwargs), operands)
        if fault:
            node = running_backward_node()
            stack = node.metadata.get("traceback_", []) if node else format_stack()
            inside_model = "".join(stack).rpartition(example.__file__)[2]
            place = Place.of(Site("", False, inside_model))
            self.first = Overflow("eager", "backward" if node else "forward", name, *fault, place)
        return result


class InFloat64(TorchDispatchMode):
    """Makes the model's own casts and constants float64 too. Autocast leaves such tensors alone."""

    supports_higher_order_operators = True

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op is torch.ops.aten.view.dtype and (args[0].is_floating_point() or args[1].is_floating_point):
            raise GraphError("it reinterprets the bits of a float")

        def widen(x: Any) -> Any:
            if isinstance(x, torch.dtype) and x.is_floating_point:
                return torch.float64
            return x.double() if isinstance(x, Tensor) and x.is_floating_point() else x

        if isinstance(op, HigherOrderOperator):  # the mode is off in here, and its bodies need it too
            args = [self._inside(x) if callable(x) else x for x in args]
        elif _is_view(op):  # autograd needs a view to have its base's type
            return op(*args, **(kwargs or {}))
        return pytree.tree_map(widen, op(*pytree.tree_map(widen, args), **pytree.tree_map(widen, kwargs or {})))

    def _inside(self, body: Callable[..., Any]) -> Callable[..., Any]:
        def widened(*args: Any, **kwargs: Any) -> Any:
            with self:
                return body(*args, **kwargs)

        return widened
