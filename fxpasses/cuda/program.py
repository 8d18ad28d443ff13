"""A schedule as straight-line Python: kernels and ATen calls, each tensor dropped after its last use."""

from __future__ import annotations

import math
import operator
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch.fx import GraphModule, Node
from torch.fx.experimental.symbolic_shapes import free_symbols

from fxpasses._torch import direct_call, python_expression, real_tensors, reinterpret
from fxpasses.fusion import Call, Kernel, Schedule, partition
from fxpasses.fusion.ir import val
from fxpasses.fusion.support import NUMBERS


class Target(Protocol):
    device_type: str

    def launchers(self, schedule: Schedule) -> list[Callable[..., Sequence[torch.Tensor]]]:
        """For each kernel, a function from its inputs and the schedule's symbols to its outputs."""


@dataclass(frozen=True, eq=False)
class Program:
    """Takes the graph's inputs as one list, which it empties so that they can be freed."""

    schedule: Schedule
    launchers: list[Callable[..., Sequence[torch.Tensor]]]
    source: str
    run: Callable[[list[Any]], Any]
    _boxed_call = True

    def __call__(self, inputs: list[Any]) -> Any:
        return self.run(inputs)


def build_program(gm: GraphModule, target: Target) -> Program:
    with real_tensors():
        schedule = partition(gm, target.device_type)
        launchers = target.launchers(schedule)
    writer = _Writer(gm, schedule, dict(zip(schedule.kernels, launchers, strict=True)))
    source = "\n    ".join(["def run(inputs):", *writer.body()]) + "\n"
    exec(compile(source, "<fxpasses program>", "exec"), writer.namespace)
    return Program(schedule, launchers, source, writer.namespace["run"])


def restrided(tensor: torch.Tensor, strides: tuple[int, ...]) -> torch.Tensor:
    """An operator's result in the layout that its metadata promised, which the kernels were built for."""
    if all(n == 1 or a == b for n, a, b in zip(tensor.shape, tensor.stride(), strides, strict=True)):
        return tensor
    distinct = tuple(slice(1 if stride == 0 else None) for stride in strides)
    result = tensor.new_empty_strided(tensor.shape, strides)
    result[distinct] = tensor[distinct]
    return result


def as_traced(tensor: torch.Tensor, dtype: torch.dtype, strides: tuple[int, ...]) -> torch.Tensor:
    return restrided(tensor.to(dtype), strides)


