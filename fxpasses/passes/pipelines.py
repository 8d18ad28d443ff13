"""The passes in their usual order: alone, in `optimize`, or ahead of fusion."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

from torch.fx import GraphModule, Node

from fxpasses.garbage import collector_paused
from fxpasses.options import Options
from fxpasses.passes.batch_norm import expand_batch_norms
from fxpasses.passes.cancelling import cancel_casts, respell_casts
from fxpasses.passes.frontends import check_graph_module, copy_module, to_aten
from fxpasses.passes.math_modes import check_submodule_names
from fxpasses.passes.metadata import correct_metadata
from fxpasses.passes.origins import graph_modules
from fxpasses.passes.outputs import enforce_outputs, output_values, record_outputs
from fxpasses.passes.promotion import promote_half_operators
from fxpasses.passes.records import records_of


@collector_paused()
def optimize(gm: GraphModule, example_inputs: Sequence[Any] | None = None, **options: Any) -> GraphModule:
    """A new module of plain ATen operators, with promotion spelled out and needless casts removed.

    It shares its parameters and buffers with `gm`, which is left as it was. `example_inputs` may be left out if the
    graph carries metadata. The options are `casts` and `math`.
    """
    parsed = Options.parse(options)
    lowered = to_aten(gm, example_inputs, inline_modes=True)
    check_submodule_names(parsed.math, lowered)
    result = copy_module(gm) if lowered is gm else lowered
    _run_passes(result, list(graph_modules(result)), parsed, lambda node: True, for_fusion=False)
    for module in graph_modules(result):
        module.recompile()
    record_outputs(result, output_values(result))
    return result


@collector_paused()
def prepare_for_fusion(gm: GraphModule, options: Options, promotable: Callable[[Node], bool]) -> None:
    """Promote a graph from AOTAutograd in place, delete its exact casts, and mark the roundings that may go.

    The bodies of higher-order operators are not fused, so they are left alone. The module is not recompiled.
    """
    check_graph_module(gm)
    respell_casts(gm.graph)
    _run_passes(gm, [gm], options, promotable, for_fusion=True)


def _run_passes(
    gm: GraphModule,
    modules: list[GraphModule],
    options: Options,
    promotable: Callable[[Node], bool],
    *,
    for_fusion: bool,
) -> None:
    records = records_of(gm)
    records.remaining_casts.clear()
    for module in modules:
        correct_metadata(module.graph)
    expected = output_values(gm)
    for module in modules:
        expand_batch_norms(module.graph, records, options.math, for_fusion=for_fusion)
        promote_half_operators(module.graph, records, options.math, promotable)
        cancel_casts(module.graph, records, options.casts, mark_only=for_fusion)
    enforce_outputs(gm, expected, repair=True)
