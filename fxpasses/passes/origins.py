"""Who asked for a cast: the user, autocast, or promotion."""

from __future__ import annotations

from collections.abc import Iterator
from typing import Any, Literal

import torch
from torch.fx import GraphModule, Node

Origin = Literal["user", "autocast", "promotion", "unknown"]

# In a cast's meta, its origin. In meta["custom"], which tracing hands down, the origin of casts that a call leads to.
ORIGIN = "fxpasses_origin"

_CAST_CALLS = frozenset(
    """to type type_as _to_copy convert_element_type half bfloat16 float double cfloat cdouble chalf bool byte char
    short int long copy copy_ setitem __setitem__ fill fill_ new_tensor tensor as_tensor asarray select_scatter
    slice_scatter diagonal_scatter as_strided_scatter index_put index_put_""".split()  # noqa: SIM905
)


def graph_modules(gm: torch.nn.Module) -> Iterator[GraphModule]:
    """The module and the bodies of its higher-order operators."""
    return (module for module in gm.modules() if isinstance(module, GraphModule))


def stamp_origins(gm: GraphModule) -> None:
    """Note on each call of a Dynamo or symbolic_trace graph whose casts it will make once it is traced to ATen."""
    _stamp(gm, bool(autocast_devices()))


def autocast_devices() -> list[str]:
    return [device for device in ("cpu", "cuda") if torch.is_autocast_enabled(device)]


def _stamp(gm: GraphModule, ambient: bool) -> None:
    autocast = [ambient]
    for node in gm.graph.nodes:
        if node.op == "get_attr":
            body = getattr(gm, node.target, None)
            if isinstance(body, GraphModule):
                switches = [user for user in node.users if call_name(user.target) == "wrap_with_autocast"]
                _stamp(body, bool(switches[0].args[2]) if switches else autocast[-1])
        if not node.op.startswith("call"):
            continue
        name = call_name(node.target)
        if name == "_enter_autocast":  # (device type, dtype, enabled, cache enabled)
            autocast.append(bool(node.args[2]) if len(node.args) > 2 else True)
        elif name == "_exit_autocast" and len(autocast) > 1:
            autocast.pop()
        node.meta["custom"] = {**node.meta.get("custom", {}), ORIGIN: _call_origin(gm, node, autocast[-1])}


def call_name(target: Any) -> str:
    return getattr(target, "__name__", str(target)).removeprefix("aten.").split(".")[0]


def _call_origin(gm: GraphModule, node: Node, autocast: bool) -> Origin:
    if ORIGIN in node.meta:
        return node.meta[ORIGIN]
    if node.op != "call_module" and call_name(node.target) in _CAST_CALLS:
        return "user"
    if any(node.kwargs.get(name) is not None for name in ("out", "dtype")):
        return "user"
    if any(isinstance(argument, torch.dtype) for argument in (*node.args, *node.kwargs.values())):
        return "user"
    if node.op != "call_method" and not _is_part_of_torch(gm, node):
        return "unknown"  # it may hide casts that its author wrote
    return "autocast" if autocast else "promotion"


def _is_part_of_torch(gm: GraphModule, node: Node) -> bool:
    target: Any = node.target
    if node.op == "call_module":
        return all(type(module).__module__.startswith("torch.nn.") for module in gm.get_submodule(target).modules())
    module = getattr(target, "__module__", None) or ""
    if module.startswith(("torch._ops", "torch.ops")):
        return module.endswith(".aten")
    return module.split(".")[0] in ("torch", "_operator", "builtins")


def origin_of(cast: Node) -> Origin:
    if ORIGIN in cast.meta:
        return cast.meta[ORIGIN]
    stamp = cast.meta.get("custom", {}).get(ORIGIN)
    if stamp in ("user", "unknown"):
        return stamp
    # Only the user's own casts keep these spellings, or have export name such a method.
    if call_name(cast.target) in ("to", "type_as"):
        return "user"
    if "torch_fn" in cast.meta and cast.meta["torch_fn"][1].rpartition(".")[2] in _CAST_CALLS:
        return "user"
    decomposed = cast.meta.get("original_aten")
    if decomposed is not None and call_name(decomposed) not in _CAST_CALLS:
        return "promotion"
    return stamp or "unknown"