class _Writer:
    """Nothing that the user named reaches the source: objects are passed through its namespace."""

    def __init__(self, gm: GraphModule, schedule: Schedule, launchers: dict[Kernel, Any]) -> None:
        self.gm, self.schedule, self.roles, self.launchers = gm, schedule, schedule.roles, launchers
        self.namespace: dict[str, Any] = {"math": math, "torch": torch}
        self.namespace |= {"view": reinterpret, "as_traced": as_traced}
        self.names: dict[Node, str] = {}
        self.lines: list[str] = []
        self.symbols = {symbol: f"n{i}" for i, symbol in enumerate(schedule.symbols)}
        # The tensors whose strides the program relies on: those that kernels read, and the bases of folded views.
        self.trusted = {node for kernel in schedule.kernels for node in kernel.inputs}
        self.trusted |= {self.roles.base(node) for node in self.roles.kinds}

    def body(self) -> list[str]:
        graph, steps = self.gm.graph, self.schedule.steps
        inputs = graph.find_nodes(op="placeholder")
        self.lines += [f"[{', '.join(map(self.declare, inputs))}] = inputs", "inputs.clear()"]
        for symbol, (node, method, dim) in self.roles.symbols.items():
            self.lines.append(f"{self.symbols[symbol]} = {self.names[node]}{f'.{method}({dim})' * bool(method)}")
        for node in graph.find_nodes(op="get_attr"):
            constant = operator.attrgetter(node.target)(self.gm)
            if node in self.trusted:
                constant = as_traced(constant, val(node).dtype, val(node).stride())
            self.names[node] = self.constant(constant)
        output = graph.output_node()
        last_use = dict.fromkeys(inputs, 0)
        for number, step in enumerate(steps):
            results = step.outputs if isinstance(step, Kernel) else [step.node]
            last_use.update(dict.fromkeys([*results, *self.schedule.reads(step)], number))
        for node in (
            *map(self.roles.base, output.all_input_nodes),
            *self.names.keys() - set(inputs),
            *self.roles.numbers,
        ):
            last_use.pop(node, None)
        dead: dict[int, list[Node]] = {}
        for node, number in last_use.items():
            dead.setdefault(number, []).append(node)
        for number, step in enumerate(steps):
            self.launch(step) if isinstance(step, Kernel) else self.call(step)
            if number in dead:
                self.lines.append(f"del {', '.join(self.names[node] for node in dead[number])}")
        # A view that is returned twice is one object.
        for node in output.all_input_nodes:
            if node not in self.names:
                expression = self.argument(node)
                self.lines.append(f"{self.declare(node)} = {expression}")
        return [*self.lines, f"return {self.argument(output.args[0])}"]

    def declare(self, node: Node) -> str:
        return self.names.setdefault(node, f"t{len(self.names)}")

    def constant(self, x: Any) -> str:
        name = f"c{len(self.namespace)}"
        self.namespace[name] = x
        return name

    def number(self, n: Any) -> str:
        return self.argument(n) if isinstance(n, int | float) else f"({python_expression(n.node.expr, self.symbols)})"

    def numbers(self, values: Sequence[Any]) -> str:
        return f"({''.join(f'{self.number(n)}, ' for n in values)})"

    def argument(self, x: Any) -> str:
        if isinstance(x, Node):
            if x in self.names:
                return self.names[x]
            if isinstance(val(x), NUMBERS):
                return self.number(val(x))
            base, view = self.roles.base(x), val(x)
            offset = self.number(view.storage_offset() - val(base).storage_offset())
            text = f"view({self.names[base]}, {self.numbers(view.shape)}, {self.numbers(view.stride())}, {offset})"
            return text if view.dtype == val(base).dtype else f"{text}.view({view.dtype})"
        if isinstance(x, list | tuple):
            items = "".join(f"{self.argument(item)}, " for item in x)
            return f"[{items}]" if isinstance(x, list) else f"({items})"
        if isinstance(x, dict):
            return f"{{{', '.join(f'{self.constant(key)}: {self.argument(item)}' for key, item in x.items())}}}"
        if isinstance(x, slice):
            return f"slice(*{self.argument((x.start, x.stop, x.step))})"
        return repr(x) if x is None or type(x) in (int, bool) else self.constant(x)

    def launch(self, kernel: Kernel) -> None:
        args = ", ".join([*(self.names[node] for node in kernel.inputs), *self.symbols.values()])
        launcher = self.launchers[kernel]
        function = self.constant(getattr(launcher, "launch", launcher))
        name = f"  # {launcher.source.name}" if hasattr(launcher, "source") else ""
        self.lines.append(f"[{', '.join(map(self.declare, kernel.outputs))}] = {function}({args}){name}")

    def call(self, step: Call) -> None:
        node = step.node
        args = [*map(self.argument, node.args), *([f"**{self.argument(node.kwargs)}"] if node.kwargs else [])]
        if node.target is operator.getitem:
            expression = f"{args[0]}[{args[1]}]"
        elif node.op == "call_function":
            expression = f"{self.constant(direct_call(node.target))}({', '.join(args)})"
        elif node.op == "call_method":
            expression = f"getattr({args[0]}, {self.constant(node.target)})({', '.join(args[1:])})"
        else:
            expression = f"{self.constant(self.gm.get_submodule(str(node.target)))}({', '.join(args)})"
        name = self.declare(node)
        self.lines.append(f"{name} = {expression}")
        if node in self.trusted and node.graph is self.gm.graph and free_symbols(val(node)) <= self.symbols.keys():
            dtype, strides = self.constant(val(node).dtype), self.numbers(val(node).stride())
            differs = f"{name}.stride() != {strides} or {name}.dtype is not {dtype}"
            self.lines.append(f"if {differs}: {name} = as_traced({name}, {dtype}, {strides})")
