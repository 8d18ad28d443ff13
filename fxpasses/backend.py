"""The entry points for torch.compile and AOTAutograd."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch.fx import GraphModule

from fxpasses.options import Options, check_choice
from fxpasses.pipeline.compiler import Compiler

MODES: dict[str, dict[str, Any]] = {"default": {}, "reduce-overhead": {"cuda_graphs": True}}


def backend(
    gm: GraphModule, example_inputs: Sequence[Any], *, mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    """What `torch.compile(model, backend="fxpasses")` calls."""
    mode = "default" if mode is None else mode
    check_choice("mode", mode, tuple(MODES))
    return Compiler(Options.parse({**MODES[mode], **(options or {})}))(gm, example_inputs)


def aot_options(**options: Any) -> dict[str, Any]:
    """Keyword arguments for `aot_function` and `aot_module`: the compilers, the partitioner and the decompositions."""
    return Compiler(Options.parse(options)).aot_options()


def aot_compiler(gm: GraphModule, example_inputs: Sequence[Any], **options: Any) -> Callable[[list[Any]], Any]:
    """A forward, backward or inference compiler for an AOTAutograd pipeline of your own."""
    return Compiler(Options.parse(options)).aot_compiler(gm, example_inputs)
