"""Runs regions with plain torch operators. It defines what the IR means, and tests lowering without a GPU."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.fx import Node

from fxpasses.fusion.index import Axis, Indirect, Poly, Symbol
from fxpasses.fusion.ir import Access, Mask, Region, Value, shape_of, span_of, strides_of, term_of, val
from fxpasses.fusion.operators import OPERATORS, REDUCERS
from fxpasses.fusion.schedule import Kernel, Schedule


class Evaluator:
    """A target for `compile_graph` that runs each kernel's regions on the CPU."""

    device_type = "cpu"

    def launchers(self, schedule: Schedule) -> list[Callable[..., Sequence[torch.Tensor]]]:
        return [lambda *args, kernel=kernel: _run(kernel, schedule.symbols, args) for kernel in schedule.kernels]


def _run(kernel: Kernel, symbols: list[Any], args: Sequence[Any]) -> list[torch.Tensor]:
    tensors = dict(zip(kernel.inputs, args, strict=False))
    bound = dict(zip(symbols, args[len(kernel.inputs) :], strict=True))
    for region in kernel.regions:
        _Evaluation(region, tensors, bound).store()
    return [tensors[node] for node in kernel.outputs]


class _Evaluation:
    """Each value is a tensor with one dimension for each axis, of size 1 where it does not vary."""

    def __init__(self, region: Region, tensors: dict[Node, torch.Tensor], bound: dict[Any, Any]) -> None:
        self.region, self.tensors, self.bound = region, tensors, bound
        self.shape = [axis.extent.evaluate(self.lookup) for axis in region.axes]
        self.values: dict[Value, Any] = {}
        for value in region.values:
            self.values[value] = self.compute(value, *(self.values[arg] for arg in value.args))

    def store(self) -> None:
        for store in self.region.stores:
            node = store.access.tensor
            if node not in self.tensors:
                shape, strides = ([n.evaluate(self.lookup) for n in of(node)] for of in (shape_of, strides_of))
                self.tensors[node] = torch.empty_strided(shape, strides, dtype=val(node).dtype)
            address, value = torch.broadcast_tensors(self.index(store.access.address), self.values[store.value])
            self.memory(node)[address] = value

    def lookup(self, x: Symbol | Axis | Indirect) -> Any:
        if isinstance(x, Symbol):
            return int(x.expr.xreplace(self.bound))
        if isinstance(x, Indirect):
            return self.values[x.value]
        return torch.arange(x.extent.evaluate(self.lookup)).view([-1 if a is x else 1 for a in self.region.axes])

    def constant(self, number: Any, dtype: torch.dtype) -> torch.Tensor:
        wide = torch.float64 if isinstance(number, float) else torch.int64
        return torch.full([1] * len(self.shape), number, dtype=wide).to(dtype)

    def index(self, poly: Poly) -> torch.Tensor:
        return self.constant(0, torch.int64) + poly.evaluate(self.lookup)

    def holds(self, mask: Mask) -> torch.Tensor:
        result = self.constant(1, torch.bool)
        for condition in mask:
            result = result & (self.index(condition) >= 0)
        return result

    def memory(self, node: Node) -> torch.Tensor:
        return self.tensors[node].detach().as_strided([span_of(node).evaluate(self.lookup)], [1])

    def load(self, access: Access) -> torch.Tensor:
        inside, address = self.holds(access.mask), self.index(access.address)
        assert (address * inside >= 0).all()
        loaded = self.memory(access.tensor).index_select(0, (address * inside).flatten())
        return torch.where(inside, loaded.view((address * inside).shape), self.constant(0, access.dtype))

    def compute(self, value: Value, *args: Any) -> Any:
        attr = value.attr
        match value.op:
            case "const":
                return self.constant(attr, value.dtype)
            case "scalar" if isinstance(attr, Node):
                return self.constant(self.tensors[attr].item(), value.dtype)
            case "scalar":
                number = attr[0].xreplace(self.bound)
                return self.constant(float(number) if value.dtype.is_floating_point else int(number), value.dtype)
            case "index":
                return self.index(attr).to(value.dtype)
            case "inside":
                return self.holds(attr)
            case "load":
                return self.load(attr)
            case "series":
                most = max(int(self.index(attr[2]).max()), 1)
                return sum(self.load(term_of(value, Poly.of(i))).to(value.dtype) for i in range(most))
            case "random":
                generator = torch.Generator().manual_seed((args[0].item() + args[1].item()) % 2**63)
                position = self.index(attr).clamp(min=0)
                return torch.rand(int(position.max()) + 1, generator=generator)[position]
            case "checked":
                valid = (args[0] >= 0) & (args[0] < attr[0].evaluate(self.lookup))
                if (self.holds(attr[1]) & ~valid).any():
                    raise IndexError("index out of range")
                return args[0] * valid
            case "cast":
                return args[0].to(value.dtype)
            case "bitcast":
                return args[0].view(value.dtype)
            case "reduce":
                return self.reduce(attr.kind, attr.axes, args)
            case "field":
                return args[0][attr]
        if value.op in ("floor_divide", "trunc_divide", "remainder", "fmod") and not value.dtype.is_floating_point:
            args = (args[0], args[1] + (args[1] == 0))  # a masked load gives 0, and its quotient is not used
        return OPERATORS[value.op].evaluate(*args)

    def reduce(self, kind: str, axes: frozenset[Axis], args: Sequence[torch.Tensor]) -> list[torch.Tensor]:
        dims = [d for d, axis in enumerate(self.region.axes) if axis in axes]
        args = torch.broadcast_tensors(*args)
        shape = [self.shape[d] if d in dims else n for d, n in enumerate(args[0].shape)]
        last = list(range(-len(dims), 0))
        rows = [arg.expand(shape).movedim(dims, last).flatten(last[0]) for arg in args]
        return [x.view([1 if d in dims else n for d, n in enumerate(shape)]) for x in REDUCERS[kind].evaluate(*rows)]
