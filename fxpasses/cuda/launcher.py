"""The function that allocates a kernel's outputs and launches it, with everything else decided beforehand."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch.fx import Node

from fxpasses._torch import python_expression
from fxpasses.cuda.limits import Limits
from fxpasses.cuda.sizes import Bucket, Facts, evaluate
from fxpasses.cuda.source import Source, example_facts, generate, kernel_symbols
from fxpasses.fusion.index import Poly
from fxpasses.fusion.ir import Value, val
from fxpasses.fusion.schedule import Kernel, Schedule

Start = Callable[[tuple[int], bytes], None]  # takes the grid and the packed parameters


class Device(Protocol):
    """What launching needs of a GPU, or of a stand-in for one."""

    limits: Limits

    def load(self, sources: dict[Source, Kernel]) -> list[Start]: ...

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor: ...

    def guard(self, launch: Callable[..., Any]) -> Callable[..., Any]:
        """`launch`, run with this device current."""


def make_launchers(schedule: Schedule, device_of: Callable[[torch.device], Device]) -> list[Any]:
    """Compiles every kernel for the example sizes at once, so that the compiles run in parallel."""
    launchers = [Launcher(kernel, schedule.symbols, device_of(kernel.device)) for kernel in schedule.kernels]
    for device in {launcher.device for launcher in launchers}:
        own = [launcher for launcher in launchers if launcher.device is device]
        for launcher, start in zip(own, device.load({each.source: each.kernel for each in own}), strict=True):
            launcher.remember(example_facts(launcher.kernel), launcher.source, start)
    return launchers


class Launcher(dict[Any, Callable[..., None]]):
    """Maps the pointers' misalignment and the symbols' values to a function that packs the parameters and launches."""

    def __init__(self, kernel: Kernel, symbols: list[Any], device: Device) -> None:
        self.kernel, self.symbols, self.device = kernel, symbols, device
        self.source = generate(kernel, example_facts(kernel), device.limits)
        self._compiled: dict[Any, tuple[Source, Start]] = {}
        self._sizes = kernel_symbols(kernel)
        self._scalars = list(dict.fromkeys(value for region in kernel.regions for value in region.scalars))
        in_memory = {tensor for region in kernel.regions for tensor in region.tensors}
        self._inputs = [node for node in kernel.inputs if node in in_memory]
        self.launch = device.guard(self._write_launch())

    def __call__(self, *args: Any) -> Sequence[torch.Tensor]:
        return self.launch(*args)

    def remember(self, facts: Facts, source: Source, start: Start) -> None:
        self._compiled[_key(facts)] = source, start

    def _write_launch(self) -> Callable[..., Any]:
        kernel, symbols = self.kernel, {symbol: f"n{i}" for i, symbol in enumerate(self.symbols)}
        names = {node: f"t{i}" for i, node in enumerate([*kernel.inputs, *kernel.outputs])}

        def numbers(values: Sequence[Any]) -> str:
            return "".join(f"{n if isinstance(n, int) else python_expression(n.node.expr, symbols)}, " for n in values)

        def scalar(value: Value) -> str:
            return (
                f"{names[value.attr]}.item()"
                if isinstance(value.attr, Node)
                else python_expression(value.attr[0], symbols)
            )

        lines = [f"def launch({', '.join([*(names[node] for node in kernel.inputs), *symbols.values()])}):"]
        for node in kernel.outputs:
            x = val(node)
            lines.append(f"{names[node]} = allocate(({numbers(x.shape)}), ({numbers(x.stride())}), {x.dtype})")
        pointers = [f"p{i}" for i in range(len(self._inputs))]
        lines += [f"{pointer} = {names[node]}.data_ptr()" for pointer, node in zip(pointers, self._inputs, strict=True)]
        # Storage offsets are not guarded, so any call may bring a pointer that is off the 16-byte grid.
        key = f"({' | '.join(pointers)}) & 15 and ({''.join(f'{p} & 15, ' for p in pointers)})" if pointers else "0"
        key = f"({key}, {', '.join(symbols.values())})" if self._sizes else key
        args = [*pointers, *(f"{names[node]}.data_ptr()" for node in kernel.outputs), *map(scalar, self._scalars)]
        lines.append(f"variants[{key}]({', '.join(args)})")
        lines.append(f"return ({''.join(f'{names[node]}, ' for node in kernel.outputs)})")
        return _define(lines, variants=self, allocate=self.device.allocate)

    def __missing__(self, key: Any) -> Callable[..., None]:
        misaligned, *values = key if self._sizes else (key,)
        bound = dict(zip(self.symbols, values, strict=False))
        pairs = zip(self._inputs, misaligned or (), strict=False)
        facts = Facts(
            {symbol: Bucket.around(evaluate(Poly.of(symbol), bound)) for symbol in self._sizes},
            {node: offset // val(node).dtype.itemsize for node, offset in pairs if offset},
        )
        if _key(facts) not in self._compiled:
            source = generate(self.kernel, facts, self.device.limits)
            self.remember(facts, source, *self.device.load({source: self.kernel}))
        source, start = self._compiled[_key(facts)]
        names: dict[Any, str] = {
            x: f"a{i}" for i, x in enumerate([*self._inputs, *self.kernel.outputs, *self._scalars])
        }
        args = [str(evaluate(p, bound)) if isinstance(p, Poly) else names[p] for p in source.parameters]
        formats = ["d" if isinstance(p, Value) and p.dtype.is_floating_point else "q" for p in source.parameters]
        lines = [f"def launch({', '.join(names.values())}):"]
        if source.scratch_bytes:
            lines.append(f"scratch = allocate(({source.scratch_bytes},), (1,), torch.uint8)")
            args, formats = [*args, "scratch.data_ptr()"], [*formats, "q"]
        lines.append(f"start(({evaluate(source.blocks, bound)},), pack({', '.join(args)}))")
        pack = struct.Struct("".join(formats)).pack
        self[key] = _define(lines, start=start, pack=pack, allocate=self.device.allocate)
        return self[key]


def _key(facts: Facts) -> Any:
    return tuple(facts.buckets.values()), tuple(facts.offsets.items())


def _define(lines: list[str], **namespace: Any) -> Callable[..., Any]:
    namespace |= {"math": math, "torch": torch}
    exec(compile("\n    ".join(lines), "<fxpasses launcher>", "exec"), namespace)
    return namespace["launch"]
