"""Which math mode applies to a node, given the submodule that it came from."""

from __future__ import annotations

import re
from collections.abc import Mapping
from functools import lru_cache

from torch.fx import Node
from torch.nn import Module

from fxpasses.errors import OptionError
from fxpasses.passes.origins import graph_modules

Math = str | Mapping[str, str]


@lru_cache(maxsize=4096)
def _qualified_name(path: str) -> str:
    """Dynamo's paths are expressions, such as getattr(L['self'].blocks, '0').mlp; named_modules() has blocks.0.mlp."""
    root = re.search(r"\b[LG]\['[^']*'\]", path)
    if root is None:
        return path
    parts = re.findall(r"""'([^']*)'|(\w+)""", path[root.end() :])
    return ".".join(quoted or bare for quoted, bare in parts if bare not in ("_modules", "_orig_mod"))


def _module_stack(node: Node) -> dict[str, tuple[str, type]]:
    return node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}


def innermost_module(node: Node) -> str:
    return next((_qualified_name(path) for path, _ in reversed(_module_stack(node).values())), "")


def _enclosing_modules(node: Node) -> list[str]:
    """The names of the submodules around a node, innermost first."""
    names = []
    for path, _ in reversed(_module_stack(node).values()):
        name = _qualified_name(path)
        while name:  # containers such as ModuleList are never called, so they are not on the stack
            names.append(name)
            name = name.rpartition(".")[0]
    return names


def math_mode(math: Math, node: Node) -> str:
    if isinstance(math, str):
        return math
    return next((math[name] for name in _enclosing_modules(node) if name in math), math.get("", "fp32"))


def check_submodule_names(math: Math, gm: Module) -> None:
    if isinstance(math, str):
        return
    known = {name for module in graph_modules(gm) for node in module.graph.nodes for name in _enclosing_modules(node)}
    for name in math:
        if name and name not in known:
            fix = (
                f"use a name from named_modules(), such as {min(known)!r}"
                if known
                else "this graph records no submodules, so trace it with torch.export, Dynamo or symbolic_trace"
            )
            raise OptionError(f"math names the submodule {name!r}, which no operator came from; {fix}")
