"""Batch norm of an fp16 tensor, then SiLU spelled out in fp32: its casts, its regions and its error.

    python scripts/demo.py

On a GPU it runs and times the generated kernels. Without one it runs the rewritten graph in ATen.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import torch
from tabulate import tabulate
from timing import graph_us, kernels_of, use_side_stream
from torch import Tensor
from torch.fx import GraphModule
from torch.fx.experimental.proxy_tensor import make_fx
from workloads import batch_norm, bn_explicit_silu

import fxpasses
from fxpasses import cuda
from fxpasses.fusion import Schedule
from fxpasses.options import Options
from fxpasses.passes.operators import cast_source
from fxpasses.pipeline.compiler import CompiledGraph, Compiler
from fxpasses.pipeline.fused_module import FusedModule

RESULTS = ("batch norm", "mean", "invstd", "SiLU", "running mean", "running variance")


class PlanOnly:
    """A target that partitions CPU tensors as it would CUDA ones, and builds no kernel."""

    device_type = "cpu"

    def launchers(self, schedule: Schedule) -> list[None]:
        return [None] * len(schedule.kernels)


def name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")


def show(title: str, rows: list[Any], headers: list[str]) -> None:
    print(f"\n{title}\n{tabulate(rows, headers, floatfmt='.3g', maxcolwidths=70)}")


def show_casts(before: GraphModule, after: CompiledGraph) -> None:
    casts = [(cast_source(node), node) for node in before.graph.nodes]
    rows = [[name(n.meta["val"].dtype) for n in (source, node)] for source, node in casts if source]
    show("Casts before: those inside batch norm are implicit", rows, ["from", "to"])
    rows = [
        [name(c.source), name(c.target), c.origin, "kept" if c.kept else "removed", c.reason]
        for c in after.records.casts
    ]
    show("Casts after", rows, ["from", "to", "origin", "fate", "why"])


def show_regions(schedule: Schedule) -> None:
    rows = []
    for region in schedule.regions:
        operators = dict.fromkeys(node.target.__name__.partition(".")[0] for node in region.nodes)  # type: ignore[union-attr]
        rows.append([" ".join(operators), len(region.phases), region.bytes / 1e6])
    show(
        f"Regions: {len(schedule.kernels)} kernel, {len(schedule.calls)} ATen calls",
        rows,
        ["operators", "phases", "MB"],
    )


def results(run: Callable[..., Any], inputs: list[Tensor]) -> list[Tensor]:
    inputs = [t.clone() for t in inputs]
    return [*run(*inputs), *inputs[-2:]]


def show_errors(run: Callable[..., Any], inputs: list[Tensor]) -> None:
    exact = results(bn_explicit_silu, [t.double() for t in inputs])
    rows = []
    for label, ours, eager, wide in zip(
        RESULTS, results(run, inputs), results(bn_explicit_silu, inputs), exact, strict=True
    ):
        errors = [((t.double() - wide).norm() / wide.norm()).item() for t in (ours, eager)]
        rows.append([label, name(ours.dtype), name(eager.dtype), *errors])
    show("Relative error against float64", rows, ["result", "dtype", "eager's", "error", "eager's"])


def show_times(run: Callable[..., Any], inputs: list[Tensor]) -> None:
    sets = [[t.clone() for t in inputs] for _ in range(8)]  # together they overflow L2
    rows = []
    for label, fn in (("eager", bn_explicit_silu), ("fxpasses", run)):
        calls = [lambda fn=fn, tensors=tensors: fn(*tensors) for tensors in sets]
        rows.append([label, len(kernels_of(calls[0])), graph_us(calls)])
    show(f"Device time on {torch.cuda.get_device_name()}", rows, ["", "kernels", "microseconds"])


def main() -> None:
    gpu = torch.cuda.is_available()
    if gpu:
        use_side_stream()
    torch.manual_seed(0)
    with torch.device("cuda" if gpu else "cpu"):
        inputs = batch_norm(bn_explicit_silu, (64, 256, 28, 28) if gpu else (16, 32, 28, 28)).make_inputs()
    gm = make_fx(bn_explicit_silu, pre_dispatch=True)(*[t.clone() for t in inputs])

    graphs: list[CompiledGraph] = []
    fused = FusedModule(gm, inputs, Compiler(Options(), cuda.GPU if gpu else PlanOnly(), graphs.append))
    (compiled,) = graphs
    assert compiled.program is not None
    show_casts(gm, compiled)
    show_regions(compiled.program.schedule)
    show_errors(fused if gpu else fxpasses.optimize(gm, inputs), inputs)
    if gpu:
        show_times(fused, inputs)
    else:
        print("\nThere is no CUDA GPU here, so the rewritten graph ran in ATen and no kernel was built.")


if __name__ == "__main__":
    main()
