"""The function that allocates a kernel's outputs and launches it, with everything else decided beforehand."""

from __future__ import annotations

import math
import struct
from collections.abc import Callable, Iterable, Sequence
from functools import cache, lru_cache
from typing import Any, Protocol

import torch
from torch.fx import Node

from fxpasses._torch import python_expression
from fxpasses.cuda.frame import parameter_type
from fxpasses.cuda.limits import Limits
from fxpasses.cuda.sizes import Facts, evaluate
from fxpasses.cuda.source import Source, arguments, example_facts, generate, kernel_symbols
from fxpasses.fusion.index import Poly
from fxpasses.fusion.ir import Value, val
from fxpasses.fusion.schedule import Kernel, Schedule
from fxpasses.fusion.support import DTYPES

Start = Callable[[int, bytes], None]  # takes the number of blocks and the packed parameters, and adds the scratch
Pending = Callable[[], Start]  # waits for the compiler
_DTYPES = {str(dtype).removeprefix("torch."): dtype for dtype in sorted(DTYPES, key=str)}


class Device(Protocol):
    """What launching needs of a GPU, or of a stand-in for one."""

    limits: Limits

    def load(self, sources: Iterable[tuple[Source, Kernel]]) -> list[tuple[Source, Pending]]: ...

    def allocate(self, shape: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype) -> torch.Tensor: ...

    def guard(self, launch: Callable[..., Any]) -> Callable[..., Any]:
        """`launch`, run with this device current."""


def make_launchers(schedule: Schedule, device_of: Callable[[torch.device], Device]) -> list[Any]:
    peers: dict[Device, list[Launcher]] = {}
    launchers = []
    for kernel in schedule.kernels:
        device = device_of(kernel.device)
        launchers.append(Launcher(kernel, schedule.symbols, device, peers.setdefault(device, [])))
        peers[device].append(launchers[-1])
    for device, own in peers.items():
        _compile(device, [(launcher, example_facts(launcher.kernel)) for launcher in own])
    return launchers


def _compile(device: Device, wanted: list[tuple[Launcher, Facts]]) -> None:
    """All at once, so that the compiles run in parallel."""
    new = [(launcher, facts) for launcher, facts in wanted if _key(facts) not in launcher.compiled]
    sources = ((generate(launcher.kernel, facts, device.limits), launcher.kernel) for launcher, facts in new)
    for (launcher, facts), loaded in zip(new, device.load(sources), strict=True):
        launcher.compiled[_key(facts)] = loaded


class Launcher(dict[Any, tuple[Start, int, bytes]]):
    """Maps the pointers' misalignment and the symbols' values to a loaded kernel, its blocks and its packed sizes."""

    def __init__(self, kernel: Kernel, symbols: list[Any], device: Device, peers: list[Launcher]) -> None:
        self.kernel, self.symbols, self.device = kernel, symbols, device
        self.peers = peers  # the graph's launchers on this device, which will meet the same sizes
        self.compiled: dict[Any, tuple[Source, Pending]] = {}
        self._sizes, self._arguments = kernel_symbols(kernel), arguments(kernel)
        self._inputs = [node for node in kernel.inputs if node in self._arguments]
        self.launch = device.guard(self._write_launch())

    def __call__(self, *args: Any) -> Sequence[torch.Tensor]:
        return self.launch(*args)

    @property
    def source(self) -> Source:
        """For the example's sizes."""
        return next(iter(self.compiled.values()))[0]

    def facts(self, bound: dict[Any, Any], misaligned: Sequence[int] = ()) -> Facts:
        pairs = zip(self._inputs, misaligned, strict=False)
        return Facts.around(
            {symbol: evaluate(Poly.of(symbol), bound) for symbol in self._sizes},
            {node: offset // val(node).dtype.itemsize for node, offset in pairs if offset},
        )

    def _write_launch(self) -> Callable[..., Any]:
        kernel, symbols = self.kernel, {symbol: f"n{i}" for i, symbol in enumerate(self.symbols)}
        names = {node: f"t{i}" for i, node in enumerate([*kernel.inputs, *kernel.outputs])}
        pointers = {node: f"p{i}" for i, node in enumerate(self._inputs)}

        def numbers(values: Sequence[Any]) -> str:
            return "".join(f"{n if isinstance(n, int) else python_expression(n.node.expr, symbols)}, " for n in values)

        def argument(x: Node | Value) -> str:
            if isinstance(x, Node):
                return pointers.get(x) or f"{names[x]}.data_ptr()"
            return f"{names[x.attr]}.item()" if isinstance(x.attr, Node) else python_expression(x.attr[0], symbols)

        parameters = ", ".join([*(names[node] for node in kernel.inputs), *symbols.values()])
        lines = [f"def bind(variants, allocate, pack, {', '.join(_DTYPES)}):", f" def launch({parameters}):"]
        for node in kernel.outputs:
            layout = f"({numbers(val(node).shape)}), ({numbers(val(node).stride())})"
            lines.append(f"  {names[node]} = allocate({layout}, {str(val(node).dtype).removeprefix('torch.')})")
        lines += [f"  {pointer} = {names[node]}.data_ptr()" for node, pointer in pointers.items()]
        # Storage offsets are not guarded, so any call may bring a pointer that is off the 16-byte grid.
        offsets = "".join(f"{pointer} & 15, " for pointer in pointers.values())
        key = f"({' | '.join(pointers.values())}) & 15 and ({offsets})" if pointers else "0"
        lines.append(
            f"  start, blocks, sizes = variants[{', '.join([key, *(symbols.values() if self._sizes else ())])}]"
        )
        lines.append(f"  start(blocks, pack({', '.join(map(argument, self._arguments))}) + sizes)")
        lines += [f"  return ({''.join(f'{names[node]}, ' for node in kernel.outputs)})", " return launch"]
        formats = "".join("d" if parameter_type(x) == "double" else "q" for x in self._arguments)
        return _binder("\n".join(lines))(self, self.device.allocate, _packer(formats), *_DTYPES.values())

    def __missing__(self, key: Any) -> tuple[Start, int, bytes]:
        misaligned, *values = key if self._sizes else (key,)
        bound = dict(zip(self.symbols, values, strict=False))
        facts = self.facts(bound, misaligned or ())
        if _key(facts) not in self.compiled:
            others = [(peer, peer.facts(bound)) for peer in self.peers if peer is not self and bound]
            _compile(self.device, [(self, facts), *others])
        source, pending = self.compiled[_key(facts)]
        sizes = [evaluate(size, bound) for size in source.parameters if isinstance(size, Poly)]
        return self.setdefault(key, (pending(), evaluate(source.blocks, bound), _packer("q" * len(sizes))(*sizes)))


def _key(facts: Facts) -> Any:
    return tuple(facts.buckets.values()), tuple(facts.offsets.items())


# Launchers that look alike share their code. Between two library calls little of it is still in the CPU's cache.
@lru_cache(maxsize=1024)
def _binder(text: str) -> Callable[..., Callable[..., Any]]:
    namespace: dict[str, Any] = {"math": math, "torch": torch}
    exec(compile(text, "<fxpasses launcher>", "exec"), namespace)
    return namespace["bind"]


@cache
def _packer(formats: str) -> Callable[..., bytes]:
    return struct.Struct(formats).pack
