"""A kernel's complete CUDA source, and how to launch it."""

from __future__ import annotations

import hashlib
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

from torch.fx import Node

from fxpasses.cuda.emitter import Function, emit
from fxpasses.cuda.frame import block, parameter_type
from fxpasses.cuda.limits import Limits
from fxpasses.cuda.plan import Plan, Team
from fxpasses.cuda.planner import choose_plan
from fxpasses.cuda.sizes import Facts, region_symbols, with_constants
from fxpasses.fusion.index import ZERO, Poly, Symbol
from fxpasses.fusion.ir import Region, Value
from fxpasses.fusion.schedule import Kernel

HEADERS = ("ptx", "types", "math", "vector", "reduce", "half_math", "random")


@dataclass(frozen=True, eq=False)
class Source:
    """The kernel takes one struct of 8-byte `parameters`, then a pointer to scratch memory if it needs any.

    The parameters are the kernel's `arguments`, tensors' pointers and scalars, and then the sizes that it needs.
    """

    name: str
    code: str  # without the headers
    parameters: tuple[Node | Poly | Value, ...]
    plans: tuple[Plan, ...]
    blocks: Poly
    shared_bytes: int
    scratch_bytes: int

    @property
    def threads(self) -> int:
        return self.plans[0].threads

    @property
    def cluster(self) -> int:
        return self.plans[0].parts if self.plans[0].team is Team.CLUSTER else 1

    @property
    def cooperative(self) -> bool:
        return self.plans[0].slots > 0


@cache
def header(name: str) -> str:
    installed = Path(__file__).parent.parent / "_cuh"
    folder = installed if installed.is_dir() else Path(__file__).parents[2] / "kernels"
    return (folder / f"{name}.cuh").read_text(encoding="utf-8")


def full_text(source: Source) -> str:
    """With the headers inlined, the text is all that a cubin depends on."""
    return "\n".join([*map(header, HEADERS), source.code])


def arguments(kernel: Kernel) -> list[Node | Value]:
    """The tensors in device memory, inputs first, and then the scalars."""
    in_memory = {tensor for region in kernel.regions for tensor in region.tensors}
    scalars = dict.fromkeys(value for region in kernel.regions for value in region.scalars)
    return [*(node for node in kernel.inputs if node in in_memory), *kernel.outputs, *scalars]


def kernel_symbols(kernel: Kernel) -> list[Symbol]:
    return list(dict.fromkeys(symbol for region in kernel.regions for symbol in region_symbols(region)))


def example_facts(kernel: Kernel) -> Facts:
    """Those of the inputs that the graph was traced with, if their pointers are aligned."""
    return Facts.around({symbol: symbol.hint for symbol in kernel_symbols(kernel)})


def generate(kernel: Kernel, facts: Facts, limits: Limits) -> Source:
    bundled = len(kernel.regions) > 1
    regions = [with_constants(region, facts) for region in kernel.regions]
    functions = [emit(region, *choose_plan(region, facts, limits, bundled), facts) for region in regions]
    return assemble(kernel, functions)


def assemble(kernel: Kernel, functions: Sequence[Function]) -> Source:
    """Each function gets a range of the blocks. Identical ones are written once."""
    members: dict[Any, int] = {argument: i for i, argument in enumerate(arguments(kernel))}

    def member(parameter: Node | Poly | Symbol | Value) -> str:
        key = Poly.of(parameter) if isinstance(parameter, Symbol) else parameter
        return f"a.m{members.setdefault(key, len(members))}"

    definitions: dict[tuple[str, ...], str] = {}
    calls, start, offset = ["await_earlier_kernels();"], ZERO, "0"
    plan, scratch = functions[0].plan, functions[0].frame.scratch_bytes
    for function in functions:
        parameters = function.frame.parameters
        declared = ["unsigned block", *(f"{parameter_type(p)} {name}" for p, name in parameters.items())]
        declared += ["char* scratch"] * bool(scratch)
        name = definitions.setdefault((", ".join(declared), *function.lines), f"region{len(definitions)}")
        args = [f"blockIdx.x - {offset}", *map(member, parameters)]
        call = f"return {name}({', '.join(args + ['a.scratch'] * bool(scratch))});"
        start += function.blocks
        if function is not functions[-1]:
            offset = str(start.constant) if start.constant is not None else member(start)
            call = f"if (blockIdx.x < {offset}) {call}"
        calls.append(call)
    lines = ["using namespace fxp;", ""]
    for (declaration, *body), name in definitions.items():
        lines += [*block(f"FXP_DEVICE void {name}({declaration})", body), ""]
    fields = [f"{parameter_type(p)} m{i};" for p, i in members.items()] + ["char* scratch;"] * bool(scratch)
    lines += [f"struct Arguments {{ {' '.join(fields)} }};", ""]
    traits = f"__launch_bounds__({plan.threads}{f', {plan.resident}' * bool(plan.resident)})"
    traits += f" __cluster_dims__({plan.parts}, 1, 1)" * (plan.team is Team.CLUSTER)
    lines += block(f'extern "C" __global__ void {traits} KERNEL(const __grid_constant__ Arguments a)', calls)
    code = "\n".join(lines) + "\n"
    name = f"fxp_{_purpose(kernel.regions)}_{hashlib.sha256(code.encode()).hexdigest()[:8]}"
    shared = max(function.frame.shared_bytes for function in functions)
    plans = tuple(function.plan for function in functions)
    return Source(name, code.replace("KERNEL", name), tuple(members), plans, start, shared, scratch)


def _purpose(regions: Sequence[Region]) -> str:
    kinds = dict.fromkeys(value.attr.kind for value in regions[0].reductions)
    return "bundle" if len(regions) > 1 else "_".join(kinds) or "pointwise"
